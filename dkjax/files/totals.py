"""Rows of totals, which are well formed but are not data."""

import numpy as np
import pandas as pd

from dkjax.regression.cells import cell_error

_TOTALS = ["total", "totals", "subtotal", "grand total", "sum"]
_TOTALS = [case(word) for word in _TOTALS for case in (str.lower, str.capitalize, str.title, str.upper)]
_FEWEST_VALUES = 5  # Among fewer, a sum can be chance.


def refuse_totals(table: pd.DataFrame) -> None:
    for position, cell in enumerate(table.iloc[-1]):
        if str(cell).strip(" :").lower() in _TOTALS and table.iloc[:, position].eq(cell).sum() == 1:
            raise cell_error(table.iloc[:, position], table.index[-1], "marks a row of totals. Delete that row.")


def refuse_subtotals(words: pd.DataFrame, target: pd.Series) -> None:
    """Elsewhere than in the last row, "Total" may be a category, unless its rows add up to the others."""
    for _, cells in words.loc[target.index].items():
        is_total = cells.isin(_TOTALS)
        if is_total.any() and np.isclose(target.loc[is_total].sum(), target.loc[~is_total].sum(), 1e-4, 0):
            raise cell_error(cells, is_total.idxmax(), "marks a row of totals. Delete such rows.")


def refuse_sum(target: pd.Series) -> None:
    """A row of totals need not say so, and as a training row it would outweigh all the others."""
    above, last = target.to_numpy()[:-1], target.iloc[-1]
    stands_out = np.count_nonzero(above) >= _FEWEST_VALUES and abs(last) / 2 > np.abs(above).max()
    if stands_out and np.isclose((above / last).sum(), 1, rtol=1e-6):
        raise cell_error(target, target.index[-1], "is the sum of the rows above. Delete that row.")
