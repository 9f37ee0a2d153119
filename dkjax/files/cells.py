"""A table file as named columns of cells, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow.dataset

from dkjax.files.delimited import TEXT, read_delimited
from dkjax.files.headers import ROWS_SEARCHED, find_header, fold, tidy
from dkjax.files.options import ReadOptions
from dkjax.regression.encoding import require_few_cells

_MISSING = {"", "?", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "nat", "null", r"\n"}
_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}


@dataclass(frozen=True)
class Column:
    """One column's cells, indexed by their line in the file."""

    name: str
    text: pd.Series
    """The cells that hold text, less the missing values."""
    stored: pd.Series
    """Every cell: its value where the file stores a number rather than text, otherwise NaN."""

    def cell(self, line: object) -> str:
        """The start of a message about one cell."""
        value = self.text.get(line, self.stored.get(line))
        return f"{str(self.stored.index.name).capitalize()} {line}, column {self.name!r}: {str(value)[:60]!r}"


@dataclass(frozen=True)
class Cells:
    """The rows below the header."""

    columns: list[Column]
    is_blank: pd.Series
    """For each row, whether nothing at all is written in it."""
    separator: str | None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def column(self, name: str) -> Column:
        positions = [position for position, other in enumerate(self.names, 1) if other == name]
        if len(positions) > 1:
            raise ValueError(
                f"Columns {positions[0]} and {positions[1]} are both named {name!r}. "
                f"Rename one, or leave both out with --drop {name!r}."
            )
        return self.columns[positions[0] - 1]


def read_cells(path: Path, wanted: Sequence[str], options: ReadOptions) -> Cells:
    """Read the table whose header names the `wanted` columns."""
    separator = None
    match path.suffix.lower():
        case ".parquet" | ".pq":
            grid = _read_parquet(path)
        case ".xlsx" | ".xlsm":
            grid = _under_header(_read_worksheet(path, wanted, options).rename_axis("row"), options.names)
            if grid.shape[1] > 1:  # An empty row is a worksheet's blank line.
                grid = grid.loc[~_is_empty(grid).all(axis="columns")]
        case ".xls" | ".xlsb" | ".ods" | ".numbers" | ".json" | ".gz" | ".zip":
            raise ValueError("This format is not supported. Save the table as CSV, TSV, .xlsx or .parquet.")
        case _:
            grid, separator = read_delimited(path, wanted, options)
            grid = _under_header(grid.rename_axis("line"), options.names)
    missing = _MISSING | _SPREADSHEET_ERRORS | set(map(fold, options.missing))
    columns = [_column(str(name), cells, missing) for name, cells in grid.items()]
    return Cells(columns, _is_empty(grid).all(axis="columns"), separator)


def _read_parquet(path: Path) -> pd.DataFrame:
    source = pyarrow.dataset.dataset(path)
    require_few_cells(source.count_rows(), len(source.schema))
    table = pd.read_parquet(path)
    table = table.reset_index([name for name in table.index.names if name and name not in table.columns])
    table.columns = [tidy(str(name)) for name in table.columns]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _read_worksheet(path: Path, wanted: Sequence[str], options: ReadOptions) -> pd.DataFrame:
    """The cells from the header down, indexed by row number."""
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (BadZipFile, KeyError, ParseError) as error:
        raise ValueError(f"The file is not a whole Excel workbook ({error}).") from error
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    headers = {
        name: find_header(sheet.head(ROWS_SEARCHED).map(str).to_numpy().tolist(), wanted)
        for name, sheet in filled.items()
        if options.sheet is None or fold(name) == fold(options.sheet)
    }
    if not filled:
        raise ValueError("The workbook is empty.")
    if not headers:
        raise ValueError(f"--sheet {options.sheet!r} is not among the sheets with data, {list(filled)}.")
    most = max(header.matches for header in headers.values())
    best = [name for name, header in headers.items() if header.matches == most]
    if len(best) > 1:
        raise ValueError(f"The table could be on any of the sheets {best}. Choose one with --sheet.")
    sheet = filled[best[0]]
    sheet.index += 1
    return sheet.iloc[0 if options.names else headers[best[0]].row :]


def _under_header(grid: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Name the columns, and cut the empty margins that spreadsheets leave around a table."""
    if len(names) > grid.shape[1]:
        raise ValueError(f"--names gives {len(names)} names, but the table has {grid.shape[1]} columns.")
    if not names:
        names, grid = [str(cell) for cell in grid.iloc[0]], grid.iloc[1:]
    names = [tidy(name) for name in names] + [""] * (grid.shape[1] - len(names))
    is_written = ~_is_empty(grid).to_numpy()
    kept: dict[int, str] = {}
    for position, name in enumerate(names):
        if not name and not is_written[:, position].any():
            continue
        if not name and any(names[:position]):
            row = is_written[:, position].argmax()
            raise ValueError(
                f"{str(grid.index.name).capitalize()} {grid.index[row]}, column {position + 1}: "
                f"{str(grid.iat[row, position])!r} has no name above it. "
                "Name the column, or put quotes around cells that contain the separator."
            )
        kept[position] = name or f"Unnamed: {position}"  # As pandas names a saved index.
    if len(kept) > 1:
        grid = grid.iloc[: np.flatnonzero(is_written.any(axis=1)).max(initial=-1) + 1]
    return grid.iloc[:, list(kept)].set_axis(list(kept.values()), axis="columns")


def _is_empty(grid: pd.DataFrame) -> pd.DataFrame:
    return grid.isin([""])


def _column(name: str, cells: pd.Series, missing: set[str]) -> Column:
    if cells.dtype.kind in "iuf":
        return Column(name, cells.iloc[:0].astype(TEXT), cells.astype(float))
    stored = pd.Series(np.nan, cells.index)
    if cells.dtype == object:  # A worksheet may mix stored numbers and text in one column.
        stored = cells.where(cells.map(type).isin([int, float, Decimal])).astype(float)
    text = cells.loc[stored.isna()].dropna().astype(TEXT)
    # Plain numbers are most of a large table, and need no tidying.
    words = text.loc[~text.str.fullmatch(r"[-+.,0-9e]+")]
    tidied = {word: tidy(word) for word in words.unique()}
    if any(word != neat for word, neat in tidied.items()):
        text.loc[words.index] = words.map(tidied)
    spellings = missing | {word for word in tidied.values() if word.casefold() in missing}
    return Column(name, text.loc[~text.isin(spellings)], stored)
