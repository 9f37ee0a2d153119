"""One Markov chain as a pure function, with NumPyro's NUTS or BlackJAX's MCLMC as its transition.

Both share one warm-up. Each block is scaled by its mean squared gradient, which estimates the posterior's
curvature within a few draws; the variances that samplers usually estimate would need the chain to have crossed
the posterior already. A scale for each weight would be worse: it diverges when an idle unit comes into use.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from dkjax.posterior.density import Problem
from dkjax.runtime.devices import row_parallel

MAX_TREE_DEPTH = 12
TARGET_ACCEPTANCE = 0.7
TARGET_ENERGY_ERROR = 5e-3  # MCLMC's variance of the energy change in one step, for each dimension
LONGEST_MCLMC_STEP = 0.3  # in posterior standard deviations: keeps the bias small where the posterior is easy


class Chain(NamedTuple):
    """Everything that a chain's later draws depend on."""

    key: Array
    iteration: Array
    position: Array
    velocity: Array
    log_step: Array
    curvature: Array


class Settings(NamedTuple):
    warmup: Any
    effort: Any
    """The most gradients that one draw may take."""


class Move(NamedTuple):
    position: Array
    velocity: Array
    gradient: Array
    slack: Array
    """Positive if the step could have been longer, negative if it was too long."""
    diverged: Array


class Record(NamedTuple):
    """One entry for each draw."""

    position: Any
    diverged: Any


@jax.jit
def start(key: Array, position: Any) -> Chain:
    zero = jnp.zeros((), jnp.int32)
    velocity, log_step = jnp.zeros_like(position), jnp.array(-5, position.dtype)
    return Chain(jax.random.key_data(key), zero, position, velocity, log_step, jnp.ones_like(position))


def _nuts(key: Array, problem: Problem, chain: Chain, step: Array, effort: Array) -> Move:
    from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

    begin, leapfrog = velocity_verlet(lambda z: -problem.log_density(z), euclidean_kinetic_energy)
    momentum_key, tree_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, chain.position.shape) * jnp.sqrt(chain.curvature)
    depth = jnp.clip(jnp.log2(effort + 0.5).astype(jnp.int32), 1, MAX_TREE_DEPTH)
    state = begin(chain.position, momentum)
    tree: Any = build_tree(
        leapfrog, euclidean_kinetic_energy, state, 1 / chain.curvature, step, tree_key,
        max_tree_depth=(depth, MAX_TREE_DEPTH),  # pyright: ignore[reportArgumentType]
    )  # fmt: skip
    slack = jnp.where(tree.diverging, -1.5, 2 * (tree.sum_accept_probs / tree.num_proposals - TARGET_ACCEPTANCE))
    return Move(tree.z_proposal, chain.velocity, tree.z_proposal_grad, slack, tree.diverging)


def _mclmc(key: Array, problem: Problem, chain: Chain, step: Array, effort: Array) -> Move:
    """Microcanonical dynamics with no Metropolis test, so the draws are approximate."""
    from blackjax.mcmc.integrators import IntegratorState, isokinetic_mclachlan

    size = chain.position.size
    integrate: Any = isokinetic_mclachlan(problem.log_density, 1 / chain.curvature)
    # Refreshing the direction once a draw, not once a step, saves most of the random numbers.
    velocity = chain.velocity + jax.random.normal(key, (size,)) / size**0.5
    velocity /= jnp.linalg.norm(velocity)
    first = IntegratorState(chain.position, velocity, *jax.value_and_grad(problem.log_density)(chain.position))

    def advance(_: int, carry: Any) -> Any:
        state, squared = carry
        moved, kinetic_change = integrate(state, step * size**0.5)
        return moved, squared + (kinetic_change - moved.logdensity + state.logdensity) ** 2

    steps = jnp.maximum(effort // 2, 1)
    last, squared = jax.lax.fori_loop(0, steps, advance, (first, jnp.zeros_like(step)))
    error = squared / (steps * size * TARGET_ENERGY_ERROR)
    diverged = ~(error < 1e3)
    last = jax.tree.map(partial(jnp.where, diverged), first._replace(momentum=-velocity), last)
    slack = jnp.where(diverged, -1.5, jnp.clip(-jnp.log(error) / 4, -1.5, 1))
    slack = jnp.minimum(slack, jnp.log(LONGEST_MCLMC_STEP / step))
    return Move(last.position, last.momentum, last.logdensity_grad, slack, diverged)


SAMPLERS = {"nuts": _nuts, "mclmc": _mclmc}


@partial(jax.jit, static_argnames=("sampler", "length"))
def advance(chain: Chain, problem: Problem, settings: Settings, sampler: str, length: int) -> tuple[Chain, Record]:
    """The next `length` draws. Each one's randomness depends only on the chain's key and its number."""

    def draw(chain: Chain, _: None) -> tuple[Chain, Record]:
        key = jax.random.fold_in(jax.random.wrap_key_data(chain.key), chain.iteration)
        move = SAMPLERS[sampler](key, problem, chain, jnp.exp(chain.log_step), settings.effort)
        done = chain.iteration / jnp.maximum(settings.warmup, 1)
        adapting = chain.iteration < settings.warmup
        # Late in the warm-up the step shrinks more readily than it grows, to end clear of divergences.
        gain = (1 - done) ** 2 + jnp.where(move.slack < 0, 0.15, 0.03)
        # After it, only a divergence shortens the step, so the adaptation dies out with the divergences.
        log_step = chain.log_step + jnp.where(adapting, gain * move.slack, -0.15 * move.diverged)
        memory = jnp.where(
            adapting & (done < 0.8), 1 / jnp.minimum(chain.iteration + 1, 8 + chain.iteration / 4), 0
        )
        curvature = chain.curvature + memory * (problem.pooled(move.gradient**2) - chain.curvature)
        # The prior alone has curvature 1.
        moved = Chain(
            chain.key, chain.iteration + 1, move.position, move.velocity, log_step, jnp.maximum(curvature, 1)
        )
        return moved, Record(move.position, move.diverged)

    with jax.default_matmul_precision("highest"):  # the samplers' own energies too
        return jax.lax.scan(draw, chain, length=length)


@row_parallel(static=("sampler", "length"))
def advance_together(
    split: NamedSharding, chains: Chain, problem: Problem, settings: Settings, *, sampler: str, length: int
) -> tuple[Chain, Record]:
    """`advance` for stacked chains. Each device runs its own, and hears of the others only at the end."""
    local = jax.vmap(partial(advance, sampler=sampler, length=length), in_axes=(0, None, None))
    specs = (split.spec, PartitionSpec(), PartitionSpec())
    return jax.shard_map(local, in_specs=specs, out_specs=split.spec, check_vma=False)(chains, problem, settings)
