"""The method "erm" for a table: choose a recipe on some folds, measure it on others, and follow it on every row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.stats import norm

from dkjax.network.layers import Network
from dkjax.regression.choosing import Recipe
from dkjax.regression.conformal import Conformal
from dkjax.regression.folds import Fold, Folds, Inputs, Targets, predictions
from dkjax.regression.repeats import Dataset
from dkjax.regression.sizing import Sizing, Tested, describe
from dkjax.regression.wide_network import Wide
from dkjax.runtime.progress import Progress
from dkjax.runtime.threads import in_threads


class NetworkPredictor(NamedTuple):
    """One network that predicts as a `Posterior` does, with the same spread at every row. All is standardised."""

    network: Network
    noise: Float[np.ndarray, " outputs"]
    """The root mean square of the held-out residuals."""
    conformal: Conformal

    def predict(self, x: Inputs) -> Targets:
        return predictions(self.network, x)

    def std(self, x: Inputs) -> Targets:
        return np.tile(self.noise, (len(x), 1))

    def log_likelihood(self, x: Inputs, y: Targets) -> Float[np.ndarray, " rows"]:
        return np.sum(norm.logpdf(y, self.predict(x), self.noise), axis=1)

    def interval(self, x: Inputs, level: float, of: str) -> tuple[Targets, Targets]:
        if of != "observation":
            raise ValueError(f"the method 'erm' has intervals only for an observation, not for {of!r}")
        half_width, rows = self.conformal.threshold(level), len(self.conformal.scores)
        if np.isinf(half_width).any():
            raise ValueError(
                f"{rows} independent held-out rows are too few for a level above {rows / (rows + 1):.4f}"
            )
        centre = self.predict(x)
        return centre - half_width, centre + half_width


def fit_least_squares(
    data: Dataset, folds: Folds, recipe: Recipe, progress: Progress
) -> tuple[NetworkPredictor, Sizing]:
    def follow(fold: Fold) -> tuple[Wide, Network]:
        (wide,) = recipe.trainer.wides([(fold, recipe.radius)])
        return wide, wide.shrunk(recipe.lam, recipe.retrain)

    progress("measuring the error", 0)
    *reports, (wide, small) = in_threads(follow, [*folds.reporting, folds.final])
    tests = [Tested(one.fold, one.fold.predict(one.network), one.fold.predict(cut)) for one, cut in reports]
    sizing = describe(data, wide, recipe.lam or wide.analysis.lam, small.sizes, tests, recipe.notes)
    rows = np.concatenate([fold.held_out for fold in folds.reporting])
    predicted = np.vstack([test.fold.target.restore(test.small) for test in tests])
    residuals = folds.final.y[rows] - folds.final.target.standardise(predicted)
    conformal = Conformal.of(np.abs(residuals), data.families.of_row[rows])
    return NetworkPredictor(small, np.sqrt(np.mean(residuals**2, axis=0)), conformal), sizing
