"""A random sample of a stream's distinct rows, in whole sequences or groups."""

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32, UInt64

from dkjax.runtime.splitting import CopyCounter, find_families, fingerprint_sequences
from dkjax.spectra.leave_out import RowSample
from dkjax.spectra.outliers import RowReader

SAMPLE_ROWS = 2048
EMPTY = np.iinfo(np.uint64).max  # the rank of a slot that holds no row


class Reservoir:
    """Keeps the rows of lowest rank. A sequence's rank is its fingerprint, so its copies meet wherever they are."""

    def __init__(self, width: int) -> None:
        self.counter = CopyCounter()
        self._rows = np.zeros((SAMPLE_ROWS, width), np.float32)
        self._ranks = np.full(SAMPLE_ROWS, EMPTY)

    def add(
        self,
        fingerprints: UInt32[np.ndarray, " rows"],
        used: Bool[np.ndarray, " rows"],
        sequences: Int[np.ndarray, " rows"],
        groups: UInt32[np.ndarray, " rows"] | None,
        read: RowReader,
    ) -> None:
        """Offer whole sequences. With `groups`, the fingerprint of the group's label is the rank."""
        rows = np.flatnonzero(used)
        starts = np.flatnonzero(np.diff(sequences[rows], prepend=-1))
        lengths = np.diff(starts, append=len(rows))
        ranks = fingerprint_sequences(fingerprints[rows], starts)
        self.counter.add(ranks, lengths)
        if groups is not None:
            ranks = fingerprint_sequences(groups[rows[starts]], np.arange(len(starts)))
        wanted = ranks < self._ranks.max()
        if groups is None and wanted.any():
            wanted[wanted] = self._are_new(ranks[wanted])
        if wanted.any():
            self._admit(np.repeat(ranks[wanted], lengths[wanted]), rows[np.repeat(wanted, lengths)], read)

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

    def _admit(self, ranks: UInt64[np.ndarray, " rows"], rows: Int[np.ndarray, " rows"], read: RowReader) -> None:
        order = np.argsort(np.concatenate([self._ranks, ranks]), kind="stable")
        winners, losers = order[:SAMPLE_ROWS], order[SAMPLE_ROWS:]
        arrivals, vacated = winners[winners >= SAMPLE_ROWS] - SAMPLE_ROWS, losers[losers < SAMPLE_ROWS]
        self._rows[vacated], self._ranks[vacated] = read(rows[arrivals]), ranks[arrivals]
