"""A single network's uncertainty, from its residuals on held-out rows."""

from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from dkjax.network.layers import Network
from dkjax.posterior.posterior import checked_level
from dkjax.regression.folds import predictions


class Conformal(NamedTuple):
    """Predicts like a `Posterior`, with the same spread at every row."""

    network: Network
    residuals: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        return predictions(self.network, x)

    def std(self, x: np.ndarray) -> np.ndarray:
        return np.tile(np.sqrt(np.mean(self.residuals**2, axis=0)), (len(x), 1))

    def interval(self, x: np.ndarray, level: float, of: str) -> tuple[np.ndarray, np.ndarray]:
        """The prediction, plus and minus the `ceil((n + 1) level)`-th smallest of the n absolute residuals."""
        if of != "observation":
            raise ValueError(f"the method 'erm' has intervals only for an observation, not for {of!r}")
        rows = len(self.residuals)
        rank = int(np.ceil((rows + 1) * checked_level(level) - 1e-9))
        if rank > rows:
            raise ValueError(f"{rows} held-out rows are too few for a level above {rows / (rows + 1):.4f}")
        centre, reach = self.predict(x), np.sort(np.abs(self.residuals), axis=0)[rank - 1]
        return centre - reach, centre + reach

    def log_likelihood(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Under Gaussian noise as large as the residuals."""
        return np.sum(norm.logpdf(y, self.predict(x), self.std(x)), axis=1)
