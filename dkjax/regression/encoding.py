"""Turning a table's columns into standardised network inputs, and predictions back into the target's units."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Bool, Float, Int

from dkjax.regression.cells import category_key, cell_error

MAX_INPUTS = 10_000
MAX_CELLS = 250_000_000
BATCH_CELLS = 2**23
FARTHEST = 1e12  # in standard deviations; a network's float32 arithmetic must be able to square it


@dataclass(frozen=True)
class Scaling:
    """Each column's mean and standard deviation. A constant column has 0, and is always read as 0."""

    centre: Float[np.ndarray, " columns"]
    spread: Float[np.ndarray, " columns"]

    @staticmethod
    def of(values: Float[np.ndarray, "rows columns"]) -> "Scaling":
        # Dividing by a power of two is exact, and keeps the squares of 1e160 or 1e-170 within float64.
        _, exponent = np.frexp(np.abs(values).max(axis=0))
        values = np.ldexp(values, -exponent)
        centre = values.mean(axis=0)
        spread = np.where(np.ptp(values, axis=0) > 1e-12 * np.abs(centre), values.std(axis=0), 0)
        return Scaling(np.ldexp(centre, exponent), np.ldexp(spread, exponent))

    @property
    def log_volume(self) -> float:
        """What standardising adds to a log density."""
        return float(np.log(self.spread[self.spread > 0]).sum())

    def standardise(self, values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "rows columns"]:
        return ((values - self.centre) / np.where(self.spread > 0, self.spread, np.inf)).astype(np.float32)

    def restore(self, values: Float[ArrayLike, "*rows columns"]) -> Float[np.ndarray, "*rows columns"]:
        return np.asarray(values, float) * self.spread + self.centre


@dataclass(frozen=True)
class Encoding:
    """What was learned about the columns from the training rows, as arrays and lists.

    The network's inputs are the numeric columns, then one indicator for each category.
    """

    categories: list[list[str] | None]
    """Each column's categories: None for a column of numbers, and an empty list for one that is left out."""
    low: Float[np.ndarray, " columns"]
    high: Float[np.ndarray, " columns"]
    median: Float[np.ndarray, " columns"]
    scaling: Scaling

    @staticmethod
    def of(table: pd.DataFrame, training: np.ndarray | slice = slice(None)) -> "Encoding":
        """Learn from the `training` rows. A category that they lack gets an input that is always 0."""
        categories = [_categories(column) for _, column in table.items()]
        inputs = sum(1 if known is None else len(known) for known in categories)
        require_few_inputs(inputs)
        require_few_cells(len(table), inputs)
        (low, high, median), numbers, indicators = np.zeros((3, len(categories))), [], []
        for index, ((_, column), known) in enumerate(zip(table.items(), categories, strict=True)):
            if known is None:
                values = _numbers(column)[training]
                median[index] = 0 if np.isnan(values).all() else np.nanmedian(values)
                values = np.nan_to_num(values, nan=median[index])
                low[index], high[index] = values.min(), values.max()
                numbers.append(astuple(Scaling.of(values[:, None])))
            elif known:
                codes = _codes(column, known)[training]
                shares = np.bincount(codes, minlength=len(known)) / len(codes)
                # Standardising a rare category's indicator would make it huge.
                indicators.append((shares, ((shares > 0) & (shares < 1)) / 2))
        return Encoding(categories, low, high, median, Scaling(*np.hstack([*numbers, *indicators])))

    def encode(self, table: pd.DataFrame) -> Float[np.ndarray, "rows inputs"]:
        centre, spread = self.scaling.centre, self.scaling.spread
        start = self.categories.count(None)
        # Whichever layout is faster to fill: column by column for numbers, row by row for indicators.
        inputs = np.empty((len(table), len(centre)), np.float32, order="F" if 2 * start > len(centre) else "C")
        divisor = np.where(spread > 0, spread, np.inf)
        inputs[:, start:] = -centre[start:] / divisor[start:]
        number = 0
        for (_, column), known, median in zip(table.items(), self.categories, self.median, strict=True):
            if known is None:
                inputs[:, number] = _standardised(column, median, centre[number], divisor[number])
                number += 1
            elif known:
                codes = _codes(column, known)
                rows = np.flatnonzero(codes >= 0)
                indicators = start + codes[rows]
                inputs[rows, indicators] = (1 - centre[indicators]) / divisor[indicators]
                start += len(known)
        return inputs

    @property
    def batch_rows(self) -> int:
        return 1024 * max(BATCH_CELLS // len(self.scaling.centre) // 1024, 1)

    def batches(self, table: pd.DataFrame) -> Iterator[Float[np.ndarray, "rows inputs"]]:
        """`encode`, a few rows at a time, so that memory does not grow with rows times categories."""
        size = self.batch_rows
        return (self.encode(table.iloc[start : start + size]) for start in range(0, len(table), size))

    def unfamiliar(self, table: pd.DataFrame) -> Bool[np.ndarray, "rows columns"]:
        """For each cell, whether it lies outside the training range or names an unseen category."""
        marks = np.zeros(table.shape, bool)
        for index, ((_, column), known) in enumerate(zip(table.items(), self.categories, strict=True)):
            if known is None:
                marks[:, index] = (_numbers(column) < self.low[index]) | (_numbers(column) > self.high[index])
            elif known:
                marks[:, index] = _codes(column, known) < 0
        return marks


def require_few_inputs(inputs: int) -> None:
    if inputs > MAX_INPUTS:
        raise ValueError(f"the columns make {inputs:,} inputs, past the limit of {MAX_INPUTS:,}; drop some")


def require_few_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{rows:,} rows of {columns:,} values are past the limit of {MAX_CELLS:,} cells; "
            "take fewer rows at a time, or fewer columns and categories"
        )


def _numbers(column: pd.Series) -> Float[np.ndarray, " rows"]:
    return column.to_numpy(float, na_value=np.nan)


def _standardised(column: pd.Series, median: float, centre: float, spread: float) -> Float[np.ndarray, " rows"]:
    with np.errstate(over="ignore"):
        values = _numbers(column) - centre
        values[np.isnan(values)] = median - centre
        values /= spread
    if max(values.max(), -values.min()) > FARTHEST:
        problem = (
            f"lies more than {FARTHEST:g} standard deviations from the training rows. Correct it or leave it empty."
        )
        raise cell_error(column, column.index[int(np.abs(values).argmax())], problem)
    return values


def _categories(column: pd.Series) -> list[str] | None:
    if pd.api.types.is_numeric_dtype(column):
        return None
    return sorted(set(_names(column)[1])) if column.notna().any() else []


def _names(column: pd.Series) -> tuple[Int[np.ndarray, " rows"], list[str]]:
    """Each row's place in a list of the column's values as text, in which a missing value is the empty category."""
    places, values = pd.factorize(column)
    # One missing value turns pandas' integer codes into floats; 1.0 must stay the category 1.
    names = [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
    return places, names + [""] * bool((places < 0).any())


def _codes(column: pd.Series, known: list[str]) -> Int[np.ndarray, " rows"]:
    """Each row's place among the `known` categories, or -1. The exact spelling goes first, as both may be known."""
    places, names = _names(column)
    exact = {name: code for code, name in enumerate(known)}
    alike = {} if exact.keys() >= set(names) else {category_key(name): code for name, code in exact.items()}
    return np.array([exact[name] if name in exact else alike.get(category_key(name), -1) for name in names])[places]
