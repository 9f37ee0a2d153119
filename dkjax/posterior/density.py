"""The posterior density of section 4.3, over one unconstrained vector.

Every coordinate is standard normal under the prior. With radii and noise given, this is the paper's
posterior exactly. A radius or noise level that is not given is log-normal, and is sampled too.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dkjax.network.ball import block_norm
from dkjax.network.layers import Layer, Network
from dkjax.posterior.predictive import Draw, mean_and_noise
from dkjax.posterior.prior import Shape, as_network, block_shapes, normal_size, off_balls, onto_balls

LOG_RADIUS_SPREAD = 1.0
LOG_SIGMA_SPREAD = 2.0
TYPICAL_NOISE = 0.2  # of the target's standard deviation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """The data and the model, as a pytree: one compiled chain serves every problem of a shape."""

    x: Array
    y: Array
    used: Any
    radii: Any
    """In the order of `shapes`. Like `sigma`, None if they are to be learned."""
    sigma: Any
    y_spread: Any
    floor: Any
    sizes: tuple[int, ...] = field(metadata={"static": True})
    activation: str = field(metadata={"static": True})
    varying_noise: bool = field(metadata={"static": True})

    @property
    def shapes(self) -> list[Shape]:
        """The network's blocks, then the noise layer's."""
        shapes = block_shapes(self.sizes)
        return shapes + shapes[-2:] * self.varying_noise

    @property
    def dimension(self) -> int:
        learned = len(self.shapes) * (self.radii is None) + self.sizes[-1] * (self.sigma is None)
        return normal_size(self.shapes) + learned

    def typical_radii(self) -> np.ndarray:
        """Those of weights N(0, 2 / fan_in) and of biases N(0, 1/4)."""
        variances = [2 / shape[0] if len(shape) == 2 else 0.25 for shape in self.shapes]
        return np.sqrt([v * (math.prod(shape) + 2) for v, shape in zip(variances, self.shapes, strict=True)])

    def pooled(self, values: Array) -> Array:
        """Replace each block's coordinates by their mean. Radii and noise levels keep their own values."""
        sizes = [math.prod(shape) for shape in self.shapes] + [2] * len(self.shapes)
        sizes += [1] * (values.size - sum(sizes))
        group = np.repeat(np.arange(len(sizes)), sizes)
        return (jax.ops.segment_sum(values, group, len(sizes)) / np.array(sizes))[group]

    def unpack(self, position: Array) -> tuple[Draw, Array]:
        """The draw at a position, and its radii."""
        z, rest = jnp.split(position, [normal_size(self.shapes)])
        radii, sigma = self.radii, self.sigma
        if radii is None:
            radii = jnp.exp(LOG_RADIUS_SPREAD * rest[: len(self.shapes)]) * self.typical_radii()
        if sigma is None:
            sigma = TYPICAL_NOISE * self.y_spread * jnp.exp(LOG_SIGMA_SPREAD * rest[-self.sizes[-1] :])
        blocks = onto_balls(z, self.shapes, radii)
        network = as_network(blocks[: 2 * (len(self.sizes) - 1)], self.activation)
        return Draw(network, sigma, Layer(*blocks[-2:]) if self.varying_noise else None, self.floor), radii

    def pack(self, key: Array, network: Network) -> Array:
        """A position for `network`, with the noise at its residuals' level and learned radii just around it."""
        blocks = jax.tree.leaves(network)
        if self.varying_noise:
            blocks += [0.01 * jax.random.normal(key, self.shapes[-2]), jnp.zeros(self.shapes[-1])]
        radii, rest = self.radii, []
        if radii is None:
            snug = jnp.stack([block_norm(block) * (1 + 2 / block.size) ** 0.5 for block in blocks])
            radii = jnp.maximum(snug, 0.1 * self.typical_radii())
            rest.append(jnp.log(radii / self.typical_radii()) / LOG_RADIUS_SPREAD)
        if self.sigma is None:
            fitted, _ = mean_and_noise(Draw(network, self.y_spread, None, self.floor), self.x)
            residual = jnp.sum((self.y.T - fitted) ** 2 * self.used[None], axis=1) / (self.used.sum() + 1)
            share = jnp.maximum(jnp.sqrt(residual) / self.y_spread, 0.01)
            rest.append(jnp.log(share / TYPICAL_NOISE) / LOG_SIGMA_SPREAD)
        return jnp.concatenate([off_balls(blocks, radii), *rest])

    def log_density(self, position: Any) -> Array:
        """The log posterior, up to a constant."""
        mean, noise = mean_and_noise(self.unpack(position)[0], self.x)
        surprise = ((self.y.T - mean) / noise) ** 2 / 2 + jnp.log(noise)
        return -jnp.sum(surprise * self.used[None]) - jnp.sum(position**2) / 2
