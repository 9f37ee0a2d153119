"""Cutting a model to given widths: select units, refit the layers that read them, and correct what is left.

Until the end, a removed unit is one whose outgoing weights are zero. Shapes therefore stay as they were,
and a search over widths reuses the same compiled programs.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dkjax.models.groups import UnitGroup
from dkjax.models.layers import Layer
from dkjax.models.model import read_model
from dkjax.models.program import Params
from dkjax.models.removal import Kept, narrowed, remaining
from dkjax.network.layers import Network
from dkjax.runtime.progress import Progress, silent
from dkjax.shrinking.holdout import HeldOut
from dkjax.shrinking.least_squares import LeastSquares
from dkjax.shrinking.measuring import Error, Meter
from dkjax.shrinking.rows import Rows, collect_rows
from dkjax.shrinking.selection import Ranking, Reader, rank_units
from dkjax.shrinking.sensitivities import Metric, gradients, metrics
from dkjax.shrinking.sweep import Statistics, Sweep

MAX_READERS = 8  # whose moments rank a residual stream's channels; of more, an even sample stands for all
MAX_CORRECTED = 2**25  # entries in the moments of all layers, which a correction needs at once


class Cut(NamedTuple):
    """Parameters at the original shapes, and the units of each group that they still use."""

    params: Params
    kept: Kept
    sources: Kept | None = None
    """Which original units those are, where they have changed places."""
    untuned: Params | None = None


class Cutter:
    """Fits narrower versions of one model on `rows`. The first `survey_rows` say what each unit is worth."""

    def __init__(self, meter: Meter, rows: Rows, survey_rows: int, seed: int, progress: Progress) -> None:
        self.meter, self.model, self.rows, self.seed, self.progress = meter, meter.model, rows, seed, progress
        self._surveyed = rows.first(survey_rows)
        self._groups_read: dict[str, list[UnitGroup]] = defaultdict(list)
        for group in self.model.groups:
            for name in group.layers:
                self._groups_read[name].append(group)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        self.progress("measuring sensitivities", 0)
        return metrics(self.meter, self.model.params, self._surveyed, self.seed)

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """Each group's units from most to least needed, with the rest of the model left whole."""
        sweep, waiting, rankings = self._sweep(self._surveyed), defaultdict(list), {}
        for done, (name, layer) in enumerate(self.model.readers.items()):
            self.progress("ranking units", done / len(self.model.readers))
            groups = [group for group in self._groups_read[name] if name in _sampled_readers(group)]
            if not groups:
                continue
            _, mean, covariance = sweep.statistics(name)
            problem = LeastSquares.of_layer(
                mean, covariance, layer.matrix(self.model.params), layer.bias is not None
            )
            for group in groups:
                sampled = _sampled_readers(group)
                metric = self.metrics[name] * (len(group.layers) / len(sampled))
                waiting[group.name].append(Reader(problem, group.layers[name], metric))
                if name == sampled[-1]:
                    rankings[group.name] = rank_units(waiting.pop(group.name))
        return rankings

    def cut(self, widths: Mapping[str, int]) -> Cut:
        """Go forward through the layers, fitting each one's original outputs from its already shrunk inputs."""
        width_of = {group.name: widths[name] for name, stack in self.model.stacks.items() for group in stack}
        kept = {
            group.name: np.arange(group.width) for group in self.model.groups if width_of[group.name] == group.width
        }
        params, sweep, untouched = self._copy_to_refit(self.model.params), self._sweep(self.rows), True
        for done, (name, layer) in enumerate(self.model.readers.items()):
            groups = self._groups_read[name]
            untouched = untouched and all(group.name in kept for group in groups)
            if untouched:  # nothing before this layer has changed, so it needs no refit
                continue
            self.progress("choosing units", done / len(self.model.readers))
            problem = _least_squares(sweep.statistics(name, params), layer.matrix(params), layer)
            for group in groups:
                if group.name not in kept:
                    kept[group.name] = np.sort(self.choose(group, problem, width_of[group.name]))
            layer.write(params, *problem.refit(self._features_left(name, kept)))
        return Cut(params, kept)

    def corrected(self, cut: Cut, choose: HeldOut, rounds: int) -> tuple[Cut, Error]:
        """Refit every reading layer by least squares to the error left at the output, while that helps on `choose`.

        Each round is a Gauss-Newton step with a Kronecker-factored Hessian.
        """
        params, error = cut.params, self.meter.error(cut.params, choose)
        if sum((layer.features + layer.outputs) ** 2 for layer in self.model.readers.values()) > MAX_CORRECTED:
            return cut, error
        for done in range(rounds):
            self.progress("refitting", done / rounds)
            start, steps, improved = params, self._newton_steps(params, cut.kept), False
            for length in 0.5 ** np.arange(1, 6):  # shorter and shorter, until the error has passed its least
                trial = self._copy_to_refit(start)
                for name, layer in self.model.readers.items():
                    layer.write(trial, layer.matrix(start) - length * steps[name][:-1], -length * steps[name][-1])
                if (trial_error := self.meter.error(trial, choose)).value < error.value:
                    params, error, improved = trial, trial_error, True
                elif improved:
                    break
            if not improved:
                break
        return Cut(params, cut.kept), error

    def choose(self, group: UnitGroup, problem: LeastSquares, width: int) -> np.ndarray:
        """The units to keep. `problem` is the first reader's, from its already shrunk inputs."""
        (name, units), *others = group.layers.items()
        if others:  # only the survey has seen all the readers together
            return self.rankings[group.name].order[:width]
        return rank_units([Reader(problem, units, self.metrics[name])], down_to=width).order[:width]

    def _newton_steps(self, params: Params, kept: Kept) -> dict[str, np.ndarray]:
        """For each layer, a step for its matrix with one for its bias as the last row."""
        third = self.rows.first(math.ceil(self.rows.examples / 3))
        curvatures, steps = metrics(self.meter, params, third, self.seed), {}
        for name, statistics in gradients(self.meter, params, self.rows).items():
            layer = self.model.readers[name]
            problem = _least_squares(statistics, np.zeros((layer.features, layer.outputs)), layer)
            gradient = np.vstack(problem.refit(self._features_left(name, kept)))
            hessian = 2 * curvatures[name].astype(float) * self.rows.examples / statistics.rows
            damping = np.where(np.diag(hessian) > 0, 0.05 * np.diag(hessian), 1)
            steps[name] = np.linalg.solve(hessian + np.diag(damping), gradient.T).T
        return steps

    def _features_left(self, name: str, kept: Kept) -> np.ndarray:
        left = [remaining(group.layers[name], kept[group.name]) for group in self._groups_read[name]]
        return np.flatnonzero(np.all(left, axis=0))

    def _sweep(self, rows: Rows) -> Sweep:
        return Sweep(self.model.structure, self.model.host_params, list(self.meter.batches(rows)))

    def _copy_to_refit(self, params: Params) -> Params:
        layers = self.model.readers.values()
        names = {layer.parameter.name for layer in layers} | {
            layer.bias.parameter.name for layer in layers if layer.bias
        }
        return {
            name: np.array(array) if name in names else self.model.host_params[name]
            for name, array in params.items()
        }


def cut_network(network: Network, x: np.ndarray, widths: Sequence[int], progress: Progress = silent) -> Network:
    """Keep the best units of each hidden layer and refit by least squares on all of `x`, measuring no error."""
    rows = collect_rows(x)
    model = read_model(network, rows.inputs)
    wanted = {f"hidden{depth}": width for depth, width in enumerate(widths, 1)}
    cut = Cutter(Meter(model, "rms", rows), rows, rows.examples, 0, progress).cut(wanted)
    return model.adapted.build(model.placed(narrowed(model.balanced(cut.params), model.stacks, cut.kept)), {})  # pyright: ignore


def _least_squares(statistics: Statistics, weight: np.ndarray, layer: Layer) -> LeastSquares:
    return LeastSquares.of(statistics.mean, statistics.covariance, weight, layer.bias is not None)


def _sampled_readers(group: UnitGroup) -> list[str]:
    names = list(group.layers)
    return names[:: math.ceil(len(names) / MAX_READERS)]
