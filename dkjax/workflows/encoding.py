"""Turning a table's columns into standardised network inputs, and predictions back into the target's units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

MAX_INPUTS = 10_000


@dataclass(frozen=True)
class Scaling:
    """Each column's mean and standard deviation. A constant column has 0, and is always read as 0."""

    centre: np.ndarray
    spread: np.ndarray

    @staticmethod
    def of(values: np.ndarray) -> "Scaling":
        scaler: Any = StandardScaler().fit(values)
        return Scaling(
            scaler.mean_, np.where(np.ptp(values, axis=0) > 1e-12 * np.abs(scaler.mean_), np.sqrt(scaler.var_), 0)
        )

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
        categories = [None if _is_numeric(column) else sorted(set(_labels(column))) for _, column in table.items()]
        inputs = sum(1 if known is None else len(known) for known in categories)
        if inputs > MAX_INPUTS:
            raise ValueError(f"the columns make {inputs:,} inputs, past the limit of {MAX_INPUTS:,}")
        table = table.iloc[training]
        numbers = _numbers(table, categories)
        imputer: Any = SimpleImputer(strategy="median", keep_empty_features=True).fit(numbers)
        filled = np.where(np.isnan(numbers), imputer.statistics_, numbers)
        raw = _inputs(table, categories, filled)
        scaling = Scaling.of(raw)
        # Standardising a rare category's indicator would make it huge.
        indicators = np.arange(raw.shape[1]) >= categories.count(None)
        scaling.spread[indicators] = np.sign(scaling.spread[indicators]) / 2
        return Encoding(categories, filled.min(axis=0), filled.max(axis=0), imputer.statistics_, scaling)

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        numbers = _numbers(table, self.categories)
        filled = np.where(np.isnan(numbers), self.median, numbers)
        return self.scaling.standardise(_inputs(table, self.categories, filled))

    def unfamiliar(self, table: pd.DataFrame) -> np.ndarray:
        """For each cell, whether it lies outside the training range or names an unseen category."""
        numbers = _numbers(table, self.categories)
        strange = (numbers < self.low) | (numbers > self.high)
        for index, known in enumerate(self.categories):
            if known is not None:
                strange[:, index] = ~np.isin(_labels(table.iloc[:, index]), known)
        return strange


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


def _labels(column: pd.Series) -> np.ndarray:
    """A column of categories as text, in which a missing value is the empty category."""
    codes, values = pd.factorize(column)
    # One missing value turns pandas' integer codes into floats; 1.0 must stay the category 1.
    names = [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
    return np.array([*names, ""], object)[codes]


def _numbers(table: pd.DataFrame, categories: list[list[str] | None]) -> np.ndarray:
    """The table as floats, with 0 in place of categories."""
    numbers = np.zeros(table.shape)
    for index, (name, column) in enumerate(table.items()):
        if categories[index] is None:
            if not _is_numeric(column):
                raise ValueError(f"column {name!r} held numbers when the model was fitted, but not now")
            numbers[:, index] = column.to_numpy(float, na_value=np.nan)
    return numbers


def _inputs(table: pd.DataFrame, categories: list[list[str] | None], numbers: np.ndarray) -> np.ndarray:
    """The numeric columns, then one indicator for each category."""
    parts = [numbers[:, [known is None for known in categories]]]
    for index, known in enumerate(categories):
        if known is not None:
            encoder: Any = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
            encoder.fit(np.array(known, object)[:, None])
            parts.append(encoder.transform(_labels(table.iloc[:, index])[:, None]))
    return np.hstack(parts)
