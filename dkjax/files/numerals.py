"""Numbers as people write them: either decimal mark, with or without thousands separators."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from dkjax.files.cells import Column
from dkjax.files.options import ReadOptions

_OTHER_MARK = {".": ",", ",": "."}
_SEPARATORS = " '\u2019"
_MINUS = "\u2212"
_EITHER_WAY = rf"[-+{_MINUS}]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}"
# Missing among numbers, but possibly a category among words.
_NO_NUMBER = ["none", "None", "NONE", "missing", "Missing", ".", "-", "--", "\u2013", "\u2014"]


def _pattern(mark: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_SEPARATORS}][0-9]{{3}})+)"
    finite = rf"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return rf"[-+{_MINUS}]?(?:{finite}|(?i:inf|infinity))"


@dataclass(frozen=True)
class Numerals:
    """A column's text, and which of its cells are numbers under each decimal mark."""

    column: Column
    text: pd.Series
    _fits: dict[str, pd.Series] = field(default_factory=dict)

    @classmethod
    def of(cls, column: Column) -> "Numerals":
        return cls(column, column.text.loc[~column.text.isin(_NO_NUMBER)])

    def fits(self, mark: str) -> pd.Series:
        if mark not in self._fits:
            self._fits[mark] = self.text.str.fullmatch(_pattern(mark))
        return self._fits[mark]

    @cached_property
    def words(self) -> pd.Series:
        """The cells that are not numbers under either mark."""
        return self.text.iloc[:0] if self.marks else self.text.loc[~(self.fits(".") | self.fits(","))]

    @cached_property
    def marks(self) -> list[str]:
        """The decimal marks under which every cell is a number. The first cells mostly rule one out."""
        likely = [mark for mark in _OTHER_MARK if self.text.head(100).str.fullmatch(_pattern(mark)).all()]
        return [mark for mark in likely if self.fits(mark).all()]


def usual_mark(columns: Iterable[Numerals], separator: str | None) -> str | None:
    """The decimal mark that a file's columns agree on, if any."""
    shown = {column.marks[0] for column in columns if len(column.marks) == 1}
    if not shown:
        # Semicolons come from places where 1.040 may well be a thousand and forty.
        return None if separator == ";" else "."
    return shown.pop() if len(shown) == 1 else None


def to_numbers(numerals: Numerals, usual: str | None, options: ReadOptions, remedy: str = "") -> pd.Series:
    """The column as float64, NaN where missing. `remedy` adds to the advice about a stray word."""
    column, words = numerals.column, numerals.words
    if len(words):
        raise ValueError(
            f"{column.cell(words.index[0])} is not a number. Write a plain number there, "
            f"or pass --missing {words.iloc[0][:60]!r} if it means a missing value.{remedy}"
        )
    mark = options.decimal or _decimal_mark(numerals, usual)
    if not numerals.fits(mark).all():
        raise ValueError(
            f"{column.cell(numerals.fits(mark).idxmin())} is not a number with {mark!r} as the decimal mark. "
            "Write the whole column one way, and name its mark with --decimal."
        )
    numbers = column.stored.fillna(_parse(numerals.text, mark))
    if (is_infinite := numbers.abs() == np.inf).any():
        raise ValueError(f"{column.cell(is_infinite.idxmax())} is infinite. Correct it or leave it empty.")
    # A code such as -999 may be written -999.0, or stored as a number.
    codes = pd.Series([word.replace(",", ".") for word in options.missing], dtype=object)
    return numbers.mask(numbers.isin(codes.map(lambda code: pd.to_numeric(code, errors="coerce"))))


def _decimal_mark(numerals: Numerals, usual: str | None) -> str:
    if len(numerals.marks) < 2:
        return max(numerals.marks or _OTHER_MARK, key=lambda mark: numerals.fits(mark).sum())
    unclear = numerals.text.loc[numerals.text.str.fullmatch(_EITHER_WAY)]
    # Other columns can confirm a decimal mark, but are too weak a reason to multiply by a thousand.
    if usual:
        unclear = unclear.loc[~unclear.str.contains(usual, regex=False)]
    if len(unclear):
        mark = unclear.iloc[0][-4]
        raise ValueError(
            f"{numerals.column.cell(unclear.index[0])} is ambiguous. Pass --decimal {mark!r} if it has "
            f"three decimals, or --decimal {_OTHER_MARK[mark]!r} if it is in the thousands."
        )
    return usual or "."


def _parse(text: pd.Series, mark: str) -> pd.Series:
    if not text.str.fullmatch(r"[-+.0-9e]*" if mark == "." else r"[-+0-9e]*").all():
        text = text.str.replace(f"[{_OTHER_MARK[mark]}{_SEPARATORS}]", "", regex=True)
        text = text.str.replace(mark, ".").str.replace(_MINUS, "-")
    # Arrow rounds correctly; pandas' own parser can be off in the last digit.
    return text.astype("float64[pyarrow]").astype(float)
