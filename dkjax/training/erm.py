"""Empirical risk minimisation over the class F (section 4.2)."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from dkjax.network.ball import Radii, block_norm, norms, project
from dkjax.network.layers import Network, Sizes, init_network, run
from dkjax.runtime.annotations import Numbers, RandomKey
from dkjax.runtime.batching import fold_rows
from dkjax.runtime.checks import regression_rows
from dkjax.runtime.devices import RowSharding, on_shards, row_parallel, row_sharding
from dkjax.runtime.progress import Progress, silent
from dkjax.training.descent import Mask, descend, rise_and_fall
from dkjax.training.fingerprint import fingerprint
from dkjax.training.optimizers import blockwise, polar, scale_blocks, soap

Rows = tuple[Float[Array, "rows inputs"], Float[Array, "rows outputs"]]
ROTATED_INPUTS = 256  # rotating more inputs than this would dwarf the rest of a step, which is linear in them
ON_SPHERE = 0.99  # the share of its radius from which a block's constraint counts as binding


class ErmFit(NamedTuple):
    """A fitted network and its diagnostics, as a pytree of arrays."""

    network: Network
    losses: Float[Array, " steps"]
    """Each step's mean squared error on its batch."""
    risk: Float[Array, ""]
    """The final mean squared error on all rows. NaN means that the steps were too long."""
    stationarity: Float[Array, ""]
    """The norm of the part of the gradient that the constraints do not cancel; 0 at a smooth solution."""
    binding: Radii
    """For each layer, whether its weight and its bias lie on their spheres (to 1%)."""


def fit_erm(
    key: RandomKey,
    x: Numbers,
    y: Numbers,
    *,
    hidden: Sizes | None = None,
    radii: Radii,
    activation: str = "relu",
    steps: int = 10_000,
    batch_size: int | None = 2048,
    optimizer: Literal["auto", "blockwise", "soap"] | optax.GradientTransformation = "auto",
    learning_rate: Numbers = 0.1,
    init: Network | None = None,
    mask: Numbers | None = None,
    progress: Progress = silent,
) -> ErmFit:
    """Minimise `mean_i |y_i - f(x_i)|^2` over networks `f` whose weights and biases lie within `radii`.

    Works under `jit`, and under `vmap` over keys, radii and masks. Standardise `x` and `y` first.
    Where the rows of `x` are sharded, the devices share each step.

    Args:
        hidden: the widths of a random start with this `activation`. Or pass `init`, a network to start from.
        batch_size: rows in each step; None, or at least as many as there are, gives full-batch descent.
        optimizer: "blockwise" takes cheap steps, and "soap" takes dearer, preconditioned ones. "auto" is
            "soap" once a batch has four rows for each unit of the widest layer, which hides that cost.
            An Optax optimiser is used as it is, with a projection after each step. Equal ones compile once.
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
    if mask is not None and np.shape(mask) != (len(x),):
        raise ValueError(f"mask must have one entry for each of the {len(x)} rows, not {np.shape(mask)}")
    if (hidden is None) == (init is None):
        raise ValueError("give either hidden, for a random start, or init")
    widths = () if hidden is None else hidden
    start: Network = init or _random_start(key, (x.shape[1], *widths, y.shape[1]), activation)
    if start.sizes[-1] != y.shape[1]:
        raise ValueError(f"init has {start.sizes[-1]} outputs, but y has {y.shape[1]}")
    batch, widest = min(batch_size or len(x), len(x)), max(start.sizes)
    if optimizer == "auto":
        optimizer = "soap" if batch >= 4 * widest else "blockwise"
    if isinstance(optimizer, str) and optimizer not in ("blockwise", "soap"):
        raise ValueError(f"optimizer must be 'auto', 'blockwise', 'soap' or from Optax, not {optimizer!r}")
    method = _Method(optimizer, optimizer if isinstance(optimizer, str) else fingerprint(optimizer, start))
    mask = None if mask is None else jnp.asarray(mask, dtype=bool)
    task = _LeastSquares(_as_floats(radii), _as_floats(learning_rate), method)
    work = start.parameters * (batch + widest)
    network, losses = descend(
        key, start, task, (x, y), mask, steps=steps, batch_size=batch_size, step_work=work, progress=progress
    )
    return _report(row_sharding(x, network), network, losses, task.radii, (x, y), mask)


def _as_floats(tree: PyTree) -> PyTree:
    """So that 2, 2.0 and a NumPy scalar share one compiled program."""
    return jax.tree.map(lambda value: value if isinstance(value, Array) else np.asarray(value, float), tree)


@partial(jax.jit, static_argnums=(1, 2))
def _random_start(key: RandomKey, sizes: Sizes, activation: str) -> Network:
    return init_network(jax.random.fold_in(key, 1), sizes, activation=activation)


def squared_errors(network: Network, batch: Rows) -> Float[Array, " rows"]:
    """Each row's `|y - f(x)|^2`."""
    x, y = batch
    return jnp.sum((run(network, x).outputs[-1] - y) ** 2, axis=-1)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Method:
    """An optimiser or its name. Two that have one fingerprint are equal, and so share a compiled program."""

    optimizer: str | optax.GradientTransformation = field(compare=False)
    fingerprint: Hashable


