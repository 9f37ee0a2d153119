"""What a column means: a measurement, a category, or nothing that a model should learn from."""

import re
from enum import StrEnum

import numpy as np
import pandas as pd

from dkjax.regression.columns import Column


class Kind(StrEnum):
    NUMBER = "number"
    CATEGORY = "category"
    IDENTIFIER = "identifier"
    DATE = "date"
    FREE_TEXT = "free text"
    BINARY = "binary or nested"
    EMPTY = "empty"
    DROPPED = "dropped"


_FEW_CATEGORIES = 10
_SHORTEST_RUN = 5  # Fewer values than this can be distinct, or consecutive, by chance.
_SENTENCE_WORDS = 5
_SERIAL_DATES_FROM = 20_000  # Spreadsheets count days from 1900; yyyymmdd and Unix times are larger still.
_LONG_CODE = 1e15  # From about here on, float64 merges neighbouring whole numbers.

_INDEX_NAME = r"Unnamed: \d+(\.\d+)?|\.\.\.1"
_ID_NAME = r"(?i:(^|[\W_])(id|uuid)$|^index$|^(row|sample|serial|case|record)[\W_]*(number|no|nr)\.?$)|[a-z]I[dD]$"
_DATE_NAME = r"(?i)(^|[\W_])(date|datetime|timestamp)($|[\W_])"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|[-+]\d\d:?\d\d)?"
_DAY = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}|(?:19|20)\d\d-(?:0\d|1[0-2])"
_DATE = rf"(?i:(?:{_DAY}|(?:\d\d?\.?[- ])?{_MONTH}[- ](?:\d\d?,? )?(?:\d\d){{1,2}})(?:,?[t ]{_TIME})?|{_TIME})"
_BAND = r"[<>≤≥].*[0-9].*|.*[0-9] ?(?:\+|(?:-|–|to) ?.?[0-9]).*"  # <10, 10-20, 4+  # noqa: RUF001


def kind_of(column: Column, most_categories: float) -> Kind:
    """A column that is mostly numbers is a NUMBER, so that a stray word in it is reported."""
    cells, numbers, words = column.cells, column.numbers.loc[:, "."].dropna(), column.words
    if re.fullmatch(_INDEX_NAME, str(cells.name)):
        return Kind.IDENTIFIER
    if column.numbers.empty and words.empty:
        return Kind.EMPTY
    if isinstance(cells.loc[cells.first_valid_index()], bytes | list | dict | np.ndarray):
        return Kind.BINARY
    is_serial_date = re.search(_DATE_NAME, str(cells.name)) and numbers.min() >= _SERIAL_DATES_FROM
    if is_serial_date or 2 * words.str.fullmatch(_DATE).sum() > len(column.numbers) + len(words):
        return Kind.DATE
    is_code = re.search(_ID_NAME, str(cells.name)) or (cells.dtype.kind != "f" and are_long(numbers))
    if is_code and not column.labels.str.fullmatch(r"-?\d*[.,]\d+|[-0-9.,]+[eE][-+]?\d+").any():
        return Kind.IDENTIFIER if _is_varied(column.labels, 0.2, most_categories) else Kind.CATEGORY
    if _holds_measurements(column):
        return Kind.NUMBER
    counts = column.labels.value_counts()
    length = counts.index.str.count(" ").to_numpy(float).mean() + 1
    if _is_varied(column.labels, 0.5, most_categories):
        return Kind.FREE_TEXT if length >= 2 else Kind.IDENTIFIER
    # Remarks repeat too, but unlike the answers on a form, some appear only once.
    return Kind.FREE_TEXT if length >= _SENTENCE_WORDS and counts.min() == 1 else Kind.CATEGORY


def are_long(numbers: pd.Series) -> bool:
    """Whether most have 16 digits or more. A 64-bit hash may be negative, and now and then short."""
    return bool(2 * np.sum(np.abs(numbers.to_numpy(float, na_value=0)) >= _LONG_CODE) > numbers.count())


def counts_rows(numbers: pd.Series) -> bool:
    runs = (first + np.arange(numbers.count()) for first in (0, 1))
    return numbers.count() >= _SHORTEST_RUN and any(np.array_equal(numbers.dropna(), run) for run in runs)


def _holds_measurements(column: Column) -> bool:
    words, units = column.words, column.units
    if column.numbers.empty or (words.empty and units.nunique() <= 1):
        return words.empty
    labels = column.labels.loc[column.numbers.index.union(words.index)]
    plain = labels.drop(words.index).drop(units.index)
    if len(words) and words.str.fullmatch(_BAND).all():  # 1, 2, 3+ are categories; <0.1 beside 0.5 is a stray word.
        return plain.nunique() > 3 * _FEW_CATEGORIES or not plain.str.fullmatch("[0-9]+").all()
    if plain.empty and labels.nunique() <= min(_FEW_CATEGORIES, len(labels) / 2):  # 1 day, 1 week, 1 month
        return False
    # Addresses and ranks start with a number too, but what follows it is no unit.
    is_unit = units.isin(units.value_counts().index[:3]) & ~units.str.match(r"(?:st|nd|rd|th)\b")
    others = pd.concat([words, labels.loc[units.index[~is_unit]]])
    # By cells or by distinct values: one word for "not measured" may outnumber the measurements.
    return 2 * len(others) <= len(labels) or 2 * others.nunique() <= labels.nunique()


def _is_varied(labels: pd.Series, share: float, most: float) -> bool:
    distinct = labels.nunique()
    is_many = distinct > max(_FEW_CATEGORIES, min(share * len(labels), most))
    return is_many or distinct == len(labels) >= _SHORTEST_RUN
