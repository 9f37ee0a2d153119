"""The inputs that a user brings, checked and held on the host."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from dkjax.runtime.arrays import as_array
from dkjax.runtime.batching import batches, join_rows, take_rows
from dkjax.runtime.checks import require_finite

Mask = ArrayLike | Callable[[PyTree], ArrayLike] | None


class Rows(NamedTuple):
    """Inputs with examples along the first axis of every array."""

    inputs: PyTree
    mask: Bool[np.ndarray | Array, "examples ..."]
    """Which examples count, or which positions in each."""

    @property
    def examples(self) -> int:
        return len(self.mask)

    def take(self, index: slice | np.ndarray) -> "Rows":
        return take_rows(self, index)

    def first(self, examples: int) -> "Rows":
        return self.take(slice(examples))


def masked_batches(parts: Iterable[Rows], size: int) -> Iterator[tuple[Rows, int]]:
    """Batches of one size, each with its number of real examples. The copies that fill one up are masked."""
    for rows, real in batches(parts, size):
        yield Rows(rows.inputs, rows.mask & broadcast_mask(np.arange(size) < real, rows.mask.shape)), real


def stream_rows(data: object, mask: Mask = None) -> Iterator[Rows]:
    """Check `data`, which is one batch (an array, a tuple or a dict of arrays) or an iterable of them."""
    several = isinstance(data, Iterable) and not (hasattr(data, "shape") or isinstance(data, tuple | Mapping))
    if several and not (mask is None or callable(mask)):
        raise ValueError("with several batches, mask must be a function from a batch to its mask")
    seen = 0
    for batch in data if several else [data]:  # pyright: ignore[reportGeneralTypeIssues]
        rows = _checked(batch, mask, seen)
        seen += rows.examples
        if rows.examples:
            yield rows
    if not seen:
        raise ValueError("the data has no rows")


def collect_rows(data: object, mask: Mask = None) -> Rows:
    """All of `data`, read once, so that a generator serves for several passes."""
    parts = list(stream_rows(data, mask))
    if len({tuple(array.shape[1:] for array in jax.tree.leaves(rows)) for rows in parts}) > 1:
        raise ValueError("batches differ in shape past their first axis; pad them, and pass a mask")
    return join_rows(parts)


def _checked(batch: object, mask: Mask, first_row: int) -> Rows:
    if isinstance(batch, Mapping):
        batch = dict(batch)
    elif isinstance(batch, list):
        batch = tuple(batch)
    inputs = jax.tree.map(_host_array, batch)
    lengths = {array.shape[:1] for array in jax.tree.leaves(inputs)}
    if len(lengths) != 1 or () in lengths:
        raise ValueError("a batch must be an array, or a tuple or dict of arrays, with rows along axis 0")
    (length,) = lengths.pop()
    given = mask(batch) if callable(mask) else mask
    used = np.ones(length, bool) if given is None else np.asarray(as_array(given)) != 0
    if used.shape[:1] != (length,):
        raise ValueError(f"a mask of shape {used.shape} does not fit a batch of {length} rows")
    used = used.reshape(length, *(size for size in used.shape[1:] if size != 1))
    return Rows(jax.tree.map(lambda array: _finite(array, used, first_row), inputs), used)


def _host_array(values: object) -> np.ndarray:
    array = np.asarray(as_array(values))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _finite(array: np.ndarray, used: np.ndarray, first_row: int) -> np.ndarray:
    """Zero any NaN in the padding, which would otherwise reach gradients; refuse it elsewhere."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if not used.all() and used.shape == array.shape[: used.ndim]:
        array = np.where(broadcast_mask(used, array.shape) | np.isfinite(array), array, 0).astype(array.dtype)
    require_finite("the data", array, first_row)
    return array


def broadcast_mask(mask: Bool[np.ndarray | Array, "examples ..."], shape: tuple[int, ...]) -> np.ndarray | Array:
    """`mask` broadcast to `shape`. Where positions have been pooled away, an example counts if any did."""
    if len(shape) == 1:
        mask = mask.reshape(len(mask), -1).max(axis=1)
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"the model has rows of shape {shape} where the batch and its mask have {mask.shape}; "
            "pick other layers with layers=, or reshape the output in call="
        )
    columns = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    return mask.__array_namespace__().broadcast_to(columns, shape)
