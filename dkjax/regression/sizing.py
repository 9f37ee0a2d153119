"""The main job: train wide, read the degrees of freedom, shrink along their path, and refit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from dkjax.models.plain import from_network, resized
from dkjax.models.protocol import narrow
from dkjax.network.ball import Radii
from dkjax.network.layers import Network, count_parameters
from dkjax.network.rescaling import balanced
from dkjax.regression.folds import Fold, Folds
from dkjax.regression.linear import linear_residuals
from dkjax.runtime.progress import Progress
from dkjax.runtime.tabular import Tabular
from dkjax.runtime.threads import in_threads, side_by_side, unless_stopped
from dkjax.shrinking.analyze import Analysis, analyze
from dkjax.shrinking.cutting import Cutter
from dkjax.shrinking.passes import Passes
from dkjax.shrinking.rows import collect_rows
from dkjax.training.erm import fit_erm

RADII = [2 ** (step / 2) for step in range(-1, 9)]
PATH = [1e-2, 1e-3, 2e-4, 4e-5, 1e-5, 1e-6]  # lam over trace
SLACK = 0.02  # the share of the wide network's squared error that shrinking may add
WIDEST_GAP = 0.1  # a network that differs from the wide one by more may have matched its error by luck
WIDEST = 512
MEASURED_ROWS = 8192


@dataclass(frozen=True, repr=False)
class Sizing(Tabular):
    """How a table's network was sized. Errors are held-out root mean squares, in the target's units."""

    trained: list[int]
    dead: list[int]
    dof: list[float]
    chosen: list[int]
    lam: float
    """Where `dof` was read, relative to each layer's trace."""
    radius: float
    parameters: dict[str, int]
    errors: dict[str, float]
    """For the "wide" network, the "small" one and a "linear" model."""
    observed: np.ndarray
    predicted: np.ndarray
    """The small network's predictions for the held-out rows, whose targets are `observed`."""
    notes: list[str]
    analysis: Analysis
    """The wide network's spectra."""

    def columns(self) -> dict[str, Any]:
        return {
            "layer": [f"hidden{index + 1}" for index in range(len(self.trained))],
            "trained width": self.trained,
            "dead units": self.dead,
            "N": np.round(self.dof, 1),
            "chosen width": self.chosen,
        }

    def remarks(self) -> list[str]:
        names = {"wide": "wide network", "small": "small network", "linear": "linear model"}
        return [
            f"N is an estimate at lam = {self.lam:.2g} x trace. The wide network has radius {self.radius:.3g}.",
            f"Root-mean-square error on {len(self.observed):,} held-out rows:",
            *(
                f"  {name:<14}{self.errors[model]:>10.4g}  ({self.parameters[model]:,} parameters)"
                for model, name in names.items()
            ),
            *self.notes,
        ]


