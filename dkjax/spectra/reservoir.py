"""A random sample of a stream's distinct rows, in whole sequences or groups."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32, UInt64

from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.batching import join_rows, take_rows
from dkjax.spectra.copies import CopyCounter, fingerprint_sequences
from dkjax.spectra.device_rows import LowestRows
from dkjax.spectra.leave_out import RowSample

SAMPLE_ROWS = 2048
EMPTY = np.iinfo(np.uint64).max  # the rank of a slot that holds no row


class Origins(NamedTuple):
    """Where each row came from, which flattening and regrouping would lose. A lone row is a sequence of one."""

    sequence: Int[np.ndarray, " rows"]
    position: Int[np.ndarray, " rows"]
    group: UInt32[np.ndarray, " rows"] | None


class Offer(NamedTuple):
    """Rows that may enter the sample."""

    values: AnyArray
    """As (..., width)."""
    fingerprints: UInt32[np.ndarray, " rows"]
    used: Bool[np.ndarray, " rows"]
    origins: Origins


class Reservoir:
    """Keeps the rows of lowest rank. A sequence's rank is its fingerprint, so its copies meet wherever they are."""

    def __init__(self, width: int) -> None:
        self.counter = CopyCounter()
        self._kept = LowestRows(np.full(SAMPLE_ROWS, EMPTY), width)
        self._unfinished: list[Offer] = []

    def add(self, rows: Offer) -> None:
        """Offer whole sequences. Where there are groups, the fingerprint of the group's label is the rank."""
        used, groups = np.flatnonzero(rows.used), rows.origins.group
        starts, lengths = _runs(rows.origins.sequence[used])
        ranks = fingerprint_sequences(rows.fingerprints[used], starts)
        self.counter.add(ranks, lengths)
        if groups is not None:
            ranks = fingerprint_sequences(groups[used[starts]], np.arange(len(starts)))
        wanted = np.flatnonzero(ranks < self._kept.ranks[-1])
        if groups is None and len(wanted):
            wanted = wanted[self._first_copies(ranks[wanted])]
        if len(wanted):
            starts, lengths = starts[wanted], lengths[wanted]
            # Each sequence's rows are `start, start + 1, ...`, here laid end to end.
            members = np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
            self._kept.offer(np.repeat(ranks[wanted], lengths), rows.values, used[members])

    def add_piece(self, rows: Offer) -> None:
        """Offer host rows that may begin or end inside a sequence. The last waits for its end or `flush`."""
        starts, count = np.flatnonzero(rows.origins.position == 0), len(rows.used)
        self._unfinished.append(take_rows(rows, np.arange(starts[0] if len(starts) else count)))
        if len(starts):
            self.flush()
            self.add(take_rows(rows, slice(starts[0], starts[-1])))
            self._unfinished.append(take_rows(rows, np.arange(starts[-1], count)))

    def flush(self) -> None:
        if self._unfinished:
            self.add(join_rows(self._unfinished))
            self._unfinished = []

    def sample(self, largest: Float[np.ndarray, "few width"], rows: int, *, grouped: bool) -> RowSample:
        """`rows` is the number in the whole stream. A group's rows were kept with their copies."""
        ranks = self._kept.ranks[self._kept.ranks != EMPTY]
        kept = self._kept.first(len(ranks))
        if not grouped:
            counts, rows = self.counter.counts(), self.counter.distinct_rows()
            # A rare row with very many copies, such as padding, says nothing about the rows that were not seen.
            most = np.quantile(counts.copies, 0.98, method="lower")
            copies = np.minimum(counts.copies[np.searchsorted(counts.fingerprints, ranks)], most)
            kept *= np.sqrt(copies, dtype=np.float32)[:, None]
        return RowSample(kept, np.unique(ranks, return_inverse=True)[1], len(kept) / rows, largest)

    def _first_copies(self, ranks: UInt64[np.ndarray, " sequences"]) -> Int[np.ndarray, " new"]:
        """The index of one copy of each sequence that is not in the sample yet."""
        order = np.argsort(ranks)
        distinct, known = order[_runs(ranks[order])[0]], self._kept.ranks
        return distinct[known[np.searchsorted(known, ranks[distinct])] != ranks[distinct]]


def _runs(values: np.ndarray) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]:
    """Where each run of equal values starts, and its length."""
    is_edge = np.ones(len(values) + 1, bool)
    is_edge[1:-1] = values[1:] != values[:-1]
    edges = np.flatnonzero(is_edge)
    return edges[:-1], edges[1:] - edges[:-1]
