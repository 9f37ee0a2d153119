"""Theorem 1 as an algorithm: a narrower network by kernel quadrature (Appendix A).

The teacher is a finite network in its canonical scaling, and the input law is uniform on the given rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dkjax.network.ball import Radii
from dkjax.network.layers import Layer, Network, activations, forward, layer_shapes
from dkjax.network.rescaling import canonical_scales, rescale
from dkjax.runtime.annotations import AnyArray, RandomKey
from dkjax.runtime.checks import require_finite
from dkjax.spectra.gram import degrees_of_freedom, gram_eigh, leverage_scores
from dkjax.theory.approximation import approximation_bound, class_radii, teacher_radii, unit_measure
from dkjax.theory.arguments import Number, PerLayer, Scalar, Values, fraction, per_hidden_layer, positive
from dkjax.theory.numerics import ratio
from dkjax.theory.widths import lam_for_width, sufficient_width

_matmul = partial(jnp.matmul, precision="highest")


class Quadrature(NamedTuple):
    """A narrower network and its diagnostics. Vectors have one entry for each hidden layer."""

    network: Network
    sources: tuple[Array, ...]
    """For each new unit, the teacher's unit that it was drawn from. A unit can be drawn more than once."""
    scales: tuple[Array, ...]
    """Each new unit approximates its source times this."""
    error: Number
    """The root mean square, over the rows, of the distance between the two networks' outputs."""
    log_delta1: Number
    radii: Radii
    """Those of the class F (Eq. 6)."""
    lam: PerLayer
    """Relative to the trace, which the canonical scaling makes 1."""
    dof: PerLayer
    sufficient_widths: Int[Array, " layers"]
    wide_enough: Bool[Array, ""]
    """Whether all widths meet Eq. 9. If so, a leverage draw passes with probability `delta / 2` or more."""
    weight_ratio: PerLayer
    """`mean(w^2)` over its limit, `1 / (1 - delta)`."""
    ridge_ratio: PerLayer
    """The largest ridge minimum over its limit, `4 lam R^2`."""
    draws: Int[Array, " layers"]

    @property
    def delta1(self) -> Array:
        """Eq. 7. It bounds `error` if `conditions_hold`."""
        return jnp.exp(self.log_delta1)

    @property
    def conditions_hold(self) -> Array:
        """Whether every layer's draw passed. If so the network meets Eqs. 6-8, at any widths."""
        return jnp.all((self.weight_ratio <= 1) & (self.ridge_ratio <= 1), axis=-1)


def build_quadrature(
    key: RandomKey,
    teacher: Network,
    x: AnyArray,
    widths: Sequence[int],
    *,
    lam: Values | None = None,
    delta: Scalar = 0.1,
    oversampling: Scalar | None = None,
    sampling: str = "leverage",
    max_draws: Scalar = 100,
) -> Quadrature:
    """Build Theorem 1's network with these hidden widths, working back from the output.

    Each layer draws `m` units with replacement, unit `j` with probability `p_j = [S (S + lam)^-1]_jj / N`,
    and scales them by `1 / sqrt(m p_j)`. Ridge regression at `lam` refits the next layer on them. It redraws
    until both of the proof's conditions hold; failing that, it keeps the draw that came closest.

    Args:
        widths: one for each hidden layer; static under `jit`.
        lam: one value, or one for each hidden layer. By default, the least at which each width meets Eq. 9.
        oversampling: choose `lam` by `width = oversampling * N(lam)` instead. Eq. 9 asks for about 30;
            1 or 2 gives a far more accurate network, though nothing guarantees that a draw passes.
        sampling: "leverage", or "uniform", which draws every live unit with the same probability.

    >>> from dkjax.network.layers import init_network
    >>> keys = jax.random.split(jax.random.key(0), 3)
    >>> teacher, x = init_network(keys[0], (2, 512, 1)), jax.random.normal(keys[1], (256, 2))
    >>> built = build_quadrature(keys[2], teacher, x, (200,))
    >>> built.network.hidden, bool(built.conditions_hold), bool(built.error <= built.delta1)
    ((200,), True, True)
    """
    layers = len(teacher.hidden)
    if layers == 0 or jnp.ndim(x) != 2 or len(x) == 0:
        raise ValueError(f"expected hidden layers and (rows, inputs), not {teacher.sizes} and {jnp.shape(x)}")
    if not isinstance(widths, Sequence) or len(widths) != layers:
        raise ValueError(f"widths must be a sequence with one for each of the {layers} hidden layers")
    if sampling not in ("leverage", "uniform"):
        raise ValueError(f"sampling must be 'leverage' or 'uniform', not {sampling!r}")
    if lam is not None and oversampling is not None:
        raise ValueError("give lam or oversampling, not both")
    require_finite("x", x)
    widths = tuple(width for _, width in layer_shapes((teacher.sizes[0], *widths)))
    lam = None if lam is None else per_hidden_layer("lam", positive("lam", lam), layers)
    oversampling = None if oversampling is None else positive("oversampling", oversampling)
    settings = _Settings(fraction("delta", delta), oversampling, positive("max_draws", max_draws))
    return _build(key, teacher, jnp.asarray(x, float), lam, settings, widths, sampling)


class _Settings(NamedTuple):
    delta: Array
    oversampling: Array | None
    max_draws: Array


class _Draw(NamedTuple):
    sources: Array
    scales: Array
    weight: Array
    """From the new units to the next layer's."""
    weight_ratio: Array
    ridge_ratio: Array

    @property
    def violation(self) -> Array:
        return jnp.maximum(self.weight_ratio, self.ridge_ratio)


