"""Training a wide network on one fold, reading its degrees of freedom, and cutting it to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from dkjax.network.ball import Radii
from dkjax.network.layers import Network
from dkjax.network.rescaling import balanced
from dkjax.network.resizing import resized
from dkjax.regression.folds import Fold, Inputs
from dkjax.runtime.threads import side_by_side, unless_stopped
from dkjax.shrinking.analyze import Analysis, analyze
from dkjax.shrinking.cutting import cut_network
from dkjax.training.erm import fit_erm

MEASURED_ROWS = 8192


class Trainer(NamedTuple):
    """Trains every network of one search with a single compiled program."""

    key: PRNGKeyArray
    hidden: tuple[int, ...]
    activation: str
    steps: int | None

    def train(self, jobs: Sequence[tuple[Fold, float]], start: Network | None = None) -> list[Network]:
        """A network for each fold and radius. A narrower `start` is padded with idle units to share the program."""
        rows = len(jobs[0][0].x)
        fit = partial(
            fit_erm,
            self.key,
            hidden=None if start else self.hidden,
            init=balanced(resized(start, self.hidden)) if start else None,
            activation=self.activation,
            steps=self.steps or int(np.clip(rows // 4, 1200, 12_000)),
            batch_size=256 if rows > 4096 else 128,
            optimizer="soap",
            learning_rate=0.01 if start else 0.1,
            progress=unless_stopped,
        )
        arguments = [{"x": f.x, "y": f.y, "mask": f.training, "radii": Radii(radius, radius)} for f, radius in jobs]
        fits = side_by_side(lambda job: fit(**job), arguments)
        for (_, radius), found in zip(jobs, fits, strict=True):
            if not np.isfinite(found.risk):
                raise FloatingPointError(f"training diverged at radius {radius:g}")
        return [resized(found.network, start.hidden if start else self.hidden) for found in fits]

    def wides(self, jobs: Sequence[tuple[Fold, float]]) -> list["Wide"]:
        return [Wide(self, *job, network) for job, network in zip(jobs, self.train(jobs), strict=True)]


@dataclass(eq=False)
class Wide:
    """A wide network trained on one fold, and its narrower descendants."""

    trainer: Trainer
    fold: Fold
    radius: float
    network: Network

    @cached_property
    def _x(self) -> Inputs:
        rows = np.flatnonzero(self.fold.training)
        stride = int(np.ceil(len(rows) / MEASURED_ROWS))
        return self.fold.x[rows[::stride]]

    @cached_property
    def analysis(self) -> Analysis:
        return analyze(self.network, self._x)

    def widths(self, lam: float) -> tuple[int, ...]:
        """`N(lam)` of each layer, rounded up."""
        return tuple(max(int(np.ceil(dof.estimate)), 1) for dof in self.analysis.dof(lam).values())

    def cut(self, widths: Sequence[int]) -> Network:
        """Keep the best units, and refit the layers by least squares."""
        return cut_network(self.network, self._x, widths, unless_stopped)

    def retrained(self, network: Network) -> Network:
        return self.trainer.train([(self.fold, self.radius)], network)[0]

    def shrunk(self, lam: float | None, retrain: bool) -> Network:
        network = self.network if lam is None else self.cut(self.widths(lam))
        return self.retrained(network) if retrain else network
