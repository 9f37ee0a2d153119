"""Counting the copies in a stream. It cannot keep its rows to compare them, so it compares their fingerprints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, UInt32, UInt64

COUNTED = 2**15  # distinct sequences that a stream counts exactly


def hash_entries(rows: Float32[Array, "rows width"]) -> UInt32[Array, "rows width"]:
    """Their sum along a row is its fingerprint, which copies share."""
    bits = jnp.where(rows == 0, 0, jax.lax.bitcast_convert_type(rows, jnp.uint32))  # zero has two spellings
    bits ^= np.random.default_rng(0).integers(2**32, size=(1, rows.shape[1]), dtype=np.uint32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


def fingerprint_sequences(
    rows: UInt32[np.ndarray, " rows"], starts: Int[np.ndarray, " sequences"]
) -> UInt64[np.ndarray, " sequences"]:
    """From the fingerprints of its rows, one for each sequence. They are uniform, so they serve as random ranks."""
    bits = rows.astype(np.uint64) + np.uint64(1)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(multiplier)
    return bits if len(starts) == len(bits) else np.add.reduceat(bits, starts)


class CopyCounts(NamedTuple):
    """Distinct sequences in order of their fingerprints, with the number of rows and of copies that each has."""

    fingerprints: UInt64[np.ndarray, " distinct"]
    lengths: Int[np.ndarray, " distinct"]
    copies: Int[np.ndarray, " distinct"]


class CopyCounter:
    """Counts the copies in a stream in bounded memory, by following only the sequences of lowest fingerprint."""

    def __init__(self) -> None:
        self._rows = 0
        self._limit = 2**64 - 1
        self._parts: list[CopyCounts] = []
        self._unmerged = 0

    def add(self, fingerprints: UInt64[np.ndarray, " sequences"], lengths: Int[np.ndarray, " sequences"]) -> None:
        self._rows += int(lengths.sum())
        followed = np.flatnonzero(fingerprints <= self._limit)
        if len(followed):
            self._parts.append(CopyCounts(fingerprints[followed], lengths[followed], np.ones_like(followed)))
            self._unmerged += len(followed) + 32  # a part takes memory of its own
        if self._unmerged > COUNTED:
            self.counts()

    def counts(self) -> CopyCounts:
        fingerprints, lengths, copies = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(fingerprints)
        starts = np.flatnonzero(np.append(True, np.diff(fingerprints[order]) != 0))
        distinct, lengths = fingerprints[order[starts]], lengths[order[starts]]
        copies = np.add.reduceat(copies[order], starts)
        if len(distinct) > COUNTED:
            self._limit = int(distinct[COUNTED - 1])
        counts = CopyCounts(distinct[:COUNTED], lengths[:COUNTED], copies[:COUNTED])
        self._parts, self._unmerged = [counts], 0
        return counts

    def distinct_rows(self) -> int:
        """The rows of the distinct sequences. Past `COUNTED` sequences it is an estimate, good to about 0.6%."""
        followed = int(self.counts().lengths.sum())
        estimate = round(followed * 2**64 / self._limit)
        # Chance alone must not make copies appear where there are none.
        return self._rows if estimate > followed and estimate > 0.97 * self._rows else estimate
