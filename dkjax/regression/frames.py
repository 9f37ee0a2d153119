"""What `Regressor` makes of a data frame. A numeric or categorical dtype is taken at its word."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar, cast

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype

from dkjax.regression.encoding import Encoding
from dkjax.regression.interpreter import Interpreter
from dkjax.regression.kinds import are_long

T = TypeVar("T")


class TrainingFrame(NamedTuple):
    table: pd.DataFrame
    """Columns of numbers and of categories. One that is left out has no categories."""
    units: dict[str, str]
    notes: list[str]


def training_frame(frame: pd.DataFrame, allow_missing: bool) -> TrainingFrame:
    table = _numbered(frame)
    if table.columns.has_duplicates:
        raise ValueError(f"several columns are named {table.columns[table.columns.duplicated()][0]!r}; rename them")
    interpreter = Interpreter(table)
    undecided = [name for name, cells in table.items() if not _is_declared(cells)]
    features = interpreter.features(dict.fromkeys(undecided), table.index)
    notes = [f"Left out {name!r} ({reason})." for name, reason in interpreter.left_out.items()]
    if len(notes) == table.shape[1]:
        raise ValueError(f"no column is left to predict from. {' '.join(notes)} The dtype 'category' keeps one.")
    for name in undecided:
        table[name] = features.get(name, pd.Series(None, table.index, "category"))
    for _, cells in table.items():
        if is_numeric_dtype(cells):
            _require_complete(cells, allow_missing)
    return TrainingFrame(table, interpreter.units, notes + interpreter.notes)


def prediction_frame(
    frame: pd.DataFrame, encoding: Encoding, units: Mapping[str, str], allow_missing: bool
) -> pd.DataFrame:
    """Each column means what it did in training, whatever dtype pandas has given it now."""
    table = _numbered(frame)
    converted, interpreter = {}, Interpreter(table)
    for (name, cells), known in zip(table.items(), encoding.categories, strict=True):
        if known is None:
            if not is_numeric_dtype(cells):
                converted[name] = interpreter.numbers_in(name, units.get(str(name), ""))
            _require_complete(converted.get(name, cells), allow_missing)
    for name, numbers in converted.items():
        table[name] = numbers
    return table


def with_text_names(X: T) -> T:
    """scikit-learn refuses a frame in which only some names are text."""
    if isinstance(X, pd.DataFrame) and any(isinstance(name, str) for name in X.columns):
        return cast(T, X.set_axis([str(name) for name in X.columns], axis="columns"))
    return X


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy whose index is what an error should name: the line of a file, or else the position."""
    is_from_file = frame.index.name in ("Line", "Row") and frame.index.is_unique
    return frame.copy(deep=False) if is_from_file else frame.reset_index(drop=True)


def _is_declared(cells: pd.Series) -> bool:
    if cells.dtype.kind in "iu":
        return not are_long(cells)
    return is_numeric_dtype(cells) or infer_dtype(cells) in ("categorical", "bytes", "interval")


def _require_complete(numbers: pd.Series, allow_missing: bool) -> None:
    """Name the first infinity, or the first missing number unless those are to be imputed."""
    values = numbers.to_numpy(float, na_value=np.nan)
    bad = np.isinf(values) if allow_missing else ~np.isfinite(values)
    if bad.any():
        what = "an infinity" if np.isinf(values[bad][0]) else "a NaN (impute=True fills those in)"
        raise ValueError(f"column {numbers.name!r} holds {what} in row {np.argmax(bad)}")
