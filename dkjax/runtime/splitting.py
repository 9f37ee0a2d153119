"""The one row splitter. Copies of a row, and rows of one group, are a family that stays on one side."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, Shaped, UInt32, UInt64

COUNTED = 2**15  # distinct sequences that a stream counts exactly


class Families(NamedTuple):
    """Which rows belong together. A family, however many rows it has, is one piece of evidence."""

    of_row: Int[np.ndarray, " rows"]
    """Each row's family, numbered from 0 in order of first appearance."""
    sizes: Int[np.ndarray, " families"]

    @property
    def first_rows(self) -> Int[np.ndarray, " families"]:
        return np.unique(self.of_row, return_index=True)[1]

    def split(self, random: np.random.Generator, counts: Sequence[int]) -> list[Int[np.ndarray, " _"]]:
        """The rows of `counts[0]` random families, of `counts[1]` others and so on, and lastly all the rest.

        Each part lists its families in random order, so any first stretch of it is a random sample too.

        >>> parts = find_families(np.array([7, 8, 7, 9])).split(np.random.default_rng(0), [1, 1])
        >>> sorted(part.tolist() for part in parts)
        [[0, 2], [1], [3]]
        """
        places = random.permutation(len(self.sizes))[self.of_row]
        order = np.argsort(places, kind="stable")
        return np.split(order, np.searchsorted(places[order], np.cumsum(counts, dtype=int)))


def find_families(
    *columns: Shaped[np.ndarray, "rows ..."], groups: Shaped[np.ndarray, "..."] | None = None
) -> Families:
    """Rows that are equal in every one of `columns` are copies. `groups` labels rows that are related otherwise."""
    labels = _equal_rows(columns)
    if groups is not None:
        if np.shape(groups) != labels.shape:
            raise ValueError(f"groups needs one label for each of the {len(labels)} rows, not {np.shape(groups)}")
        labels = _linked(labels, np.unique(np.asarray(groups).astype(str), return_inverse=True)[1])
    _, first_rows, labels = np.unique(labels, return_index=True, return_inverse=True)
    of_row = np.argsort(np.argsort(first_rows))[labels]
    return Families(of_row, np.bincount(of_row))


def hash_entries(rows: Float32[Array, "rows width"]) -> UInt32[Array, "rows width"]:
    """Their sum along a row is its fingerprint, which copies share.

    A stream cannot keep its rows for `find_families`, but it can compare fingerprints.
    """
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
    return np.add.reduceat(bits, starts)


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


def _equal_rows(columns: Sequence[np.ndarray]) -> Int[np.ndarray, " rows"]:
    """One label for each distinct row, found by sorting the rows' bytes."""
    rows = np.hstack([_as_bytes(column) for column in columns])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def _as_bytes(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "f":  # zero has two spellings, and NaN many
        column = np.where(np.isnan(column), np.nan, column + 0)
    return np.ascontiguousarray(column.reshape(len(column), -1)).view(np.uint8)


def _linked(copies: Int[np.ndarray, " rows"], groups: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Groups that share a copied row become one family."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = len(copies)
    links = coo_array((np.ones(rows), (copies, rows + groups)), shape=(2 * rows, 2 * rows))
    return connected_components(links, directed=False)[1][copies]
