"""What posterior draws predict: an equal mixture of Gaussians, one for each draw."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp, ndtr, ndtri
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float, Int

from dkjax.network.layers import Layer, Network, run
from dkjax.runtime.annotations import AnyArray

NOISE_RANGE = 3.0  # noise that depends on x stays within exp(3) of sigma, either way

Inputs = Float[AnyArray, "rows inputs"]
Outputs = Float[AnyArray, "rows outputs"]
Levels = Float[AnyArray, " levels"]


class Draw(NamedTuple):
    """One point of the posterior, or many along leading axes."""

    network: Network
    sigma: Float[AnyArray, "*draws outputs"]
    """The noise level of each output; its typical level where it depends on x."""
    noise_layer: Layer | None
    """Reads the last hidden layer, and says how the noise departs from `sigma`."""
    noise_floor: Float[AnyArray, "*draws outputs"]
    """A least noise, added in quadrature."""


def mean_and_noise(draw: Draw, x: Inputs) -> tuple[Float[Array, "outputs rows"], Float[Array, "outputs rows"]]:
    """The mean and the standard deviation of `y` given each row of `x`."""

    def at(row: Float[AnyArray, " inputs"]) -> tuple[Array, Array]:
        inputs, outputs = run(draw.network, row)
        sigma = draw.sigma
        if draw.noise_layer is not None:
            departure = run(Network((draw.noise_layer,)), inputs[-1]).outputs[0]
            sigma = sigma * jnp.exp(departure * jax.lax.rsqrt(1 + (departure / NOISE_RANGE) ** 2))
        return outputs[-1], jnp.sqrt(sigma**2 + draw.noise_floor**2)

    # Rows along the last axis make narrow layers about twice as fast.
    return jax.vmap(at, in_axes=1, out_axes=1)(x.T)


class Mixture(NamedTuple):
    """Each draw's Gaussian at each row."""

    means: Float[Array, "draws rows outputs"]
    noises: Float[Array, "draws rows outputs"]

    def log_densities(self, y: Outputs) -> Float[Array, "draws rows"]:
        return norm.logpdf(y[None], self.means, self.noises).sum(axis=-1)


@jax.jit
def mixture(draws: Draw, x: Inputs) -> Mixture:
    """The predictions of draws stacked along one axis; only one draw's activations exist at a time."""
    means, noises = jax.lax.map(lambda draw: mean_and_noise(draw, x), draws)
    return Mixture(means.mT, noises.mT)


@jax.jit
def mean(draws: Draw, x: Inputs) -> Outputs:
    return mixture(draws, x).means.mean(axis=0)


@jax.jit
def std(draws: Draw, x: Inputs) -> Outputs:
    """The standard deviation of a new observation."""
    means, noises = mixture(draws, x)
    return jnp.sqrt(means.var(axis=0) + jnp.mean(noises**2, axis=0))


@jax.jit
def log_density(draws: Draw, x: Inputs, y: Outputs) -> Float[Array, " rows"]:
    densities = mixture(draws, x).log_densities(y)
    return logsumexp(densities, axis=0) - jnp.log(len(densities))


@jax.jit
def cdf(draws: Draw, x: Inputs, y: Outputs) -> Outputs:
    means, noises = mixture(draws, x)
    return ndtr((y[None] - means) / noises).mean(axis=0)


@jax.jit
def mean_quantiles(draws: Draw, x: Inputs, levels: Levels) -> Float[Array, "rows outputs levels"]:
    """Quantiles of the function's value."""
    return jnp.moveaxis(jnp.quantile(mixture(draws, x).means, levels, axis=0), 0, -1)


@jax.jit
def observation_quantiles(draws: Draw, x: Inputs, levels: Levels) -> Float[Array, "rows outputs levels"]:
    """Quantiles of a new observation, by bisection between the draws' own."""
    means, noises = mixture(draws, x)

    def quantile(level: Array) -> Array:
        def bisect(_: Int[ArrayLike, ""], bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) / 2
            below = ndtr((middle[None] - means) / noises).mean(axis=0) < level
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        own = means + ndtri(level) * noises
        low, high = jax.lax.fori_loop(0, 18, bisect, (own.min(axis=0), own.max(axis=0)))
        return (low + high) / 2

    return jnp.moveaxis(jax.lax.map(quantile, levels), 0, -1)
