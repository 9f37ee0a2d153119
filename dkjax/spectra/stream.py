"""Streaming activations into a spectrum, in memory that does not grow with the rows."""

import math
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from dkjax.runtime.arrays import Tensor, as_array, is_tensor, units_last
from dkjax.runtime.batching import Batcher, batches, join_rows, take_rows
from dkjax.runtime.devices import Split, on_host, row_parallel, split_of
from dkjax.runtime.splitting import hash_entries
from dkjax.spectra.moments import CHUNK_ROWS, MAX_WIDTH, Moments
from dkjax.spectra.outliers import RowSizes, outlying_units
from dkjax.spectra.reservoir import Reservoir
from dkjax.spectra.spectrum import Spectrum

Batches = Tensor | Iterable[Tensor]


def spectrum(
    activations: Batches | Moments, *, mask: Batches | None = None, groups: Batches | None = None, axis: int = -1
) -> Spectrum:
    """The spectrum of a layer's activations.

    Args:
        activations: a JAX, NumPy or torch array, an iterable of such batches, or `Moments`. With three or more
            axes, the first counts independent sequences (or images).
        mask: true for the rows to use: an array shaped like the other axes, or one such array for each batch.
        groups: a label for each entry of the first axis, or such labels for each batch. Rows with one label are
            related, and `dof_range` leaves them out together.
        axis: where the units are. For the output of a torch convolution that is 1.

    >>> s = spectrum(np.array([[2.0, 0.0], [0.0, 4.0]]))
    >>> s.eigenvalues.round(4), round(s.dof(2.0, method="sample"), 4)
    (array([8., 2.]), 1.3)
    """
    if isinstance(activations, Moments):
        return spectrum_of_moments(activations, "the activations")
    stream = SpectrumStream("the activations")
    if is_tensor(activations):
        stream.add(activations, mask, groups=groups, axis=axis)
    else:
        for batch, batch_mask, labels in _beside(_beside(zip(activations), "mask", mask), "groups", groups):
            stream.add(batch, batch_mask, groups=labels, axis=axis)
    return stream.finish()


def _beside(entries: Iterable[tuple], name: str, values: Iterable[Tensor] | None) -> Iterator[tuple]:
    """Each batch's entry with its own value appended, or with None if there are no values."""
    for entry, value in zip_longest(entries, () if values is None else values):
        if entry is None or (value is None and values is not None):
            raise ValueError(f"{name} must hold one array for each batch")
        yield (*entry, value)


def spectrum_of_moments(moments: Moments, name: str) -> Spectrum:
    """Moments alone cannot show copies or outlying rows."""
    count, mean, covariance = moments.finalize()
    finite = np.isfinite(np.diag(covariance))
    if not finite.all():
        raise ValueError(f"column {np.argmin(finite)} of {name} is not finite, or too large to square")
    rows, units = max(round(count), 1), outlying_units(np.diag(covariance) + mean**2)
    return Spectrum(rows, rows, mean, covariance, outliers=(units,) if units else ())


class _Labels(NamedTuple):
    """Where each row came from, which flattening and regrouping would lose."""

    sequence: Int[np.ndarray, " rows"]
    position: Int[np.ndarray, " rows"]
    group: UInt32[np.ndarray, " rows"] | None


class _Rows(NamedTuple):
    values: Shaped[np.ndarray, "rows width"]
    used: Bool[np.ndarray, " rows"]
    labels: _Labels
    fingerprints: UInt32[np.ndarray, " rows"] | None = None


