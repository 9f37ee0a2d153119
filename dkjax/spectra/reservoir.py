"""A random sample of a stream's distinct rows, in whole sequences or groups."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32, UInt64

from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.batching import join_rows, take_rows
from dkjax.runtime.splitting import CopyCounter, find_families, fingerprint_sequences
from dkjax.spectra.device_rows import read_rows
from dkjax.spectra.leave_out import RowSample

SAMPLE_ROWS = 2048
EMPTY = np.iinfo(np.uint64).max  # the rank of a slot that holds no row


class Origins(NamedTuple):
    """Where each row came from, which flattening and regrouping would lose. A lone row is a sequence of one."""

    sequence: Int[np.ndarray, " rows"]
    position: Int[np.ndarray, " rows"]
    group: UInt32[np.ndarray, " rows"] | None


class Rows(NamedTuple):
    values: AnyArray
    """As (..., width)."""
    fingerprints: UInt32[np.ndarray, " rows"]
    used: Bool[np.ndarray, " rows"]
    origins: Origins


class Reservoir:
    """Keeps the rows of lowest rank. A sequence's rank is its fingerprint, so its copies meet wherever they are."""

    def __init__(self, width: int) -> None:
        self.counter = CopyCounter()
        self._rows = np.zeros((SAMPLE_ROWS, width), np.float32)
        self._ranks = np.full(SAMPLE_ROWS, EMPTY)
        self._unfinished: list[Rows] = []

    def add(self, rows: Rows) -> None:
        """Offer whole sequences. Where there are groups, the fingerprint of the group's label is the rank."""
        used, groups = np.flatnonzero(rows.used), rows.origins.group
        starts = np.flatnonzero(np.diff(rows.origins.sequence[used], prepend=-1))
        lengths = np.diff(starts, append=len(used))
        ranks = fingerprint_sequences(rows.fingerprints[used], starts)
        self.counter.add(ranks, lengths)
        if groups is not None:
            ranks = fingerprint_sequences(groups[used[starts]], np.arange(len(starts)))
        wanted = ranks < self._ranks.max()
        if groups is None and wanted.any():
            wanted[wanted] = self._are_new(ranks[wanted])
        if wanted.any():
            self._admit(np.repeat(ranks[wanted], lengths[wanted]), rows.values, used[np.repeat(wanted, lengths)])

    def add_piece(self, rows: Rows) -> None:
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
        filled = self._ranks != EMPTY
        kept, ranks = self._rows[filled], self._ranks[filled]
        if not grouped:
            counts, rows = self.counter.counts(), self.counter.distinct_rows()
            # A rare row with very many copies, such as padding, says nothing about the rows that were not seen.
            most = np.quantile(counts.copies, 0.98, method="lower")
            copies = np.minimum(counts.copies[np.searchsorted(counts.fingerprints, ranks)], most)
            kept *= np.sqrt(copies, dtype=np.float32)[:, None]
        return RowSample(kept, find_families(ranks).of_row, len(kept) / rows, largest)

    def _are_new(self, ranks: UInt64[np.ndarray, " sequences"]) -> Bool[np.ndarray, " sequences"]:
        """True for the first copy of each sequence that is not in the sample yet."""
        new = np.zeros(len(ranks), bool)
        new[np.unique(ranks, return_index=True)[1]] = True
        known = np.sort(self._ranks)
        return new & (known[np.searchsorted(known, ranks)] != ranks)

    def _admit(self, ranks: UInt64[np.ndarray, " rows"], batch: AnyArray, rows: Int[np.ndarray, " rows"]) -> None:
        order = np.argsort(np.concatenate([self._ranks, ranks]), kind="stable")
        winners, losers = order[:SAMPLE_ROWS], order[SAMPLE_ROWS:]
        arrivals, vacated = winners[winners >= SAMPLE_ROWS] - SAMPLE_ROWS, losers[losers < SAMPLE_ROWS]
        self._rows[vacated], self._ranks[vacated] = read_rows(batch, rows[arrivals]), ranks[arrivals]
