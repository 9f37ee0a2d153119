"""Running compiled programs side by side, on every core or as one program on an accelerator."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from typing import TypeVar

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from dkjax.runtime.devices import has_accelerator

T = TypeVar("T")
Job = TypeVar("Job")
_worker = threading.local()
_blas_owner = threading.RLock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, and give the user's setting back afterwards.

    The setting is the whole process's. A call that overlaps another thread's leaves it alone: it would take
    that thread's limit for the user's setting, and restore the wrong one.
    """
    if not _blas_owner.acquire(blocking=False):
        yield
        return
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        _blas_owner.release()


def side_by_side(work: Callable[[Job], T], jobs: Sequence[Job]) -> list[T]:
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


def in_threads(work: Callable[[Job], T], jobs: Iterable[Job]) -> list[T]:
    """Run jobs on every core. A small compiled loop uses one core, and releases the GIL while it runs."""
    from joblib import cpu_count

    stop = threading.Event()
    pool = ThreadPoolExecutor(cpu_count(), initializer=setattr, initargs=(_worker, "stop", stop))
    with one_blas_thread():  # BLAS threads spin while they wait for a busy core
        try:
            return list(pool.map(_with_callers_settings(work), jobs))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def _with_callers_settings(work: Callable[[Job], T]) -> Callable[[Job], T]:
    """`with jax.enable_x64(True):` and its kin hold for one thread only, so a worker has to enter them again."""
    settings = [setting for setting in vars(jax).values() if isinstance(setting, type(jax.enable_x64))]
    values = [setting.value for setting in settings]
    jit_disabled = jax.config.values["jax_disable_jit"]

    def in_worker(job: Job) -> T:
        with jax.disable_jit(jit_disabled), ExitStack() as entered:
            for setting, value in zip(settings, values, strict=True):
                if setting.value != value:
                    entered.enter_context(setting(value))
            return work(job)

    return in_worker


def unless_stopped(stage: str, done: int | float) -> None:
    """The progress callback for a job of `in_threads`. Ctrl-C reaches only the main thread; this passes it on."""
    if hasattr(_worker, "stop") and _worker.stop.is_set():
        raise CancelledError