class SpectrumStream:
    """Takes batches of any shape, and compiles for two shapes at most.

    Device batches shaped like the first go straight in. The rest are regrouped on the host into chunks of one size.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._first_shape: tuple[int, ...] = ()
        self._unfinished: list[_Rows] = []  # the pieces of a sequence that the next chunk may continue
        self._sequences = self._rows = 0
        self._grouped = self._has_positions = False

    def add(
        self,
        batch: Tensor,
        mask: Tensor | None = None,
        padding: int = 0,
        *,
        groups: Tensor | None = None,
        axis: int = -1,
    ) -> None:
        """The last `padding` sequences are masked copies that fill the batch up, and take no row numbers."""
        batch, given = units_last(batch, mask, axis)
        self._check(batch.shape)
        length = math.prod(batch.shape[1:-1])
        if batch.size == 0:
            return
        labels = None if groups is None else _fingerprint_labels(groups, len(batch))
        self._grouped, self._has_positions = groups is not None, batch.ndim > 2
        used = np.ones(batch.shape[:-1], bool) if given is None else given
        if isinstance(batch, jax.Array) and self._goes_straight_in(batch):
            self._flush()
            self._add_whole(batch, used, self._label(np.arange(len(batch)), length, labels))
        else:
            values, used = np.asarray(batch), np.asarray(used)
            step = max(self._batcher.size // length, 1)  # so that a long batch is never copied whole
            for start in range(0, len(batch), step):
                part = slice(start, start + step)
                rows = values[part].astype(np.float32, copy=False).reshape(-1, batch.shape[-1])
                entries = np.arange(start, min(start + step, len(batch)))
                for chunk in self._batcher.add(
                    _Rows(rows, used[part].ravel() != 0, self._label(entries, length, labels))
                ):
                    self._add_chunk(chunk.arrays, chunk.rows)
        self._sequences += len(batch) - padding

    def finish(self) -> Spectrum:
        if not self._first_shape:
            raise ValueError(f"there are no rows in {self.name}")
        self._flush()
        plain = spectrum_of_moments(self._moments, self.name)
        distinct = min(self._reservoir.counter.distinct_rows(), plain.rows)
        sample = self._reservoir.sample(self._sizes.largest, plain.rows, grouped=self._grouped)
        outliers = tuple(filter(None, [self._sizes.outliers(), *plain.outliers]))
        return Spectrum(plain.rows, distinct, plain.mean, plain.covariance, sample, outliers)

    def _check(self, shape: tuple[int, ...]) -> None:
        if len(shape) < 2 or shape[-1] == 0:
            raise ValueError(f"{self.name} must have shape (..., rows, width), not {shape}")
        width = shape[-1]
        if width > MAX_WIDTH:
            raise ValueError(
                f"{width:,} units in {self.name} is past the limit of {MAX_WIDTH:,}; "
                "leave it out, take a subset of its units or, for fewer rows than units, use gram_eigenvalues"
            )
        if not self._first_shape:
            self._first_shape = shape
            self._moments, self._reservoir, self._sizes = Moments.zeros(width), Reservoir(width), RowSizes(width)
            # For a narrow layer, the host's work on a short chunk would outweigh the device's.
            self._batcher: Batcher[_Rows] = Batcher(4 * CHUNK_ROWS if width <= 128 else CHUNK_ROWS)
        if width != self._moments.width:
            raise ValueError(f"{self.name} changed from {self._moments.width} units to {width} between batches")

    def _goes_straight_in(self, batch: Array) -> bool:
        worth_regrouping = on_host(batch) and not 256 <= math.prod(batch.shape[:-1]) <= 16 * CHUNK_ROWS
        return not batch.is_fully_addressable or (batch.shape == self._first_shape and not worth_regrouping)

    def _label(self, entries: np.ndarray, length: int, groups: np.ndarray | None) -> _Labels:
        entry = np.repeat(entries, length)
        return _Labels(
            self._sequences + entry,
            np.tile(np.arange(length), len(entries)),
            None if groups is None else groups[entry],
        )

    def _add_whole(self, batch: Array, mask: Array | np.ndarray, labels: _Labels) -> None:
        fingerprints, used = self._measure(batch, mask, labels)
        self._reservoir.add(fingerprints, used, labels.sequence, labels.group, partial(_read_rows, batch))

    def _add_chunk(self, rows: _Rows, real: int) -> None:
        used = rows.used & (np.arange(len(rows.used)) < real)
        fingerprints, _ = self._measure(jax.device_put(rows.values), used, take_rows(rows.labels, slice(real)))
        jax.block_until_ready(self._moments)  # the device may be reading the caller's memory
        rows = take_rows(rows._replace(fingerprints=fingerprints), slice(real))
        if not self._has_positions and not self._unfinished:
            return self._offer(rows)
        # The reservoir takes whole sequences, so the last one waits for its end in a later chunk.
        starts = np.flatnonzero(rows.labels.position == 0)
        first, last = (starts[0], starts[-1]) if len(starts) else (real, real)
        self._unfinished.append(take_rows(rows, np.arange(first)))
        if len(starts):
            self._offer_unfinished()
            self._offer(take_rows(rows, slice(first, last)))
            self._unfinished.append(take_rows(rows, np.arange(last, real)))

    def _flush(self) -> None:
        for chunk in self._batcher.flush():
            self._add_chunk(chunk.arrays, chunk.rows)
        self._offer_unfinished()

    def _offer_unfinished(self) -> None:
        if self._unfinished:
            self._offer(join_rows(self._unfinished))
            self._unfinished = []

    def _offer(self, rows: _Rows) -> None:
        assert rows.fingerprints is not None
        read = partial(_read_rows, rows.values)
        self._reservoir.add(rows.fingerprints, rows.used, rows.labels.sequence, rows.labels.group, read)

    def _measure(self, batch: Array, mask: Array | np.ndarray, labels: _Labels) -> tuple[np.ndarray, np.ndarray]:
        """Add the batch to the moments and the row sizes. Returns each row's fingerprint and use."""
        fingerprints, squares, used = _describe_rows(split_of(batch, mask), batch, mask)
        # The device sums the moments while the host looks at the rows.
        self._moments = self._moments.update(batch, used)
        fingerprints, squares, used = map(np.asarray, (fingerprints, squares, used))
        if not np.isfinite(squares).all():
            row = int(np.argmin(np.isfinite(squares)))
            (values,) = _read_rows(batch, np.array([row]))
            fault = "a value too large to square" if np.isfinite(values).all() else "a NaN or an infinity"
            raise ValueError(f"{fault} in {self.name}, at row {self._rows + row}, column {np.argmax(abs(values))}")

        def name(row: int) -> str:
            sequence, position = labels.sequence[row], labels.position[row]
            return f"({sequence}, {position})" if self._has_positions else str(sequence)

        self._sizes.add(squares, partial(_read_rows, batch), name)
        self._rows += len(labels.sequence)
        return fingerprints, used.ravel()


