"""Model selection on the choosing folds: the radius, then the wide network's widths, then how far to shrink it."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from dkjax.network.layers import Network
from dkjax.regression.folds import Fold, Targets
from dkjax.regression.wide_network import Trainer, Wide
from dkjax.runtime.progress import Progress
from dkjax.runtime.threads import in_threads
from dkjax.shrinking.search import narrowest

RADII = [2 ** (step / 2) for step in range(-1, 9)]
LAMS = [1e-2, 1e-3, 2e-4, 4e-5, 1e-5, 1e-6]  # relative to each layer's trace
ADDED_RISK = 0.02  # the share of the wide network's squared error that shrinking may add
MAX_DISTANCE = 0.1  # a network that differs from the wide one by more may have matched its error by luck
MAX_WIDTH = 512


class Recipe(NamedTuple):
    """How to make the final network. A `lam` of None keeps the wide one."""

    trainer: Trainer
    radius: float
    lam: float | None = None
    retrain: bool = False
    notes: tuple[str, ...] = ()


def choose(folds: list[Fold], trainer: Trainer, radius: float | None, shrink: bool, progress: Progress) -> Recipe:
    """Pick the radius unless it is given and, if `shrink`, the widths."""
    if radius is not None and not shrink:
        return Recipe(trainer, radius)
    wides = best_radius(folds, trainer, radius, progress)
    if not shrink:
        return Recipe(trainer, wides[0].radius)
    return _largest_lam(_widened(wides, radius, progress), progress)


def best_radius(folds: list[Fold], trainer: Trainer, radius: float | None, progress: Progress) -> list[Wide]:
    """Start in the middle of `RADII`, and go on outwards while the best lies at an end."""
    progress("choosing the radius", 0)
    if radius is not None:
        return trainer.wides([(fold, radius) for fold in folds])
    tried: dict[float, list[Wide]] = {}
    waiting = RADII[3:7]
    while True:
        for wide in trainer.wides([(fold, value) for value in waiting for fold in folds]):
            tried.setdefault(wide.radius, []).append(wide)
        progress("choosing the radius", len(tried) / len(RADII))
        best = min(tried, key=lambda value: _risk(tried[value]))
        place = RADII.index(best)
        waiting = [value for value in RADII[max(place - 1, 0) : place + 2] if value not in tried]
        if not waiting:
            return tried[best]


def _widened(wides: list[Wide], radius: float | None, progress: Progress) -> list[Wide]:
    """Double the layers that are full and start again, for as long as that lowers the error."""
    widest = min(MAX_WIDTH, int(wides[0].fold.training.sum()))  # N cannot exceed the rows
    while True:
        first = wides[0]
        layers = zip(first.analysis.layers, first.network.hidden, strict=True)
        hidden = tuple(2 * m if name in first.analysis.full and 2 * m <= widest else m for name, m in layers)
        if hidden == first.network.hidden:
            return wides
        progress("starting again wider", 0)
        wider = best_radius([wide.fold for wide in wides], first.trainer._replace(hidden=hidden), radius, progress)
        if _risk(wider) >= _risk(wides):
            return wides
        wides = wider


def _largest_lam(wides: list[Wide], progress: Progress) -> Recipe:
    """The largest `lam` at which networks of width `N(lam)` match the wide ones, in error or in predictions."""
    wide_residuals = _residuals(wides, [wide.network for wide in wides])
    risk = np.mean(wide_residuals**2)
    unshrunk, attempts = Recipe(wides[0].trainer, wides[0].radius), count()

    def matches(networks: list[Network]) -> bool:
        residuals = _residuals(wides, networks)
        added, distance = np.mean(residuals**2) - risk, np.mean((residuals - wide_residuals) ** 2)
        return bool(
            distance <= ADDED_RISK * risk or (added <= ADDED_RISK * risk and distance <= MAX_DISTANCE * risk)
        )

    def attempt(lam: float) -> Recipe | None:
        progress("choosing the widths", next(attempts) / len(LAMS))
        networks = in_threads(partial(Wide.shrunk, lam=lam, retrain=False), wides)
        if matches(networks):
            return unshrunk._replace(lam=lam)
        if matches(in_threads(lambda pair: Wide.retrained(*pair), zip(wides, networks, strict=True))):
            return unshrunk._replace(lam=lam, retrain=True)
        return None

    note = "No narrower network matched the wide one on the choosing rows, so it was kept."
    # Most tables need the second or third lam, and an attempt that fails costs a training run.
    return narrowest(LAMS, attempt, start=1) or unshrunk._replace(notes=(note,))


def _residuals(wides: list[Wide], networks: Sequence[Network]) -> Targets:
    folds = (wide.fold for wide in wides)
    return np.vstack([f.y[f.held_out] - f.predict(network) for f, network in zip(folds, networks, strict=True)])


def _risk(wides: list[Wide]) -> float:
    return float(np.mean(_residuals(wides, [wide.network for wide in wides]) ** 2))
