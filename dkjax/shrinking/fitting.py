"""Trying widths: fitting on one set of rows, and judging on another."""

import math
from functools import cached_property
from typing import Literal, NamedTuple, cast

import jax
import numpy as np

from dkjax.models.adapters.network import from_network
from dkjax.models.costs import Cost, Widths
from dkjax.models.model import Model
from dkjax.network.layers import Network
from dkjax.network.resizing import resized
from dkjax.runtime.progress import Progress
from dkjax.shrinking.allocation import Allocation
from dkjax.shrinking.augmentation import Augmented, augmented
from dkjax.shrinking.cutting import Cut, Cutter
from dkjax.shrinking.distillation import Tuning, distilled
from dkjax.shrinking.effort import MOST_REFIT_ROWS, Effort
from dkjax.shrinking.holdout import Parts
from dkjax.shrinking.measuring import Error, Meter
from dkjax.shrinking.search import narrowest
from dkjax.theory.quadrature import build_quadrature

MAX_STORED = 2**26  # values of the original's output that are kept for tuning
RESOLUTION = 0.93  # a search tries no size above this share of the next: their errors could not be told apart
TUNING_GAIN = 1.5  # about how much tuning lowers an error, which says where a search starts

Budgeted = Literal["keep", "parameters", "flops"]


class Candidate(NamedTuple):
    """One point of a size-against-error curve."""

    widths: dict[str, int]
    parameters: int
    error: float


class Method(NamedTuple):
    """The arguments of `shrink` that say how to fit."""

    name: Literal["elimination", "leverage"]
    tune: bool | int
    augment: bool
    effort: float
    multiple_of: int


