"""Which rows of a table are copies of one another, and which are equal only because few values exist.

A copy of a held-out row among the training rows makes the error look small. But in a table of a few categories
new rows repeat old ones too, so there equal rows are separate observations, and holding them out together
would measure the error on categories that the model has never seen.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, UInt
from numpy.typing import ArrayLike

from dkjax.regression.encoding import Scaling
from dkjax.runtime.splitting import Families, find_families

FEW_VALUES = 32  # a numeric column with no more than this is a set of levels, such as doses
MANY_REPLICATES = 12
JITTER = 0.1  # targets that differ by less than this share of their standard deviation may be one measurement


class Dataset(NamedTuple):
    """The rows to fit, and how they are related."""

    table: pd.DataFrame
    y: Float[np.ndarray, "rows outputs"]
    copies: Families
    """Rows that record one observation, perhaps with a jittered target."""
    families: Families
    """Rows that stay on one side of every split: copies, and the rows of a group."""
    given_rows: int
    """Before a table that repeats as a whole was reduced."""

    @property
    def independent_rows(self) -> int:
        return len(self.families.sizes)


def find_repeats(
    table: pd.DataFrame, y: Float[np.ndarray, "rows outputs"], groups: ArrayLike | None = None
) -> Dataset:
    """Find the copies among the rows, and join them with the caller's `groups`."""
    rows = len(y)
    if groups is not None:
        if np.shape(groups) != (rows,):
            raise ValueError(f"groups needs one label for each of the {rows} rows, not {np.shape(groups)}")
        groups = pd.factorize(np.asarray(groups))[0]
    features = _hashes(table)
    copies, is_counter = find_families(features), np.array([_is_counter(column) for _, column in table.items()])
    if len(copies.sizes) < rows:
        kept = _in_lowest_terms(find_families(features, y, np.zeros(rows) if groups is None else groups))
        table, y, groups = table.iloc[kept], y[kept], None if groups is None else groups[kept]
        copies = _copies(table, y, find_families(features[kept]))
    elif is_counter.any() and not is_counter.all():  # Numbering the rows does not make a copy a new observation.
        others = table.loc[:, ~is_counter]
        copies = find_families(_copies(others, y, find_families(_hashes(others))).of_row, y)
    families = copies if groups is None else find_families(copies.of_row, groups=groups)
    return Dataset(table, y, copies, families, rows)


def _hashes(table: pd.DataFrame) -> UInt[np.ndarray, " rows"]:
    return pd.util.hash_pandas_object(table, index=False).to_numpy()  # pyright: ignore[reportAttributeAccessIssue]


def _is_counter(column: pd.Series) -> bool:
    """Whether a column numbers the rows, from any start and in any order."""
    if column.dtype.kind not in "iuf":
        return False
    values = column.to_numpy(float, na_value=np.nan)
    return bool(np.ptp(values) == len(values) - 1 and np.all(np.diff(np.sort(values)) == 1))


def _in_lowest_terms(equal: Families) -> Bool[np.ndarray, " rows"]:
    """Counts matter only in proportion, so a table that holds every row k times is reduced to the table itself."""
    earlier_copies = pd.Series(equal.of_row).groupby(equal.of_row).cumcount().to_numpy()
    return earlier_copies % np.gcd.reduce(equal.sizes) == 0


def _copies(table: pd.DataFrame, y: Float[np.ndarray, "rows outputs"], cells: Families) -> Families:
    """A cell is the rows with the same features. They are all copies, unless the features repeat by nature."""
    targets, count = find_families(y).of_row, len(cells.sizes)
    deterministic = len(find_families(cells.of_row, targets).sizes) == count
    if not deterministic:
        most_levels = max(count // 2, FEW_VALUES)
    elif count <= FEW_VALUES:  # no cell shows a second observation, so only a small grid passes for categories
        most_levels = count // 2
    else:
        most_levels = 0
    chance, replicated = _chance_of_a_known_cell(table, cells, most_levels), _replicated(y, cells)
    # Many replicated points that lie on no grid are a sample of points, and a new row will be at another one.
    if chance == 0 and replicated.sum() > FEW_VALUES and _chance_of_a_known_cell(table, cells, count) < 0.5:
        replicated[:] = False
    by_nature = replicated[cells.of_row] | (chance >= 0.5)
    # Even in such a cell, two measurements of a continuous target are equal only if one is a copy.
    coarse = deterministic | np.all([_coarse(column, cells) for column in y.T], axis=0)
    observations = np.where(coarse, len(y) + np.arange(len(y)), targets)
    return find_families(cells.of_row, np.where(by_nature, observations, -1))


def _chance_of_a_known_cell(table: pd.DataFrame, cells: Families, most_levels: int) -> float:
    """The chance that a row whose columns are drawn independently has the features of some row of the table.

    A numeric column with more than `most_levels` values is taken for a measurement, which never recurs.
    """
    factors: list[Families] = []
    for _, column in table.iloc[cells.first_rows].items():
        factor = find_families(pd.factorize(column)[0])
        values = len(factor.sizes)
        labels = values <= 2 or not pd.api.types.is_numeric_dtype(column)
        if not labels and values > most_levels:
            return 0.0
        # Neighbours such as the indicators of one category, or a city and its state, are really one column.
        if labels and factors:
            joint = find_families(factors[-1].of_row, factor.of_row)
            if len(joint.sizes) < len(factors[-1].sizes) + values:
                factor, factors = joint, factors[:-1]
        factors.append(factor)
    shares = [np.bincount(factor.of_row, cells.sizes)[factor.of_row] / len(table) for factor in factors]
    return float(np.prod(shares, axis=0).sum())


def _replicated(y: Float[np.ndarray, "rows outputs"], cells: Families) -> Bool[np.ndarray, " cells"]:
    """Whether a cell was measured many times, with results that differ by more than jitter."""
    scatter = pd.DataFrame(Scaling.of(y).standardise(y)).groupby(cells.of_row).std().to_numpy()
    return (cells.sizes >= MANY_REPLICATES) & np.any(scatter > JITTER, axis=1)


def _coarse(target: Float[np.ndarray, " rows"], cells: Families) -> Bool[np.ndarray, " rows"]:
    """Whether a row's target could recur by chance: it does in another cell, or all targets are a few steps."""
    steps = np.diff(np.unique(target))
    if len(steps) == 0 or steps.sum() < 10 * len(steps) * steps.min():
        return np.ones(len(target), bool)
    return pd.Series(cells.of_row).groupby(target).transform("nunique").to_numpy() > 1
