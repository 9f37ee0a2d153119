"""Rows and numbers that are well formed, but are not data: totals, and codes for a missing value."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dkjax.regression.cells import cell_error

_TOTAL = r"(?i:(?:grand )?totals?|sum):?"
_NINES = r"-?99+(\.9+)?"
_FEWEST_VALUES = 5  # Among fewer, a sum or an outlier can be chance.


def refuse_totals(table: pd.DataFrame) -> None:
    for position, cell in enumerate(table.iloc[-1]):
        if re.fullmatch(_TOTAL, str(cell).strip()) and table.iloc[:, position].eq(cell).sum() == 1:
            raise cell_error(table.iloc[:, position], table.index[-1], "marks a row of totals. Delete that row.")


def refuse_sum(target: pd.Series) -> None:
    """A row of totals need not say so, and as a training row it would outweigh all the others."""
    above, last = target.to_numpy()[:-1], target.iloc[-1]
    stands_out = np.count_nonzero(above) >= _FEWEST_VALUES and abs(last) / 2 > np.abs(above).max()
    if stands_out and np.isclose((above / last).sum(), 1, rtol=1e-6):
        raise cell_error(target, target.index[-1], "is the sum of the rows above. Delete that row.")


def refuse_missing_codes(target: pd.Series, features: pd.DataFrame, real: Sequence[float]) -> None:
    """Stop at a value such as -9999 that lies far from the rest of its column, unless it is known to be `real`."""
    suspects: dict[str, list[pd.Series]] = {}
    for column in [target, *(column for _, column in features.items())]:
        distinct = np.unique(column.dropna()).tolist()
        for value, rest in [(distinct[0], distinct[1:]), (distinct[-1], distinct[:-1])]:
            code = repr(value).removesuffix(".0") if value.is_integer() else f"{value:.7g}"  # float32 adds digits
            if len(rest) > 1 and float(code) not in real and _stands_apart(code, rest):
                suspects.setdefault(code, []).append(
                    pd.Series(code, column.index[column == value], name=column.name)
                )
    for code, (first, *others) in suspects.items():
        # One high cell among the features, or one low cell that is not all nines, is an ordinary outlier.
        is_telling = (len(first) > 1 or re.fullmatch(_NINES, code)) if code[0] == "-" else first.name == target.name
        if others or is_telling:
            counts = ", ".join(f"{len(cells):,} in {cells.name!r}" for cells in [first, *others[:9]])
            problem = f"lies far from the other values, like a code for a missing value (such cells: {counts})."
            option = f"Pass --missing {code} if it is one, or --not-missing {code} if it is a real value."
            raise cell_error(first, first.index[0], problem, option)


def _stands_apart(code: str, rest: list[float]) -> bool:
    value, low, high = float(code), rest[0], rest[-1]
    if not re.fullmatch(_NINES, code):
        return value < 0 and value.is_integer() and len(rest) >= _FEWEST_VALUES and low - value > high - low
    # Prices can spread far wider than their gap to -9999, but they are never negative.
    return (low - value > high - low or low >= 0) if value < 0 else value - high > 5 * (high - low)
