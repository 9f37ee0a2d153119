"""The one batcher. Rows go in batches of one shape, so that a program compiles once and memory stays bounded.

`batches` and `map_rows` run on the host, and `fold_rows` inside a compiled program.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from dkjax.runtime.devices import has_accelerator, paced
from dkjax.runtime.threads import in_threads

T = TypeVar("T")
FEW_BATCHES = 8  # too few to repay starting threads


class Batch(NamedTuple, Generic[T]):
    """A pytree of host arrays whose first `rows` rows are real. The others are copies that fill it up."""

    arrays: T
    rows: int


def batches(parts: Iterable[T], size: int) -> Iterator[Batch[T]]:
    """Regroup pytrees of host arrays, with rows along the first axis, into batches of exactly `size` rows.

    A batch may be a view of its part, so it is valid only for as long as that is.

    >>> [(batch.tolist(), rows) for batch, rows in batches([np.arange(3), np.arange(3, 5)], 2)]
    [([0, 1], 2), ([2, 3], 2), ([4, 4], 1)]
    """
    for _, alike in groupby(parts, _row_types):
        batcher = Batcher(size)
        for part in alike:
            yield from batcher.add(part)
        yield from batcher.flush()


class Batcher(Generic[T]):
    """`batches` for a caller that is handed its parts one at a time. Their rows must have one shape and dtype."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._count = 0  # of the rows that wait in `_waiting`

    def add(self, part: T) -> Iterator[Batch[T]]:
        """The batches that `part` completes."""
        start, length = 0, count_rows(part)
        while start < length:
            stop = min(start + self.size - self._count, length)
            piece = take_rows(part, slice(start, stop))
            if stop - start == self.size:
                yield Batch(piece, self.size)
            else:
                self._keep(piece)
                if self._count == self.size:
                    yield from self.flush()
            start = stop

    def flush(self) -> Iterator[Batch[T]]:
        """The rows that are waiting, if any, as one batch."""
        count, self._count = self._count, 0
        if count:
            for array in jax.tree.leaves(self._waiting):
                array[count:] = array[np.arange(count, self.size) % count]
            yield Batch(self._waiting, count)

    def _keep(self, piece: T) -> None:
        """A copy, because whoever made the part may overwrite it to make the next."""
        if self._count == 0:
            self._waiting = jax.tree.map(lambda array: _empty_rows(array, self.size), piece)
        start, self._count = self._count, self._count + count_rows(piece)
        for waiting, array in zip(jax.tree.leaves(self._waiting), jax.tree.leaves(piece), strict=True):
            waiting[start : self._count] = array


def map_rows(function: Callable[..., jax.Array], *columns: np.ndarray, size: int = 1024) -> np.ndarray:
    """Apply a compiled function of rows to all the rows of `columns`."""
    rows = len(columns[0])
    if rows == 0:
        raise ValueError("there are no rows to predict")
    arguments = [batch.arrays for batch in batches([columns], size)]
    if has_accelerator() or len(arguments) < FEW_BATCHES:
        results = jax.device_get(list(paced(function(*batch) for batch in arguments)))
    else:
        results = in_threads(lambda batch: np.asarray(function(*batch)), arguments)
    return np.concatenate(results)[:rows]


def fold_rows(
    add: Callable[[T, PyTree, Array], T], total: T, rows: PyTree, weights: Shaped[Array, " rows"], size: int
) -> T:
    """`total = add(total, batch, its weights)` for batches of at most `size` rows, without copying them all."""
    if len(weights) <= size:
        return add(total, rows, weights)
    count = math.ceil(len(weights) / size)
    size = math.ceil(len(weights) / count)

    def step(index: int | Array, total: T) -> T:
        # The last batch overlaps the one before, and the rows that they share get no weight in it.
        start = jnp.minimum(index * size, len(weights) - size)
        is_new = start + jnp.arange(size) >= index * size
        batch, own = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), (rows, weights))
        return add(total, batch, jnp.where(is_new, own, 0))

    # Inside a caller's `shard_map`, the total has to vary between devices from the start, as the rows do.
    varying = sum(array.ravel()[0] == 0 for array in jax.tree.leaves((rows, weights))) > 0
    return jax.lax.fori_loop(0, count, step, jax.tree.map(lambda leaf: jnp.where(varying, leaf, leaf), total))


def count_rows(arrays: PyTree) -> int:
    return len(jax.tree.leaves(arrays)[0])


def take_rows(arrays: T, index: slice | np.ndarray) -> T:
    return jax.tree.map(lambda array: array[index], arrays)


def join_rows(parts: list[T]) -> T:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _row_types(arrays: PyTree) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape[1:], array.dtype) for array in jax.tree.leaves(arrays)]


def _empty_rows(like: np.ndarray, count: int) -> np.ndarray:
    """JAX reads memory in place, without a copy, if it starts at a multiple of 64 bytes."""
    size = count * like[:1].size
    memory = np.empty(size + 64, like.dtype)
    return memory[-memory.ctypes.data % 64 // like.itemsize :][:size].reshape(count, *like.shape[1:])
