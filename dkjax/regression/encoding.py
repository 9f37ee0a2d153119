"""Turning a table's columns into standardised network inputs, and predictions back into the target's units."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd

MAX_INPUTS = 10_000
MAX_CELLS = 250_000_000


@dataclass(frozen=True)
class Scaling:
    """Each column's mean and standard deviation. A constant column has 0, and is always read as 0."""

    centre: np.ndarray
    spread: np.ndarray

    @staticmethod
    def of(values: np.ndarray) -> "Scaling":
        centre = values.mean(axis=0)
        return Scaling(centre, np.where(np.ptp(values, axis=0) > 1e-12 * np.abs(centre), values.std(axis=0), 0))

    @property
    def log_volume(self) -> float:
        """What standardising adds to a log density."""
        return float(np.log(self.spread[self.spread > 0]).sum())

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.centre) / np.where(self.spread > 0, self.spread, np.inf)).astype(np.float32)

    def restore(self, values: Any) -> np.ndarray:
        return np.asarray(values, float) * self.spread + self.centre


@dataclass(frozen=True)
class Encoding:
    """What was learned about the columns from the training rows, as arrays and lists."""

    categories: list[list[str] | None]
    """Each column's categories, or None for a column of numbers."""
    low: np.ndarray
    high: np.ndarray
    median: np.ndarray
    scaling: Scaling

    @staticmethod
    def of(table: pd.DataFrame, training: Any = slice(None)) -> "Encoding":
        """Learn from the `training` rows. A category that they lack gets an input that is always 0."""
        categories = [
            None if _is_numeric(column) else sorted(set(_labels(column)[1])) for _, column in table.items()
        ]
        inputs = sum(1 if known is None else len(known) for known in categories)
        if inputs > MAX_INPUTS:
            raise ValueError(f"the columns make {inputs:,} inputs, past the limit of {MAX_INPUTS:,}; drop some")
        require_few_cells(len(table), inputs)
        (low, high, median), numbers, indicators = np.zeros((3, len(categories))), [], []
        for index, ((_, column), known) in enumerate(zip(table.items(), categories, strict=True)):
            if known is None:
                values = _numbers(column)[training]
                median[index] = 0 if np.isnan(values).all() else np.nanmedian(values)
                values = np.nan_to_num(values, nan=median[index])
                low[index], high[index] = values.min(), values.max()
                numbers.append(astuple(Scaling.of(values[:, None])))
            else:
                codes = _codes(column, known)[training]
                shares = np.bincount(codes, minlength=len(known)) / len(codes)
                # Standardising a rare category's indicator would make it huge.
                indicators.append((shares, ((shares > 0) & (shares < 1)) / 2))
        return Encoding(categories, low, high, median, Scaling(*np.hstack([*numbers, *indicators])))

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """The numeric columns, then one indicator for each category. Only one column is in float64 at a time."""
        inputs = np.empty((len(self.scaling.centre), len(table)), np.float32)
        for row, values, *scaling in zip(inputs, self._raw(table), *astuple(self.scaling), strict=True):
            row[:] = Scaling(*scaling).standardise(values)
        return inputs.T

    def unfamiliar(self, table: pd.DataFrame) -> np.ndarray:
        """For each cell, whether it lies outside the training range or names an unseen category."""

        def strange(column: pd.Series, known: list[str] | None, low: float, high: float) -> np.ndarray:
            return (
                (_numbers(column) < low) | (_numbers(column) > high) if known is None else _codes(column, known) < 0
            )

        columns = (column for _, column in table.items())
        return np.transpose(list(map(strange, columns, self.categories, self.low, self.high)))

    def _raw(self, table: pd.DataFrame) -> Iterator[np.ndarray]:
        columns = list(zip((column for _, column in table.items()), self.categories, self.median, strict=True))
        for column, known, median in columns:
            if known is None:
                yield np.where(np.isnan(values := _numbers(column)), median, values)
        for column, known, _ in columns:
            if known is not None:
                codes = _codes(column, known)
                yield from (codes == code for code in range(len(known)))


def require_few_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{rows:,} rows of {columns:,} values are past the limit of {MAX_CELLS:,} cells; "
            "take fewer rows at a time, or fewer columns and categories"
        )


def typed(table: pd.DataFrame) -> pd.DataFrame:
    """Make numbers of object columns that hold no text, such as those of decimals or of None."""
    table = table.infer_objects()
    for index, (_, column) in enumerate(table.items()):
        kind = pd.api.types.infer_dtype(column) if column.dtype == object else "typed"
        if kind in ("decimal", "floating", "integer", "mixed-integer-float", "empty"):
            table.isetitem(index, column.where(column.notna(), np.nan).to_numpy(float))
    return table


def refuse_numbers_as_text(table: pd.DataFrame) -> None:
    """A stray word must not turn a column of measurements into categories."""
    for name, column in table.items():
        if not (_is_numeric(column) or isinstance(column.dtype, pd.CategoricalDtype)):
            values = column.dropna()
            words = values.to_numpy()[np.isnan(np.asarray(pd.to_numeric(values, errors="coerce"), float))]
            if len(words) < len(values) / 2:
                what = f"numbers and {words[0]!r}" if len(words) else "numbers as text"
                raise ValueError(f"column {name!r} holds {what}; make it numeric, or give it the dtype 'category'")


def require_complete(table: pd.DataFrame, allow_missing: bool) -> None:
    """Name the first infinity, or the first missing number unless those are to be imputed."""
    for name, column in table.items():
        if _is_numeric(column):
            values = column.to_numpy(float, na_value=np.nan)
            bad = np.isinf(values) if allow_missing else ~np.isfinite(values)
            if bad.any():
                what = "an infinity" if np.isinf(values[bad][0]) else "a NaN (impute=True fills those in)"
                raise ValueError(f"column {name!r} holds {what} in row {np.argmax(bad)}")


def _is_numeric(column: pd.Series) -> bool:
    if column.dtype.kind in "Mm":
        raise ValueError(f"column {column.name!r} holds dates or times; turn it into numbers first")
    return pd.api.types.is_numeric_dtype(column)


def _labels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's place in a list of the column's values as text, in which a missing value is the empty category."""
    places, values = pd.factorize(column)
    # One missing value turns pandas' integer codes into floats; 1.0 must stay the category 1.
    names = [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
    return places, names + [""] * bool((places < 0).any())


def _codes(column: pd.Series, known: list[str]) -> np.ndarray:
    """Each row's place among the `known` categories, or -1."""
    places, labels = _labels(column)
    return pd.Index(known).get_indexer(pd.Index(labels))[places]


def _numbers(column: pd.Series) -> np.ndarray:
    if not _is_numeric(column):
        raise ValueError(f"column {column.name!r} held numbers when the model was fitted, but not now")
    return column.to_numpy(float, na_value=np.nan)
