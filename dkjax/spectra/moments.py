"""Streaming second moments that stay on the device in float32 and are read once in float64."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from dkjax.runtime.arrays import Tensor, units_last
from dkjax.runtime.batching import fold_rows
from dkjax.runtime.devices import RowSharding, has_accelerator, on_shards, row_parallel, row_sharding

CHUNK_ROWS = 4096
MAX_WIDTH = 16_384
MAX_JOINT_WIDTH = 2 * MAX_WIDTH  # a layer's inputs beside its outputs


class Sum(NamedTuple):
    """A compensated sum: `high + low` has about twice the digits of either."""

    high: Array
    low: Array

    @staticmethod
    def of(value: Array) -> "Sum":
        return Sum(value, jnp.zeros_like(value))

    def plus(self, term: Array, remainder: Array | int = 0) -> "Sum":
        """Knuth's two-sum: what rounding drops from `high` is kept in `low`."""
        high = self.high + term
        taken = high - self.high
        return Sum(high, self.low + ((self.high - (high - taken)) + (term - taken)) + remainder)

    def float64(self) -> Float[np.ndarray, "..."]:
        return np.asarray(np.asarray(self.high, np.float64) + np.asarray(self.low, np.float64))


class Moments(NamedTuple):
    """The count, mean and centred sum of squares of rows of activations, as a pytree.

    Centring keeps small eigenvalues accurate when the mean is large. `scatter` holds only the tiles on and
    above the diagonal, because XLA's matrix product does not exploit symmetry.

    >>> moments = Moments.zeros(2).update(np.array([[1.0, 0.0], [3.0, 4.0]]))
    >>> moments.finalize()
    (2.0, array([2., 2.]), array([[1., 2.],
           [2., 4.]]))
    """

    rows: Sum
    mean: Sum
    scatter: Sum

    @staticmethod
    def zeros(width: int) -> "Moments":
        """The moments of no rows."""
        if not 0 < width <= MAX_JOINT_WIDTH:
            raise ValueError(f"width must be 1 to {MAX_JOINT_WIDTH:,}, not {width:,}; take a subset of the units")

        def zero(*shape: int) -> Sum:
            return Sum(*jax.device_put([np.zeros(shape, np.float32), np.zeros(shape, np.float32)]))

        bands, size = _bands(width)
        return Moments(zero(), zero(width), zero(bands * (bands + 1) // 2, size, size))

    @property
    def width(self) -> int:
        return self.mean.high.shape[-1]

    def update(self, batch: Tensor, mask: Tensor | None = None, *, axis: int = -1) -> "Moments":
        """Add the rows of `batch`, a JAX, NumPy or torch array with the units along `axis`.

        `mask` has the shape of the other axes, and holds booleans or weights. Rows at 0 may hold anything.
        A batch that is sharded by rows costs one sum over the devices, however many rows it has.
        """
        batch, mask = units_last(batch, mask, axis)
        if batch.shape[-1:] != (self.width,):
            raise ValueError(f"expected rows of width {self.width}, but the batch has shape {batch.shape}")
        updated = _update(row_sharding(batch, mask, self), self, batch, mask)
        # JAX may still be reading a host array in place when its owner overwrites it.
        return jax.block_until_ready(updated) if isinstance(batch, np.ndarray) else updated

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together (Chan's formula)."""
        if other.width != self.width:
            raise ValueError(f"cannot merge moments of widths {self.width} and {other.width}")
        mine, theirs = self.rows.high + self.rows.low, other.rows.high + other.rows.low
        share = theirs / jnp.where(theirs > 0, mine + theirs, 1)
        gap = (other.mean.high - self.mean.high) + (other.mean.low - self.mean.low)
        scatter = self.scatter.plus(other.scatter.high + _outer(mine * share, gap), other.scatter.low)
        return Moments(self.rows.plus(*other.rows), self.mean.plus(share * gap), scatter)

    def finalize(self) -> tuple[float, Float[np.ndarray, " width"], Float[np.ndarray, "width width"]]:
        """The count, mean and covariance (divided by the count), on the host in float64."""
        rows = float(self.rows.float64())
        if rows == 0:
            raise ValueError("there are no rows: the data is empty or wholly masked")
        (bands, size), tiles = _bands(self.width), jax.device_get(self.scatter)
        covariance = np.empty((bands, size, bands, size))
        for i, j, high, low in zip(*np.triu_indices(bands), tiles.high, tiles.low, strict=True):
            values = Sum(high, low).float64() / rows
            covariance[i, :, j], covariance[j, :, i] = values, values.T
        return rows, self.mean.float64(), covariance.reshape(bands * size, -1)[: self.width, : self.width]


def _bands(width: int) -> tuple[int, int]:
    """How many bands the units fall into, and their size. Narrower ones would slow the products down."""
    bands = min(max(width // 112, 1), 8)
    return bands, -(-width // bands)


def _banded(values: Array) -> list[Array]:
    """The last axis cut into bands, of which the last is filled up with zeros."""
    bands, size = _bands(values.shape[-1])
    padding = [(0, 0)] * (values.ndim - 1) + [(0, bands * size - values.shape[-1])]
    return jnp.split(jnp.pad(values, padding), bands, axis=-1)


def _outer(scale: Float[Array, ""], vector: Float[Array, " width"]) -> Float[Array, "tiles size size"]:
    """The tiles of `scale * outer(vector, vector)`."""
    bands = jnp.stack(_banded(vector))
    i, j = np.triu_indices(len(bands))
    return scale * bands[i, :, None] * bands[j, None, :]


def add_batch(sharding: RowSharding, moments: Moments, batch: Array, mask: Array | None) -> Moments:
    """`Moments.update` without its checks, for use inside `row_parallel`."""
    rows = batch.reshape(-1, moments.width)
    weights = jnp.ones(len(rows), jnp.float32) if mask is None else mask.reshape(-1).astype(jnp.float32)
    if sharding is None:
        return _in_chunks(moments, rows, weights)
    return moments.merge(on_shards(sharding, _pooled, jax.tree.map(jnp.zeros_like, moments), (rows, weights)))


_update = row_parallel()(add_batch)


def _in_chunks(moments: Moments, rows: Shaped[Array, "rows width"], weights: Float[Array, " rows"]) -> Moments:
    """One long float32 product would lose digits, and need a centred copy of all the rows."""
    size = _rows_in_product(moments.width)
    return fold_rows(lambda moments, *chunk: moments.merge(_of_rows(*chunk)), moments, rows, weights, size)


def _rows_in_product(width: int) -> int:
    """Short sums keep more digits and stay in a CPU's cache. Wide layers and accelerators need long ones."""
    if has_accelerator():
        return 1024 if width <= 128 else CHUNK_ROWS
    return 256 if width <= 128 else 1024 if width <= 2048 else CHUNK_ROWS


def _of_rows(rows: Shaped[Array, "rows width"], weights: Float[Array, " rows"]) -> Moments:
    a, count = jnp.where(weights[:, None] > 0, rows.astype(jnp.float32), 0), jnp.sum(weights)
    mean = jnp.matmul(weights, a, precision="highest") / jnp.where(count > 0, count, 1)
    bands = _banded((a - mean[None]) * jnp.sqrt(weights)[:, None])
    transposed = _transposed(bands, count)
    pairs = zip(*np.triu_indices(len(bands)), strict=True)
    tiles = jnp.stack([jnp.matmul(transposed[i], bands[j], precision="highest") for i, j in pairs])
    return Moments(Sum.of(count), Sum.of(mean), Sum.of(tiles))


def _transposed(bands: list[Array], count: Array) -> list[Array]:
    """XLA's fast CPU product needs its left side really transposed; a branch keeps it from folding that away."""

    def transpose() -> list[Array]:
        return [band.T for band in bands]

    return jax.lax.platform_dependent(cpu=lambda: jax.lax.cond(count > 0, transpose, transpose), default=transpose)


def _pooled(total: Callable[[PyTree], PyTree], empty: Moments, shard: tuple[Array, Array]) -> Moments:
    """Every device's moments together: their scatters about the common mean add up."""
    own = _in_chunks(empty, *shard)
    rows = own.rows.high + own.rows.low
    share = rows / jnp.where(rows > 0, total(rows), 1)
    mean = total(share * own.mean.high)
    gap = (own.mean.high - mean) + own.mean.low
    scatter = total(own.scatter.high + (own.scatter.low + _outer(rows, gap)))
    return Moments(total(own.rows), Sum(mean, total(share * gap)), Sum.of(scatter))
