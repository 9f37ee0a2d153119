"""Finding the header among a file's first rows, and a column by its name."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dkjax.regression.cells import MISSING, fold, tidy
from dkjax.regression.columns import NO_NUMBER, QUANTITY

ROWS_SEARCHED = 100
RULE = "[-=_:+ \u2013\u2014]{2,}"  # a line drawn under a header
# A digit, but not that of a unit such as m2, CO2, per 100, 1/s or 10^3.
_NUMBER = r"(?i)(?<![a-z^0-9])(?<!per )(?!1/[a-z]|10[\^²³⁶⁹])[0-9]"


class Header(NamedTuple):
    """A candidate for the header. The likelier one compares as greater."""

    matches: int
    """How many of the wanted names it holds."""
    heads_table: bool
    """Whether it has several cells, and most rows below have as many. A title does not."""
    earliness: int

    @property
    def line(self) -> int:
        return -self.earliness


def filled_width(row: Sequence[str]) -> int:
    """The position of the last cell that holds anything."""
    return next((position for position in range(len(row), 0, -1) if row[position - 1].strip()), 0)


def find_header(rows: Mapping[int, Sequence[str]], wanted: Sequence[str]) -> Header:
    """The likeliest among `rows`, which are keyed by their line."""
    keys, candidates = set(map(fold, wanted)), []
    widths = {line: filled_width(row) for line, row in rows.items()}
    for line, row in rows.items():
        words = {fold(cell) for cell in row if cell.strip("-+.,0123456789 ") or cell.strip() in keys}
        below = [other for other in rows if other > line and widths[other]]
        fitting = sum(widths[other] <= widths[line] <= len(rows[other]) for other in below)
        matches, heads_table = len(keys & words), widths[line] > 1 and 2 * fitting > len(below)
        # A row that names groups of columns has fewer words than the one that names each.
        candidates.append((matches, heads_table, len(words) if matches else 0, -line))
    matches, heads_table, _, earliness = max(candidates)
    return Header(matches, heads_table, earliness)


def under_header(grid: pd.DataFrame, names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """Name the columns after `names` or the first row, and cut the empty margins around the table."""
    if len(names) > grid.shape[1]:
        raise ValueError(f"--names gives {len(names)} names, but the table has {grid.shape[1]} columns.")
    if not names:
        names, grid = [str(cell) for cell in grid.iloc[0]], grid.iloc[1:]
        while len(grid) > 1 and _is_subheading(grid.head(20)):
            notes.append(f"Skipped {str(grid.index.name).lower()} {grid.index[0]}, a row of units or dashes.")
            grid = grid.iloc[1:]
    names = [tidy(name) for name in names] + [""] * (grid.shape[1] - len(names))
    is_written = grid.ne("").to_numpy()
    kept = [position for position, name in enumerate(names) if name or is_written[:, position].any()]
    for position in kept:
        if not names[position] and any(names[:position]):
            row = is_written[:, position].argmax()
            raise ValueError(
                f"{grid.index.name} {grid.index[row]}, column {grid.columns[position] + 1}: "
                f"{str(grid.iat[row, position])[:60]!r} has no name above it. "
                "Name the column, or put quotes around cells that contain the separator."
            )
    if len(kept) > 1:
        grid = grid.iloc[: np.flatnonzero(is_written.any(axis=1)).max(initial=-1) + 1]
    # pandas gives a saved index this name too.
    return grid.iloc[:, kept].set_axis([names[position] or f"Unnamed: {position}" for position in kept], axis=1)


def _is_subheading(rows: pd.DataFrame) -> bool:
    """Whether the first row is a rule of dashes, or has a word above numbers and nothing that looks like data."""
    columns = [[tidy(str(cell)) for cell in column] for column in rows.to_numpy().T]
    first = [column[0] for column in columns]
    if re.fullmatch(RULE, "".join(first)) and first != ["--"]:
        return True
    words = [column for column in columns if column[0].lower() not in MISSING and column[0] not in NO_NUMBER]
    is_data = any(re.search(_NUMBER, top) or top in below for top, *below in words)
    numbers_below = [sum(bool(re.fullmatch(QUANTITY, cell)) for cell in below) for _, *below in words]
    return not is_data and 2 * max(numbers_below, default=0) > len(rows) - 1


def find_columns(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The header's spelling of each wanted name. Letter case only tells apart names such as T and t."""
    wanted, found = [tidy(name) for name in wanted], []
    for name in wanted:
        alike = {name}
        if name not in names:
            alike = {other for other in names if other.casefold() == name.casefold()} - set(wanted)
        if len(alike) > 1:
            raise ValueError(f"{name!r} could be any of the columns {sorted(alike)}. Match its letter case.")
        if not alike:
            listed = ", ".join(repr(name[:60]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
            raise ValueError(
                f"No column is named {name!r}; the header reads {listed}. "
                "If the file has no header, name its columns with --names a,b,c."
            )
        found += alike
    return found
