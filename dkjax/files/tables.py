"""Reading a CSV, TSV, Excel or Parquet table to fit a model on, or to predict from."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from dkjax.files.cells import Cells, Column, read_cells
from dkjax.files.columns import Kind, kind_of, kind_of_numbers, to_labels
from dkjax.files.headers import find_columns
from dkjax.files.numerals import Numerals, to_numbers, usual_mark
from dkjax.files.options import ReadOptions

__all__ = ["ReadOptions", "TrainingTable", "read_prediction_table", "read_training_table"]

_TOTAL = r"(?i:(?:grand )?totals?|sum):?"
_FEWEST_SUMMANDS = 5


@dataclass(frozen=True)
class TrainingTable:
    """The rows that have a target, and an account of what was left out."""

    features: pd.DataFrame
    """Numeric columns are float64 and category columns hold str; NaN is missing in both."""
    target: pd.Series
    rows_read: int
    rows_dropped: int
    """Rows read whose target is missing."""
    left_out: dict[str, str]
    """Column name -> "identifier", "date", "free text", "empty" or "dropped"."""


def read_training_table(path: Path, target: str, options: ReadOptions) -> TrainingTable:
    """Read `target`, and as features every other column that holds numbers or categories."""
    with _naming(path):
        cells = _read_rows(path, [target], options)
        [target] = find_columns(cells.names, [target])
        chosen = _kinds_chosen(cells, options)
        if target in chosen:
            raise ValueError(f"The target {target!r} cannot be given to --drop or --categorical.")
        numerals = {name: Numerals.of(cells.column(name)) for name in cells.names if name not in chosen}
        mark = usual_mark(numerals.values(), cells.separator)

        values = to_numbers(numerals[target], mark, options).dropna().rename(target)
        if values.empty:
            raise ValueError(f"The target column {target!r} has no values.")
        _refuse_sum(cells.column(target), values)

        features, left_out = {}, {}
        for name in (name for name in cells.names if name != target):
            kind = chosen.get(name) or kind_of(numerals[name])
            if kind is Kind.NUMBER:
                remedy = f" If the column is not numeric, pass --categorical {name!r} or --drop {name!r}."
                features[name] = to_numbers(numerals[name], mark, options, remedy)
                kind = kind_of_numbers(features[name], name)
            elif kind is Kind.CATEGORY:
                features[name] = to_labels(cells.column(name))
            if name in features and features[name].loc[values.index].isna().all():
                kind = Kind.EMPTY
            if kind not in (Kind.NUMBER, Kind.CATEGORY):
                left_out[name] = kind.value
        # A counter with nothing beside it is the x of a curve, such as a day or a dose.
        usable = [name for name in features if name not in left_out] or [
            name for name in features if left_out[name] == Kind.IDENTIFIER
        ]
        if not usable:
            reasons = "".join(f" {name!r} is left out ({reason})." for name, reason in left_out.items())
            raise ValueError(f"There is no column to predict {target!r} from.{reasons}")

    rows_read = int((~cells.is_blank).sum())
    return TrainingTable(
        features=pd.DataFrame({name: features[name] for name in usable}).loc[values.index].reset_index(drop=True),
        target=values.reset_index(drop=True),
        rows_read=rows_read,
        rows_dropped=rows_read - len(values),
        left_out={name: reason for name, reason in left_out.items() if name not in usable},
    )


def read_prediction_table(
    path: Path, numeric: Sequence[str], categorical: Sequence[str], options: ReadOptions
) -> pd.DataFrame:
    """Read the `numeric` and then the `categorical` columns, one row for each row of the file."""
    wanted = [*numeric, *categorical]
    with _naming(path):
        cells = _read_rows(path, wanted, options)
        columns = dict(zip(wanted, map(cells.column, find_columns(cells.names, wanted)), strict=True))
        numerals = list(map(Numerals.of, cells.columns))
        mark, by_name = usual_mark(numerals, cells.separator), dict(zip(cells.names, numerals, strict=True))
        numbers = {name: to_numbers(by_name[columns[name].name], mark, options) for name in numeric}
        labels = {name: to_labels(columns[name]) for name in categorical}
    return pd.DataFrame(numbers | labels, cells.is_blank.index).reset_index(drop=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Start every complaint with the file that it is about."""
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_rows(path: Path, wanted: Sequence[str], options: ReadOptions) -> Cells:
    cells = read_cells(path, wanted, options)
    find_columns(cells.names, wanted)
    if cells.is_blank.empty:
        raise ValueError("There are no rows below the header.")
    last = cells.is_blank.index[-1]
    for column in cells.columns:
        label = column.text.loc[last:]
        if label.str.fullmatch(_TOTAL).any() and column.text.isin(label).sum() == 1:
            raise ValueError(f"{column.cell(last)} marks a row of totals. Delete that row.")
    return cells


def _kinds_chosen(cells: Cells, options: ReadOptions) -> dict[str, Kind]:
    choices = ((options.categorical, Kind.CATEGORY), (options.drop, Kind.DROPPED))
    return {find_columns(cells.names, [name])[0]: kind for names, kind in choices for name in names}


def _refuse_sum(column: Column, values: pd.Series) -> None:
    """A row of totals need not say so, and as a training row it would outweigh all the others."""
    above, last = values.to_numpy()[:-1], values.iloc[-1]
    stands_out = np.count_nonzero(above) >= _FEWEST_SUMMANDS and abs(last) > 2 * np.abs(above).max()
    if stands_out and np.isclose(last, above.sum(), rtol=1e-6, atol=0):
        raise ValueError(f"{column.cell(values.index[-1])} is the sum of the rows above. Delete that row.")
