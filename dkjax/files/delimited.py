"""Splitting a text file into cells."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import pandas as pd
import pyarrow as pa
from bs4 import UnicodeDammit

from dkjax.files.headers import ROWS_SEARCHED, RULE, filled_width, find_header
from dkjax.files.options import ReadOptions
from dkjax.regression.cells import MISSING, fold, tidy
from dkjax.regression.columns import NO_NUMBER, QUANTITY
from dkjax.regression.encoding import require_few_cells, require_few_inputs

MAX_BYTES = 2 * 10**9
_SEPARATORS = "\t;,| "  # In order of preference: a comma may be a decimal mark, and a space part of any name.

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # The reader has a note of its own.


def read_delimited(
    path: Path, wanted: Sequence[str], options: ReadOptions, notes: list[str]
) -> tuple[pd.DataFrame, str]:
    """The cells from the header down, as text indexed by line number, and their separator."""
    lines = _decode(path, options.encoding, notes).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise ValueError("The file is empty.")
    csv.field_size_limit(MAX_BYTES)
    heads = {separator: dict(_rows(lines[:ROWS_SEARCHED], separator)) for separator in _SEPARATORS}
    if options.names:  # They stand in for a header above the first line.
        heads = {separator: {0: list(options.names)} | rows for separator, rows in heads.items()}
    headers = {separator: find_header(rows, options.names or wanted) for separator, rows in heads.items()}
    if not headers[" "].heads_table:
        del headers[" "]
    separator = max(headers, key=headers.__getitem__)
    start = headers[separator].line
    width = max(filled_width(heads[separator][start]), 1)
    if options.names and width > 1 and not headers[separator].heads_table:
        raise ValueError(f"--names gives {width} names, but the file's rows do not have {width} cells.")
    require_few_inputs(width - len(wanted) - len(options.drop))
    require_few_cells(len(lines) - start, width)
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    widest = max(len(row) for line, row in heads[separator].items() if line >= start)
    cells = _parse(lines, separator, max(start, 1), width, max(widest, 1))
    if width == 1:  # Here a blank line is how a missing value looks.
        return cells, separator
    # pandas pads a short row, which would hide a lost cell and shift the ones after it.
    padded = ((line, next(_rows(lines, separator, line))[1]) for line in cells.loc[cells[width - 1] == ""].index)
    short = {line: row for line, row in padded if len(row) < width}
    for line, row in short.items():
        if re.fullmatch(RULE, tidy("".join(row))):
            notes.append(f"Skipped line {line}, a row of dashes.")
        elif filled_width(row):
            raise ValueError(
                f"Line {line} has {len(row)} of the table's {width} cells: {lines[line - 1][:60]!r}. "
                "Write out its empty cells, or delete the line."
            )
    return cells.drop(index=list(short)), separator


def _decode(path: Path, encoding: str | None, notes: list[str]) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"The file is past the limit of {MAX_BYTES / 1e9:g} GB. Split it, or take a sample.")
    if encoding:
        try:
            text = path.read_bytes().decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"Cannot read the text with this --encoding ({error}).") from error
    else:
        found = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
        text, assumed = found.unicode_markup or "", str(found.original_encoding)
        if text and (found.contains_replacement_characters or not assumed.startswith("utf")):
            notes.append(f"Read the text as {assumed}. If its letters look wrong, pass --encoding.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"Line {line} holds a NUL byte. Save the table as CSV, or pass its --encoding.")
    return text.lstrip("\ufeff")


def _rows(lines: list[str], separator: str, first: int = 1) -> Iterator[tuple[int, list[str]]]:
    """The rows from line `first` on, each with the line on which it starts."""
    rest = (lines[position] for position in range(first - 1, len(lines)))
    rest = (" ".join(line.split()) if separator == " " else line for line in rest)
    reader, start = csv.reader((line + "\n" for line in rest), delimiter=separator, skipinitialspace=True), first
    for row in reader:
        yield start, row
        start = first + reader.line_num


def _parse(lines: list[str], separator: str, start: int, width: int, widest: int) -> pd.DataFrame:
    # Titles are blanked rather than cut, so that pandas' messages count lines as the file does.
    text = "\n" * (start - 1) + "\n".join(lines[start - 1 :])
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            names=range(widest),
            skiprows=start - 1,
            dtype=pd.ArrowDtype(pa.large_string()),  # Many times faster than through Python strings.
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).astype(str)
    except pd.errors.ParserError as error:
        detail = str(error).split("C error: ")[-1].strip()
        raise ValueError(f"{detail}. Look there for a stray quote or an unquoted {separator!r}.") from error
    cells.index += start
    if cells.index[-1] < len(lines):  # Some quoted cells span lines.
        breaks = cells.apply(lambda column: column.str.count("\n")).sum(axis=1)
        cells.index += (breaks.cumsum() - breaks).to_numpy(int)
        _refuse_joined_rows(cells, cells.index[breaks.to_numpy() > 0], separator, width, lines[start - 1])
    return cells.rename_axis("Line")


def _refuse_joined_rows(cells: pd.DataFrame, spanning: pd.Index, separator: str, width: int, header: str) -> None:
    """Two stray quotes make one cell of the rows between them. Then most of its lines would fit the table."""
    is_numeric = [column.iloc[1:ROWS_SEARCHED].str.fullmatch(QUANTITY).mean() > 0.9 for _, column in cells.items()]

    def fits(row: list[str]) -> bool:
        words = [cell for cell in map(fold, compress(row, is_numeric)) if cell[:1].isalpha()]
        return filled_width(row) <= width <= len(row) and MISSING.union(NO_NUMBER).issuperset(words)

    for first, *row in cells.loc[spanning].itertuples():
        lines = separator.join(cell if "\n" in cell else cell.replace(separator, "") for cell in row).split("\n")
        fitting = [fits(line.split(separator)) for line in lines if line.strip()]
        has_tight_comma = any(re.search(r",\S", cell) for cell in row if "\n" in cell)
        is_prose = separator == "," and not has_tight_comma and ", " not in header  # a space follows its commas
        if 3 * sum(fitting) > 2 * len(fitting) and not is_prose:
            raise ValueError(
                f"Line {first} opens a quote that closes on line {first + len(lines) - 1}, which would make one "
                'row of those lines. Put each cell that holds a quote in quotes, and double its own: "5"" nail".'
            )
