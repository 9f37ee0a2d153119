"""Reading the cells of an Excel workbook."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element
from zipfile import ZipFile

import openpyxl
import pandas as pd
from openpyxl.utils.escape import unescape

# openpyxl's public readers fill in every empty cell, and do not tell a formula with no value from an empty cell.
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from dkjax.files.headers import ROWS_SEARCHED, find_header
from dkjax.files.options import ReadOptions
from dkjax.regression.cells import fold
from dkjax.regression.encoding import require_few_cells

UNCOMPUTED = "=..."  # stands for a formula whose value the workbook does not hold


class _Sheet(NamedTuple):
    cells: pd.DataFrame
    """Only the rows and columns in which something is written."""
    hidden_rows: list[int]


class _Parser(WorkSheetParser):
    placeholders: tuple[int | None, ...]
    """What the workbook stores with a formula that nobody has computed."""

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell = super().parse_cell(element)
        is_blank = cell["value"] in self.placeholders and cell["data_type"] != "str"
        if is_blank and element.find(FORMULA_TAG) is not None:
            cell["value"] = UNCOMPUTED
        elif isinstance(cell["value"], str):
            cell["value"] = unescape(cell["value"])  # Excel writes a carriage return as _x000D_.
        return cell


def read_workbook(path: Path, wanted: Sequence[str], options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    """The cells from the header down, indexed by row number, of the sheet that names the `wanted` columns."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and extensions
        try:
            book = openpyxl.load_workbook(file, read_only=True)
            # A script that stores 0 with each formula also asks for all of them to be computed on opening.
            placeholders = (None, 0) if b'fullCalcOnLoad="1"' in ZipFile(file).read("xl/workbook.xml") else (None,)
            every = {sheet.title: _read_sheet(book, sheet, placeholders) for sheet in book.worksheets}
        except Exception as error:  # Damage surfaces as any error of zipfile, zlib, the XML parser or openpyxl.
            raise ValueError(f"Cannot read the file as an Excel workbook ({error}).") from error
    sheets = {name: sheet for name, sheet in every.items() if not sheet.cells.empty}
    headers = {
        name: find_header(sheet.cells.head(ROWS_SEARCHED).map(str).T.to_dict("list"), wanted)
        for name, sheet in sheets.items()
        if options.sheet is None or fold(name) == fold(options.sheet)
    }
    if not headers:
        raise ValueError(f"--sheet must be one of {list(sheets)}." if sheets else "The workbook is empty.")
    best = [name for name, header in headers.items() if header.matches == max(headers.values()).matches]
    if len(best) > 1:
        raise ValueError(f"The table could be on any of the sheets {best}. Choose one with --sheet.")
    cells, hidden_rows = sheets[best[0]]
    cells = cells.loc[0 if options.names else headers[best[0]].line :]
    if cells.ne("").any().sum() == 1:  # Here an empty row is how a missing value looks.
        cells = cells.reindex(range(cells.index[0], cells.index[-1] + 1), fill_value="")
    if hidden := cells.index.isin(hidden_rows).sum():
        notes.append(f"Used {hidden:,} hidden row{'s' * int(hidden > 1)} of the sheet {best[0]!r}.")
    return cells.rename_axis("Row")


def _read_sheet(book: Any, sheet: Any, placeholders: tuple[int | None, ...]) -> _Sheet:
    rows, styles = {}, (book.epoch, book._date_formats, book._timedelta_formats)
    with sheet._get_source() as source:
        parser = _Parser(source, sheet._shared_strings, True, *styles)
        parser.placeholders = placeholders
        for row, cells in parser.parse():
            written = [cell for cell in cells if cell["value"] is not None and str(cell["value"]).strip()]
            if written:
                rows[row] = {cell["column"] - 1: cell["value"] for cell in written}
    columns = sorted(set().union(*rows.values()))
    require_few_cells(len(rows), len(columns))
    values = [[cells.get(column, "") for column in columns] for cells in rows.values()]
    table = pd.DataFrame(values, list(rows), columns, dtype=object).sort_index()
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        left, top, right, bottom = merged.bounds
        table.loc[top:bottom, left - 1 : right - 1] = rows.get(top, {}).get(left - 1, "")
    hidden = [int(row) for row, form in parser.row_dimensions.items() if form.get("hidden") in ("1", "true")]
    return _Sheet(table, hidden)
