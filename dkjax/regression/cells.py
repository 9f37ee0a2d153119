"""Which ways of writing a cell mean the same."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import pandas as pd

MISSING = {"", "?", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "nat", "null", r"\n"}
MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_ASCII_DIGITS = {0xFF10 + digit: str(digit) for digit in range(10)} | {0xFF0E: ".", 0xFF0D: "-", 0x2212: "-"}


def tidy(text: str) -> str:
    """Remove differences that are hard to see: spacing, the form of digits, how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_ASCII_DIGITS).split())


def fold(text: str) -> str:
    return tidy(text).casefold()


def as_text(cells: pd.Series, missing: Sequence[str]) -> pd.Series:
    """The cells that are not missing, as tidy text."""
    text = cells.dropna() if cells.dtype == "str" else cells.dropna().astype(object).map(str).astype(str)
    is_tidy = text.str.fullmatch("[!-~]*")  # Most cells of a large table, which are spared a Python call.
    text = text if is_tidy.all() else text.where(is_tidy, text.loc[~is_tidy].map(cache(tidy)))
    return text.loc[~text.str.lower().isin(MISSING | {tidy(word).lower() for word in missing})]


def as_labels(cells: pd.Series, missing: Sequence[str]) -> pd.Series:
    return as_text(cells, missing).map(cache(_label)).astype(str)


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