@partial(jax.jit, static_argnums=(5, 6))
def _build(
    key: RandomKey,
    original: Network,
    x: Array,
    lams: Array | None,
    settings: _Settings,
    widths: tuple[int, ...],
    sampling: str,
) -> Quadrature:
    units = canonical_scales(original, [jnp.sqrt(jnp.mean(a**2, axis=0)) for a in activations(original, x)])
    teacher = rescale(original, units)
    hidden, radii, delta = activations(teacher, x), teacher_radii(teacher), settings.delta
    # The outputs are all kept, unscaled, and each has its own row's share of R^2.
    sources, scales = jnp.arange(teacher.sizes[-1]), jnp.ones(teacher.sizes[-1])
    budgets = jnp.sum(teacher.layers[-1].weight ** 2, axis=0)
    layers, draws, lam_used, dof, counts = [], [], [], [], []
    for index in reversed(range(len(widths))):
        mu, root = _square_root(hidden[index])
        lam = (
            lam_for_width(mu, widths[index], delta=delta, oversampling=settings.oversampling)
            if lams is None
            else lams[index]
        )
        weight, bias = teacher.layers[index + 1]
        measure = unit_measure(teacher.layers[index])
        scores = leverage_scores(root * len(root) ** 0.5, lam) if sampling == "leverage" else 1.0
        attempt = partial(
            _draw,
            width=widths[index],
            p=_normalised(scores * (units[index] > 0)),
            root=root,
            targets=_matmul(root, weight[:, sources]),
            lam=lam,
            weight_costs=(1 - delta) * measure,
            ridge_limits=4 * lam * budgets[sources],
        )
        draw, count = _redraw(jax.random.fold_in(key, index), attempt, settings.max_draws)
        layers.insert(0, Layer(draw.weight * scales[None, :], bias[sources] * scales))
        sources, scales, budgets = draw.sources, draw.scales, radii.weight[index] ** 2 * measure
        draws.insert(0, draw)
        lam_used.insert(0, lam)
        dof.insert(0, degrees_of_freedom(mu, lam))
        counts.insert(0, count)
    weight, bias = teacher.layers[0]
    network = teacher.with_layers([Layer(weight[:, sources] * scales[None, :], bias[sources] * scales), *layers])
    lam, dof = jnp.stack(lam_used), jnp.stack(dof)
    sufficient = sufficient_width(dof, delta=delta)
    return Quadrature(
        network=network,
        sources=tuple(draw.sources for draw in draws),
        scales=tuple(draw.scales * own[draw.sources] for draw, own in zip(draws, units, strict=True)),
        error=jnp.linalg.norm(forward(network, x) - forward(original, x)) / len(x) ** 0.5,
        log_delta1=approximation_bound(radii, lam, delta=delta, log=True),
        radii=class_radii(radii, delta=delta),
        lam=lam,
        dof=dof,
        sufficient_widths=sufficient,
        wide_enough=jnp.all(jnp.array(widths) >= sufficient),
        weight_ratio=jnp.stack([draw.weight_ratio for draw in draws]),
        ridge_ratio=jnp.stack([draw.ridge_ratio for draw in draws]),
        draws=jnp.stack(counts),
    )


def _square_root(a: Float[Array, "rows units"]) -> tuple[Float[Array, " rank"], Float[Array, "rank units"]]:
    """The eigenvalues of `S = a.T @ a / rows` and a `root` with `root.T @ root = S`, to replace the rows."""
    mu, vectors = gram_eigh(a.T * (a.shape[1] / len(a)) ** 0.5)
    return mu, jnp.sqrt(mu)[:, None] * vectors.T


def _normalised(scores: Array) -> Array:
    """Probabilities. In a wholly dead layer any unit will do."""
    return jnp.where(jnp.sum(scores) > 0, ratio(scores, jnp.sum(scores)), 1 / len(scores))


def _draw(
    key: RandomKey,
    *,
    width: int,
    p: Float[Array, " units"],
    root: Float[Array, "rank units"],
    targets: Float[Array, "rank outputs"],
    lam: Number,
    weight_costs: Float[Array, " units"],
    ridge_limits: Float[Array, " outputs"],
) -> _Draw:
    sources = jax.random.choice(key, len(p), (width,), p=p)
    scales = 1 / jnp.sqrt(width * p[sources])
    features = root[:, sources] * scales[None, :]
    left, singular, right = jnp.linalg.svd(features, full_matrices=False)
    # Repeated units leave singular values that are only rounding, and a small `lam` would amplify them.
    real = singular > 10 * jnp.finfo(singular.dtype).eps * singular[0]
    weight = _matmul(right.T, (real * singular / (singular**2 + lam))[:, None] * _matmul(left.T, targets))
    minima = jnp.sum((targets - _matmul(features, weight)) ** 2, axis=0) + lam * jnp.sum(weight**2, axis=0)
    ratios = jnp.sum(weight_costs[sources] * scales**2), jnp.max(ratio(minima, ridge_limits))
    return _Draw(sources, scales, weight, *ratios)


def _redraw(key: RandomKey, attempt: partial[_Draw], max_draws: Array) -> tuple[_Draw, Array]:
    """The first draw that passes, or else the closest, and the number made."""

    def again(state: tuple[_Draw, Array]) -> tuple[_Draw, Array]:
        best, count = state
        draw = attempt(jax.random.fold_in(key, count))
        better = (count == 0) | (draw.violation < best.violation)
        return jax.tree.map(partial(jnp.where, better), draw, best), count + 1

    # Starting from a blank that fails compiles the draw once, not twice.
    blank = jax.tree.map(lambda leaf: jnp.full(leaf.shape, 2, leaf.dtype), jax.eval_shape(attempt, key))
    return jax.lax.while_loop(lambda s: (s[0].violation > 1) & (s[1] < max_draws), again, (blank, jnp.array(0)))
