"""A column, and numbers as people write them: with either decimal mark, with a unit, or as a duration."""

from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa

from dkjax.regression.cells import as_labels, as_text, map_distinct

NO_NUMBER = ["none", "None", "NONE", "missing", "Missing", ".", "-", "--", "\u2013", "\u2014"]  # or else categories
_NO_TEXT = pd.Series([], dtype=str)
_CURRENCY = "[A-Z]{0,2}[$€£¥₹₩₽₺₪₱₦฿]|USD|EUR|GBP|CHF|CAD|AUD|JPY|INR|Rs[.]?|kr[.]?"
_UNIT = "[^-+0-9 .,:()<>=][^0-9]{0,11}[23]?"
# The groups are a sign, a currency, the digits and a unit, as in -$1,200 or 3.5 kg.
QUANTITY = f"([-+]?)({_CURRENCY}|) ?([-+]?[0-9., '\u2019]*[0-9][.]?(?:[eE][-+]?[0-9]+)?) ?({_UNIT}|)"
_OTHER_MINUS = rf"^\((.*)\)$|^({_CURRENCY}) ?\((.*)\)$|^(.*[0-9])-$|^{chr(0x2013)}(.*)$"  # (5), $ (5), 5-, a dash
_DURATION = r"(?:-?[0-9]+ days?,? \+?)?(?:[0-9]+:)?[0-9]+:[0-5][0-9](?:[.,][0-9]+)?"


class Column:
    """A column's cells, less the missing ones, sorted into numbers and words.

    Attributes:
        numbers: each number's value under the decimal marks "." and ",", or NaN if it makes no sense under one.
        units: the unit of each number that has one.
        words: the other cells.
    """

    def __init__(self, cells: pd.Series, missing: Sequence[str]) -> None:
        self.cells, self.missing = cells, missing
        others = cells.dropna()
        self.numbers = _read(others) if cells.dtype == "str" else _stored(others)
        self.units = self.words = _NO_TEXT
        if len(self.numbers) < len(others):
            text = as_text(others.drop(self.numbers.index), missing)
            digits, units = _split_off_units(text)
            more = _read(digits)
            self.numbers, self.units = pd.concat([self.numbers, more]), units.loc[units.index.isin(more.index)]
            self.words = text.loc[~text.isin(NO_NUMBER)].drop(more.index)

    @cached_property
    def labels(self) -> pd.Series:
        return as_labels(self.cells, self.missing)

    @property
    def marks(self) -> list[str]:
        """The decimal marks under which all the numbers make sense."""
        return [mark for mark in ".," if not self.numbers[mark].hasnans]


def _stored(cells: pd.Series) -> pd.DataFrame:
    """The cells that hold a number rather than text, to which the decimal mark makes no difference."""
    if cells.dtype.kind not in "iuf":
        cells = cells.astype(object)
        cells = cells.loc[[isinstance(cell, Real | Decimal) and not isinstance(cell, bool) for cell in cells]]
    return pd.DataFrame({".": cells, ",": cells}, dtype=float)


def _read(text: pd.Series) -> pd.DataFrame:
    """The cells that are plain numbers under either mark."""
    readings = {}
    for mark, grouping in [(".", "[, '\u2019]"), (",", "[. '\u2019]")]:
        lakhs = "(?:,[0-9]{2})*" if mark == "." else ""  # 1,00,000 in India
        whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}{lakhs}(?:{grouping}[0-9]{{3}})+)"
        finite = f"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
        digits = text.where(text.str.fullmatch(f"[-+]?(?:{finite}|(?i:inf|infinity))"))
        if digits.str.contains(f"{grouping}|,").any():
            digits = digits.str.replace(grouping, "", regex=True).str.replace(",", ".")
        readings[mark] = np.asarray(pa.array(digits).cast(pa.float64()))  # pandas' parser can miss the last digit
    return pd.DataFrame(readings, text.index).loc[~np.isnan(np.fmax(*readings.values()))]


def _split_off_units(words: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The words without their units, and the units of those that had one."""
    words = words.str.replace(f"^(?:{_CURRENCY}) ?-$|^- ?(?:{_CURRENCY})$", "0", regex=True)  # an accountant's zero
    words = words.loc[words.str.contains("[0-9]")]
    words = words.str.replace(_OTHER_MINUS, r"\2-\1\3\4\5", regex=True)
    is_duration = words.str.fullmatch(_DURATION)
    words = words.mask(is_duration, map_distinct(words.loc[is_duration], _in_seconds))
    units = words.loc[words.str.fullmatch(QUANTITY)].str.replace(f"^{QUANTITY}$", r"\2\4", regex=True)
    singular = units.loc[units != ""].str.replace("^([a-z]{3,}|lb|hr|yr)s$", r"\1", regex=True)
    return words.str.replace(f"^{QUANTITY}$", r"\1\3", regex=True), singular


def _in_seconds(duration: str) -> str:
    """Written with an exponent, so that it reads the same under either decimal mark."""
    days, *_, clock = duration.split() if " " in duration else ["0", duration]
    parts = reversed(clock.replace(",", ".").split(":"))
    seconds = 86_400 * float(days) + sum(float(part) * 60**place for place, part in enumerate(parts))
    return f"{seconds * 1e9:.0f}e-9 s"
