"""A short training of a shrunk model towards the original's outputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from dkjax.estimators.descent import descend, rise_and_fall
from dkjax.estimators.optimizers import scale_blocks, soap


def tune(
    key: Array,
    params: Any,
    row_losses: Callable[[Any, Any], Array],
    data: Any,
    *,
    steps: int,
    batch_size: int,
    learning_rate: Any,
) -> Any:
    """Preconditioned descent whose longest step is `learning_rate` of each array's root mean square."""

    def typical(block: Array) -> Array:
        return jnp.sqrt(jnp.sum(block**2) / jnp.maximum(jnp.count_nonzero(block), 1))

    widest = max(min(block.shape[-2:]) for block in jax.tree.leaves(params))
    optimizer = optax.chain(
        soap(b1=0.92, b2=0.97, refresh=max(20, widest // 3)),  # eigenvectors of wide layers are dear
        scale_blocks(jax.tree.map(typical, params)),
        optax.scale_by_learning_rate(rise_and_fall(learning_rate, steps)),
    )
    return descend(key, params, row_losses, data, optimizer=optimizer, steps=steps, batch_size=batch_size)[0]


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
