"""Finding the header among a file's first rows, and a column by its name."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

ROWS_SEARCHED = 100


class Header(NamedTuple):
    """A candidate for the header; the likelier one has the greater `rank`."""

    row: int
    matches: int
    width: int

    @property
    def rank(self) -> tuple[int, int]:
        # A title may name a column too, but is narrower than the table.
        return self.matches, self.width


def tidy(text: str) -> str:
    """Remove differences that cannot be seen: spacing, and how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold(text: str) -> str:
    return tidy(text).casefold()


def filled_width(row: Sequence[str]) -> int:
    """The position of the last cell that holds anything."""
    return max((position for position, cell in enumerate(row, 1) if cell.strip()), default=0)


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> Header:
    """The first of the widest rows among those that name the most wanted columns."""
    keys = set(map(fold, wanted))
    candidates = (
        Header(position, len(keys.intersection(map(fold, row))), filled_width(row))
        for position, row in enumerate(rows)
    )
    return max(candidates, key=lambda header: header.rank, default=Header(0, 0, 0))


def find_columns(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The header's spelling of each wanted name. Letter case only tells apart names such as T and t."""
    wanted = [tidy(name) for name in wanted]
    found = []
    for name in wanted:
        alike = {other for other in names if fold(other) == fold(name) and other not in wanted}
        spellings = [name] if name in names else sorted(alike)
        if len(spellings) > 1:
            raise ValueError(f"{name!r} could be any of the columns {spellings}. Match its letter case.")
        if not spellings or spellings[0] in found:
            listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
            raise ValueError(
                f"No column is named {name!r}; the header reads {listed}. "
                "If the file has no header, name its columns with --names a,b,c."
            )
        found.append(spellings[0])
    return found
