"""One Markov chain as a pure function, with NumPyro's NUTS or BlackJAX's MCLMC as its transition.

Both share one warm-up. Each block is scaled by its mean squared gradient, which estimates the posterior's
curvature within a few draws; the variances that samplers usually estimate would need the chain to have crossed
the posterior already. A scale for each weight would be worse: it diverges when an idle unit comes into use.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree, UInt32

from dkjax.posterior.density import Position, Problem
from dkjax.runtime.annotations import AnyArray, RandomKey
from dkjax.runtime.devices import row_parallel

MAX_TREE_DEPTH = 12
TARGET_ACCEPTANCE = 0.7
TARGET_ENERGY_ERROR = 5e-3  # MCLMC's variance of the energy change in one step, for each dimension
LONGEST_MCLMC_STEP = 0.3  # in posterior standard deviations: keeps the bias small where the posterior is easy
GENERATOR = "threefry2x32"  # under `vmap`, rbg would make every chain's random numbers from the first chain's key


class ChainState(NamedTuple):
    """Everything that a chain's later draws depend on."""

    key_data: UInt32[Array, " 2"]
    iteration: Int[Array, ""]
    position: Position
    velocity: Position
    log_step_size: Float[Array, ""]
    mass: Position
    """The diagonal of the mass matrix."""


class Settings(NamedTuple):
    warmup: Int[Array | np.int32, ""]
    effort: Int[Array | np.int32, ""]
    """The most gradients that one draw may take."""


class Transition(NamedTuple):
    """Where one draw ended, and what the warm-up learns from it."""

    position: Position
    velocity: Position
    gradient: Position
    log_step_change: Float[Array, ""]
    """Positive if the step could have been longer, negative if it was too long."""
    diverged: Bool[Array, ""]


class Samples(NamedTuple):
    position: Float[AnyArray, "*chains draws dimension"]
    diverged: Bool[AnyArray, "*chains draws"]


def chain_key(key: RandomKey) -> Key[Array, ""]:
    """A key of the chains' generator, from a key of any."""
    typed = jnp.asarray(key)
    if not jnp.issubdtype(typed.dtype, jax.dtypes.prng_key):
        typed = jax.random.wrap_key_data(typed)
    if jax.random.key_impl(typed) == GENERATOR:
        return typed
    return jax.random.wrap_key_data(jax.random.bits(typed, (2,), jnp.uint32), impl=GENERATOR)


@jax.jit
def start(key: RandomKey, position: Float[AnyArray, " dimension"]) -> ChainState:
    return ChainState(
        key_data=jax.random.key_data(chain_key(key)),
        iteration=jnp.zeros((), jnp.int32),
        position=jnp.asarray(position),
        velocity=jnp.zeros_like(position),
        log_step_size=jnp.array(-5, position.dtype),
        mass=jnp.ones_like(position),
    )


def _nuts(key: RandomKey, problem: Problem, chain: ChainState, effort: Int[Array, ""]) -> Transition:
    from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

    init, leapfrog = velocity_verlet(lambda z: -problem.log_density(z), euclidean_kinetic_energy)
    momentum_key, tree_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, chain.position.shape) * jnp.sqrt(chain.mass)
    depth = jnp.clip(jnp.log2(effort + 0.5).astype(jnp.int32), 1, MAX_TREE_DEPTH)
    state, step_size = init(chain.position, momentum), jnp.exp(chain.log_step_size)
    tree: Any = build_tree(
        leapfrog, euclidean_kinetic_energy, state, 1 / chain.mass, step_size, tree_key,
        max_tree_depth=(depth, MAX_TREE_DEPTH),  # pyright: ignore[reportArgumentType]
    )  # fmt: skip
    acceptance = tree.sum_accept_probs / tree.num_proposals
    change = jnp.where(tree.diverging, -1.5, 2 * (acceptance - TARGET_ACCEPTANCE))
    return Transition(tree.z_proposal, chain.velocity, tree.z_proposal_grad, change, tree.diverging)


