"""Which ways of writing a cell mean the same."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import pandas as pd

MISSING = {"", "?", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "nat", "null", r"\n"}
MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_PLAIN = {0xFF10 + digit: str(digit) for digit in range(10)} | {0xFF0E: ".", 0xFF0D: "-", 0x2212: "-"}
_PLAIN |= dict.fromkeys(map(ord, "\u200b\u200e\u200f\u202a\u202c\ufeff"))  # invisible marks in pasted text


def tidy(text: str) -> str:
    """Remove differences that are hard to see: spacing, the form of digits, how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN).split())


def fold(text: str) -> str:
    return tidy(text).casefold()


def as_text(cells: pd.Series, missing: Sequence[str]) -> pd.Series:
    """The cells that are not missing, as tidy text."""
    text = cells.dropna() if cells.dtype == "str" else cells.dropna().astype(object).map(str)
    spellings = MISSING | {fold(word) for word in missing}
    text = map_distinct(text, lambda cell: "" if fold(cell) in spellings else tidy(cell))
    return text.loc[text != ""]


def as_labels(cells: pd.Series, missing: Sequence[str]) -> pd.Series:
    return map_distinct(as_text(cells, missing), _label)


def map_distinct(text: pd.Series, function: Callable[[str], str]) -> pd.Series:
    places, distinct = pd.factorize(text)
    return pd.Series(pd.array([function(cell) for cell in distinct.tolist()], "str").take(places), text.index)


def _label(text: str) -> str:
    """A category's name, whichever program saved it: 3.0 is 3, and TRUE is True."""
    return text.capitalize() if text.lower() in ("true", "false") else re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", text)


def category_key(name: str) -> str:
    """What all spellings of one category share. A missing value is the empty category."""
    key = _label(fold(unicodedata.normalize("NFKC", name)))
    return "" if key in MISSING else {"True": "1", "False": "0"}.get(key, key.removesuffix(".") or key)


def cell_error(cells: pd.Series, row: object, problem: str, option: str = "") -> ValueError:
    """Only a file's rows have a named index, and only there does the advice about an `option` apply."""
    cell = f"{cells.index.name or 'Row'} {row}, column {cells.name!r}: {str(cells.loc[row])[:60]!r}"
    return ValueError(f"{cell} {problem} {option if cells.index.name else ''}".strip())
