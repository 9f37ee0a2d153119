"""What the host needs to know about a batch's rows, which may be on an accelerator or on several."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.batching import batches
from dkjax.runtime.devices import RowSharding, on_host, row_parallel, row_sharding
from dkjax.runtime.splitting import hash_entries


@row_parallel()
def describe_rows(
    sharding: RowSharding, batch: Shaped[Array, "*rows width"], mask: Shaped[Array, "*rows"]
) -> tuple[UInt32[Array, " flat"], Float[Array, " flat"], Bool[Array, "*rows"]]:
    """Each row's fingerprint, its squared norm (or 0 if it is masked), and whether it is used."""
    rows, used = batch.reshape(-1, batch.shape[-1]).astype(jnp.float32), mask != 0
    # One joint reduction takes a third of the time of two.
    terms, zeros = (hash_entries(rows), rows**2), (np.uint32(0), np.float32(0))
    fingerprints, squares = jax.lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))
    return fingerprints, jnp.where(used.ravel(), squares, 0), used


def read_rows(batch: AnyArray, rows: Int[np.ndarray, " taken"]) -> Float[np.ndarray, "taken width"]:
    """Some rows of a (..., width) batch on the host, without transferring the others."""
    if on_host(batch):
        return np.asarray(batch).reshape(-1, batch.shape[-1])[rows].astype(np.float32, copy=False)
    parts = [_gather(row_sharding(batch), batch, part.arrays) for part in batches([rows], 128)]
    return np.concatenate(jax.device_get(parts))[: len(rows)]


@row_parallel()
def _gather(sharding: RowSharding, batch: Array, rows: Int[Array, " taken"]) -> Float[Array, "taken width"]:
    return batch.reshape(-1, batch.shape[-1])[rows].astype(jnp.float32)
