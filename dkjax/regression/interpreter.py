"""From a table's cells to its features. The commands and `Regressor` both come through here."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from dkjax.regression.cells import category_key, cell_error, fold, map_distinct
from dkjax.regression.columns import Column
from dkjax.regression.kinds import Kind, counts_rows, kind_of


@dataclass
class Interpreter:
    """Reads the columns of one table, and keeps an account of that in `notes`, `units` and `left_out`."""

    table: pd.DataFrame
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    default_mark: str | None = "."
    """The decimal mark to assume if no column shows one."""
    most_categories: float = math.inf
    notes: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    left_out: dict[Any, str] = field(default_factory=dict)

    def column(self, name: Hashable) -> Column:
        return Column(cast(pd.Series, self.table[name]), self.missing)

    def features(self, kinds: Mapping[Hashable, Kind | None], rows: pd.Index) -> pd.DataFrame:
        """Some `rows` of the columns in `kinds`, as float64 or str. A kind that is None is decided here."""
        features, counters = {}, {}
        for name, given in kinds.items():
            kind, values = (given, None) if given is Kind.DROPPED else self._feature(self.column(name), given)
            if values is None or values.reindex(rows).isna().all():
                self.left_out[name] = str(kind if values is None else Kind.EMPTY)
            elif kind is Kind.NUMBER and counts_rows(values):
                self.left_out[name], counters[name] = str(Kind.IDENTIFIER), values
            else:
                features[name] = values
        if not features:  # A counter with nothing beside it is the x of a curve, such as a day or a dose.
            self.left_out = {name: reason for name, reason in self.left_out.items() if name not in counters}
        return pd.DataFrame(features or counters, rows)

    def numbers(self, column: Column, remedy: str = "") -> pd.Series:
        """Every cell as float64, NaN where missing. `remedy` adds to the advice about a cell that is no number."""
        cells, words = column.cells, column.words
        if len(words):
            option = f"Pass --missing {words.iloc[0][:60]!r} if it means a missing value. {remedy}"
            raise cell_error(cells, words.index[0], "is not a number. Write a plain number there.", option)
        values = column.numbers.loc[:, mark := self.decimal or self._decimal_mark(column)]
        if values.isna().any():
            problem = f"is not a number with {mark!r} as the decimal mark. Write the whole column one way."
            raise cell_error(cells, values.isna().idxmax(), problem, "--decimal names the mark.")
        values = values.loc[~values.isin(self._missing_codes)]
        if np.isinf(values).any():
            raise cell_error(cells, values.abs().idxmax(), "is infinite. Correct it or leave it empty.")
        if len(column.units):
            units = column.units.reindex(values.index, fill_value="")
            units = units.loc[units.ne("") | values.ne(0)]  # Zero needs no unit.
            unit = max(units.mode(), default="")
            if units.ne(unit).any():
                raise cell_error(cells, units.ne(unit).idxmax(), "has another unit than the rest.", remedy)
            self.units[str(cells.name)] = unit
            self.notes.append(f"Read {cells.name!r} as numbers in the unit {unit!r}.")
        return values.reindex(cells.index).rename(cells.name)

    def numbers_in(self, name: Hashable, unit: str) -> pd.Series:
        """Read a column that held numbers in `unit` when the model was fitted. True is 1, as it is to NumPy."""
        column = self.column(name)
        cells = column.cells
        if len(column.words):
            truths = cells.astype(object).map(lambda cell: {"true": 1, "false": 0}.get(fold(str(cell)), cell))
            column = Column(truths, self.missing)
        values, found = self.numbers(column), self.units.get(str(name), "")
        may_be_fractions = unit == "%" and not found and 0 < values.abs().max() <= 1
        if found not in ("", unit) or may_be_fractions:
            raise cell_error(cells, values.abs().idxmax(), f"is not in the unit of training, {unit or None!r}.")
        return values

    def _feature(self, column: Column, given: Kind | None) -> tuple[Kind, pd.Series | None]:
        if given is Kind.CATEGORY or column.cells.dtype == "category":
            return Kind.CATEGORY, column.labels
        kind, name = kind_of(column, self.most_categories), column.cells.name
        if kind is Kind.NUMBER:
            return kind, self.numbers(
                column, f"If it is not numeric, pass --categorical {name!r} or --drop {name!r}."
            )
        return kind, self._one_spelling(column) if kind is Kind.CATEGORY else None

    def _decimal_mark(self, column: Column) -> str:
        """Where the column leaves it open whether 1,040 is about one or about a thousand, the others may tell."""
        point, comma = np.abs(column.numbers.to_numpy()).T
        if len(column.marks) < 2 or np.array_equal(point, comma):
            return "." if np.isnan(point).sum() <= np.isnan(comma).sum() else ","
        mark, groups_thousands = self._usual_notation
        # A decimal mark elsewhere is too weak a reason to multiply by a thousand, but $1,040 is never $1.04.
        if mark and (groups_thousands or (mark == "." and column.units.isin(["$", "£"]).any())):
            return mark
        is_unclear = {".": point > comma, ",": comma > point, None: point != comma}[mark]
        if mark is None or is_unclear.any():
            problem = "is ambiguous: it may have three decimals, or be in the thousands."
            row = column.numbers.index[int(is_unclear.argmax())]
            raise cell_error(column.cells, row, problem, "Pass --decimal '.' or --decimal ','.")
        return mark

    @cached_property
    def _missing_codes(self) -> list[float]:
        """The code -999.9 may be written -999,90, or be stored in single precision."""
        codes = np.asarray(pd.to_numeric([word.replace(",", ".") for word in self.missing], errors="coerce"), float)
        return [*codes, *codes[np.abs(codes) < 3.403e38].astype(np.float32).tolist()]

    @cached_property
    def _usual_notation(self) -> tuple[str | None, bool]:
        """The decimal mark that the columns agree on, if any, and whether one has a number such as 1,040.5."""
        shown, groups_thousands = set(), False
        for _, cells in self.table.head(10_000).items():
            column = Column(cells, self.missing)
            if len(column.marks) == 1 and column.words.empty:
                shown.update(column.marks)
                groups_thousands |= bool(cells.astype(str).str.contains("[.,][0-9]{3}[.,]").any())
        return None if len(shown) > 1 else shown.pop() if shown else self.default_mark, groups_thousands

    def _one_spelling(self, column: Column) -> pd.Series:
        """Give each category its most common spelling."""
        by_key, usual = {}, {}
        for name in column.labels.value_counts().index:
            usual[name] = by_key.setdefault(category_key(str(name)), name)
        if changes := [f"{name!r} as {usual[name]!r}" for name in usual if name != usual[name]]:
            listed = ", ".join(changes[:5]) + ", ..." * (len(changes) > 5)
            self.notes.append(f"In {column.cells.name!r}, read {listed}.")
        return map_distinct(column.labels, usual.__getitem__)
