"""Rescaling units without changing the function, which a positively homogeneous activation allows."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Real

from dkjax.network.layers import Layer, Network, activations


def rescale(network: Network, scales: Sequence[Real[ArrayLike, " _"]]) -> Network:
    """Multiply each hidden unit by its scale and divide its outgoing weights by it. Zero drops the unit."""
    gains = [jnp.ones(network.sizes[0]), *map(jnp.asarray, scales), jnp.ones(network.sizes[-1])]
    layers = [
        Layer(weight * _divide(after[None, :], before[:, None]), bias * after)
        for (weight, bias), before, after in zip(network.layers, gains[:-1], gains[1:], strict=True)
    ]
    return network.with_layers(layers)


@jax.jit
def canonical_scales(network: Network, rms: Sequence[Real[ArrayLike, " _"]]) -> tuple[Array, ...]:
    """The scales that give each hidden layer's kernel trace 1, with the smallest outgoing weights.

    Working back from the output, with `r = rms[l]` the units' root mean squares on a sample and `u` the
    norms of their outgoing weights (the next layer already scaled):

        g_j = sqrt(u_j / (r_j Z)),    Z = sum_j u_j r_j

    A unit with `u_j r_j = 0` gets scale 0.
    """
    scales = [jnp.ones(network.sizes[-1])]
    for layer, r in zip(network.layers[:0:-1], map(jnp.asarray, rms[::-1]), strict=True):
        u = jnp.linalg.norm(layer.weight * scales[0][None, :], axis=1)
        share = _divide(u * r, jnp.sum(u * r))
        scales.insert(0, _divide(jnp.sqrt(share), r))
    return tuple(scales[:-1])


@jax.jit
def canonical(network: Network, x: Real[ArrayLike, "rows inputs"]) -> Network:
    """The same function on `x`, with spectra that do not depend on how the units were scaled."""
    rms = [jnp.sqrt(jnp.mean(a**2, axis=0)) for a in activations(network, x)]
    return rescale(network, canonical_scales(network, rms))


@jax.jit
def balanced(network: Network) -> Network:
    """The same function with about the smallest norms: each unit's weights in and out have equal norm."""

    def sweep(_: object, network: Network) -> Network:
        scales = []
        for before, after in pairwise(network.layers):
            incoming = jnp.sum(before.weight**2, axis=0) + before.bias**2
            scales.append(_divide(jnp.sum(after.weight**2, axis=1), incoming) ** 0.25)
        return rescale(network, scales)

    return jax.lax.fori_loop(0, 20, sweep, network)


def _divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and 0 where `bottom` is 0."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)
