"""Numbers such as -9999 that stand for a missing value, and would ruin a fit that took them for measurements."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from dkjax.regression.cells import cell_error

_NINES = r"-?(99(\.9+)?|999+(\.[0-9]+)?)"
_FEWEST_VALUES = 5  # Among fewer, an outlier can be chance.


def refuse_missing_codes(targets: pd.DataFrame, features: pd.DataFrame, real: Sequence[float]) -> None:
    """Stop at a value that lies far from the rest of its column like a code, unless it is known to be `real`."""
    suspects: dict[str, list[pd.Series]] = {}
    in_targets = set()
    for position, (name, column) in enumerate([*targets.items(), *features.select_dtypes("number").items()]):
        values = column.to_numpy(float, na_value=np.nan)
        distinct = np.unique(values[~np.isnan(values)])
        for ordered in (distinct, distinct[::-1]) if len(distinct) > 2 else ():
            value = float(ordered[0])
            code = repr(value).removesuffix(".0") if value.is_integer() else f"{value:.7g}"  # float32 adds digits
            if float(code) not in real and _stands_apart(code, ordered):
                suspects.setdefault(code, []).append(pd.Series(code, column.index[values == value], name=name))
                if position < targets.shape[1] and _spreads_away(ordered) > 5:
                    in_targets.add(code)
    for code, (first, *others) in suspects.items():
        # A single cell is an ordinary outlier, unless it is one like -999, or a target that is very far out.
        if others or len(first) > 1 or code in in_targets or re.fullmatch(f"-{_NINES}", code):
            counts = ", ".join(f"{len(cells):,} in {cells.name!r}" for cells in [first, *others[:9]])
            problem = f"lies far from the other values, like a code for a missing value (such cells: {counts})."
            if first.index.name is None:  # not from a file
                problem += f" Replace it with NaN if it is one, or pass not_missing=[{code}] to fit if it is real."
            option = f"Pass --missing {code} if it is one, or --not-missing {code} if it is a real value."
            raise cell_error(first, first.index[0], problem, option)


def _stands_apart(code: str, ordered: Float[np.ndarray, " values"]) -> bool:
    """`ordered` holds the column's distinct values, from the suspect to the farthest from it."""
    is_low = ordered[0] < min(ordered[1], 0)
    if not re.fullmatch(_NINES, code):
        farthest = 1 if is_low and ordered[0].is_integer() else 100
        return len(ordered) > _FEWEST_VALUES and _spreads_away(ordered) > farthest
    if is_low and ordered[1] >= 0:  # Prices can spread far wider than their gap to -9999, but are never negative.
        return True
    # Codes come in sets, such as -9999 and -8888, so look past the two nearest values too.
    starts = [0, *(start for start in (1, 2) if len(ordered) - start > _FEWEST_VALUES)]
    return max(_spreads_away(ordered[start:]) for start in starts) > (1 if is_low else 5)


def _spreads_away(ordered: Float[np.ndarray, " values"]) -> float:
    """The gap between the first value and the others, as a multiple of the others' range."""
    first, nearest, farthest = ordered[[0, 1, -1]].tolist()
    return (nearest - first) / (farthest - nearest)
