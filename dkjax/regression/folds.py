"""Splitting a table into rows that fit, rows that choose and rows that report an error."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from dkjax.network.layers import Network, forward
from dkjax.regression.encoding import Encoding, Scaling
from dkjax.regression.repeats import Dataset
from dkjax.runtime.batching import map_rows

SMALL_TABLE = 4000
MAX_HELD_OUT = 20_000

Inputs = Float[np.ndarray, "rows inputs"]
Targets = Float[np.ndarray, "rows outputs"]


class Fold(NamedTuple):
    """A table standardised on its training rows, and the rows held out from it.

    The rows are padded to a power of two, so that tables of similar size share programs.
    """

    x: Float[np.ndarray, "padded inputs"]
    y: Float[np.ndarray, "padded outputs"]
    training: Bool[np.ndarray, " padded"]
    held_out: Int[np.ndarray, " held_out"]
    encoding: Encoding
    target: Scaling

    @staticmethod
    def of(table: pd.DataFrame, y: Targets, held_out: Int[np.ndarray, " held_out"]) -> "Fold":
        training = ~np.isin(np.arange(len(y)), held_out)
        encoding, target = Encoding.of(table, training), Scaling.of(y[training])
        padding = max(2 ** int(np.ceil(np.log2(len(y)))), 128) - len(y)
        x = np.ascontiguousarray(np.pad(encoding.encode(table), [(0, padding), (0, 0)]))
        y = np.pad(target.standardise(y), [(0, padding), (0, 0)])
        return Fold(x, y, np.pad(training, (0, padding)), held_out, encoding, target)

    @property
    def held_out_rows(self) -> tuple[Inputs, Targets]:
        return self.x[self.held_out], self.y[self.held_out]

    def predict(self, network: Network) -> Targets:
        """On the held-out rows, standardised."""
        return predictions(network, self.x[self.held_out])


class Folds(NamedTuple):
    """No row is held out twice, so the reported error comes from rows that scored no choice."""

    choosing: list[Fold]
    reporting: list[Fold]
    final: Fold
    """Trains on every row."""


def cross_validation(random: np.random.Generator, data: Dataset) -> Folds:
    """Five folds of a small table, two to choose and three to report; a tenth each of a large one."""
    if data.independent_rows <= SMALL_TABLE:
        counts, choosing = [len(part) for part in np.array_split(range(data.independent_rows), 5)], 2
    else:
        counts, choosing = [_tenth(data)] * 2, 1
    *parts, _ = data.families.split(random, counts)
    folds = [Fold.of(data.table, data.y, part) for part in parts]
    return Folds(folds[:choosing], folds[choosing:], _whole(data))


def single_split(random: np.random.Generator, data: Dataset) -> Folds:
    """One set of training rows for both purposes, where training is dear: 15% each, or a tenth of a large table."""
    count = max(2, int(0.15 * data.independent_rows)) if data.independent_rows <= SMALL_TABLE else _tenth(data)
    choosing, reporting, _ = data.families.split(random, [count, count])
    fold = Fold.of(data.table, data.y, np.append(choosing, reporting))
    return Folds([fold._replace(held_out=choosing)], [fold._replace(held_out=reporting)], _whole(data))


def predictions(network: Network, x: Inputs) -> Targets:
    return map_rows(lambda rows: forward(network, rows), x)


def _tenth(data: Dataset) -> int:
    return min(data.independent_rows // 10, MAX_HELD_OUT)


def _whole(data: Dataset) -> Fold:
    return Fold.of(data.table, data.y, np.arange(0))
