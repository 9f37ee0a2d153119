"""Streaming activations into a spectrum, in memory that does not grow with the rows."""

import math
import zlib
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.arrays import Tensor, as_array, is_tensor, units_last
from dkjax.runtime.batching import Batcher, take_rows
from dkjax.runtime.devices import on_host, row_sharding
from dkjax.spectra.device_rows import RowFacts, measure_batch, read_row
from dkjax.spectra.moments import CHUNK_ROWS, MAX_WIDTH, Moments
from dkjax.spectra.outliers import RowSizes, outlying_units
from dkjax.spectra.reservoir import Offer, Origins, Reservoir
from dkjax.spectra.spectrum import Spectrum

Batches = Tensor | Iterable[Tensor]
Labels = UInt32[np.ndarray, " entries"]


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
        given = {name: values for name, values in [("mask", mask), ("groups", groups)] if values is not None}
        for batch, *extras in zip_longest(activations, *given.values()):
            if any(part is None for part in (batch, *extras)):
                raise ValueError(f"{' and '.join(given) or 'activations'} must hold one array for each batch")
            stream.add(batch, **dict(zip(given, extras, strict=True)), axis=axis)
    return stream.finish()


def spectrum_of_moments(moments: Moments, name: str) -> Spectrum:
    """Moments alone cannot show copies or outlying rows."""
    count, mean, covariance = moments.finalize()
    finite = np.isfinite(np.diag(covariance))
    if not finite.all():
        raise ValueError(f"column {np.argmin(finite)} of {name} is not finite, or too large to square")
    rows, outliers = max(round(count), 1), outlying_units(np.diag(covariance) + mean**2)
    return Spectrum(rows, rows, mean, covariance, outliers=(outliers,) if outliers else ())


class _Part(NamedTuple):
    values: Float[np.ndarray, "rows width"]
    used: Bool[np.ndarray, " rows"]
    origins: Origins


class _Summed(NamedTuple):
    """A batch that is in the moments, and whose rows the host has yet to look at."""

    batch: AnyArray
    facts: RowFacts
    origins: Origins
    """Of the real rows. A chunk may have more, which fill it up."""


