"""The prior of section 4.3: every weight matrix and bias is uniform on its own ball.

If `z` is standard normal in `d + 2` dimensions, `z[:d] / |z|` is exactly uniform on the unit ball of `d`.
Sampling `z` therefore needs no Jacobian, and meets no wall at the ball's surface.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dkjax.network.ball import Radii
from dkjax.network.layers import Layer, Network, Sizes, layer_shapes
from dkjax.runtime.annotations import AnyArray, RandomKey

Shape = tuple[int, ...]


def block_shapes(sizes: Sizes) -> list[Shape]:
    """The shapes of the first weight, the first bias, the second weight, and so on."""
    return [block for shape in layer_shapes(sizes) for block in (shape, shape[1:])]


def block_radii(radii: Radii, depth: int) -> Float[Array, " blocks"]:
    """The radii in the order of `block_shapes`."""
    return jnp.stack(radii.per_layer(depth), axis=1).ravel()


def as_network(blocks: Sequence[Array], activation: str) -> Network:
    return Network(tuple(map(Layer, blocks[::2], blocks[1::2])), activation)


def normal_size(shapes: Sequence[Shape]) -> int:
    """The number of standard normal coordinates behind blocks of these shapes."""
    return sum(math.prod(shape) + 2 for shape in shapes)


def to_balls(z: Float[Array, " size"], shapes: Sequence[Shape], radii: Float[AnyArray, " blocks"]) -> list[Array]:
    """Map a standard normal vector to one uniform block for each shape and radius."""
    sizes = [math.prod(shape) for shape in shapes]
    entries, auxiliary = z[: sum(sizes)], z[sum(sizes) :].reshape(-1, 2)
    # Sums over blocks as one product: far fewer operations in a gradient that is taken a million times.
    membership = np.repeat(np.eye(len(sizes), dtype=z.dtype), sizes, axis=1)
    inner = jnp.matmul(membership, entries**2, precision="highest")
    # The least share for the two auxiliary coordinates keeps rounding from leaving the ball.
    squared = inner + jnp.maximum(jnp.sum(auxiliary**2, axis=1), 2e-6 * inner)
    scaled = entries * jnp.matmul(radii * jax.lax.rsqrt(squared), membership, precision="highest")
    blocks = jnp.split(scaled, np.cumsum(sizes)[:-1])
    return [block.reshape(shape) for block, shape in zip(blocks, shapes, strict=True)]


def from_balls(blocks: Sequence[AnyArray], radii: Float[AnyArray, " blocks"]) -> Float[Array, " size"]:
    """A vector of typical length that `to_balls` maps to these blocks, which may be zero or on the surface."""
    entries, auxiliary = [], []
    for block, radius in zip(blocks, radii, strict=True):
        unit = block.ravel() / jnp.where(radius > 0, radius, 1)
        length = (block.size + 2) ** 0.5
        entries.append(length * unit)
        auxiliary.append(jnp.full(2, length * jnp.sqrt(jnp.maximum(1 - jnp.sum(unit**2), 0) / 2)))
    return jnp.concatenate(entries + auxiliary)


def sample_prior(key: RandomKey, sizes: Sizes, radii: Radii, *, activation: str = "relu") -> Network:
    """A network drawn uniformly from the class F.

    >>> network = sample_prior(jax.random.key(0), (8, 50, 1), Radii(weight=4.0, bias=2.0))
    >>> bool(3.8 < jnp.linalg.norm(network.layers[0].weight) <= 4)
    True
    """
    radii.check()
    shapes = block_shapes(sizes)
    z = jax.random.normal(key, (normal_size(shapes),))
    return as_network(to_balls(z, shapes, block_radii(radii, len(sizes) - 1)), activation)


def ball_prior(name: str, shape: Sequence[int], radius: ArrayLike) -> Array:
    """Inside a NumPyro model: an array that is uniform on the ball of this radius, which may be sampled too.

    The draws appear under `name`, and their standard normal coordinates under `name + "_normal"`.
    """
    import numpyro
    from numpyro.distributions import Normal

    shapes = [tuple(shape)]
    z = jnp.asarray(numpyro.sample(f"{name}_normal", Normal().expand([normal_size(shapes)]).to_event(1)))
    if z.ndim != 1:
        raise ValueError("ball_prior cannot stand inside a plate; call it once for each ball")
    return jnp.asarray(numpyro.deterministic(name, to_balls(z, shapes, jnp.reshape(radius, 1))[0]))
