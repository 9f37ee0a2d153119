"""Reading a CSV, TSV, Excel or Parquet table to fit a model on, or to predict from."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow.dataset

from dkjax.files.delimited import read_delimited
from dkjax.files.headers import find_columns, under_header
from dkjax.files.options import ReadOptions
from dkjax.files.totals import refuse_subtotals, refuse_sum, refuse_totals
from dkjax.files.workbooks import UNCOMPUTED, read_workbook
from dkjax.regression.cells import as_labels, cell_error, tidy
from dkjax.regression.encoding import require_few_cells, require_few_inputs
from dkjax.regression.interpreter import Interpreter
from dkjax.regression.kinds import Kind
from dkjax.regression.missing_codes import refuse_missing_codes

__all__ = ["ReadOptions", "TrainingTable", "read_prediction_table", "read_training_table"]

MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class TrainingTable:
    """The rows that have a target, and an account of how they were read."""

    features: pd.DataFrame
    """Numeric columns are float64 and category columns hold str; NaN is missing in both. The index is the line."""
    target: pd.Series
    rows_read: int
    rows_dropped: int
    """Rows read whose target is missing."""
    left_out: dict[str, str]
    """Each column that is no feature, and why."""
    units: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_training_table(path: Path, target: str, options: ReadOptions) -> TrainingTable:
    """Read `target`, and as features every other column that holds numbers or categories."""
    with _open(path, [target], options) as interpreter:
        table, names = interpreter.table, list(interpreter.table.columns)
        [target] = find_columns(names, [target])
        chosen = dict.fromkeys(find_columns(names, options.categorical), Kind.CATEGORY)
        chosen |= dict.fromkeys(find_columns(names, options.drop), Kind.DROPPED)
        if target in chosen:
            raise ValueError(f"The target {target!r} cannot be given to --drop or --categorical.")
        used = [name for name in names if chosen.get(name) is not Kind.DROPPED]
        require_few_inputs(len(used) - 1)
        _require_readable(table, used)

        values = interpreter.numbers(interpreter.column(target)).dropna()
        if values.empty:
            raise ValueError(f"The target column {target!r} has no values.")
        refuse_sum(values)
        features = interpreter.features({name: chosen.get(name) for name in names if name != target}, values.index)
        if features.empty:
            raise ValueError(f"There is no column to predict {target!r} from. Left out: {interpreter.left_out}.")
        refuse_subtotals(table.drop(columns=[target, *features.select_dtypes(float)]), values)
        refuse_missing_codes(values.to_frame(), features, options.not_missing)

    rows = int((~table.isin([""])).any(axis=1).sum())
    account = interpreter.left_out, interpreter.units, interpreter.notes
    return TrainingTable(features, values, rows, rows - len(values), *account)


def read_prediction_table(
    path: Path, numeric: Mapping[str, str], categorical: Sequence[str], options: ReadOptions
) -> tuple[pd.DataFrame, list[str]]:
    """One row for each row of the file, and notes. `numeric` gives each numeric column's unit in training."""
    wanted = [*numeric, *categorical]
    with _open(path, wanted, options) as interpreter:
        table = interpreter.table
        spelling = dict(zip(wanted, find_columns(list(table.columns), wanted), strict=True))
        _require_readable(table, list(spelling.values()))
        numbers = {name: interpreter.numbers_in(spelling[name], unit) for name, unit in numeric.items()}
        labels = {name: as_labels(table.loc[:, spelling[name]], options.missing) for name in categorical}
    return pd.DataFrame(numbers | labels, table.index), interpreter.notes


@contextmanager
def _open(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Interpreter]:
    """The table whose header names the `wanted` columns. Every complaint about it starts with its path."""
    notes, separator = [], None
    try:
        match path.suffix.lower():
            case ".parquet" | ".pq":
                table = _read_parquet(path)
            case ".xlsx" | ".xlsm":
                table = under_header(read_workbook(path, wanted, options, notes), options.names, notes)
            case ".xls" | ".xlsb" | ".ods" | ".numbers" | ".json" | ".gz" | ".zip":
                raise ValueError("This format is not supported. Save the table as CSV, TSV, .xlsx or .parquet.")
            case _:
                grid, separator = read_delimited(path, wanted, options, notes)
                table = under_header(grid, options.names, notes)
        find_columns(list(table.columns), wanted)
        if table.empty:
            raise ValueError("There are no rows below the header.")
        refuse_totals(table)
        # Semicolons come from places where 1.040 may well be a thousand and forty.
        mark = None if separator == ";" else "."
        yield Interpreter(table, options.missing, options.decimal, mark, MOST_CATEGORIES, notes)
    except ValueError as error:
        raise ValueError(" ".join([f"{path}: {error}", *notes])) from error


def _read_parquet(path: Path) -> pd.DataFrame:
    path.stat()  # Python's own error says that the file is not there.
    try:
        source = pyarrow.dataset.dataset(path)
        require_few_cells(source.count_rows(), len(source.schema))
        table = pd.read_parquet(path, dtype_backend="numpy_nullable")  # A gap must not round long integers.
    except Exception as error:  # Damage surfaces as any error of Arrow or pandas.
        raise ValueError(f"Cannot read the file as Parquet ({' '.join(str(error).split())}).") from error
    table = table.reset_index([name for name in table.index.names if name and name not in table.columns])
    # Parquet keeps categories of text, but of other values only pandas' word that they were categories.
    for column in (source.schema.pandas_metadata or {}).get("columns", []):
        if column["pandas_type"] == "categorical" and column["name"] in table:
            table = table.astype({column["name"]: "category"})
    table.columns = [tidy(str(name)) for name in table.columns]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="Row"))


def _require_readable(table: pd.DataFrame, names: list[str]) -> None:
    for name in names:
        cells = table.loc[:, name]
        if cells.ndim > 1:
            first, second, *_ = (at for at, other in enumerate(table.columns, 1) if other == name)
            raise ValueError(f"Columns {first} and {second} are both named {name!r}. Rename one, or --drop both.")
        if cells.dtype == object and (is_formula := cells.map(lambda cell: cell is UNCOMPUTED)).any():
            problem = "is a formula with no stored value. Open the workbook in a spreadsheet program and save it."
            raise cell_error(cells, is_formula.idxmax(), problem)
