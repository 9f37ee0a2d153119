"""How far one model's outputs are from another's."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from dkjax.runtime.annotations import AnyArray, RandomKey
from dkjax.shrinking.rows import broadcast_mask

Loss = Literal["rms", "kl"] | Callable[[PyTree, PyTree], Array]
Counted = Bool[AnyArray, "examples ..."]
PerOutput = Float[Array, "examples outputs"]


class Distance(NamedTuple):
    """A loss between two outputs, summed over their last axis."""

    between: Callable[[Array, Array], Array]
    """Takes the reference and the output."""
    hessian_sample: Callable[[RandomKey, Array], Array]
    """Takes a key and the output, and gives noise whose covariance is the loss's Hessian there."""


def _squared(reference: Array, output: Array) -> Array:
    return jnp.sum((output - reference) ** 2, axis=-1)


def _squared_sample(key: RandomKey, output: Array) -> Array:
    return 2**0.5 * jax.random.rademacher(key, output.shape, output.dtype)


def _kl(reference: Array, output: Array) -> Array:
    log_p = jax.nn.log_softmax(reference)
    return jnp.sum(jnp.where(log_p > -jnp.inf, jnp.exp(log_p) * (log_p - jax.nn.log_softmax(output)), 0), -1)


def _kl_sample(key: RandomKey, output: Array) -> Array:
    p = jax.nn.softmax(output)
    # One sign for each class, rolled along by row: drawing a fresh one for every logit would dominate the cost.
    signs = jax.random.rademacher(key, (2 * p.shape[-1] + 64,), p.dtype)
    starts = jax.random.randint(jax.random.fold_in(key, 1), (p[..., 0].size,), 0, p.shape[-1] + 64)
    rolled = jax.vmap(lambda start: jax.lax.dynamic_slice(signs, (start,), p.shape[-1:]))(starts)
    noise = jnp.sqrt(p) * rolled.reshape(p.shape)
    return noise - p * jnp.sum(noise, axis=-1, keepdims=True)


DISTANCES = {"rms": Distance(_squared, _squared_sample), "kl": Distance(_kl, _kl_sample)}


def example_losses(loss: Loss, reference: PyTree, output: PyTree, mask: Counted) -> tuple[PerOutput, PerOutput]:
    """For each example and output: the loss summed over the positions that count, and how many those are."""
    if callable(loss):
        losses = [_custom(loss, reference, output, mask) - _custom(loss, reference, reference, mask)]
    else:
        losses = list(map(DISTANCES[loss].between, as_rows(loss, reference, mask), as_rows(loss, output, mask)))
    return masked_sums(losses, mask), masked_sums(list(map(jnp.ones_like, losses)), mask)


def masked_sums(arrays: list[Array], mask: Counted) -> PerOutput:
    counted = [jnp.where(broadcast_mask(mask, array.shape), array, 0) for array in arrays]
    return jnp.stack([array.reshape(len(array), -1).sum(axis=1) for array in counted], axis=1)


def as_rows(loss: Loss, output: PyTree, mask: Counted) -> list[Array]:
    """Each output as (examples, ..., values), where the loss compares along the last axis."""
    arrays = [a[..., None] if a.shape == mask.shape or a.ndim == 1 else a for a in jax.tree.leaves(output)]
    if loss == "kl":  # one logit stands for two classes
        return [jnp.concatenate([jnp.zeros_like(a), a], axis=-1) if a.shape[-1] == 1 else a for a in arrays]
    return arrays


def hessian_sample(
    loss: Loss, weights: Float[Array, " outputs"], key: RandomKey, output: PyTree, mask: Counted
) -> PyTree:
    """Noise shaped like the output, whose covariance is the Hessian of the weighted loss where that is zero."""
    if callable(loss):
        return _custom_sample(loss, weights[0], key, output, mask)
    rows, pull_back = jax.vjp(lambda output: as_rows(loss, output, mask), output)
    noises = [
        jnp.where(
            broadcast_mask(mask, array.shape[:-1])[..., None],
            weight**0.5 * DISTANCES[loss].hessian_sample(own, array),
            0,
        )
        for array, weight, own in zip(rows, weights, jax.random.split(key, len(rows)), strict=True)
    ]
    return pull_back(noises)[0]


def _custom(loss: Callable[[PyTree, PyTree], Array], reference: PyTree, output: PyTree, mask: Counted) -> Array:
    """A loss that averages over the batch is taken one example at a time."""
    losses = loss(reference, output)
    if jnp.shape(losses)[:1] == (len(mask),):
        return losses
    if mask.ndim > 1:
        raise ValueError("with a mask of positions, loss must give a value for each position or each example")
    return jax.vmap(lambda *pair: jnp.mean(loss(*jax.tree.map(lambda array: array[None], pair))))(reference, output)


def _custom_sample(loss: Loss, weight: Array, key: RandomKey, output: PyTree, mask: Counted) -> PyTree:
    """The gradient after a small random step, scaled to the loss there. It is exact for a squared distance."""
    leaves, structure = jax.tree.flatten(output)
    size = 0.05 * jnp.min(jnp.stack([jnp.maximum(jnp.std(leaf), 1e-3 * jnp.abs(leaf).mean()) for leaf in leaves]))
    keys = jax.random.split(key, len(leaves))
    moved = [
        leaf + size * jax.random.rademacher(own, leaf.shape, leaf.dtype)
        for leaf, own in zip(leaves, keys, strict=True)
    ]
    losses, pull_back = jax.vjp(
        lambda moved: example_losses(loss, output, structure.unflatten(moved), mask)[0], moved
    )
    (gradients,) = pull_back(jnp.ones_like(losses))
    squares = sum(jnp.sum(gradient**2) for gradient in gradients)
    scale = jnp.sqrt(2 * weight * jnp.maximum(losses.sum(), 0) / jnp.where(squares > 0, squares, 1)) / size
    return structure.unflatten([scale * gradient for gradient in gradients])
