"""What a column means: a measurement, a category, or nothing that a model should learn from."""

import re
from enum import StrEnum

import numpy as np
import pandas as pd

from dkjax.files.cells import Column
from dkjax.files.numerals import Numerals


class Kind(StrEnum):
    NUMBER = "number"
    CATEGORY = "category"
    IDENTIFIER = "identifier"
    DATE = "date"
    FREE_TEXT = "free text"
    EMPTY = "empty"
    DROPPED = "dropped"


_FEW_CATEGORIES = 10
_MOST_CATEGORIES = 1000
_SHORTEST_RUN = 5  # Fewer values than this can be distinct, or consecutive, by chance.
_SENTENCE_WORDS = 5
_SERIAL_DATES_FROM = 20_000  # Spreadsheets count days from 1900; yyyymmdd and Unix times are larger still.

_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|\.\.\.1")
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid)$|^index$|^(row|sample|serial|case|record)[\W_]*(number|no|nr)\.?$)|[a-z]I[dD]$"
)
_DATE_NAME = re.compile(r"(?i)(^|[\W_])(date|datetime|timestamp)($|[\W_])")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|[-+]\d\d:?\d\d)?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}",
    r"(?:19|20)\d\d-(?:0\d|1[0-2])",
    rf"(?:\d\d?\.?[- ])?{_MONTH}[- ](?:\d\d?,? )?(?:\d\d){{1,2}}",
)
_DATE = rf"(?i:(?:{'|'.join(_DAYS)})(?:,?[t ]{_TIME})?|{_TIME})"

# A number with something attached: $5, <0.1, (7.5), 12%, 3 kg.
_QUANTITY = r"[-+(<>~$€£¥ ]*[0-9][0-9., ]*(?: [^0-9]{1,12}|[-)%°$€£¥][^0-9]{0,2}|[a-zµ/]{1,4})?"
_ORDINAL = r"[0-9]+(?:st|nd|rd|th)\b.*"


def kind_of(numerals: Numerals) -> Kind:
    """A column that is mostly numbers is a NUMBER, so that a stray word in it is reported."""
    column, words = numerals.column, numerals.words
    numbers = len(numerals.text) - len(words) + column.stored.count()
    if _INDEX_NAME.fullmatch(column.name):
        return Kind.IDENTIFIER
    if not numbers and words.empty:
        return Kind.EMPTY
    if 2 * words.str.fullmatch(_DATE).sum() > numbers + len(words):
        return Kind.DATE
    if _IDENTIFIER_NAME.search(column.name) and not _has_fractions(column):
        return Kind.IDENTIFIER if _is_varied(to_labels(column).dropna(), share=0.2) else Kind.CATEGORY
    if words.empty or _is_mostly_numbers(numerals):
        return Kind.NUMBER
    return _kind_of_text(column.text)


def kind_of_numbers(numbers: pd.Series, name: str) -> Kind:
    """Tell measurements from the row counters and dates that are also written as numbers."""
    values = numbers.dropna().to_numpy()
    if not len(values):
        return Kind.EMPTY
    if len(values) >= _SHORTEST_RUN and values[0] in (0, 1) and (np.diff(values) == 1).all():
        return Kind.IDENTIFIER
    if _DATE_NAME.search(name) and values.min() >= _SERIAL_DATES_FROM:
        return Kind.DATE
    return Kind.NUMBER


def to_labels(column: Column) -> pd.Series:
    """The column as str or NaN, spelled alike whichever program saved it: 3.0 is 3, and TRUE is True."""
    labels = pd.concat([column.text, column.stored.dropna().astype(column.text.dtype)])
    labels = labels.str.replace(r"^(-?[0-9]+)[.,]00?$", r"\1", regex=True)
    labels = labels.mask(labels.str.lower().isin(["true", "false"]), labels.str.capitalize())
    return labels.astype(object).reindex(column.stored.index, fill_value=np.nan)


def _has_fractions(column: Column) -> bool:
    return bool((column.stored % 1 > 0).any() or column.text.str.fullmatch(r"-?\d*[.,]0*[1-9]\d*").any())


def _is_mostly_numbers(numerals: Numerals) -> bool:
    """By cells or by distinct values: one word for "not measured" may outnumber the measurements."""
    words = numerals.words
    words = words.loc[~words.str.fullmatch(_QUANTITY) | words.str.fullmatch(_ORDINAL)]
    cells, stored = numerals.text, numerals.column.stored
    return bool(
        2 * len(words) <= len(cells) + stored.count() or 2 * words.nunique() <= cells.nunique() + stored.nunique()
    )


def _is_varied(labels: pd.Series, share: float) -> bool:
    distinct = labels.nunique()
    is_many = distinct > max(_FEW_CATEGORIES, min(share * len(labels), _MOST_CATEGORIES))
    return is_many or distinct == len(labels) >= _SHORTEST_RUN


def _kind_of_text(text: pd.Series) -> Kind:
    counts = text.value_counts()
    words = counts.index.str.count(" ").to_numpy(float).mean() + 1
    if _is_varied(text, share=0.5):
        return Kind.FREE_TEXT if words >= 2 else Kind.IDENTIFIER
    # Remarks repeat too, but unlike the answers on a form, some appear only once.
    return Kind.FREE_TEXT if words >= _SENTENCE_WORDS and counts.min() == 1 else Kind.CATEGORY
