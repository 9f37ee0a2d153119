"""The one training loop: projected gradient descent, in rounds of one compiled program."""

from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from dkjax.runtime.annotations import AnyArray, RandomKey
from dkjax.runtime.batching import count_rows
from dkjax.runtime.devices import RowSharding, is_traced, row_parallel, row_sharding
from dkjax.runtime.progress import MAX_STEPS_IN_ROUND, Progress, round_length, silent

Params = TypeVar("Params")
Mask = Bool[AnyArray, " rows"] | None


@runtime_checkable
class Task(Protocol):
    """What to minimise, and how. It is a pytree, so that tasks of one shape share a compiled program."""

    def row_losses(self, params: PyTree, batch: PyTree) -> Float[Array, " rows"]: ...

    def optimizer(self, params: PyTree, steps: int) -> optax.GradientTransformation: ...

    def project(self, params: PyTree) -> PyTree: ...


class DescentState(NamedTuple):
    params: PyTree
    optimizer_state: optax.OptState
    cursor: Int[Array, ""]
    """Where the next batch starts in the shuffled order."""
    losses: Float[Array, " steps"]


def descend(
    key: RandomKey,
    params: Params,
    task: Task,
    data: PyTree,
    mask: Mask = None,
    *,
    steps: int,
    batch_size: int | None,
    step_work: int | float,
    step_by_step: bool = False,
    progress: Progress = silent,
) -> tuple[Params, Float[Array, " steps"]]:
    """Minimise the mean of `task.row_losses`; return the last iterate and each step's loss.

    `data` is a pytree of device arrays with rows along the first axis, and `mask` marks the rows in use. The
    rows are shuffled once and then visited in turn, which is cheaper and less noisy than sampling them.
    `step_work`, a step's multiply-adds, sets how often `progress` is called, and has no effect on the result.
    With `step_by_step`, the host runs the loop: inside a compiled one, a CPU takes over twenty times as long
    for the gradient of a convolution.
    """
    sharding = row_sharding(jax.tree.leaves(data)[0], data, mask, params, task)
    if batch_size is not None and batch_size >= count_rows(data):
        batch_size = None
    state, order = _start(sharding, key, params, task, data, mask, shuffle=batch_size is not None, steps=steps)
    if is_traced((state, task, data, mask)):
        state = _all_steps(sharding, state, task, data, mask, order, 0, steps, batch_size=batch_size)
        return state.params, state.losses
    length = round_length(step_work, MAX_STEPS_IN_ROUND)
    for first in range(0, steps, length):
        progress("training", first / steps)
        last = min(first + length, steps)
        for span in [(index, None) for index in range(first, last)] if step_by_step else [(first, last)]:
            state = _one_round(sharding, state, task, data, mask, order, *span, batch_size=batch_size)
        jax.block_until_ready(state.cursor)
    return state.params, state.losses


@row_parallel(static=("shuffle", "steps"))
def _start(
    sharding: RowSharding,
    key: RandomKey,
    params: PyTree,
    task: Task,
    data: PyTree,
    mask: Mask,
    *,
    shuffle: bool,
    steps: int,
) -> tuple[DescentState, Int[Array, " rows"] | None]:
    """The first state, and the order in which to visit the rows. Unused rows come last."""
    params = task.project(params)
    state = DescentState(params, task.optimizer(params, steps).init(params), jnp.int32(0), jnp.zeros(steps))
    if not shuffle:
        return state, None
    ranks = jax.random.uniform(key, (count_rows(data),))
    return state, jnp.argsort(ranks if mask is None else jnp.where(mask, ranks, 2))


def _descend(
    sharding: RowSharding,
    state: DescentState,
    task: Task,
    data: PyTree,
    mask: Mask,
    order: Int[Array, " rows"] | None,
    first: Int[ArrayLike, ""],
    last: Int[ArrayLike, ""] | None,
    *,
    batch_size: int | None,
) -> DescentState:
    optimizer = task.optimizer(state.params, len(state.losses))
    used = count_rows(data) if mask is None else jnp.sum(mask, dtype=jnp.int32)

    def loss(params: PyTree, cursor: Int[Array, ""]) -> Float[Array, ""]:
        if order is None or batch_size is None:
            return jnp.mean(task.row_losses(params, data), where=mask)
        rows = order[(cursor + jnp.arange(batch_size)) % used]
        batch = jax.tree.map(lambda column: column[rows], data)
        if sharding:
            batch = jax.lax.with_sharding_constraint(batch, sharding.spec)
        return jnp.mean(task.row_losses(params, batch))

    def step(index: Int[ArrayLike, ""], state: DescentState) -> DescentState:
        value, gradient = jax.value_and_grad(loss)(state.params, state.cursor)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.params)
        params = task.project(optax.apply_updates(state.params, updates))
        losses = jax.lax.dynamic_update_index_in_dim(state.losses, value.astype(state.losses.dtype), index, 0)
        return DescentState(params, optimizer_state, (state.cursor + (batch_size or 0)) % used, losses)

    with jax.default_matmul_precision("highest"):  # the optimiser's products too
        return step(first, state) if last is None else jax.lax.fori_loop(first, last, step, state)


_all_steps = row_parallel(static=("batch_size",))(_descend)
_one_round = row_parallel(static=("batch_size",), donate=(1,))(_descend)  # updates the state in place


def rise_and_fall(peak: ArrayLike, steps: int) -> optax.Schedule:
    """A learning rate that climbs to `peak` over a twentieth of the steps, then falls linearly to zero."""
    rise = max(steps // 20, 1)
    return lambda step: peak * jnp.minimum((step + 1) / rise, (steps - step) / max(steps - rise, 1))