def _mclmc(key: RandomKey, problem: Problem, chain: ChainState, effort: Int[Array, ""]) -> Transition:
    """Microcanonical dynamics with no Metropolis test, so the draws are approximate."""
    from blackjax.mcmc.integrators import IntegratorState, isokinetic_mclachlan

    size, step_size = chain.position.size, jnp.exp(chain.log_step_size)
    integrate: Any = isokinetic_mclachlan(problem.log_density, 1 / chain.mass)
    # Refreshing the direction once a draw, not once a step, saves most of the random numbers.
    velocity = chain.velocity + jax.random.normal(key, (size,)) / size**0.5
    velocity /= jnp.linalg.norm(velocity)
    first = IntegratorState(chain.position, velocity, *jax.value_and_grad(problem.log_density)(chain.position))

    def step(_: Int[ArrayLike, ""], carry: PyTree) -> PyTree:
        state, squared_errors = carry
        moved, kinetic_change = integrate(state, step_size * size**0.5)
        return moved, squared_errors + (kinetic_change - moved.logdensity + state.logdensity) ** 2

    steps = jnp.maximum(effort // 2, 1)
    last, squared_errors = jax.lax.fori_loop(0, steps, step, (first, jnp.zeros_like(step_size)))
    energy_error = squared_errors / (steps * size * TARGET_ENERGY_ERROR)
    diverged = ~(energy_error < 1e3)  # NaN included
    last = jax.tree.map(partial(jnp.where, diverged), first._replace(momentum=-velocity), last)
    change = jnp.where(diverged, -1.5, jnp.clip(-jnp.log(energy_error) / 4, -1.5, 1))
    change = jnp.minimum(change, jnp.log(LONGEST_MCLMC_STEP / step_size))
    return Transition(last.position, last.momentum, last.logdensity_grad, change, diverged)


SAMPLERS = {"nuts": _nuts, "mclmc": _mclmc}


def _adapted(chain: ChainState, move: Transition, problem: Problem, warmup: Int[Array, ""]) -> ChainState:
    """The chain after `move`, with the step size and the mass matrix for its next draw."""
    done, warming_up = chain.iteration / jnp.maximum(warmup, 1), chain.iteration < warmup
    # Late in the warm-up the step shrinks more readily than it grows, to end clear of divergences.
    gain = (1 - done) ** 2 + jnp.where(move.log_step_change < 0, 0.15, 0.03)
    # After it, only a divergence shortens the step, so the adaptation dies out with the divergences.
    change = jnp.where(warming_up, gain * move.log_step_change, -0.15 * move.diverged)
    window = jnp.minimum(chain.iteration + 1, 8 + chain.iteration / 4)
    rate = jnp.where(warming_up & (done < 0.8), 1 / window, 0)
    mass = chain.mass + rate * (problem.block_means(move.gradient**2) - chain.mass)
    return chain._replace(
        iteration=chain.iteration + 1,
        position=move.position,
        velocity=move.velocity,
        log_step_size=chain.log_step_size + change,
        mass=jnp.maximum(mass, 1),  # the prior alone has curvature 1
    )


@partial(jax.jit, static_argnames=("sampler", "length"))
def advance(
    chain: ChainState, problem: Problem, settings: Settings, sampler: str, length: int
) -> tuple[ChainState, Samples]:
    """The next `length` draws. Each one's randomness depends only on the chain's key and its number."""

    def draw(chain: ChainState, _: None) -> tuple[ChainState, Samples]:
        key = jax.random.fold_in(jax.random.wrap_key_data(chain.key_data, impl=GENERATOR), chain.iteration)
        move = SAMPLERS[sampler](key, problem, chain, jnp.asarray(settings.effort))
        return _adapted(chain, move, problem, jnp.asarray(settings.warmup)), Samples(move.position, move.diverged)

    with jax.default_matmul_precision("highest"):  # the samplers' own energies too
        return jax.lax.scan(draw, chain, length=length)


@row_parallel(static=("sampler", "length"))
def advance_together(
    sharding: NamedSharding, chains: ChainState, problem: Problem, settings: Settings, *, sampler: str, length: int
) -> tuple[ChainState, Samples]:
    """`advance` for stacked chains. Each device runs its own, and hears of the others only at the end."""
    local = jax.vmap(partial(advance, sampler=sampler, length=length), in_axes=(0, None, None))
    specs = (sharding.spec, PartitionSpec(), PartitionSpec())
    return jax.shard_map(local, in_specs=specs, out_specs=sharding.spec, check_vma=False)(chains, problem, settings)
