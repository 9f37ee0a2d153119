"""The class F (section 3): each weight matrix and each bias lies in a Euclidean ball of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dkjax.network.layers import Layer, Network
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.devices import is_traced


class Radii(NamedTuple):
    """Limits on each layer's `|weight|_F` and `|bias|_2`: one value for all layers, or one for each."""

    weight: Any
    bias: Any

    def per_layer(self, depth: int) -> "Radii":
        """The same radii as two arrays of length `depth`."""
        return Radii(_per_layer("weight", self.weight, depth), _per_layer("bias", self.bias, depth))

    def like(self, network: Network) -> Network:
        """A pytree shaped like `network` that holds each block's radius in the block's place."""
        weight, bias = self.per_layer(len(network.layers))
        return network.with_layers([Layer(*pair) for pair in zip(weight, bias, strict=True)])

    def check(self) -> None:
        """Refuse a negative or NaN radius. Traced values cannot be seen, and pass."""
        for radius in jax.tree.leaves(self):
            if not is_traced(radius) and not np.all(np.asarray(radius) >= 0):
                raise ValueError(f"radii must be zero or positive, not {radius}")


def _per_layer(name: str, radius: ArrayLike | Sequence[ArrayLike], depth: int) -> Float[Array, " depth"]:
    values = jnp.asarray(radius, dtype=float)
    if values.shape not in {(), (depth,)}:
        raise ValueError(f"{name} radii must be one value, or one for each of the {depth} layers")
    return jnp.broadcast_to(values, (depth,))


def block_norm(block: Float[AnyArray, "..."]) -> Float[Array, ""]:
    """The Frobenius norm of a weight, or the Euclidean norm of a bias."""
    return jnp.sqrt(jnp.sum(jnp.square(block)))


def norms(network: Network) -> Radii:
    """The smallest radii whose class holds `network`, one for each layer."""
    weights, biases = zip(*jax.tree.map(block_norm, network).layers, strict=True)
    return Radii(jnp.stack(weights), jnp.stack(biases))


def project(network: Network, radii: Radii) -> Network:
    """The nearest network in F: `block * min(1, radius / |block|)` for each weight and bias.

    >>> network = Network((Layer(jnp.array([[3.0], [4.0]]), jnp.array([0.5])),))
    >>> norms(project(network, Radii(weight=2.5, bias=1.0)))
    Radii(weight=Array([2.5], dtype=float32), bias=Array([0.5], dtype=float32))
    """

    def onto_ball(block: Float[AnyArray, "..."], radius: Float[Array, ""]) -> Float[AnyArray, "..."]:
        squared = jnp.vdot(block, block, precision="highest")
        outside = squared > radius**2
        # The inner `where` keeps the gradient finite at a zero block.
        return block * jnp.where(outside, radius / jnp.sqrt(jnp.where(outside, squared, 1)), 1)

    radii.check()
    return jax.tree.map(onto_ball, network, radii.like(network))
