"""The least-squares problem from a layer's features to its outputs."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

Weight = Float[np.ndarray, "features outputs"]


class LeastSquares(NamedTuple):
    """Features are scaled to unit variance, so that nothing depends on how the units were scaled."""

    gram: Float[np.ndarray, "features features"]
    cross: Weight
    scale: Float[np.ndarray, " features"]
    feature_mean: Float[np.ndarray, " features"]
    target_mean: Float[np.ndarray, " outputs"]

    @staticmethod
    def of(mean: np.ndarray, covariance: np.ndarray, weight: Weight, bias: bool) -> "LeastSquares":
        """From the moments of `[features, targets]`. The ridge pulls towards the present `weight`.

        Without a `bias` to absorb the means, the features have to reproduce those too.
        """
        size = len(weight)
        if not bias:
            mean, covariance = np.zeros_like(mean), covariance[:size] + np.outer(mean[:size], mean)
        variance = np.diag(covariance)[:size]
        varies = variance > 1e-12 * mean[:size] ** 2
        scale = varies / np.sqrt(np.where(varies, variance, 1))
        gram = covariance[:size, :size] * scale * scale[:, None]
        ridge = _ridge(gram)
        cross = covariance[:size, size:] * scale[:, None] + ridge * weight * (variance * scale)[:, None]
        return LeastSquares(gram + ridge * np.eye(size), cross, scale, mean[:size], mean[size:])

    @staticmethod
    def of_layer(mean: np.ndarray, covariance: np.ndarray, weight: Weight, bias: bool) -> "LeastSquares":
        """From the features' moments alone, with `features @ weight` as the targets."""
        return LeastSquares.of(
            np.append(mean, mean @ weight), np.hstack([covariance, covariance @ weight]), weight, bias
        )

    def refit(self, features: Int[np.ndarray, " kept"]) -> tuple[Weight, Float[np.ndarray, " outputs"]]:
        """The best weight and bias from these features. The other features' rows are zero."""
        factor = scipy.linalg.cho_factor(self.gram[np.ix_(features, features)])
        weight = np.zeros_like(self.cross)
        weight[features] = scipy.linalg.cho_solve(factor, self.cross[features]) * self.scale[features, None]
        return weight, self.target_mean - self.feature_mean @ weight


def _ridge(correlations: np.ndarray) -> float:
    """The least ridge that safely outweighs the negative eigenvalues left by float32 rounding."""
    for ridge in 1e-6 * 4.0 ** np.arange(10):
        with suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(correlations + ridge / 2 * np.eye(len(correlations)))
            return ridge
    raise ValueError("a layer's moments are not a covariance matrix")
