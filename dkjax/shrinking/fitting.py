"""Trying widths: fitting on one set of rows, and judging on another."""

from typing import NamedTuple

import jax
import numpy as np

from dkjax.models.plain import from_network, resized
from dkjax.models.protocol import narrow
from dkjax.runtime.progress import Progress
from dkjax.shrinking.allocation import share_units
from dkjax.shrinking.augmentation import Augmented, augmented
from dkjax.shrinking.cutting import Cut, Cutter, Tuning, tuned
from dkjax.shrinking.effort import Effort
from dkjax.shrinking.holdout import HeldOut
from dkjax.shrinking.passes import Error, Passes
from dkjax.shrinking.rows import Rows
from dkjax.shrinking.search import narrowest
from dkjax.theory.quadrature import build_quadrature

MIN_REFIT_ROWS, MAX_REFIT_ROWS = 8192, 32_768


class Candidate(NamedTuple):
    """One point of a size-against-error curve."""

    widths: dict[str, int]
    parameters: int
    error: float


class Search:
    """The default method: eliminate, refit, correct and tune."""

    def __init__(
        self,
        passes: Passes,
        fit: Rows,
        choose: HeldOut,
        augment: bool,
        effort: float,
        tune: bool | int,
        multiple_of: int,
        random: np.random.Generator,
        progress: Progress,
    ) -> None:
        self.passes, self.fit, self.choose = passes, fit, choose
        self.multiple_of, self.progress, self.seed = multiple_of, progress, int(random.integers(2**31))
        self.full = {block.name: block.width for block in passes.model.blocks}
        self.measured: list[Candidate] = []
        cost = passes.footprint
        is_text = (
            getattr(fit.inputs, "dtype", np.dtype(float)).kind in "iu"
            and 1 < fit.inputs.shape[-1] == cost.positions
        )
        self.augmented = (
            augmented(random, fit, is_text, passes.accepts) if augment else Augmented(fit, None, fit.examples)
        )
        plenty, _, refitting = self.augmented
        enough = max(32 * passes.widest, MIN_REFIT_ROWS)  # twice as many gain about 1% of the error
        self.cutter = Cutter(passes, plenty.first(min(refitting, enough, MAX_REFIT_ROWS)), progress, effort)
        self.rounds = Effort(effort, cost.work).correction_rounds(self.cutter.rows.examples)
        batch = int(np.clip(512 // cost.positions, 1, 128))
        steps = Effort(effort, cost.work).tuning_steps(batch) if tune is True else int(tune)
        self.tuning = Tuning(plenty, steps, batch, self.seed)

    def share(self, total: int) -> dict[str, int]:
        costs = {name: ranking.costs for name, ranking in self.cutter.rankings.items()}
        return share_units(costs, total, self.multiple_of)

    def attempt(self, widths: dict[str, int], room: dict[str, int] | None = None) -> tuple[Cut, Error]:
        if widths == self.full:
            return self.cutter.cut(widths), Error(0.0, 0.0, 0.0)
        cut, error = self._fitted(widths, room or widths)
        self.measured.append(self._candidate(widths, error.value))
        return cut, error

    def narrowest(self, tolerance: float) -> Cut:
        """Search the number of units on a log scale, leaving two standard errors of margin."""

        def meeting(total: int) -> Cut | None:
            widths = self.share(total)
            cut, error = self.attempt(widths, self._room(widths))
            return cut if error.value + 2 * error.standard_error <= tolerance else None

        totals = np.unique(
            np.geomspace(sum(self.share(0).values()), sum(self.full.values()), 48).round().astype(int)
        )
        return narrowest(totals.tolist(), meeting, len(totals) * 2 // 3) or self.cutter.cut(self.full)

    def estimated(self, error: Error) -> list[Candidate]:
        """The whole curve before corrections and tuning, from the sum of the dropped units' costs."""
        curve = []
        for total in np.unique(np.arange(1, 21) * sum(self.full.values()) // 20):
            widths = self.share(int(total))
            loss = sum(self.cutter.rankings[name].costs[width:].sum() for name, width in widths.items())
            curve.append(
                self._candidate(widths, loss if error.variance is None else (loss / error.variance) ** 0.5)
            )
        return curve

    def _fitted(self, widths: dict[str, int], room: dict[str, int]) -> tuple[Cut, Error]:
        cut, error = self.cutter.corrected(self.cutter.cut(widths), self.choose, self.rounds)
        if not self.tuning.steps:
            return cut, error
        self.progress(stage := f"tuning {sum(widths.values())} units", 0)
        trained = tuned(self.passes, cut, error, self.tuning, room, lambda _, done: self.progress(stage, done))
        trained_error = self.passes.error(trained.params, self.choose)
        return (trained, trained_error) if trained_error.value < error.value else (cut, error)

    def _candidate(self, widths: dict[str, int], error: float) -> Candidate:
        model = self.passes.model
        shapes = jax.tree.map(lambda array: np.broadcast_to(False, array.shape), model.params)
        kept = {name: np.arange(width) for name, width in widths.items()}
        return Candidate(widths, model.count(narrow(shapes, model.blocks, kept)), float(error))

    def _room(self, widths: dict[str, int]) -> dict[str, int]:
        """One of four sizes of array that holds these widths, so that tuning compiles at most four times."""
        shares = max(widths[name] / full for name, full in self.full.items())
        share = 2.0 ** max(np.ceil(np.log2(shares)), -3)
        return {name: int(np.ceil(share * full)) for name, full in self.full.items()}


class LeverageSearch(Search):
    """Theorem 1's construction as it stands, at the `lam` where each width is twice `N(lam)`."""

    def _fitted(self, widths: dict[str, int], room: dict[str, int]) -> tuple[Cut, Error]:
        original = self.passes.model.build(self.passes.model.params)
        x = self.fit.first(MAX_REFIT_ROWS).inputs
        built = build_quadrature(jax.random.key(self.seed), original, x, list(widths.values()), oversampling=2)
        params = from_network(resized(built.network, original.hidden)).params
        kept = {name: np.arange(width) for name, width in widths.items()}
        cut = Cut(params, kept, dict(zip(widths, map(np.asarray, built.sources), strict=True)))
        return cut, self.passes.error(params, self.choose)
