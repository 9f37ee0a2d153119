"""Advancing chains a round at a time, in threads or across devices, with progress and checkpoints."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dkjax.posterior.density import Problem
from dkjax.posterior.samplers import Chain, Record, Settings, advance, advance_together
from dkjax.runtime.progress import Progress
from dkjax.runtime.threads import in_threads, stacked, unstacked
from dkjax.training.descent import ROUND_WORK

LONGEST_ROUND = 10
Advance = Callable[[list[Chain]], list[tuple[Chain, Record]]]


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
    def round(self) -> int:
        """The draws between two chances to report, save or stop."""
        work = len(self.problem.x) * self.problem.dimension * int(self.settings.effort)
        return int(np.clip(ROUND_WORK // max(work, 1), 1, LONGEST_ROUND))


def threaded(plan: Plan) -> Advance:
    """Each chain in a thread, so that none waits for another's longer trajectory."""
    settings = plan.problem, plan.settings, plan.sampler, plan.round
    return lambda chains: in_threads(lambda chain: jax.device_get(advance(chain, *settings)), chains)


def sharded(plan: Plan, devices: Sequence[Any]) -> Advance:
    """All chains as one vmapped program, of which each device takes a share."""
    mesh = Mesh(np.array(devices), ("chains",))
    split = NamedSharding(mesh, PartitionSpec("chains"))
    shared = jax.device_put(jax.device_get((plan.problem, plan.settings)), NamedSharding(mesh, PartitionSpec()))

    def one_round(chains: list[Chain]) -> list[tuple[Chain, Record]]:
        placed = jax.device_put(stacked(chains + chains[:1] * (-len(chains) % len(devices))), split)
        moved = advance_together(split, placed, *shared, sampler=plan.sampler, length=plan.round)
        return unstacked(moved, len(chains))

    return one_round


def run(
    plan: Plan,
    chains: list[Chain],
    one_round: Advance,
    name: str,
    checkpoint: Checkpoint | None,
    progress: Progress,
) -> Record:
    warmup, shape = int(plan.settings.warmup), (len(chains), plan.draws)
    kept = Record(np.zeros((*shape, plan.problem.dimension), plan.problem.y.dtype), np.zeros(shape, bool))
    if checkpoint and (saved := checkpoint.read(name)):
        chains, kept = jax.tree.unflatten(jax.tree.structure((chains, kept)), saved)

    def write() -> None:
        if checkpoint:
            checkpoint.write(name, jax.tree.leaves((chains, kept)))

    written = time.monotonic()
    try:
        while (done := int(chains[0].iteration)) < warmup + plan.draws:
            progress("warming up" if done < warmup else "sampling", done / (warmup + plan.draws))
            moved, numbers = one_round(chains), done + np.arange(plan.round) - warmup
            wanted = (numbers >= 0) & (numbers < plan.draws)
            for store, values in zip(kept, stacked([record for _, record in moved]), strict=True):
                store[:, numbers[wanted]] = values[:, wanted]
            chains = [chain for chain, _ in moved]  # last, so that a Ctrl-C never saves chains without their draws
            if checkpoint and time.monotonic() - written >= checkpoint.seconds:
                write()
                written = time.monotonic()
    finally:
        write()
    return kept


def digest(*parts: Any) -> str:
    leaves, structure = jax.tree.flatten(parts)
    hashed = hashlib.sha256(f"{jax.__version__} {structure}".encode())
    for leaf in map(np.asarray, leaves):
        hashed.update(f"{leaf.dtype} {leaf.shape}".encode() + leaf.tobytes())
    return hashed.hexdigest()[:24]
