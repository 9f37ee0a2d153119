"""Streaming activations into a spectrum, in memory that does not grow with the rows."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dkjax.runtime.arrays import as_array
from dkjax.runtime.devices import Split, on_host, row_parallel, split_of
from dkjax.spectra.moments import CHUNK_ROWS, MAX_WIDTH, Moments, added
from dkjax.spectra.spectrum import RowSample, Spectrum

SAMPLE_ROWS = 2048


def spectrum(activations: Any, *, mask: Any = None) -> Spectrum:
    """The spectrum of a layer's activations.

    Args:
        activations: a (..., width) JAX, NumPy or torch array, an iterable of such batches, or `Moments`.
            With three or more axes, the first counts independent sequences (or images).
        mask: true for the rows to use: an array of the leading shape, or one such array for each batch.

    >>> s = spectrum(np.tile([[2.0, 0.0], [0.0, 4.0]], (50, 1)))
    >>> s.eigenvalues.round(4), round(s.dof(2.0, method="sample"), 4)
    (array([8., 2.]), 1.3)
    """
    if isinstance(activations, Moments):
        return spectrum_of_moments(activations, "the activations")
    stream = SpectrumStream("the activations")
    for batch, batch_mask in _with_masks(activations, mask):
        stream.add(batch, batch_mask)
    return stream.finish()


def _with_masks(activations: Any, mask: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(activations, "shape"):
        yield activations, mask
    elif mask is None:
        yield from zip(activations, repeat(None))
    else:
        for batch, batch_mask in zip_longest(activations, mask):
            if batch is None or batch_mask is None:
                raise ValueError("mask must hold one mask for each batch")
            yield batch, batch_mask


def spectrum_of_moments(moments: Moments, name: str, sample: RowSample | None = None) -> Spectrum:
    rows, mean, covariance = moments.finalize()
    finite = np.isfinite(np.diag(covariance))
    if not finite.all():
        raise ValueError(f"column {np.argmin(finite)} of {name} is not finite, or too large to square")
    return Spectrum(max(round(rows), 1), mean, covariance, sample)


class _Tally(NamedTuple):
    moments: Moments
    sample: Array
    fault: Array
    """The chunk, row and column of the first value that is not finite, or -1."""


@row_parallel(donate=(1,))
def _count(split: Split, tally: _Tally, batch: Array, mask: Array, slots: Array, chunk: Array) -> _Tally:
    rows, used = batch.reshape(-1, batch.shape[-1]), mask.reshape(-1, 1) != 0
    moments = added(split, tally.moments, rows, used)
    arrivals = jnp.where(used[slots], rows[slots], 0).astype(jnp.float32)
    sample = jnp.where(slots[:, None] >= 0, arrivals, tally.sample)

    def locate() -> Array:
        bad = used & ~jnp.isfinite(rows)
        row, column = jnp.unravel_index(jnp.argmax(bad), bad.shape)
        return jnp.where(bad.any(), jnp.stack([chunk, row, column]).astype(jnp.int32), tally.fault)

    fresh = (tally.fault[0] < 0) & ~jnp.isfinite(moments.mean.high).all()
    return _Tally(moments, sample, jax.lax.cond(fresh, locate, lambda: tally.fault))


class SpectrumStream:
    """Feeds batches of any shape to at most two compiled programs, without waiting for the device.

    Device batches shaped like the first go straight in. The rest are gathered into chunks of one size.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._tally: _Tally | None = None
        self._first_shape: tuple[int, ...] = ()
        self._waiting_rows = 0
        self._reservoir = _Reservoir()
        self._chunk_starts: list[int] = []

    def add(self, batch: Any, mask: Any = None, padding: int = 0) -> None:
        """The last `padding` sequences are masked copies, which must not take the sample's room."""
        batch = as_array(batch)
        if batch.ndim < 2 or batch.shape[-1] == 0:
            raise ValueError(f"{self.name} must have shape (..., rows, width), not {batch.shape}")
        mask = np.ones(batch.shape[:-1], bool) if mask is None else as_array(mask)
        if mask.shape != batch.shape[:-1]:
            raise ValueError(f"a batch of shape {batch.shape} needs a mask of shape {batch.shape[:-1]}")
        width = self._start(batch.shape).moments.width
        if batch.shape[-1] != width:
            raise ValueError(f"{self.name} changed from {width} units to {batch.shape[-1]} between batches")
        if mask.size == 0:
            return
        self._reservoir.announce(len(batch) - padding, padding, math.prod(batch.shape[1:-1]))
        if isinstance(batch, jax.Array) and self._goes_straight_in(batch):
            self._flush()
            self._send(batch, mask, mask.size)
        else:
            self._gather(np.asarray(batch).reshape(-1, width), np.asarray(mask).reshape(-1) != 0)

    def finish(self) -> Spectrum:
        self._flush()
        if self._tally is None:
            raise ValueError(f"there are no rows in {self.name}")
        chunk, row, column = np.asarray(self._tally.fault).tolist()
        if chunk >= 0:
            row += self._chunk_starts[chunk]
            raise ValueError(f"a NaN or an infinity in {self.name}, at row {row}, column {column}")
        sample = self._reservoir.collect(np.asarray(self._tally.sample))
        return spectrum_of_moments(self._tally.moments, self.name, sample)

    def _start(self, shape: tuple[int, ...]) -> _Tally:
        if self._tally is None:
            if shape[-1] > MAX_WIDTH:
                raise ValueError(
                    f"{shape[-1]:,} units in {self.name} is past the limit of {MAX_WIDTH:,}; "
                    "leave it out, take a subset of its units or, for fewer rows than units, use gram_eigenvalues"
                )
            sample, fault = np.zeros((SAMPLE_ROWS, shape[-1]), np.float32), np.full(3, -1, np.int32)
            self._tally = _Tally(Moments.zeros(shape[-1]), *jax.device_put((sample, fault)))
            self._first_shape = shape
        return self._tally

    def _goes_straight_in(self, batch: Array) -> bool:
        worth_regrouping = on_host(batch) and not 256 <= math.prod(batch.shape[:-1]) <= 16 * CHUNK_ROWS
        return not batch.is_fully_addressable or (batch.shape == self._first_shape and not worth_regrouping)

    @cached_property
    def _chunk(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for one chunk's rows and mask. JAX reads memory in place if it starts at a multiple of 64 bytes."""
        memory = np.zeros(CHUNK_ROWS * self._first_shape[-1] + 16, np.float32)
        rows = memory[-memory.ctypes.data % 64 // 4 :][: len(memory) - 16].reshape(CHUNK_ROWS, -1)
        return rows, np.zeros(CHUNK_ROWS, bool)

    def _gather(self, rows: np.ndarray, mask: np.ndarray) -> None:
        while len(rows):
            count = min(CHUNK_ROWS - self._waiting_rows, len(rows))
            for room, values in zip(self._chunk, (rows, mask), strict=True):
                room[self._waiting_rows :][:count] = values[:count]
            rows, mask, self._waiting_rows = rows[count:], mask[count:], self._waiting_rows + count
            if self._waiting_rows == CHUNK_ROWS:
                self._flush()

    def _flush(self) -> None:
        if self._waiting_rows:
            rows, mask = self._chunk
            mask[self._waiting_rows :] = False
            self._send(rows, mask, self._waiting_rows)
            jax.block_until_ready(self._tally)  # the device may still be reading the chunk
            self._waiting_rows = 0

    def _send(self, batch: Any, mask: Any, rows: int) -> None:
        self._chunk_starts.append(self._reservoir.seen)
        slots, chunk = self._reservoir.offer(rows), np.int32(len(self._chunk_starts) - 1)
        self._tally = _count(split_of(batch, mask, self._tally), self._tally, batch, mask, slots, chunk)


class _Reservoir:
    """Decides on the host which rows the device keeps: those of the sequences with the lowest random rank."""

    def __init__(self) -> None:
        self.seen = self._eligible = 0
        self._random = np.random.default_rng(0)
        self._announced = np.empty(0)
        self._ranks = np.full(SAMPLE_ROWS, np.inf)

    def announce(self, sequences: int, padding: int, length: int) -> None:
        ranks = np.append(self._random.random(sequences), np.full(padding, np.inf))
        self._announced = np.append(self._announced, np.repeat(ranks, length))
        self._eligible += sequences * length

    def offer(self, rows: int) -> np.ndarray:
        """For each slot of the sample, which of the next `rows` rows takes it, or -1."""
        ranks, self._announced = self._announced[:rows], self._announced[rows:]
        self.seen += rows
        hopeful = np.flatnonzero(ranks < self._ranks.max())
        winners = np.argsort(np.concatenate([self._ranks, ranks[hopeful]]), kind="stable")[:SAMPLE_ROWS]
        arrivals = hopeful[winners[winners >= SAMPLE_ROWS] - SAMPLE_ROWS]
        vacated = np.setdiff1d(np.arange(SAMPLE_ROWS), winners, assume_unique=True)
        slots = np.full(SAMPLE_ROWS, -1, np.int32)
        slots[vacated], self._ranks[vacated] = arrivals, ranks[arrivals]
        return slots

    def collect(self, rows: np.ndarray) -> RowSample:
        filled = np.isfinite(self._ranks)
        _, sequences = np.unique(self._ranks[filled], return_inverse=True)
        return RowSample(rows[filled], sequences, filled.sum() / max(self._eligible, 1))