class SpectrumStream:
    """Takes batches of any shape, and compiles for two shapes at most.

    Device batches shaped like the first go straight in. The rest are regrouped on the host into chunks of one size.
    The host looks at a batch's rows while the device sums the next, so that an accelerator never waits for it.
    With `owns_batches`, the caller promises not to donate or overwrite a JAX array that it has added.
    """

    def __init__(self, name: str, *, owns_batches: bool = False) -> None:
        self.name, self._owns_batches = name, owns_batches
        self._first_shape: tuple[int, ...] = ()
        self._sequences = self._rows = 0
        self._grouped = self._has_positions = False
        self._waiting: _Summed | None = None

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
        if batch.size == 0:
            return
        labels = None if groups is None else _fingerprint_labels(groups, len(batch))
        self._grouped = groups is not None
        self._has_positions |= batch.ndim > 2
        used = np.ones(batch.shape[:-1], bool) if given is None else given
        if isinstance(batch, jax.Array) and self._goes_straight_in(batch):
            self._flush()
            origins = self._origins(np.arange(len(batch)), math.prod(batch.shape[1:-1]), labels)
            self._sum(batch if self._owns_batches or on_host(batch) else batch.copy(), used, origins)
        else:
            self._regroup(np.asarray(batch), np.asarray(used), labels)
        if self._waiting is not None and self._may_be_overwritten(self._waiting.batch):
            self._inspect_waiting()
        self._sequences += len(batch) - padding

    def finish(self) -> Spectrum:
        if not self._first_shape:
            raise ValueError(f"there are no rows in {self.name}")
        self._flush()
        self._inspect_waiting()
        self._reservoir.flush()
        plain = spectrum_of_moments(self._moments, self.name)
        distinct = min(self._reservoir.counter.distinct_rows(), plain.rows)
        sample = self._reservoir.sample(self._sizes.largest(), plain.rows, grouped=self._grouped)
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
            self._batcher: Batcher[_Part] = Batcher(4 * CHUNK_ROWS if width <= 128 else CHUNK_ROWS)
        if width != self._moments.width:
            raise ValueError(f"{self.name} changed from {self._moments.width} units to {width} between batches")

    def _goes_straight_in(self, batch: Array) -> bool:
        """On a CPU, regrouping needs no transfer, and suits very short or very long batches better."""
        worth_regrouping = on_host(batch) and not 256 <= math.prod(batch.shape[:-1]) <= 16 * CHUNK_ROWS
        return not batch.is_fully_addressable or (batch.shape == self._first_shape and not worth_regrouping)

    def _may_be_overwritten(self, batch: AnyArray) -> bool:
        """On a CPU, even a JAX array may share its memory with a buffer that the caller reuses."""
        return isinstance(batch, np.ndarray) or (on_host(batch) and not self._owns_batches)

    def _origins(self, entries: Int[np.ndarray, " entries"], length: int, labels: Labels | None) -> Origins:
        entry = entries if length == 1 else np.repeat(entries, length)
        position = np.broadcast_to(np.arange(length), (len(entries), length)).ravel()
        return Origins(self._sequences + entry, position, None if labels is None else labels[entry])

    def _regroup(self, batch: np.ndarray, used: np.ndarray, labels: Labels | None) -> None:
        length = math.prod(batch.shape[1:-1])
        step = max(self._batcher.size // length, 1)  # so that a long batch is never copied whole
        for start in range(0, len(batch), step):
            stop = min(start + step, len(batch))
            values = batch[start:stop].astype(np.float32, copy=False).reshape(-1, batch.shape[-1])
            origins = self._origins(np.arange(start, stop), length, labels)
            for chunk in self._batcher.add(_Part(values, used[start:stop].ravel() != 0, origins)):
                self._add_chunk(chunk.arrays, chunk.rows)

    def _add_chunk(self, chunk: _Part, real: int) -> None:
        used = chunk.used.copy()
        used[real:] = False
        self._sum(chunk.values, used, take_rows(chunk.origins, slice(real)))

    def _flush(self) -> None:
        for chunk in self._batcher.flush():
            self._add_chunk(chunk.arrays, chunk.rows)

    def _sum(self, batch: AnyArray, mask: AnyArray, origins: Origins) -> None:
        sharding = row_sharding(batch, mask, self._moments.rows.high)
        self._moments, facts = measure_batch(sharding, self._moments, batch, mask)
        self._inspect_waiting()
        self._waiting = _Summed(batch, facts if on_host(batch) else jax.copy_to_host_async(facts), origins)

    def _inspect_waiting(self) -> None:
        """Refuse rows that are not finite, note the sizes of the others, and offer them to the sample."""
        if self._waiting is None:
            return
        (batch, facts, origins), self._waiting = self._waiting, None
        real = len(origins.sequence)
        fingerprints, squares, used = (np.asarray(values)[:real] for values in facts)
        if not np.isfinite(squares).all():
            row = int(np.argmin(np.isfinite(squares)))
            values = read_row(batch, row)
            fault = "a value too large to square" if np.isfinite(values).all() else "a NaN or an infinity"
            raise ValueError(f"{fault} in {self.name}, at row {self._rows + row}, column {np.argmax(abs(values))}")

        def name(row: int) -> str:
            sequence, position = origins.sequence[row], origins.position[row]
            return f"({sequence}, {position})" if self._has_positions else str(sequence)

        self._sizes.add(squares, batch, name)
        self._rows += real
        offer = Offer(batch, fingerprints, used, origins)
        if self._has_positions and isinstance(batch, np.ndarray):
            self._reservoir.add_piece(offer)
        else:
            self._reservoir.add(offer)


def _fingerprint_labels(groups: Tensor, count: int) -> Labels:
    labels = np.asarray(as_array(groups) if hasattr(groups, "detach") else groups)
    if labels.shape != (count,):
        raise ValueError(
            f"groups needs one label for each of the {count} entries of the first axis, not {labels.shape}"
        )
    names, index = np.unique(labels.astype(str), return_inverse=True)
    return np.array([zlib.crc32(name.encode()) for name in names], np.uint32)[index]
