"""Cutting a model to given widths: select units, refit, correct and tune.

Until the end, a removed unit is one whose outgoing weights are zero. Shapes therefore stay as they were,
and a search over widths reuses the same compiled programs.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from dkjax.models.plain import from_network
from dkjax.models.protocol import Block, Params, narrow
from dkjax.network.layers import Network
from dkjax.runtime.progress import Progress, silent
from dkjax.shrinking.distillation import Imitation, longest_steps, widest
from dkjax.shrinking.effort import Effort
from dkjax.shrinking.holdout import HeldOut
from dkjax.shrinking.passes import Comparison, Error, Finalized, Passes
from dkjax.shrinking.rows import Rows, collect_rows
from dkjax.shrinking.selection import Ranking, Regression, rank_units
from dkjax.training.descent import descend


class Cut(NamedTuple):
    """Parameters at the original shapes, and the units of each block that they still use."""

    params: Params
    kept: dict[str, np.ndarray]
    sources: dict[str, np.ndarray] | None = None
    """Which original units those are, where they have changed places."""
    untuned: Params | None = None


class Cutter:
    """Fits narrower versions of one model on one set of rows."""

    def __init__(self, passes: Passes, rows: Rows, progress: Progress = silent, effort: float = 1.0) -> None:
        self.passes, self.rows, self.progress = passes, rows, progress
        self.model, self.blocks = passes.model, passes.model.blocks
        self._surveyed = rows.first(Effort(effort, passes.footprint.work).survey_rows(rows.examples))

    @cached_property
    def _survey(self) -> dict[str, tuple[Regression, np.ndarray]]:
        """Each block's regression in the original model, and how much the output minds its errors."""
        self.progress("measuring sensitivities", 0)
        slopes, survey = self.passes.slopes(None, self._surveyed), {}
        for block in self.blocks:
            (mean, covariance), hessian = slopes.pop(block.name)
            weight, bias = _affine(self.model.params, block)
            problem = Regression.of_layer(mean, covariance, weight, block.width, block.bias is not None)
            survey[block.name] = problem._replace(target_mean=problem.target_mean + bias), hessian
        return survey

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """Each block's units, ranked with the rest of the model left whole."""
        return {name: rank_units(problem, hessian / 2) for name, (problem, hessian) in self._survey.items()}

    def cut(self, widths: Mapping[str, int]) -> Cut:
        """Go forward through the blocks, fitting each one's original outputs from its already shrunk inputs."""
        params, kept = dict(self.model.params), {}
        untouched = True
        for index, block in enumerate(self.blocks):
            width = widths[block.name]
            kept[block.name] = np.arange(block.width)
            if untouched and width == block.width:
                continue
            problem, hessian = self._survey[block.name]
            self.progress("choosing units", index / len(self.blocks))
            if not untouched or self._surveyed.examples < self.rows.examples:
                moments = self.passes.targets(params, block.name, self.rows)
                problem = _regression(moments, _affine(params, block)[0], block)
            kept[block.name] = np.sort(rank_units(problem, hessian, down_to=width).order[:width])
            params |= _written(params, block, *problem.refit(kept[block.name]))
            untouched = False
        return Cut(params, kept)

    def corrected(self, cut: Cut, judge: HeldOut, rounds: int) -> tuple[Cut, Error]:
        """Refit every block by least squares to the error left at the output, while that helps on `judge`.

        Each round is a Gauss-Newton step with a Kronecker-factored Hessian.
        """
        params, error = cut.params, self.passes.error(cut.params, judge)
        for done in range(rounds):
            self.progress("refitting", done / rounds)
            slopes = self.passes.slopes(params, self.rows)
            steps = [_newton_step(*slopes.pop(block.name), block, cut.kept) for block in self.blocks]
            best = params
            for length in 0.5 ** np.arange(1, 6):
                trial = dict(params)
                for block, step in zip(self.blocks, steps, strict=True):
                    moved = (old - length * new for old, new in zip(_affine(params, block), step, strict=True))
                    trial |= _written(params, block, *moved)
                if (trial_error := self.passes.error(trial, judge)).value < error.value:
                    best, error = trial, trial_error
                elif best is not params:
                    break
            if best is params:
                break
            params = best
        return Cut(params, cut.kept), error


