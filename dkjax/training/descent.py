"""The one training loop: projected gradient descent, in rounds of one compiled program."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from dkjax.runtime.devices import Split, is_traced, row_parallel, split_of
from dkjax.runtime.progress import Progress, silent

ROUND_WORK = 2**33  # multiply-adds between two chances to stop: about half a second on one core
LONGEST_ROUND = 1024


class Task(Protocol):
    """What to minimise, and how. It is a pytree, so that tasks of one shape share a compiled program."""

    def row_losses(self, params: Any, batch: Any) -> Array: ...

    def optimizer(self, params: Any, steps: int) -> optax.GradientTransformation: ...

    def project(self, params: Any) -> Any: ...


class _State(NamedTuple):
    params: Any
    optimizer: Any
    cursor: Array
    losses: Array


def descend(
    key: Array,
    params: Any,
    task: Task,
    data: Any,
    mask: Array | None = None,
    *,
    steps: int,
    batch_size: int | None,
    step_work: int,
    progress: Progress = silent,
) -> tuple[Any, Array]:
    """Minimise the mean of `task.row_losses`; return the last iterate and each step's loss.

    `data` is a pytree of device arrays with rows along the first axis, and `mask` marks the rows in use. The
    rows are shuffled once and then visited in turn, which is cheaper and less noisy than sampling them.
    Rounds are counted in `step_work`, a step's multiply-adds, and not in seconds, so that all hosts agree on them.
    """
    column = jax.tree.leaves(data)[0]
    split = split_of(column, data, mask, params, task)
    stride = 0 if batch_size is None or batch_size >= len(column) else batch_size
    state, order = _begin(split, key, params, task, data, mask, shuffle=stride > 0, steps=steps)
    if is_traced((state, data)):
        state = _in_one_go(split, state, task, data, mask, order, 0, steps, stride=stride)
        return state.params, state.losses
    length = int(np.clip(ROUND_WORK // step_work, 1, LONGEST_ROUND))
    for first in range(0, steps, length):
        progress("training", first / steps)
        state = _in_place(split, state, task, data, mask, order, first, min(first + length, steps), stride=stride)
        state.cursor.block_until_ready()
    return state.params, state.losses


@row_parallel(static=("shuffle", "steps"))
def _begin(
    split: Split, key: Array, params: Any, task: Task, data: Any, mask: Array | None, *, shuffle: bool, steps: int
) -> tuple[_State, Array | None]:
    first, order = task.project(params), None
    if shuffle:
        ranks = jax.random.uniform(key, jax.tree.leaves(data)[0].shape[:1])
        order = jnp.argsort(ranks if mask is None else jnp.where(mask, ranks, 2))
    return _State(first, task.optimizer(first, steps).init(first), jnp.int32(0), jnp.zeros(steps)), order


def _descend(
    split: Split,
    state: _State,
    task: Task,
    data: Any,
    mask: Array | None,
    order: Array | None,
    first: int,
    last: int,
    *,
    stride: int,
) -> _State:
    optimizer = task.optimizer(state.params, len(state.losses))
    count = len(jax.tree.leaves(data)[0]) if mask is None else jnp.sum(mask, dtype=jnp.int32)

    def loss(params: Any, cursor: Array) -> Array:
        if order is None:
            return jnp.mean(task.row_losses(params, data), where=mask)
        rows = order[(cursor + jnp.arange(stride)) % count]
        batch = jax.tree.map(lambda column: column[rows], data)
        batch = jax.lax.with_sharding_constraint(batch, split.spec) if split else batch
        return jnp.mean(task.row_losses(params, batch))

    def step(index: Array, state: _State) -> _State:
        value, gradient = jax.value_and_grad(loss)(state.params, state.cursor)
        updates, memory = optimizer.update(gradient, state.optimizer, state.params)
        params = task.project(optax.apply_updates(state.params, updates))
        losses = jax.lax.dynamic_update_index_in_dim(state.losses, value.astype(state.losses.dtype), index, 0)
        return _State(params, memory, (state.cursor + stride) % count, losses)

    with jax.default_matmul_precision("highest"):  # the optimiser's products too
        return jax.lax.fori_loop(first, last, step, state)


_in_one_go = row_parallel(static=("stride",))(_descend)
_in_place = row_parallel(static=("stride",), donate=(1,))(_descend)


def rise_and_fall(peak: Any, steps: int) -> optax.Schedule:
    """A learning rate that climbs to `peak` over a twentieth of the steps, then falls linearly to zero."""
    rise = max(steps // 20, 1)
    return lambda step: peak * jnp.minimum((step + 1) / rise, (steps - step) / max(steps - rise, 1))
