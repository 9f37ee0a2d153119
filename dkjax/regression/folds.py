"""Splitting a table into rows that fit, rows that choose and rows that report an error."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dkjax.network.layers import Network, forward
from dkjax.regression.encoding import Encoding, Scaling
from dkjax.runtime.batching import map_rows

SMALL_TABLE = 4000
MAX_HELD_OUT = 20_000


class Fold(NamedTuple):
    """A table standardised on its training rows, and the rows held out from it.

    `x`, `y` and `training` are padded to a power of two, so that tables of similar size share programs.
    """

    x: np.ndarray
    y: np.ndarray
    training: np.ndarray
    held_out: np.ndarray
    encoding: Encoding
    target: Scaling

    @staticmethod
    def of(table: pd.DataFrame, y: np.ndarray, held_out: np.ndarray) -> "Fold":
        training = ~np.isin(np.arange(len(y)), held_out)
        encoding, target = Encoding.of(table, training), Scaling.of(y[training])
        missing = max(2 ** int(np.ceil(np.log2(len(y)))), 128) - len(y)
        x, y = (np.pad(a, [(0, missing), (0, 0)]) for a in (encoding.encode(table), target.standardise(y)))
        return Fold(np.ascontiguousarray(x), y, np.pad(training, (0, missing)), held_out, encoding, target)

    @property
    def held_out_rows(self) -> tuple[np.ndarray, np.ndarray]:
        return self.x[self.held_out], self.y[self.held_out]

    def residuals(self, network: Network) -> np.ndarray:
        """Observed less predicted on the held-out rows, standardised."""
        x, y = self.held_out_rows
        return y - predictions(network, x)


class Folds(NamedTuple):
    """No row is held out twice, so the reported error comes from rows that scored no choice."""

    choosing: list[Fold]
    reporting: list[Fold]
    final: Fold
    """Trains on every row."""


def make_folds(random: np.random.Generator, table: pd.DataFrame, y: np.ndarray) -> Folds:
    """Five folds of a small table, two to choose and three to report; a tenth each of a large one."""
    order = random.permutation(len(y))
    if len(y) <= SMALL_TABLE:
        parts, choosing = np.array_split(order, 5), 2
    else:
        parts, choosing = np.split(order[: 2 * min(len(y) // 10, MAX_HELD_OUT)], 2), 1
    folds = [Fold.of(table, y, part) for part in [*parts, order[:0]]]
    return Folds(folds[:choosing], folds[choosing:-1], folds[-1])


def predictions(network: Network, x: np.ndarray) -> np.ndarray:
    return map_rows(lambda rows: forward(network, rows), x)
