"""Advancing chains a round at a time, in threads or across devices, with progress and checkpoints."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from dkjax.posterior.density import Problem
from dkjax.posterior.samplers import ChainState, Samples, Settings, advance, advance_together
from dkjax.runtime.devices import Device
from dkjax.runtime.progress import MAX_DRAWS_IN_ROUND, Progress, round_length
from dkjax.runtime.threads import in_threads, stacked, unstacked

Advance = Callable[[list[ChainState]], list[tuple[ChainState, Samples]]]
"""Moves every chain on by one round."""


@runtime_checkable
class Checkpoint(Protocol):
    """Where a run keeps its state. A run's name is a digest of everything that its draws depend on."""

    @property
    def seconds(self) -> float: ...

    def read(self, run: str) -> list[np.ndarray] | None: ...

    def write(self, run: str, arrays: list[np.ndarray]) -> None: ...


class Plan(NamedTuple):
    """What every chain does."""

    problem: Problem
    settings: Settings
    sampler: str
    draws: int

    @property
    def draws_in_round(self) -> int:
        """The draws between two chances to report, save or stop."""
        work = len(self.problem.x) * self.problem.dimension * int(self.settings.effort)
        return round_length(work, MAX_DRAWS_IN_ROUND)


def threaded(plan: Plan) -> Advance:
    """Each chain in a thread, so that none waits for another's longer trajectory."""
    settings = plan.problem, plan.settings, plan.sampler, plan.draws_in_round
    return lambda chains: in_threads(lambda chain: jax.device_get(advance(chain, *settings)), chains)


def sharded(plan: Plan, devices: Sequence[Device]) -> Advance:
    """All chains as one vmapped program, of which each device takes a share."""
    mesh = Mesh(np.array(devices), ("chains",))
    sharding = NamedSharding(mesh, PartitionSpec("chains"))
    shared = jax.device_put(jax.device_get((plan.problem, plan.settings)), NamedSharding(mesh, PartitionSpec()))

    def one_round(chains: list[ChainState]) -> list[tuple[ChainState, Samples]]:
        padding = [chains[0]] * (-len(chains) % len(devices))
        placed = jax.device_put(stacked(chains + padding), sharding)
        moved = advance_together(sharding, placed, *shared, sampler=plan.sampler, length=plan.draws_in_round)
        return unstacked(moved, len(chains))

    return one_round


def run_chains(
    plan: Plan,
    chains: list[ChainState],
    one_round: Advance,
    name: str,
    checkpoint: Checkpoint | None,
    progress: Progress,
) -> Samples:
    """Run the chains to the end, or go on from the checkpoint called `name`. Return the draws after the warm-up."""
    warmup, shape = int(plan.settings.warmup), (len(chains), plan.draws)
    kept = Samples(np.zeros((*shape, plan.problem.dimension), plan.problem.y.dtype), np.zeros(shape, bool))
    if checkpoint and (saved := checkpoint.read(name)):
        chains, kept = jax.tree.unflatten(jax.tree.structure((chains, kept)), saved)

    def write() -> None:
        if checkpoint:
            checkpoint.write(name, jax.tree.leaves((chains, kept)))

    written = time.monotonic()
    try:
        while (done := int(chains[0].iteration)) < warmup + plan.draws:
            progress("warming up" if done < warmup else "sampling", done / (warmup + plan.draws))
            moved = one_round(chains)
            samples = stacked([own for _, own in moved])
            numbers = done - warmup + np.arange(plan.draws_in_round)
            wanted = (numbers >= 0) & (numbers < plan.draws)
            for all_draws, new_draws in zip(kept, samples, strict=True):
                all_draws[:, numbers[wanted]] = new_draws[:, wanted]
            chains = [chain for chain, _ in moved]  # last, so that a Ctrl-C never saves chains without their draws
            if checkpoint and time.monotonic() - written >= checkpoint.seconds:
                write()
                written = time.monotonic()
    finally:
        write()
    return kept


def digest(*parts: PyTree) -> str:
    """A name that changes with any bit of `parts`, and with the version of JAX."""
    leaves, structure = jax.tree.flatten(parts)
    hashed = hashlib.sha256(f"{jax.__version__} {structure}".encode())
    for leaf in map(np.asarray, leaves):
        hashed.update(f"{leaf.dtype} {leaf.shape}".encode() + leaf.tobytes())
    return hashed.hexdigest()[:24]
