"""Bounds on the distance between a network and a narrower one: on a sample, and over the input law.

Distances are root mean squares of the Euclidean distance between the outputs, in the outputs' own units.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import xlog1py
from jaxtyping import Array, Bool, Float

from dkjax.network.layers import ACTIVATIONS, Layer, Network, forward, run
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.checks import require_finite
from dkjax.theory.arguments import Floats, Number, PerLayer, Values, at_least, checked, fraction
from dkjax.theory.numerics import bound_from_log, least, log_products, log_sum, ratio, round_up, rounding


class SampleCertificate(NamedTuple):
    """`error <= sum_l residuals_l prod_(k>l) |W_k|_op` on the given rows."""

    log_bound: Floats
    error: Floats
    residuals: PerLayer
    log_gains: PerLayer
    """For each layer, the logarithm of the product of the later layers' operator norms."""

    @property
    def bound(self) -> Array:
        return jnp.exp(self.log_bound)


def kept_units_certificate(
    original: Network,
    narrow: Network,
    x: AnyArray,
    kept: Sequence[Values],
    *,
    scales: Sequence[Values] | None = None,
) -> SampleCertificate:
    """The bound that uses the narrow network's norms, with `rho_l = |W'_l a_l[J_l] + b'_l - z_l[J_(l+1)]|`.

    Args:
        kept: `J`: for each hidden layer, the original unit that each narrow unit stands for.
        scales: where a narrow unit stands for a multiple of its original, those multiples.
    """
    x = _checked_rows(original, narrow, x)
    scales = [jnp.ones(width) for width in narrow.hidden] if scales is None else scales
    shapes = [(width,) for width in narrow.hidden]
    if len(original.layers) != len(narrow.layers) or any(
        [jnp.shape(jnp.asarray(layer)) for layer in given] != shapes for given in (kept, scales)
    ):
        raise ValueError(f"expected equal depths, and kept and scales of lengths {narrow.hidden}")
    full = run(original, x)
    inputs, targets = [x], []
    for z, units, scale in zip(full.outputs[:-1], kept, scales, strict=True):
        checked("kept", units, f"indices below {z.shape[1]}", lambda j, z=z: (j >= 0) & (j < z.shape[1]))
        targets.append(z[:, jnp.asarray(units)] * jnp.asarray(scale)[None, :])
        inputs.append(ACTIVATIONS[narrow.activation](targets[-1]))
    steps = zip(narrow.layers, inputs, [*targets, full.outputs[-1]], strict=True)
    residuals = [_rms(_apply(layer, a) - z) + _rms(_rounding_error(layer, a)) for layer, a, z in steps]
    return _certificate(residuals, narrow, _rms(full.outputs[-1] - forward(narrow, x)))


def reconstruction_certificate(original: Network, narrow: Network, x: AnyArray) -> SampleCertificate:
    """The bound that uses the original's norms, with `rho_l = |zh_l - W_l eta(zh_(l-1)) - b_l|`.

    `zh_l` is the least-squares affine fit from what the narrow layer reads, and `zh_L` the narrow output.
    No correspondence between units is needed, so it also suits a network that was tuned after shrinking.
    """
    x = _checked_rows(original, narrow, x)
    if len(original.layers) != len(narrow.layers):
        raise ValueError(f"expected equal depths, not sizes {original.sizes} and {narrow.sizes}")
    small, a, residuals = run(narrow, x), x, []
    for index, layer in enumerate(original.layers):
        z = fit = _apply(layer, a)  # the first layer reads x itself, so its fit is exact
        if index == len(original.layers) - 1:
            fit = small.outputs[-1]
        elif index > 0:
            design = jnp.pad(small.inputs[index], ((0, 0), (0, 1)), constant_values=1)
            fit = jnp.matmul(design, jnp.linalg.lstsq(design, z)[0], precision="highest")
        residuals.append(_rms(fit - z) + _rms(_rounding_error(layer, a)))
        a = ACTIVATIONS[original.activation](fit)
    return _certificate(residuals, original, _rms(forward(original, x) - small.outputs[-1]))


class HeldOutCertificate(NamedTuple):
    """Two statements about the input law. Each holds with probability `1 - alpha`."""

    log_bound: Floats
    """The first: the distance is at most `bound`."""
    error: Floats
    log_gap: Floats
    """The logarithm of `gap_bound` on the box."""
    worst: Floats
    exceeding: Floats
    """The second, which needs no box: at most this share of inputs are further apart than `worst`."""

    @property
    def bound(self) -> Array:
        return jnp.exp(self.log_bound)


def held_out_certificate(
    original: Network, narrow: Network, x: AnyArray, *, low: Values, high: Values, alpha: Values = 0.05
) -> HeldOutCertificate:
    """Confidence bounds from independent rows `x` that played no part in making or choosing `narrow`.

    Every input that the law can produce must lie between `low` and `high`, which must not be read off `x`.
    A row outside them is an error or, under `jit`, makes the bound infinite.
    """
    x = _checked_rows(original, narrow, x)
    low, high = _box(original, low, high)
    outside = jnp.sum(jnp.any((x < low[None, :]) | (x > high[None, :]), axis=1))
    checked("the number of rows outside low and high", outside, "0", lambda count: count == 0)
    difference = forward(original, x) - forward(narrow, x)
    error, log_gap = _rms(difference), gap_bound(original, narrow, low=low, high=high, log=True)
    share = jnp.where(error == 0, 0, jnp.exp(2 * (jnp.log(error) - log_gap)))
    log_bound = round_up(log_gap + round_up(jnp.log(mean_bound(jnp.minimum(share, 1), len(x), alpha=alpha))) / 2)
    worst = jnp.max(jnp.linalg.norm(difference, axis=1))
    exceeding = mean_bound(0.0, len(x), alpha=alpha)
    return HeldOutCertificate(jnp.where(outside > 0, jnp.inf, log_bound), error, log_gap, worst, exceeding)


