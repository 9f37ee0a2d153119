"""Trying widths: fitting on one set of rows, and judging on another."""

import math
from functools import cache
from typing import Literal, NamedTuple, cast

import jax
import numpy as np

from dkjax.models.adapters.network import from_network
from dkjax.models.costs import Cost, Widths
from dkjax.network.layers import Network
from dkjax.network.resizing import resized
from dkjax.runtime.progress import Progress
from dkjax.shrinking.allocation import Allocation
from dkjax.shrinking.augmentation import Augmented, augmented
from dkjax.shrinking.cutting import Cut, Cutter
from dkjax.shrinking.distillation import Schedule, distilled
from dkjax.shrinking.effort import Effort
from dkjax.shrinking.holdout import Parts
from dkjax.shrinking.measuring import Error, Meter
from dkjax.shrinking.search import narrowest
from dkjax.theory.quadrature import build_quadrature

MIN_REFIT_ROWS, MAX_REFIT_ROWS = 8192, 32_768
MAX_CORRECTED = 2**25  # entries in the moments of all layers, which a correction needs at once
MAX_STORED = 2**26  # values of the original's output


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
        model, fit, seed = meter.model, parts.fit, int(random.integers(2**31))
        self.meter, self.model, self.parts, self.method, self.progress = meter, model, parts, method, progress
        self.measured: list[Candidate] = []
        self.allocation = cache(self._allocation)
        effort = Effort(method.effort, max(model.flops(model.flops.full), 1))
        batch_size = model.batch_size(most=int(np.clip(512 // model.structure.positions, 1, 128)))
        steps = effort.tuning_steps(batch_size) if method.tune is True else int(method.tune)
        self.augmented = Augmented(fit, None, fit.examples)
        if method.augment and method.name == "elimination":
            is_text = model.structure.reads_tokens and model.structure.positions > 1
            self.augmented = augmented(random, fit, is_text, steps > 0, meter.accepts)
        sizes = np.array([layer.features + layer.outputs for layer in model.readers.values()])
        enough = max(32 * int(sizes.max()), MIN_REFIT_ROWS)  # twice as many gain about 1% of the error
        rows = self.augmented.rows.first(min(self.augmented.refit_rows, enough, MAX_REFIT_ROWS))
        self.cutter = Cutter(meter, rows, effort.survey_rows(rows.examples), seed, progress)
        self.rounds = effort.correction_rounds(rows.examples) if np.sum(sizes**2) <= MAX_CORRECTED else 0
        self.schedule = self._schedule(steps, batch_size, seed)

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

    def narrowest(self, tolerance: float) -> Cut:
        """The narrowest widths that meet the tolerance with two standard errors to spare."""

        def meeting(widths: Widths) -> Cut | None:
            cut, error = self.attempt(widths, self._padded(widths))
            return cut if error.value + 2 * error.standard_error <= tolerance else None

        path = self.allocation("parameters").path
        ladder = path[-1:]
        for widths in path[::-1]:  # closer rungs would differ by less than the error is known
            if self.model.parameters(widths) <= 0.93 * self.model.parameters(ladder[0]) or widths is path[0]:
                ladder.insert(0, widths)
        hoped = tolerance * (1.5 if self.schedule.steps else 1)
        start = next(place for place, widths in enumerate(ladder) if self._estimate(widths) <= hoped)
        return narrowest(ladder, meeting, start) or self.attempt(path[-1])[0]

    def estimated_curve(self) -> list[Candidate]:
        """The error at every size before corrections and tuning, from the sum of the dropped units' costs."""
        path = self.allocation("parameters").path
        points = [path[place] for place in np.unique(np.linspace(0, len(path) - 1, 24).round().astype(int))]
        return [Candidate(self._named(w), self.model.parameters(w), self._estimate(w)) for w in points]

    def _schedule(self, steps: int, batch_size: int, seed: int) -> Schedule:
        """Where tuning visits rows again and again, the original's outputs are computed once."""
        rows, structure = self.augmented.rows, self.model.structure
        values = rows.examples * sum(value.size for value in structure.program.outputs) // structure.examples
        once = steps * batch_size > rows.examples and values <= MAX_STORED
        return Schedule(rows, self.meter.original_outputs(rows) if once else None, steps, batch_size, seed)

    def _allocation(self, cost: Literal["units", "parameters", "flops"]) -> Allocation:
        losses = []
        for stack in self.model.stacks.values():
            costs = np.sum([self.cutter.rankings[group.name].costs for group in stack], axis=0)
            losses.append(np.append(np.cumsum(costs[::-1])[::-1], 0))
        multiples = [math.lcm(self.method.multiple_of, self.model.shards(name)) for name in self.model.stacks]
        return Allocation(
            losses, multiples, Cost.units(self.model.stacks) if cost == "units" else getattr(self.model, cost)
        )

    def _estimate(self, widths: Widths) -> float:
        return self.allocation("parameters").loss(widths) ** (1 / self.meter.power)

    def _by_elimination(self, widths: dict[str, int], padded: dict[str, int]) -> tuple[Cut, Error]:
        cut, error = self.cutter.corrected(self.cutter.cut(widths), self.parts.choose, self.rounds)
        if not self.schedule.steps:
            return cut, error
        self.progress(stage := f"tuning {sum(widths.values())} units", 0)
        tuned = distilled(self.meter, cut, error, self.schedule, padded, lambda _, done: self.progress(stage, done))
        tuned_error = self.meter.error(tuned.params, self.parts.choose)
        return (tuned, tuned_error) if tuned_error.value < error.value else (cut, error)

    def _by_leverage(self, widths: dict[str, int]) -> tuple[Cut, Error]:
        """Theorem 1's construction as it stands, at the `lam` where each width is twice `N(lam)`."""
        network, x = cast(Network, self.model.original), self.parts.fit.first(MAX_REFIT_ROWS).inputs
        built = build_quadrature(
            jax.random.key(self.schedule.seed), network, x, list(widths.values()), oversampling=2
        )
        params = from_network(resized(built.network, tuple(self.model.widths.values()))).params
        kept = {name: np.arange(width) for name, width in widths.items()}
        cut = Cut(params, kept, dict(zip(widths, map(np.asarray, built.sources), strict=True)))
        return cut, self.meter.error(params, self.parts.choose)

    def _named(self, widths: Widths) -> dict[str, int]:
        return dict(zip(self.model.stacks, widths.tolist(), strict=True))

    def _padded(self, widths: Widths) -> Widths:
        """One of four sizes of array that holds these widths, so that tuning compiles at most four times."""
        full = self.model.parameters.full
        return np.ceil(full * 2.0 ** max(np.ceil(np.log2(np.max(widths / full))), -3)).astype(int)
