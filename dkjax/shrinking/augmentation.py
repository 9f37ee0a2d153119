"""Synthetic inputs like the given ones. The original model labels them, so a short sample goes further."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dkjax.runtime.batching import join_rows
from dkjax.shrinking.effort import LEAST_REFIT_ROWS
from dkjax.shrinking.rows import Rows

ENOUGH = 131_072  # rows of a table, or tokens of a text
NEIGHBOURS = 16


class Augmented(NamedTuple):
    """The real rows, followed by synthetic ones."""

    rows: Rows
    method: Literal["nearby rows", "renamed tokens", "spliced sequences"] | None
    refit_rows: int
    """How many of the rows a least-squares refit gains from."""


def augmented(
    random: np.random.Generator, rows: Rows, is_text: bool, tuning: bool, accepts: Callable[[Rows], np.ndarray]
) -> Augmented:
    """Fill out a small table or a short text, further if the rows are also for tuning.

    Args:
        is_text: whether the model only looks the inputs up in a table, and has an output for each position.
        accepts: says on which rows the model's output is finite.
    """
    x = rows.inputs
    if not (isinstance(x, np.ndarray) and x.ndim == 2):
        return Augmented(rows, None, rows.examples)
    total = min(ENOUGH, 2**26 // x.shape[1])
    if x.dtype.kind == "f" and rows.mask.ndim == 1 and len(x) <= total // 4 and _continuous_columns(x).any():
        refit_rows = max(len(x), LEAST_REFIT_ROWS)
        if count := (total if tuning else refit_rows) - len(x):
            synthetic = Rows(nearby_rows(random, x, count), np.ones(count, bool))
            return Augmented(join_rows([rows, synthetic.take(accepts(synthetic))]), "nearby rows", refit_rows)
    elif is_text and x.size <= ENOUGH and len(np.unique(x)) < x.max() / 2:
        copies = [Rows(renamed_tokens(random, x), rows.mask) for _ in range(3)]
        filled, refit_rows = join_rows([rows, *copies]), 3 * len(x) // 2
        return Augmented(filled if tuning else filled.first(refit_rows), "renamed tokens", refit_rows)
    elif is_text and x.size <= ENOUGH // 2 and tuning and rows.mask.all() and _no_fixed_position(x):
        copies = [Rows(spliced_sequences(random, x), rows.mask) for _ in range(8)]
        return Augmented(join_rows([rows, *copies]), "spliced sequences", len(x))
    return Augmented(rows, None, rows.examples)


def nearby_rows(
    random: np.random.Generator, x: Float[np.ndarray, "rows columns"], count: int
) -> Float[np.ndarray, "count columns"]:
    """Rows of `x`, each moved along the difference of two of its neighbours.

    The new rows stay within the columns' range. Codes and indicators stay as they are, and so does whatever is
    linear in all the rows, such as shares that add up to 1.
    """
    from sklearn.neighbors import NearestNeighbors

    scaled = x / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    search = NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(x))).fit(scaled)
    neighbours = np.asarray(search.kneighbors(scaled, return_distance=False))
    centres = random.integers(len(x), size=count)
    one, other = neighbours[centres, random.integers(neighbours.shape[1], size=(2, count))]
    continuous = _continuous_columns(x)
    start, length = x[centres], random.random((count, 1), np.float32) * continuous
    moved = start + length * (x[one] - x[other])
    clipped = np.clip(moved, x.min(axis=0), x.max(axis=0))
    if np.linalg.matrix_rank(np.cov(scaled[:, continuous].T, bias=True), tol=1e-6) < continuous.sum():
        # Clipping would break the columns' linear relation, which a step towards a neighbour keeps.
        inside = np.all(clipped == moved, axis=1, keepdims=True)
        clipped = np.where(inside, moved, start + length * (x[one] - start))
    return clipped.astype(x.dtype)


def _continuous_columns(x: Float[np.ndarray, "rows columns"]) -> np.ndarray:
    """Whole numbers may be codes, and so may a few values that repeat, such as a standardised indicator's."""
    distinct = 1 + np.count_nonzero(np.diff(np.sort(x, axis=0), axis=0), axis=0)
    return np.any(x != np.round(x), axis=0) & (distinct > min(10, len(x) // 4))


def renamed_tokens(
    random: np.random.Generator, tokens: Int[np.ndarray, "sequences length"]
) -> Int[np.ndarray, "sequences length"]:
    """A copy of each sequence with its rare ids replaced by random ones, the same at each use.

    A short text holds few topics and little of the vocabulary, so the units that other words need look idle.
    """
    sequences = np.broadcast_to(np.arange(len(tokens))[:, None], tokens.shape)
    # One entry for each id of each sequence, so that all its uses there get one new name.
    (_, ids), entry_at = np.unique([sequences.ravel(), tokens.ravel()], axis=1, return_inverse=True)
    sequences_with = np.bincount(ids - ids.min())[ids - ids.min()]
    rare = (sequences_with <= len(tokens) // 4) & (random.random(len(ids)) < 2 / sequences_with)
    random_ids = random.integers(max(ids.min(), 1), ids.max() + 1, len(ids))
    renamed = np.where(rare & (ids > 0), random_ids, ids)  # 0 and below are often padding
    return renamed[entry_at].reshape(tokens.shape).astype(tokens.dtype)


def spliced_sequences(
    random: np.random.Generator, tokens: Int[np.ndarray, "sequences length"]
) -> Int[np.ndarray, "sequences length"]:
    """The end of each sequence followed by the start of another. It suits a text that uses all its vocabulary."""
    count, length = tokens.shape
    pairs = np.hstack([tokens, random.permutation(tokens)])
    return np.take_along_axis(pairs, random.integers(1, length, (count, 1)) + np.arange(length), axis=1)


def _no_fixed_position(tokens: Int[np.ndarray, "sequences length"]) -> bool:
    """A token that most sequences start or end with, such as a class token or padding, has to stay there."""
    return all(np.unique(tokens[:, end], return_counts=True)[1].max() < len(tokens) / 2 for end in (0, -1))
