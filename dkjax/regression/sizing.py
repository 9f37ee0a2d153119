"""The account of a fit that a user reads: each layer's widths, and the errors on the reporting rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from dkjax.network.layers import count_parameters
from dkjax.regression.folds import Fold, Targets
from dkjax.regression.linear import linear_predictions
from dkjax.regression.repeats import Dataset
from dkjax.regression.wide_network import Wide
from dkjax.runtime.tabular import Tabular
from dkjax.shrinking.analyze import Analysis

MODELS = {"wide": "wide network", "small": "small network", "linear": "linear model"}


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
    held_out_rows: int
    notes: list[str]
    analysis: Analysis
    """The wide network's spectra."""
    observed: Targets | None
    predicted: Targets | None
    """The held-out targets, and the small network's predictions of them. Neither is saved or pickled."""

    def columns(self) -> dict[str, object]:
        return {
            "layer": [f"hidden{index + 1}" for index in range(len(self.trained))],
            "trained width": self.trained,
            "dead units": self.dead,
            "N": np.round(self.dof, 1),
            "chosen width": self.chosen,
        }

    def remarks(self) -> list[str]:
        return [
            f"N is an estimate at lam = {self.lam:.2g} x trace. The wide network has radius {self.radius:.3g}.",
            f"Root-mean-square error on {self.held_out_rows:,} held-out rows:",
            *(
                f"  {name:<14}{self.errors[model]:>10.4g}  ({self.parameters[model]:,} parameters)"
                for model, name in MODELS.items()
            ),
            *self.notes,
        ]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "observed": None, "predicted": None}


class Tested(NamedTuple):
    """A reporting fold, and the two networks' standardised predictions for its held-out rows."""

    fold: Fold
    wide: Targets
    small: Targets

    def in_target_units(self) -> dict[str, Targets]:
        predicted = {"wide": self.wide, "small": self.small, "linear": linear_predictions(self.fold)}
        return {model: self.fold.target.restore(values) for model, values in predicted.items()}


def describe(
    data: Dataset, wide: Wide, lam: float, sizes: tuple[int, ...], tests: list[Tested], notes: Sequence[str]
) -> Sizing:
    """`sizes` are those of the small network, which came from `wide` at `lam`."""
    observed = np.vstack([data.y[test.fold.held_out] for test in tests])
    by_fold = [test.in_target_units() for test in tests]
    predicted = {model: np.vstack([fold[model] for fold in by_fold]) for model in MODELS}
    errors = {model: _root_mean_square(observed - predicted[model]) for model in MODELS}
    notes = list(notes)
    if errors["linear"] < errors["small"]:
        notes.append("The linear model did better than the network on this table.")
    if data.independent_rows < data.given_rows:
        notes.append(
            f"The {data.given_rows:,} rows count as {data.independent_rows:,} independent ones, "
            "because copies of a row, and the rows of a group, were held out together."
        )
    without_rows = {name: layer.without_rows() for name, layer in wide.analysis.layers.items()}
    shapes = {"wide": wide.network.sizes, "small": sizes, "linear": (sizes[0], sizes[-1])}
    return Sizing(
        trained=list(wide.network.hidden),
        dead=[layer.dead for layer in wide.analysis.layers.values()],
        dof=[dof.estimate for dof in wide.analysis.dof(lam).values()],
        chosen=list(sizes[1:-1]),
        lam=lam,
        radius=wide.radius,
        parameters={model: count_parameters(shapes[model]) for model in MODELS},
        errors=errors,
        held_out_rows=len(observed),
        notes=notes,
        analysis=replace(wide.analysis, layers=without_rows),
        observed=observed,
        predicted=predicted["small"],
    )


def _root_mean_square(values: Targets) -> float:
    """SciPy's norm of a vector scales before it squares, so that 1e160 does not overflow."""
    return float(scipy.linalg.norm(values.ravel()) / values.size**0.5)