class _LeastSquares(NamedTuple):
    """The `Task` of `fit_erm`."""

    radii: Radii
    learning_rate: Float[Array, ""]
    method: _Method

    def row_losses(self, params: Network, batch: Rows) -> Float[Array, " rows"]:
        return squared_errors(params, batch)

    def project(self, params: Network) -> Network:
        return project(params, self.radii)

    def optimizer(self, params: Network, steps: int) -> optax.GradientTransformation:
        chosen = self.method.optimizer
        if not isinstance(chosen, str):
            return chosen
        # A ball far larger than a random start says nothing about how far there is to go.
        step_scales = jax.tree.map(
            lambda radius, block: jnp.minimum(radius, max(2, block.shape[-1] ** 0.5, len(block) ** 0.5)),
            self.radii.like(params),
            params,
        )
        return optax.chain(
            blockwise() if chosen == "blockwise" else polar(soap(widest=max(ROTATED_INPUTS, *params.sizes[1:]))),
            scale_blocks(step_scales),
            optax.scale_by_learning_rate(rise_and_fall(self.learning_rate, steps)),
        )


@row_parallel()
def _report(sharding: RowSharding, network: Network, losses: Array, radii: Radii, rows: Rows, mask: Mask) -> ErmFit:
    used = jnp.ones(len(rows[0])) if mask is None else mask
    risk, gradient = on_shards(sharding, _risk_and_gradient, network, (rows, used / jnp.sum(used)))
    found, limits = norms(network), radii.per_layer(len(network.layers))
    binding = Radii(found.weight >= ON_SPHERE * limits.weight, found.bias >= ON_SPHERE * limits.bias)
    projected = jax.tree.map(_projected_gradient, gradient, network, radii.like(network))
    return ErmFit(network, losses, risk, optax.tree.norm(projected), binding)


def _risk_and_gradient(
    sum_over_devices: Callable, network: Network, weighted_rows: tuple[Rows, Float[Array, " rows"]]
) -> tuple[Float[Array, ""], Network]:
    """A batch at a time, so that memory does not grow with rows times width."""

    def add(total: PyTree, batch: Rows, weights: Float[Array, " rows"]) -> PyTree:
        part = jax.value_and_grad(lambda network: jnp.sum(weights * squared_errors(network, batch)))(network)
        return optax.tree.add(total, part)

    zeros = jnp.zeros(()), optax.tree.zeros_like(network)
    return sum_over_devices(fold_rows(add, zeros, *weighted_rows, size=8192))


def _projected_gradient(gradient: Array, block: Array, radius: Float[Array, ""]) -> Array:
    """The gradient without the radial part that a binding constraint cancels."""
    norm = block_norm(block)
    outward = block / jnp.where(norm > 0, norm, 1)
    radial = jnp.where(norm >= ON_SPHERE * radius, jnp.minimum(jnp.sum(gradient * outward), 0), 0)
    return jnp.where(radius > 0, gradient - radial * outward, 0)
