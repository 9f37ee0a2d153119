"""Shrinking one layer of a model from any library, given only its input's moments and its weight."""

from typing import Any, NamedTuple

import numpy as np

from dkjax.runtime.arrays import as_array
from dkjax.runtime.checks import require_finite
from dkjax.shrinking.least_squares import LeastSquares
from dkjax.shrinking.selection import Reader, rank_units
from dkjax.spectra.moments import Moments
from dkjax.spectra.stream import spectrum_of_moments


class ShrunkLayer(NamedTuple):
    """`a[..., kept] @ weight + bias_shift` stands in for `a @ original_weight`."""

    kept: np.ndarray
    weight: np.ndarray
    bias_shift: np.ndarray
    """Add this to the layer's bias."""
    layer_error: float
    """The root-mean-square change of this layer's output over its standard deviation, on the rows that
    fitted it. It is neither held out nor the model's error."""


def shrink_layer(
    moments: Moments, weight: Any, *, width: int | None = None, keep: float | None = None, bias: bool = True
) -> ShrunkLayer:
    """Choose which of a layer's inputs to keep, and refit the layer on those.

    Args:
        moments: of the layer's input, gathered by a hook with `Moments.update`.
        weight: the layer's, as (in, out). For a `torch.nn.Linear` that is `layer.weight.T`.
        width, keep: how many inputs to keep, or what share of them.
        bias: False if the layer has no bias to absorb a shift.
    """
    weight = np.asarray(as_array(weight), float)
    if weight.ndim != 2 or len(weight) != moments.width:
        raise ValueError(f"weight must be (in, out) with in = {moments.width}, not {weight.shape}")
    if (width is None) == (keep is None):
        raise ValueError("give exactly one of width and keep")
    count = width if keep is None else int(np.ceil(keep * moments.width - 1e-9))
    if count is None or not 1 <= count <= moments.width:
        raise ValueError(f"between 1 and {moments.width} inputs can be kept, not {count}")
    require_finite("weight", weight)
    inputs = spectrum_of_moments(moments, "the layer's input")
    if inputs.rows <= count:
        raise ValueError(f"{inputs.rows} rows are too few to refit {count} inputs")
    problem = LeastSquares.of_layer(inputs.mean, inputs.covariance, weight, bias)
    kept = np.sort(rank_units([Reader(problem, np.arange(moments.width))], down_to=count).order[:count])
    refitted, shift = problem.refit(kept)
    change = refitted - weight
    squared = np.sum(change * (inputs.covariance @ change)) + np.sum((inputs.mean @ change + shift) ** 2)
    error = np.sqrt(max(squared, 0) / max(np.sum(weight * (inputs.covariance @ weight)), 1e-300))
    return ShrunkLayer(kept, refitted[kept].astype(np.float32), shift.astype(np.float32), float(error))