@row_parallel()
def _describe_rows(
    split: Split, batch: Shaped[Array, "*rows width"], mask: Shaped[Array, "*rows"]
) -> tuple[UInt32[Array, " flat"], Float[Array, " flat"], Bool[Array, "*rows"]]:
    """Each row's fingerprint, its squared norm (or 0 if it is masked), and whether it is used."""
    rows, used = batch.reshape(-1, batch.shape[-1]).astype(jnp.float32), mask != 0
    # One joint reduction takes a third of the time of two.
    terms, zeros = (hash_entries(rows), rows**2), (np.uint32(0), np.float32(0))
    fingerprints, squares = jax.lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))
    return fingerprints, jnp.where(used.ravel(), squares, 0), used


def _read_rows(batch: Array | np.ndarray, rows: Int[np.ndarray, " taken"]) -> Float[np.ndarray, "taken width"]:
    if on_host(batch):
        return np.asarray(batch).reshape(-1, batch.shape[-1])[rows].astype(np.float32, copy=False)
    parts = [_gather(split_of(batch), batch, part.arrays) for part in batches([rows], 128)]
    return np.concatenate(jax.device_get(parts))[: len(rows)]


@row_parallel()
def _gather(split: Split, batch: Array, rows: Int[Array, " taken"]) -> Float[Array, "taken width"]:
    return batch.reshape(-1, batch.shape[-1])[rows].astype(jnp.float32)


def _fingerprint_labels(groups: Tensor, count: int) -> UInt32[np.ndarray, " count"]:
    labels = np.asarray(as_array(groups) if hasattr(groups, "detach") else groups)
    if labels.shape != (count,):
        raise ValueError(
            f"groups needs one label for each of the {count} entries of the first axis, not {labels.shape}"
        )
    names, index = np.unique(labels.astype(str), return_inverse=True)
    return np.array([zlib.crc32(name.encode()) for name in names], np.uint32)[index]
