"""Empirical risk minimisation over the class F (section 4.2)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from dkjax.estimators.descent import descend, rise_and_fall
from dkjax.estimators.optimizers import blockwise, polar, scale_blocks, soap
from dkjax.network.ball import Radii, block_norm, norms, project
from dkjax.network.layers import Network, init_network, run
from dkjax.network.rows import regression_rows

Optimizer = Literal["auto", "blockwise", "soap"] | optax.GradientTransformation


class ErmFit(NamedTuple):
    """A fitted network and its diagnostics, as a pytree of arrays."""

    network: Network
    losses: Array
    """Each step's mean squared error on its batch."""
    risk: Array
    """The final mean squared error on all rows. NaN means that the steps were too long."""
    stationarity: Array
    """The norm of the part of the gradient that the constraints do not cancel; 0 at a smooth solution."""
    binding: Radii
    """For each layer, whether its weight and its bias lie on their spheres (to 1%)."""


def fit_erm(
    key: Array,
    x: Any,
    y: Any,
    *,
    hidden: Sequence[int] | None = None,
    radii: Radii,
    activation: str = "relu",
    steps: int = 10_000,
    batch_size: int | None = 2048,
    optimizer: Optimizer = "auto",
    learning_rate: Any = 0.1,
    init: Network | None = None,
    mask: Any = None,
) -> ErmFit:
    """Minimise `mean_i |y_i - f(x_i)|^2` over networks `f` whose weights and biases lie within `radii`.

    Works under `jit`, and under `vmap` over keys, radii and masks. Standardise `x` and `y` first.

    Args:
        hidden: the widths of a random start with this `activation`. Or pass `init`, a network to start from.
        batch_size: rows in each step; None, or at least as many as there are, gives full-batch descent.
        optimizer: "blockwise" takes cheap steps, and "soap" takes dearer, preconditioned ones. "auto" is
            "soap" once a batch has four rows for each unit of the widest layer, which hides that cost.
            An Optax optimiser is used as it is, with a projection after each step.
        learning_rate: the longest step of the named optimisers, as a share of each block's radius.
        mask: which rows to use, so that folds of one table share a compiled program.

    >>> x = jnp.linspace(-1, 1, 64)[:, None]
    >>> fit = fit_erm(jax.random.key(0), x, jnp.abs(x), hidden=(8,), radii=Radii(3.0, 1.0), steps=300)
    >>> bool(fit.risk < 1e-4)
    True
    """
    x, y = regression_rows(x, y)
    radii.check()
    if len(x) == 0:
        raise ValueError("there are no rows to fit")
    if steps < 1 or (batch_size is not None and batch_size < 1):
        raise ValueError(f"steps and batch_size must be positive, not {steps} and {batch_size}")
    if mask is not None and jnp.shape(mask) != (len(x),):
        raise ValueError(f"mask must have one entry for each of the {len(x)} rows, not {jnp.shape(mask)}")
    if (hidden is None) == (init is None):
        raise ValueError("give either hidden, for a random start, or init")
    start: Network = init or _random_start(
        key, (x.shape[1], *(() if hidden is None else hidden), y.shape[1]), activation
    )
    if start.sizes[-1] != y.shape[1]:
        raise ValueError(f"init has {start.sizes[-1]} outputs, but y has {y.shape[1]}")
    if optimizer == "auto":
        optimizer = "soap" if min(batch_size or len(x), len(x)) >= 4 * max(start.sizes) else "blockwise"
    mask = None if mask is None else jnp.asarray(mask, dtype=bool)
    radii = radii.per_layer(len(start.layers))
    return _fit(key, start, x, y, mask, radii, learning_rate, optimizer, steps, batch_size)


@partial(jax.jit, static_argnums=(1, 2))
def _random_start(key: Array, sizes: tuple[int, ...], activation: str) -> Network:
    return init_network(jax.random.fold_in(key, 1), sizes, activation=activation)


def squared_errors(network: Network, batch: tuple[Array, Array]) -> Array:
    """Each row's `|y - f(x)|^2`."""
    x, y = batch
    return jnp.sum((run(network, x).outputs[-1] - y) ** 2, axis=-1)


@partial(jax.jit, static_argnames=("optimizer", "steps", "batch_size"))
def _fit(
    key: Array,
    start: Network,
    x: Array,
    y: Array,
    mask: Array | None,
    radii: Radii,
    learning_rate: Array,
    optimizer: Optimizer,
    steps: int,
    batch_size: int | None,
) -> ErmFit:
    if isinstance(optimizer, str):
        optimizer = _named_optimizer(optimizer, start, radii, rise_and_fall(learning_rate, steps))
    network, losses = descend(
        key,
        start,
        squared_errors,
        (x, y),
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        mask=mask,
        project=lambda network: project(network, radii),
    )
    risk, gradient = _risk_and_gradient(network, x, y, mask)
    binding = Radii(*(norm >= 0.99 * radius for norm, radius in zip(norms(network), radii, strict=True)))
    leftover = jax.tree.map(_unbalanced_gradient, gradient, network, radii.like(network))
    return ErmFit(network, losses, risk, optax.tree.norm(leftover), binding)


def _named_optimizer(
    name: str, start: Network, radii: Radii, schedule: optax.Schedule
) -> optax.GradientTransformation:
    directions = {"blockwise": blockwise(), "soap": polar(soap())}
    if name not in directions:
        raise ValueError(f"optimizer must be 'auto', 'blockwise', 'soap' or from Optax, not {name!r}")
    # A ball far larger than a random start says nothing about how far there is to go.
    reach = jax.tree.map(
        lambda radius, block: jnp.minimum(radius, max(2, block.shape[-1] ** 0.5, len(block) ** 0.5)),
        radii.like(start),
        start,
    )
    return optax.chain(directions[name], scale_blocks(reach), optax.scale_by_learning_rate(schedule))


def _risk_and_gradient(network: Network, x: Array, y: Array, mask: Array | None) -> tuple[Array, Network]:
    """Over all rows, a chunk at a time, so that memory does not grow with rows times width."""
    used = jnp.ones(len(x)) if mask is None else mask
    chunks = -(-len(x) // 8192)

    def chunked(column: Array) -> Array:
        padding = [(0, -len(x) % chunks)] + [(0, 0)] * (column.ndim - 1)
        return jnp.pad(column, padding).reshape(chunks, -1, *column.shape[1:])

    def add(total: Any, chunk: Any) -> tuple[Any, None]:
        x, y, shares = chunk
        part = jax.value_and_grad(lambda network: jnp.sum(shares * squared_errors(network, (x, y))))(network)
        return optax.tree.add(total, part), None

    zero = (jnp.zeros((), x.dtype), optax.tree.zeros_like(network))
    return jax.lax.scan(add, zero, (chunked(x), chunked(y), chunked(used / jnp.sum(used))))[0]


def _unbalanced_gradient(gradient: Array, block: Array, radius: Array) -> Array:
    """The gradient less the outward pull that a binding constraint resists."""
    norm = block_norm(block)
    outward = block / jnp.where(norm > 0, norm, 1)
    pull = jnp.where(norm >= 0.99 * radius, jnp.minimum(jnp.sum(gradient * outward), 0), 0)
    return jnp.where(radius > 0, gradient - pull * outward, 0)
