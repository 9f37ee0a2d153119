"""New inputs like the given ones, for the original model to label."""

import numpy as np


def nearby_rows(random: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
    """New inputs near the rows of `x`: a row, moved along the difference of two of its neighbours.

    The original model labels them for free, which keeps a model tuned on few rows from memorising those.
    """
    from sklearn.neighbors import NearestNeighbors

    spread = x.std(axis=0)
    search = NearestNeighbors(n_neighbors=min(16, len(x))).fit(scaled := x / np.where(spread > 0, spread, 1))
    neighbours = np.asarray(search.kneighbors(scaled, return_distance=False))
    centres = random.integers(len(x), size=count)
    one, other = neighbours[centres, random.integers(neighbours.shape[1], size=(2, count))]
    moved = x[centres] + random.random((count, 1)) * (x[one] - x[other])
    return np.clip(moved, x.min(axis=0), x.max(axis=0)).astype(x.dtype)  # the model may be undefined outside


def renamed_rows(random: np.random.Generator, tokens: np.ndarray) -> np.ndarray:
    """A copy of each sequence of token ids, with its rare ids replaced by random ones, the same at each use.

    A short text holds few topics and little of the vocabulary, so the units that other words need look idle.
    """
    sequences = np.broadcast_to(np.arange(len(tokens))[:, None], tokens.shape)
    (_, ids), places = np.unique([sequences.ravel(), tokens.ravel()], axis=1, return_inverse=True)
    _, kinds, users = np.unique(ids, return_inverse=True, return_counts=True)
    rare = (users[kinds] <= len(tokens) // 4) & (random.random(len(ids)) < 2 / users[kinds])
    names = np.where(rare, random.integers(max(ids.min(), 0), ids.max() + 1, len(ids)), ids)
    return names[places].reshape(tokens.shape).astype(tokens.dtype)