class Trainer(NamedTuple):
    """Trains every network of one search with a single compiled program."""

    key: Array
    hidden: tuple[int, ...]
    activation: str
    steps: int | None

    def train(self, jobs: Sequence[tuple[Fold, float]], start: Network | None = None) -> list[Network]:
        """A network for each fold and radius."""
        rows = len(jobs[0][0].x)
        fit = partial(
            fit_erm,
            self.key,
            hidden=None if start else self.hidden,
            init=start and balanced(resized(start, self.hidden)),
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
    def _x(self) -> np.ndarray:
        rows = np.flatnonzero(self.fold.training)
        return self.fold.x[rows[:: -(-len(rows) // MEASURED_ROWS)]]

    @cached_property
    def analysis(self) -> Analysis:
        return analyze(self.network, self._x)

    def widths(self, lam: float) -> tuple[int, ...]:
        """`N(lam)` of each layer, rounded up."""
        return tuple(max(int(np.ceil(dof.estimate)), 1) for dof in self.analysis.dof(lam).values())

    def cut(self, widths: Sequence[int]) -> Network:
        """Keep the best units, and refit the layers by least squares."""
        model, rows = from_network(self.network), collect_rows(self._x)
        cut = Cutter(Passes(model, rows, "rms", 0), rows, unless_stopped).cut(
            dict(zip(model.layers, widths, strict=True))
        )
        return model.build(narrow(model.balance(cut.params), model.blocks, cut.kept))

    def retrained(self, network: Network) -> Network:
        return self.trainer.train([(self.fold, self.radius)], network)[0]

    def shrunk(self, lam: float | None, retrain: bool) -> Network:
        network = self.network if lam is None else self.cut(self.widths(lam))
        return self.retrained(network) if retrain else network


class Choice(NamedTuple):
    """What the choosing rows settled. A `lam` of None keeps the wide network."""

    trainer: Trainer
    radius: float
    lam: float | None = None
    retrain: bool = False
    notes: tuple[str, ...] = ()


def choose(folds: list[Fold], trainer: Trainer, radius: float | None, auto: bool, progress: Progress) -> Choice:
    """Pick the radius unless it is given and, if `auto`, the widths."""
    if radius is not None and not auto:
        return Choice(trainer, radius)
    wides = best_radius(folds, trainer, radius, progress)
    return _first_on_path(_widened(wides, radius, progress), progress) if auto else Choice(trainer, wides[0].radius)


def fit_chosen(folds: Folds, choice: Choice, progress: Progress) -> tuple[Network, Sizing]:
    """Repeat the chosen recipe on the reporting folds for its error, and on every row for the result."""

    def repeat(fold: Fold) -> tuple[Wide, Network]:
        (wide,) = choice.trainer.wides([(fold, choice.radius)])
        return wide, wide.shrunk(choice.lam, choice.retrain)

    progress("measuring the error", 0)
    *reports, (wide, small) = in_threads(repeat, [*folds.reporting, folds.final])
    residuals = [(one.fold, one.fold.residuals(one.network), one.fold.residuals(cut)) for one, cut in reports]
    return small, describe(wide, choice.lam or wide.analysis.lam, small.sizes, residuals, choice.notes)


def describe(
    wide: Wide,
    lam: float,
    sizes: tuple[int, ...],
    residuals: list[tuple[Fold, np.ndarray, np.ndarray]],
    notes: Sequence[str],
) -> Sizing:
    """`residuals` holds each reporting fold with the wide and the small network's residuals on it."""
    in_units = [np.stack([*misses, linear_residuals(fold)]) * fold.target.spread for fold, *misses in residuals]
    misses = dict(zip(("wide", "small", "linear"), np.concatenate(in_units, axis=1), strict=True))
    observed = np.vstack([fold.target.restore(fold.y[fold.held_out]) for fold, *_ in residuals])
    errors = {name: float(np.sqrt(np.mean(miss**2))) for name, miss in misses.items()}
    notes = [
        *notes,
        *(f"{name} is nearly full; a wider layer may fit better." for name in wide.analysis.full),
    ]
    if errors["linear"] < errors["small"]:
        notes.append("The linear model did better than the network on this table.")
    without_rows = {name: replace(layer, sample=None) for name, layer in wide.analysis.layers.items()}
    counts = map(count_parameters, (wide.network.sizes, sizes, (sizes[0], sizes[-1])))
    return Sizing(
        trained=list(wide.network.hidden),
        dead=[layer.dead for layer in wide.analysis.layers.values()],
        dof=[dof.estimate for dof in wide.analysis.dof(lam).values()],
        chosen=list(sizes[1:-1]),
        lam=lam,
        radius=wide.radius,
        parameters=dict(zip(misses, counts, strict=True)),
        errors=errors,
        observed=observed,
        predicted=observed - misses["small"],
        notes=notes,
        analysis=replace(wide.analysis, layers=without_rows),
    )


def _misses(wides: list[Wide], networks: Sequence[Network] | None = None) -> np.ndarray:
    pairs = zip(wides, networks or [wide.network for wide in wides], strict=True)
    return np.vstack([wide.fold.residuals(network) for wide, network in pairs])


def _risk(wides: list[Wide]) -> float:
    return float(np.mean(_misses(wides) ** 2))


def best_radius(folds: list[Fold], trainer: Trainer, radius: float | None, progress: Progress) -> list[Wide]:
    """Start in the middle of `RADII`, and go on outwards while the best lies at an end."""
    tried: dict[float, list[Wide]] = {}
    waiting = RADII[3:7] if radius is None else [radius]
    progress("choosing the radius", 0)
    while True:
        jobs = [(fold, value) for value in waiting for fold in folds]
        for wide in trainer.wides(jobs):
            tried.setdefault(wide.radius, []).append(wide)
        progress("choosing the radius", len(tried) / len(RADII))
        best = min(tried, key=lambda value: _risk(tried[value]))
        if radius is None:
            place = RADII.index(best)
            waiting = [value for value in RADII[max(place - 1, 0) : place + 2] if value not in tried]
        if radius is not None or not waiting:
            return tried[best]


def _widened(wides: list[Wide], radius: float | None, progress: Progress) -> list[Wide]:
    """Double the layers that are full and start again, for as long as that lowers the error."""
    widest = min(WIDEST, int(wides[0].fold.training.sum()))  # N cannot exceed the rows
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


def _first_on_path(wides: list[Wide], progress: Progress) -> Choice:
    """Lower `lam` until networks of width `N(lam)` predict as well as the wide ones, or nearly the same."""
    wide_misses = _misses(wides)
    risk = np.mean(wide_misses**2)

    def matches(networks: list[Network]) -> bool:
        misses = _misses(wides, networks)
        added, gap = np.mean(misses**2) - risk, np.mean((misses - wide_misses) ** 2)
        return bool(gap <= SLACK * risk or (added <= SLACK * risk and gap <= WIDEST_GAP * risk))

    choice = partial(Choice, wides[0].trainer, wides[0].radius)
    for index, lam in enumerate(PATH):
        progress("choosing the widths", index / len(PATH))
        networks = in_threads(partial(Wide.shrunk, lam=lam, retrain=False), wides)
        if matches(networks):
            return choice(lam)
        if matches(in_threads(lambda pair: Wide.retrained(*pair), zip(wides, networks, strict=True))):
            return choice(lam, retrain=True)
    return choice(notes=("No narrower network matched the wide one on the choosing rows, so it was kept.",))
