"""The posterior density of section 4.3, over one unconstrained vector.

Every coordinate is standard normal under the prior. With radii and noise given, this is the paper's
posterior exactly. A radius or noise level that is not given is log-normal, and is sampled too.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dkjax.network.ball import block_norm
from dkjax.network.layers import Layer, Network
from dkjax.posterior.predictive import Draw, mean_and_noise
from dkjax.posterior.prior import Shape, as_network, block_shapes, from_balls, normal_size, to_balls
from dkjax.runtime.annotations import AnyArray, RandomKey

LOG_RADIUS_STD = 1.0
LOG_SIGMA_STD = 2.0
TYPICAL_NOISE = 0.2  # of the target's standard deviation

Position = Float[Array, " dimension"]
"""The blocks' standard normal coordinates, then the log radii and the log noise levels where those are learned."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Architecture:
    """The part of a problem that is not an array."""

    sizes: tuple[int, ...]
    activation: str
    varying_noise: bool

    @property
    def shapes(self) -> list[Shape]:
        """The network's blocks, then the noise layer's, which are shaped like the last layer's."""
        shapes = block_shapes(self.sizes)
        return shapes + shapes[-2:] if self.varying_noise else shapes

    def typical_radii(self) -> Float[np.ndarray, " blocks"]:
        """Those of weights N(0, 2 / fan_in) and of biases N(0, 1/4)."""
        variances = [2 / shape[0] if len(shape) == 2 else 0.25 for shape in self.shapes]
        return np.sqrt([v * (math.prod(shape) + 2) for v, shape in zip(variances, self.shapes, strict=True)])


class Problem(NamedTuple):
    """The data and the model, as a pytree: one compiled chain serves every problem of a shape."""

    x: Float[AnyArray, "rows inputs"]
    y: Float[AnyArray, "rows outputs"]
    used: Float[AnyArray, " rows"]
    radii: Float[AnyArray, " blocks"] | None
    """In the order of `Architecture.shapes`. Like `sigma`, None if they are to be learned."""
    sigma: Float[AnyArray, " outputs"] | None
    y_std: Float[AnyArray, " outputs"]
    noise_floor: Float[AnyArray, " outputs"]
    architecture: Architecture

    @property
    def dimension(self) -> int:
        shapes = self.architecture.shapes
        learned_radii = len(shapes) if self.radii is None else 0
        learned_sigmas = self.y.shape[1] if self.sigma is None else 0
        return normal_size(shapes) + learned_radii + learned_sigmas

    def block_means(self, values: Position) -> Position:
        """Replace each block's coordinates by their mean. Radii and noise levels keep their own values."""
        shapes = self.architecture.shapes
        sizes = [math.prod(shape) for shape in shapes] + [2] * len(shapes)
        sizes += [1] * (values.size - sum(sizes))
        group = np.repeat(np.arange(len(sizes)), sizes)
        return (jax.ops.segment_sum(values, group, len(sizes)) / np.array(sizes))[group]

    def unpack(self, position: Position) -> tuple[Draw, Float[AnyArray, " blocks"]]:
        """The draw at a position, and its radii."""
        model, radii, sigma = self.architecture, self.radii, self.sigma
        z, learned = jnp.split(position, [normal_size(model.shapes)])
        if radii is None:
            radii = jnp.exp(LOG_RADIUS_STD * learned[: len(model.shapes)]) * model.typical_radii()
        if sigma is None:
            sigma = TYPICAL_NOISE * self.y_std * jnp.exp(LOG_SIGMA_STD * learned[-model.sizes[-1] :])
        blocks = to_balls(z, model.shapes, radii)
        network = as_network(blocks[: 2 * (len(model.sizes) - 1)], model.activation)
        noise_layer = Layer(*blocks[-2:]) if model.varying_noise else None
        return Draw(network, sigma, noise_layer, self.noise_floor), radii

    def pack(self, key: RandomKey, network: Network) -> Position:
        """A position for `network`, with the noise at its residuals' level and learned radii just around it."""
        model, blocks = self.architecture, jax.tree.leaves(network)
        if model.varying_noise:
            blocks += [0.01 * jax.random.normal(key, model.shapes[-2]), jnp.zeros(model.shapes[-1])]
        radii, learned = self.radii, []
        if radii is None:
            enclosing = jnp.stack([block_norm(block) * (1 + 2 / block.size) ** 0.5 for block in blocks])
            radii = jnp.maximum(enclosing, 0.1 * model.typical_radii())
            learned.append(jnp.log(radii / model.typical_radii()) / LOG_RADIUS_STD)
        if self.sigma is None:
            fitted, _ = mean_and_noise(Draw(network, self.y_std, None, self.noise_floor), self.x)
            variance = jnp.sum((self.y.T - fitted) ** 2 * self.used[None], axis=1) / (self.used.sum() + 1)
            relative_noise = jnp.maximum(jnp.sqrt(variance) / self.y_std, 0.01)
            learned.append(jnp.log(relative_noise / TYPICAL_NOISE) / LOG_SIGMA_STD)
        return jnp.concatenate([from_balls(blocks, radii), *learned])

    def log_density(self, position: Position) -> Float[Array, ""]:
        """The log posterior, up to a constant."""
        draw, _ = self.unpack(position)
        mean, noise = mean_and_noise(draw, self.x)
        negative_log_likelihood = ((self.y.T - mean) / noise) ** 2 / 2 + jnp.log(noise)
        return -jnp.sum(negative_log_likelihood * self.used[None]) - jnp.sum(position**2) / 2
