"""The one row splitter. Copies of a row, and rows of one group, are a family that stays on one side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped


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