def cut_network(network: Network, x: np.ndarray, widths: Sequence[int], progress: Progress = silent) -> Network:
    """Keep the best units of each hidden layer and refit by least squares on all of `x`, measuring no error."""
    model, rows = from_network(network), collect_rows(x)
    cut = Cutter(Passes(model, rows, "rms", 0), rows, progress).cut(dict(zip(model.layers, widths, strict=True)))
    return model.build(narrow(model.balance(cut.params), model.blocks, cut.kept))


class Tuning(NamedTuple):
    """How long and on what to tune."""

    rows: Rows
    steps: int
    batch_size: int
    seed: int


def tuned(
    passes: Passes, cut: Cut, error: Error, tuning: Tuning, room: Mapping[str, int], progress: Progress
) -> Cut:
    """Train the blocks' weights towards the original's outputs, in arrays `room` units wide."""
    blocks, start = passes.model.blocks, passes.model.balance(cut.params)
    slots = {
        block.name: np.append(kept, np.setdiff1d(np.arange(block.width), kept))[: room[block.name]]
        for block in blocks
        for kept in [cut.kept[block.name]]
    }
    params = narrow(start, blocks, slots)
    in_use = {
        block.weight: np.resize(np.isin(slots[block.name], cut.kept[block.name]), params[block.weight].shape[-2])
        for block in blocks
    }
    names = {name for block in blocks for name in (block.weight, block.bias, *block.producers) if name}
    trained = names & set(passes.model.trained or names)  # running statistics stay as they are
    free = {name: np.asarray(params.pop(name), np.float32) for name in trained}
    rate = min(0.07, 1 / float(np.mean([len(units) for units in cut.kept.values()])))
    compare = Comparison(passes.model.run, passes.loss)
    task = Imitation(compare, passes.original, params, in_use, longest_steps(free, rate), error.loss + 1e-30)
    work = tuning.batch_size * passes.footprint.work + widest(free) * sum(array.size for array in free.values())
    task, data = jax.device_put((task, (tuning.rows.inputs, tuning.rows.mask)))
    options = {"steps": tuning.steps, "batch_size": tuning.batch_size, "step_work": work}
    free, _ = descend(jax.random.key(tuning.seed), free, task, data, None, progress=progress, **options)
    # Narrowing an array of positions tells where each tuned entry came from.
    wide = {name: np.array(start[name]) for name in names}
    places = narrow({name: np.arange(a.size).reshape(a.shape) for name, a in wide.items()}, blocks, slots)
    for name in trained:
        np.put(wide[name], places[name], np.asarray(free[name]).astype(wide[name].dtype))
    return Cut(start | wide, cut.kept, untuned=cut.params)


def _affine(params: Params, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The block's reading layer as a float64 matrix and a bias."""
    weight = np.asarray(params[block.weight], float)
    bias = np.asarray(params[block.bias], float) if block.bias else np.zeros(weight.shape[-1])
    return weight.reshape(-1, weight.shape[-1]), bias


def _written(params: Params, block: Block, weight: np.ndarray, bias: np.ndarray) -> Params:
    values = {block.weight: weight} | ({block.bias: bias} if block.bias else {})
    return {name: new.reshape(params[name].shape).astype(params[name].dtype) for name, new in values.items()}


def _regression(moments: Finalized, weight: np.ndarray, block: Block) -> Regression:
    return Regression.of(*moments, weight, block.width, bias=block.bias is not None)


def _newton_step(
    moments: Finalized, hessian: np.ndarray, block: Block, kept: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    no_weight = np.zeros((len(moments[0]) - len(hessian), len(hessian)))
    weight, bias = _regression(moments, no_weight, block).refit(kept[block.name])
    diagonal = np.diag(hessian)
    damped = hessian + np.diag(np.where(diagonal > 0, 0.05 * diagonal, 1))
    step = np.linalg.solve(damped, np.vstack([weight, bias]).T).T
    return step[:-1], step[-1]
