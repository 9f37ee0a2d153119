"""What the host needs to know about a batch's rows, which may be on an accelerator or on several."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.batching import batches
from dkjax.runtime.devices import RowSharding, on_host, row_parallel, row_sharding
from dkjax.spectra.copies import hash_entries
from dkjax.spectra.moments import Moments, add_batch


class RowFacts(NamedTuple):
    """A few bytes for each row, which reach the host in place of the row."""

    fingerprints: UInt32[AnyArray, " rows"]
    squares: Float[AnyArray, " rows"]
    """The squared norm, or 0 for a masked row."""
    used: Bool[AnyArray, " rows"]


@row_parallel(donate=(1,))
def measure_batch(
    sharding: RowSharding, moments: Moments, batch: Shaped[Array, "*leading width"], mask: Shaped[Array, "*leading"]
) -> tuple[Moments, RowFacts]:
    """The moments with the batch added, and the facts about its rows."""
    rows, used = batch.reshape(-1, batch.shape[-1]).astype(jnp.float32), mask.ravel() != 0
    # One joint reduction takes a third of the time of two.
    terms, zeros = (hash_entries(rows), rows**2), (np.uint32(0), np.float32(0))
    fingerprints, squares = jax.lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,))
    return add_batch(sharding, moments, batch, used), RowFacts(fingerprints, jnp.where(used, squares, 0), used)


class LowestRows:
    """Keeps on the host the rows of lowest rank that it was offered. No other row leaves its device.

    Rows from a device are collected at the next offer, so that nothing waits for them to arrive.
    """

    def __init__(self, ranks: Shaped[np.ndarray, " count"], width: int) -> None:
        self.ranks = ranks  # ascending; at first they are those that a row has to beat
        self._slots = np.arange(len(ranks))  # where each rank's row is stored, so that rows never move
        self._rows = np.zeros((len(ranks), width), np.float32)
        self._arriving: list[Array] = []
        self._arriving_slots = np.zeros(0, int)

    def offer(
        self, ranks: Shaped[np.ndarray, " offered"], batch: AnyArray, rows: Int[np.ndarray, " offered"]
    ) -> Int[np.ndarray, " count"]:
        """Offer some `rows` of a (..., width) batch. Returns the places of those kept among old and new ranks."""
        count, ranks = len(self.ranks), np.concatenate([self.ranks, ranks])
        order = np.argsort(ranks, kind="stable")
        kept, dropped = order[:count], order[count:]
        is_new, vacated = kept >= count, self._slots[dropped[dropped < count]]
        self._store(vacated, batch, rows[kept[is_new] - count])
        self.ranks, self._slots = ranks[kept], self._slots[np.where(is_new, 0, kept)]
        self._slots[is_new] = vacated
        return kept

    def first(self, count: int) -> Float[np.ndarray, "count width"]:
        self._collect()
        return self._rows[self._slots[:count]]

    def _store(self, slots: Int[np.ndarray, " taken"], batch: AnyArray, rows: Int[np.ndarray, " taken"]) -> None:
        self._collect()
        if on_host(batch):
            self._rows[slots] = np.asarray(batch).reshape(-1, batch.shape[-1])[rows]
        else:
            parts = [_gather(row_sharding(batch), batch, part.arrays) for part in batches([rows], 128)]
            self._arriving, self._arriving_slots = jax.copy_to_host_async(parts), slots

    def _collect(self) -> None:
        if self._arriving:
            slots = self._arriving_slots
            self._rows[slots], self._arriving = np.concatenate(self._arriving)[: len(slots)], []


def read_row(batch: AnyArray, row: int) -> Float[np.ndarray, " width"]:
    return np.asarray(_gather(row_sharding(batch), batch, np.array([row])))[0]


@row_parallel()
def _gather(sharding: RowSharding, batch: Array, rows: Int[Array, " taken"]) -> Float[Array, "taken width"]:
    return batch.reshape(-1, batch.shape[-1])[rows].astype(jnp.float32)
