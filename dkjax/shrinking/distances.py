"""How far one model's outputs are from another's."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Distance(NamedTuple):
    """A loss between outputs, summed over their last axis."""

    between: Callable[[Array, Array], Array]
    """Takes the reference and the output."""
    probe: Callable[[Array, Array], Array]
    """Takes a key and the output; returns noise whose covariance is the loss's Hessian there."""


def _squared(reference: Array, output: Array) -> Array:
    return jnp.sum((output - reference) ** 2, axis=-1)


def _squared_probe(key: Array, output: Array) -> Array:
    return 2**0.5 * jax.random.rademacher(key, output.shape, output.dtype)


def _kl(reference: Array, output: Array) -> Array:
    log_p = jax.nn.log_softmax(reference)
    return jnp.sum(jnp.where(log_p > -jnp.inf, jnp.exp(log_p) * (log_p - jax.nn.log_softmax(output)), 0), -1)


def _kl_probe(key: Array, output: Array) -> Array:
    p = jax.nn.softmax(output)
    # One sign for each class, rolled along by row: drawing a fresh one for every logit would dominate the cost.
    signs = jax.random.rademacher(key, (2 * p.shape[-1] + 64,), p.dtype)
    starts = jax.random.randint(jax.random.fold_in(key, 1), (p[..., 0].size,), 0, p.shape[-1] + 64)
    rolled = jax.vmap(lambda start: jax.lax.dynamic_slice(signs, (start,), p.shape[-1:]))(starts)
    noise = jnp.sqrt(p) * rolled.reshape(p.shape)
    return noise - p * jnp.sum(noise, axis=-1, keepdims=True)


DISTANCES = {"rms": Distance(_squared, _squared_probe), "kl": Distance(_kl, _kl_probe)}