def mean_bound(mean: Values, n: Values, *, alpha: Values = 0.05) -> Array:
    """From the mean of `n` independent values in [0, 1], a `1 - alpha` upper bound on their expectation:

        max {p : kl(mean, p) <= log(1 / alpha) / n}

    >>> round(float(mean_bound(0.0, 100)), 4)  # the rule of three
    0.0295
    """
    q = checked("mean", mean, "from 0 to 1", lambda value: (value >= 0) & (value <= 1))
    level = round_up(-jnp.log(fraction("alpha", alpha))) / at_least("n", n, 1)

    def excluded(p: Floats) -> Bool[Array, "..."]:
        # `kl` as two terms that are never negative. Its usual two cancel when `n` is large.
        return _excess(q, p - q) + _excess(1 - q, q - p) > level

    low = jnp.maximum(q, -jnp.expm1(-level))
    return jnp.minimum(least(excluded, low, jnp.ones_like(low)) * (1 + 4 * rounding(q)), 1)


def _excess(base: Floats, step: Floats) -> Floats:
    """`step - base log(1 + step / base)`, by the series of `artanh` where the two nearly cancel."""
    v = step / (2 * base + step)
    series = step * v - 2 * base * sum(v ** (2 * k + 1) / (2 * k + 1) for k in range(1, 12))
    return jnp.where(jnp.abs(v) < 0.2, series, step - xlog1py(base, ratio(step, base)))


def gap_bound(original: Network, narrow: Network, *, low: Values, high: Values, log: bool = False) -> Array:
    """`M`: no input between `low` and `high` sets the outputs further apart, by interval arithmetic."""
    first, first_scale = _output_box(original, *_box(original, low, high))
    second, second_scale = _output_box(narrow, *_box(narrow, low, high))
    scale = jnp.maximum(first_scale, second_scale)
    gaps = first * jnp.exp(first_scale - scale) - second[::-1] * jnp.exp(second_scale - scale)
    return bound_from_log(scale + jnp.log(jnp.linalg.norm(jnp.max(jnp.abs(gaps), axis=0))), log)


def _output_box(network: Network, low: Array, high: Array) -> tuple[Array, Array]:
    """The two corners of a box around the outputs, divided by a factor whose logarithm comes second."""
    box, log_scale = jnp.stack([low, high]), jnp.zeros(())
    for index, (weight, bias) in enumerate(network.layers):
        # The activations are increasing and positively homogeneous, so corners and factors pass through.
        box = ACTIVATIONS[network.activation](box) if index else box
        signed = jnp.concatenate([jnp.maximum(weight, 0), jnp.minimum(weight, 0)])
        layer, corners = Layer(signed, bias * jnp.exp(-log_scale)), jnp.hstack([box, box[::-1]])
        box = _apply(layer, corners) + jnp.array([[-1.0], [1.0]]) * _rounding_error(layer, corners)
        size = jnp.maximum(jnp.max(jnp.abs(box)), 1)
        box, log_scale = box / size, log_scale + jnp.log(size)
    return box, log_scale


def _box(network: Network, low: Values, high: Values) -> tuple[Array, Array]:
    ends = [checked("low and high", end, "finite", lambda value: abs(value) < jnp.inf) for end in (low, high)]
    shape = (network.sizes[0],)
    if any(end.shape not in {(), shape} for end in ends):
        raise ValueError(f"low and high must each be one value, or one for each of the {shape[0]} inputs")
    at_least("high - low", ends[1] - ends[0])
    return jnp.broadcast_to(ends[0], shape), jnp.broadcast_to(ends[1], shape)


def _checked_rows(original: Network, narrow: Network, x: AnyArray) -> Array:
    if len({(net.sizes[0], net.sizes[-1], net.activation) for net in (original, narrow)}) > 1:
        raise ValueError("the two networks must have the same inputs, outputs and activation")
    require_finite("x", x)
    x = jnp.asarray(x, float)
    if x.ndim != 2 or len(x) == 0 or x.shape[1] != original.sizes[0]:
        raise ValueError(f"x must be (rows, {original.sizes[0]}), not of shape {x.shape}")
    return x


def _certificate(residuals: list[Array], network: Network, error: Array) -> SampleCertificate:
    later = [jnp.linalg.norm(layer.weight, 2) for layer in network.layers[1:]]
    rho, log_gains = jnp.stack(residuals), log_products(jnp.log(jnp.array([*later, 1.0])))
    return SampleCertificate(round_up(log_sum(jnp.log(rho) + log_gains), len(rho)), error, rho, log_gains)


def _apply(layer: Layer, a: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
    return forward(Network((layer,)), a)


def _rounding_error(layer: Layer, a: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
    """An allowance for rounding in each output of `layer`, which grows like the root of the number of terms."""
    sizes = _apply(Layer(jnp.abs(layer.weight), jnp.abs(layer.bias)), jnp.abs(a))
    return rounding(sizes) / 3 * (a.shape[1] + 1) ** 0.5 * sizes


def _rms(rows: Float[Array, "rows outputs"]) -> Number:
    return jnp.linalg.norm(rows) / len(rows) ** 0.5
