"""Empirical risk minimisation over the class F (section 4.2)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from dkjax.network.ball import Radii, block_norm, norms, project
from dkjax.network.layers import Network, init_network, run
from dkjax.runtime.checks import regression_rows
from dkjax.runtime.devices import Split, fold_rows, on_shards, row_parallel, split_of
from dkjax.runtime.progress import Progress, silent
from dkjax.training.descent import descend, rise_and_fall
from dkjax.training.optimizers import blockwise, polar, scale_blocks, soap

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
    batch, widest = min(batch_size or len(x), len(x)), max(start.sizes)
    if optimizer == "auto":
        optimizer = "soap" if batch >= 4 * widest else "blockwise"
    mask = None if mask is None else jnp.asarray(mask, dtype=bool)
    task = _LeastSquares(_as_floats(radii), _as_floats(learning_rate), optimizer)
    options = {"steps": steps, "batch_size": batch_size, "step_work": start.parameters * (batch + widest)}
    network, losses = descend(key, start, task, (x, y), mask, progress=progress, **options)
    return _report(split_of(x, network), network, losses, task.radii, x, y, mask)


def _as_floats(tree: Any) -> Any:
    """So that 2, 2.0 and a NumPy scalar share one compiled program."""
    return jax.tree.map(lambda value: value if isinstance(value, Array) else np.asarray(value, float), tree)


@partial(jax.jit, static_argnums=(1, 2))
def _random_start(key: Array, sizes: tuple[int, ...], activation: str) -> Network:
    return init_network(jax.random.fold_in(key, 1), sizes, activation=activation)


def squared_errors(network: Network, batch: tuple[Array, Array]) -> Array:
    """Each row's `|y - f(x)|^2`."""
    x, y = batch
    return jnp.sum((run(network, x).outputs[-1] - y) ** 2, axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LeastSquares:
    radii: Radii
    learning_rate: Any
    method: Optimizer = field(metadata={"static": True})

    def row_losses(self, params: Network, batch: tuple[Array, Array]) -> Array:
        return squared_errors(params, batch)

    def project(self, params: Network) -> Network:
        return project(params, self.radii)

    def optimizer(self, params: Network, steps: int) -> optax.GradientTransformation:
        if not isinstance(self.method, str):
            return self.method
        directions = {"blockwise": blockwise(), "soap": polar(soap())}
        if self.method not in directions:
            raise ValueError(f"optimizer must be 'auto', 'blockwise', 'soap' or from Optax, not {self.method!r}")
        # A ball far larger than a random start says nothing about how far there is to go.
        reach = jax.tree.map(
            lambda radius, block: jnp.minimum(radius, max(2, block.shape[-1] ** 0.5, len(block) ** 0.5)),
            self.radii.like(params),
            params,
        )
        schedule = rise_and_fall(self.learning_rate, steps)
        return optax.chain(directions[self.method], scale_blocks(reach), optax.scale_by_learning_rate(schedule))


@row_parallel()
def _report(
    split: Split, network: Network, losses: Array, radii: Radii, x: Array, y: Array, mask: Array | None
) -> ErmFit:
    used = jnp.ones(len(x)) if mask is None else mask
    risk, gradient = on_shards(split, _risk_and_gradient, network, ((x, y), used / jnp.sum(used)))
    limits = radii.per_layer(len(network.layers))
    binding = Radii(*(norm >= 0.99 * radius for norm, radius in zip(norms(network), limits, strict=True)))
    leftover = jax.tree.map(_unbalanced_gradient, gradient, network, radii.like(network))
    return ErmFit(network, losses, risk, optax.tree.norm(leftover), binding)


def _risk_and_gradient(total: Callable[[Any], Any], network: Network, rows: Any) -> tuple[Array, Network]:
    """A chunk at a time, so that memory does not grow with rows times width."""

    def add(so_far: Any, chunk: tuple[Array, Array], shares: Array) -> Any:
        part = jax.value_and_grad(lambda network: jnp.sum(shares * squared_errors(network, chunk)))(network)
        return optax.tree.add(so_far, part)

    return total(fold_rows(add, (jnp.zeros(()), optax.tree.zeros_like(network)), *rows, size=8192))


def _unbalanced_gradient(gradient: Array, block: Array, radius: Array) -> Array:
    """The gradient less the outward pull that a binding constraint resists."""
    norm = block_norm(block)
    outward = block / jnp.where(norm > 0, norm, 1)
    pull = jnp.where(norm >= 0.99 * radius, jnp.minimum(jnp.sum(gradient * outward), 0), 0)
    return jnp.where(radius > 0, gradient - pull * outward, 0)
