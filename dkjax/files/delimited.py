"""Splitting a text file into cells."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer
import pandas as pd
import pyarrow as pa

from dkjax.files.headers import ROWS_SEARCHED, filled_width, find_header
from dkjax.files.options import ReadOptions
from dkjax.regression.encoding import require_few_cells

TEXT = "string[pyarrow]"
MAX_BYTES = 2 * 10**9

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ALIGNED = " "
# In order of preference: a comma may be a decimal mark, and a space may be part of any name.
_SEPARATORS = ("\t", ";", ",", "|", _ALIGNED)


def read_delimited(path: Path, wanted: Sequence[str], options: ReadOptions) -> tuple[pd.DataFrame, str]:
    """The cells from the header down, as text indexed by line number, and their separator."""
    lines = _decode(path, options.encoding).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if not any(map(str.strip, lines)):
        raise ValueError("The file is empty.")
    heads = {separator: _split(lines[:ROWS_SEARCHED], separator) for separator in _SEPARATORS}
    if options.names:
        separator, start, width = _layout_without_header(heads, len(options.names))
    else:
        separator, start, width = _layout_with_header(heads, wanted)
    if separator == _ALIGNED:
        lines = [" ".join(line.split()) for line in lines]
    while not lines[-1].strip():
        lines.pop()

    require_few_cells(len(lines) - start, width)
    widest = max(len(row) for line, row in heads[separator].items() if line >= start)
    cells = _parse(lines, separator, start, max(widest, width))
    if width == 1:  # Here a blank line is how a missing value looks.
        return cells, separator
    blank = []
    # pandas pads a short row, which would hide a lost cell and shift the ones after it.
    for line in cells.loc[cells[width - 1] == ""].index:
        row = next(csv.reader(_from(lines, line), delimiter=separator, skipinitialspace=True))
        if len(row) < width and filled_width(row):
            raise ValueError(
                f"Line {line} has {len(row)} of the table's {width} cells: {lines[line - 1][:60]!r}. "
                "Write out its empty cells, or delete the line."
            )
        if len(row) < width:
            blank.append(line)
    return cells.drop(index=blank), separator


def _decode(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"The file is past the limit of {MAX_BYTES / 1e9:g} GB. Split it, or use a sample of its rows."
        )
    data = path.read_bytes()
    try:
        text = str(data, encoding or _encoding_of(data)).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"Cannot read the text ({error}). Name its encoding with --encoding.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"Line {line} holds a NUL byte. Save the table as CSV, TSV, .xlsx or .parquet, "
            "or name its encoding with --encoding."
        )
    return text


def _encoding_of(data: bytes) -> str:
    # The library's own ranking takes a short UTF-8 table with a few symbols in it for Windows-1252.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def _from(lines: list[str], line: int) -> Iterator[str]:
    return (lines[position] for position in range(line - 1, len(lines)))


def _split(lines: list[str], separator: str) -> dict[int, list[str]]:
    """Rows by the number of the line on which they start."""
    if separator == _ALIGNED:
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start = {}, 1
    for row in reader:
        rows[start], start = row, reader.line_num + 1
    return rows


def _layout_with_header(heads: dict[str, dict[int, list[str]]], wanted: Sequence[str]) -> tuple[str, int, int]:
    """The separator that best reveals the wanted names, and the header's line and width."""
    headers = {separator: find_header(list(rows.values()), wanted) for separator, rows in heads.items()}
    aligned = headers.pop(_ALIGNED)
    separator = max(headers, key=lambda separator: headers[separator].rank)
    header = headers[separator]
    # Spaces also split titles and names such as "sale price", so the rows below have to agree.
    below = [len(row) for row in list(heads[_ALIGNED].values())[aligned.row + 1 :] if row]
    if aligned.matches > header.matches and 2 * below.count(aligned.width) > len(below):
        separator, header = _ALIGNED, aligned
    return separator, list(heads[separator])[header.row], max(header.width, 1)


def _layout_without_header(heads: dict[str, dict[int, list[str]]], width: int) -> tuple[str, int, int]:
    """The separator that gives the most rows one cell for each name, and the first line and width."""
    fitting = {
        separator: sum(width in (len(row), filled_width(row)) for row in rows.values())
        for separator, rows in heads.items()
    }
    separator = max(fitting, key=fitting.__getitem__)
    if not fitting[separator]:
        raise ValueError(f"--names gives {width} names, but the file's rows do not have {width} cells.")
    return separator, 1, width


def _parse(lines: list[str], separator: str, start: int, width: int) -> pd.DataFrame:
    # Titles are blanked rather than cut, so that pandas' messages count lines as the file does.
    text = "\n" * (start - 1) + "\n".join(lines[start - 1 :])
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            names=range(width),
            skiprows=start - 1,
            dtype=pd.ArrowDtype(pa.large_string()),  # Many times faster than through Python strings.
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).astype(TEXT)
    except pd.errors.ParserError as error:
        detail = str(error).split("C error: ")[-1].strip()
        raise ValueError(f"{detail}. Look there for a stray quote or an unquoted {separator!r}.") from error
    cells.index += start
    if cells.index[-1] < len(lines):  # Some quoted cells span lines.
        breaks = cells.apply(lambda column: column.str.count("\n")).sum(axis=1)
        cells.index += (breaks.cumsum() - breaks).to_numpy(int)
    return cells
