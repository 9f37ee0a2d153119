"""The one training loop: projected gradient descent in a `lax.scan`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

Params = TypeVar("Params")


def descend(
    key: Array,
    params: Params,
    row_losses: Callable[[Params, Any], Array],
    data: Any,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int | None,
    mask: Array | None = None,
    project: Callable[[Params], Params] = lambda params: params,
) -> tuple[Params, Array]:
    """Minimise the mean of `row_losses(params, batch)`; return the last iterate and each step's loss.

    `data` is a pytree of arrays with rows along the first axis, and `mask` marks the rows in use. The
    rows are shuffled once and then visited in turn, which is cheaper and less noisy than sampling them.
    """
    rows = len(jax.tree.leaves(data)[0])
    used = jnp.ones(rows, bool) if mask is None else mask
    stride = 0 if batch_size is None or batch_size >= rows else batch_size
    order = jnp.argsort(jnp.where(used, jax.random.uniform(key, (rows,)), 2)) if stride else None
    count = jnp.sum(used)

    def loss(params: Params, start: Array) -> Array:
        if order is None:
            return jnp.mean(row_losses(params, data), where=mask)
        batch = order[(start + jnp.arange(stride)) % count]
        return jnp.mean(row_losses(params, jax.tree.map(lambda column: column[batch], data)))

    def step(carry: Any, _: None) -> tuple[Any, Array]:
        params, state, start = carry
        value, gradient = jax.value_and_grad(loss)(params, start)
        updates, state = optimizer.update(gradient, state, params)
        moved: Any = optax.apply_updates(params, updates)
        return (project(moved), state, (start + stride) % count), value

    first: Any = project(params)
    (params, _, _), losses = jax.lax.scan(step, (first, optimizer.init(first), count * 0), length=steps)
    return params, losses


def rise_and_fall(peak: Any, steps: int) -> optax.Schedule:
    """A learning rate that climbs to `peak` over a twentieth of the steps, then falls linearly to zero."""
    rise = max(steps // 20, 1)
    return lambda step: peak * jnp.minimum((step + 1) / rise, (steps - step) / max(steps - rise, 1))
