"""What the workflows' results and long loops have in common."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from html import escape
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Progress = Callable[[str, float], None]
"""Called with the stage under way and the share of it that is done."""
T = TypeVar("T")


def silent(stage: str, done: float) -> None:
    """The default progress callback."""


class Tabular:
    """A result that prints as a table and a few sentences, in a terminal and in Jupyter."""

    def columns(self) -> dict[str, Any]:
        """The table's columns by heading. The first one names the rows."""
        raise NotImplementedError

    def remarks(self) -> list[str]:
        raise NotImplementedError

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.columns())

    def __repr__(self) -> str:
        table = self.table().to_string(index=False, float_format="{:.4g}".format, na_rep="-")
        return "\n".join([table, *self.remarks()])

    def _repr_html_(self) -> str:
        table = self.table().to_html(index=False, float_format="{:.4g}".format, na_rep="-")
        return table + "".join(f"<p>{escape(remark)}</p>" for remark in self.remarks())


def by_reason(left_whole: dict[str, str]) -> list[str]:
    """One sentence for each reason why layers cannot shrink."""
    return [
        f"Left whole ({reason}): {', '.join(name for name, own in left_whole.items() if own == reason)}."
        for reason in dict.fromkeys(left_whole.values())
    ]


def in_threads(work: Callable[[Any], T], jobs: Iterable[Any]) -> list[T]:
    """Run jobs on every core. A small compiled loop uses one core, and releases the GIL while it runs."""
    from joblib import cpu_count
    from threadpoolctl import threadpool_limits

    pool = ThreadPoolExecutor(cpu_count())
    try:
        with threadpool_limits(1, "blas"):  # BLAS threads spin while they wait for a busy core
            return list(pool.map(work, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def in_chunks(function: Callable[..., Any], *columns: np.ndarray, size: int = 1024) -> np.ndarray:
    """Apply a compiled function of rows in chunks of one size: one compilation, and bounded memory."""
    rows, parts = len(columns[0]), []
    if rows == 0:
        raise ValueError("there are no rows to predict")
    for start in range(0, rows, size):
        index = np.minimum(np.arange(start, start + size), rows - 1)
        parts.append(np.asarray(function(*(column[index] for column in columns))))
    return np.concatenate(parts)[:rows]