class Fitter:
    """Selects units, refits, corrects and tunes."""

    def __init__(
        self, meter: Meter, parts: Parts, method: Method, random: np.random.Generator, progress: Progress
    ) -> None:
        self.meter, self.model, self.parts, self.method, self.progress = meter, meter.model, parts, method, progress
        self.seed, self.measured = int(random.integers(2**31)), list[Candidate]()
        effort = Effort(method.effort, self.model)
        steps = effort.tuning_steps if method.tune is True else int(method.tune)
        self.augmented = self._augmented(random, tuning=steps > 0)
        rows = self.augmented.rows.first(min(self.augmented.refit_rows, effort.refit_rows))
        self.cutter = Cutter(meter, rows, effort.survey_rows(rows.examples), self.seed, progress)
        self.rounds = effort.correction_rounds(rows.examples)
        self.tuning = self._tuning(steps, effort.tuning_batch_size)

    def attempt(self, widths: Widths, padded: Widths | None = None) -> tuple[Cut, Error]:
        named = self._named(widths)
        if named == self.model.widths:
            return self.cutter.cut(named), Error(0.0, 0.0)
        if self.method.name == "leverage":
            cut, error = self._by_leverage(named)
        else:
            cut, error = self._by_elimination(named, named if padded is None else self._named(padded))
        self.measured.append(Candidate(named, self.model.parameters(widths), error.value))
        return cut, error

    def within(self, budgeted: Budgeted, budget: float) -> Cut:
        """A share of the units is met exactly. Of other budgets, 3% may go unspent for the sake of fast widths."""
        return self.attempt(self._allocation(budgeted).within(budget, slack=0 if budgeted == "keep" else 0.03))[0]

    def meeting(self, tolerance: float) -> Cut:
        """The narrowest widths that meet the tolerance with two standard errors to spare."""

        def if_accurate(widths: Widths) -> Cut | None:
            cut, error = self.attempt(widths, self._padded(widths))
            return cut if error.value + 2 * error.standard_error <= tolerance else None

        path, parameters = self._by_parameters.path, self.model.parameters
        sizes = path[:1]
        for widths in path[1:]:
            if RESOLUTION * parameters(widths) >= parameters(sizes[-1]) or widths is path[-1]:
                sizes.append(widths)
        enough = tolerance * (TUNING_GAIN if self.tuning.steps else 1)
        start = next(place for place, widths in enumerate(sizes) if self._estimate(widths) <= enough)
        return narrowest(sizes, if_accurate, start) or self.attempt(path[-1])[0]

    def estimated_curve(self) -> list[Candidate]:
        """The error at every size before corrections and tuning, from the sum of the dropped units' costs."""
        path = self._by_parameters.path
        points = [path[place] for place in np.unique(np.linspace(0, len(path) - 1, 24).round().astype(int))]
        return [Candidate(self._named(w), self.model.parameters(w), self._estimate(w)) for w in points]

    def _augmented(self, random: np.random.Generator, tuning: bool) -> Augmented:
        rows, structure = self.parts.fit, self.model.structure
        if not self.method.augment or self.method.name == "leverage":
            return Augmented(rows, None, rows.examples)
        return augmented(
            random, rows, structure.reads_tokens and structure.positions > 1, tuning, self.meter.accepts
        )

    def _tuning(self, steps: int, batch_size: int) -> Tuning:
        """Where tuning visits rows again and again, the original's outputs are computed once."""
        rows, structure = self.augmented.rows, self.model.structure
        values = rows.examples * sum(value.size for value in structure.program.outputs) // structure.examples
        once = steps * batch_size > rows.examples and values <= MAX_STORED
        return Tuning(rows, self.meter.original_outputs(rows) if once else None, steps, batch_size, self.seed)

    def _allocation(self, budgeted: Budgeted) -> Allocation:
        losses = []
        for stack in self.model.stacks.values():
            costs = np.sum([self.cutter.rankings[group.name].costs for group in stack], axis=0)
            losses.append(np.append(np.cumsum(costs[::-1])[::-1], 0))
        return Allocation(losses, multiples(self.model, self.method.multiple_of), cost_of(self.model, budgeted))

    @cached_property
    def _by_parameters(self) -> Allocation:
        return self._allocation("parameters")

    def _estimate(self, widths: Widths) -> float:
        return self._by_parameters.loss(widths) ** (1 / self.meter.power)

    def _by_elimination(self, widths: dict[str, int], padded: dict[str, int]) -> tuple[Cut, Error]:
        cut, error = self.cutter.corrected(self.cutter.cut(widths), self.parts.choose, self.rounds)
        if not self.tuning.steps:
            return cut, error
        self.progress(stage := f"tuning {sum(widths.values())} units", 0)
        tuned = distilled(self.meter, cut, error, self.tuning, padded, lambda _, done: self.progress(stage, done))
        tuned_error = self.meter.error(tuned.params, self.parts.choose)
        return (tuned, tuned_error) if tuned_error.value < error.value else (cut, error)

    def _by_leverage(self, widths: dict[str, int]) -> tuple[Cut, Error]:
        """Theorem 1's construction as it stands, at the `lam` where each width is twice `N(lam)`."""
        network, x = cast(Network, self.model.original), self.parts.fit.first(MOST_REFIT_ROWS).inputs
        built = build_quadrature(jax.random.key(self.seed), network, x, list(widths.values()), oversampling=2)
        params = from_network(resized(built.network, tuple(self.model.widths.values()))).params
        kept = {name: np.arange(width) for name, width in widths.items()}
        cut = Cut(params, kept, dict(zip(widths, map(np.asarray, built.sources), strict=True)))
        return cut, self.meter.error(params, self.parts.choose)

    def _named(self, widths: Widths) -> dict[str, int]:
        return dict(zip(self.model.stacks, widths.tolist(), strict=True))

    def _padded(self, widths: Widths) -> Widths:
        """An eighth, a quarter, a half or all of the full widths, so that tuning compiles at most four times."""
        full = self.model.parameters.full
        share = next(share for share in (1 / 8, 1 / 4, 1 / 2, 1) if np.all(widths <= np.ceil(share * full)))
        return np.ceil(share * full).astype(int)


def cost_of(model: Model, budgeted: Budgeted) -> Cost:
    return Cost.units(model.stacks) if budgeted == "keep" else getattr(model, budgeted)


def multiples(model: Model, multiple_of: int) -> list[int]:
    """What each stack's width has to be a multiple of."""
    return [math.lcm(multiple_of, model.shards(name)) for name in model.stacks]
