"""Running compiled programs side by side, on every core or as one program on an accelerator."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from operator import itemgetter
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")
_worker = threading.local()


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def side_by_side(work: Callable[[Any], T], jobs: Sequence[Any]) -> list[T]:
    """Run a pure function on jobs of one shape: as one vmapped program on an accelerator, and else in threads."""
    if len(jobs) == 1:
        return [work(jobs[0])]
    if not has_accelerator():
        return in_threads(work, jobs)
    return unstacked(jax.vmap(work)(stacked(jobs)), len(jobs))


def stacked(trees: Sequence[T]) -> T:
    """On the host, where stacking and indexing compile nothing."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstacked(tree: T, count: int) -> list[T]:
    tree = jax.device_get(tree)
    return [jax.tree.map(itemgetter(index), tree) for index in range(count)]


def in_threads(work: Callable[[Any], T], jobs: Iterable[Any]) -> list[T]:
    """Run jobs on every core. A small compiled loop uses one core, and releases the GIL while it runs."""
    from joblib import cpu_count
    from threadpoolctl import threadpool_limits

    stop = threading.Event()
    pool = ThreadPoolExecutor(cpu_count(), initializer=setattr, initargs=(_worker, "stop", stop))
    with threadpool_limits(1, "blas"):  # BLAS threads spin while they wait for a busy core
        try:
            return list(pool.map(work, jobs))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def unless_stopped(stage: str, done: float) -> None:
    """The progress callback for a job of `in_threads`. Ctrl-C reaches only the main thread; this passes it on."""
    if hasattr(_worker, "stop") and _worker.stop.is_set():
        raise CancelledError
