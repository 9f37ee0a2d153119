"""How results print."""

from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


class Tabular:
    """A result that prints as a table and a few sentences, in a terminal and in Jupyter."""

    def columns(self) -> Mapping[str, object]:
        """The table's columns by heading. The first one names the rows."""
        raise NotImplementedError

    def remarks(self) -> list[str]:
        raise NotImplementedError

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(dict(self.columns()))

    def __repr__(self) -> str:
        table = self.table().to_string(index=False, float_format="{:.4g}".format, na_rep="-")
        return "\n".join([table, *self.remarks()])

    def _repr_html_(self) -> str:
        table = self.table().to_html(index=False, float_format="{:.4g}".format, na_rep="-")
        return table + "".join(f"<p>{escape(remark)}</p>" for remark in self.remarks())
