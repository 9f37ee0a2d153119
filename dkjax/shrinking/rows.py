"""A model's input data as batches of one shape, so that every pass compiles once."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dkjax.models.protocol import Model
from dkjax.runtime.arrays import as_array
from dkjax.runtime.checks import require_finite

BATCH_VALUES = 2**26  # activations held at once
Mask = Any | Callable[[Any], Any]


@dataclass(frozen=True)
class Rows:
    """Inputs on the host, with independent examples along the first axis of every array."""

    inputs: Any
    mask: np.ndarray
    """Which examples count, or which positions in each."""

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, index: Any) -> "Rows":
        return Rows(jax.tree.map(lambda array: array[index], self.inputs), self.mask[index])

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one example."""
        return tuple(leaf.shape[1:] for leaf in jax.tree.leaves((self.inputs, self.mask)))

    def batches(self, size: int) -> Iterator[tuple[Any, np.ndarray]]:
        """The last batch is filled up with masked copies."""
        for start in range(0, len(self), size):
            index = np.arange(start, start + size)
            batch = self[np.minimum(index, len(self) - 1)]
            batch.mask[index >= len(self)] = False
            yield batch.inputs, batch.mask


def stream_rows(data: Any, mask: Mask = None) -> Iterator[Rows]:
    """Check `data`, which is one batch (an array, a tuple or a dict of arrays) or an iterable of them."""
    single = hasattr(data, "shape") or isinstance(data, tuple | Mapping)
    if not (single or mask is None or callable(mask)):
        raise ValueError("with several batches, mask must be a function from a batch to its mask")
    seen = 0
    for batch in [data] if single else data:
        batch = dict(batch) if isinstance(batch, Mapping) else tuple(batch) if isinstance(batch, list) else batch
        inputs = jax.tree.map(_host_array, batch)
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(inputs)}
        if len(lengths) != 1 or () in lengths:
            raise ValueError("a batch must be an array, or a tuple or dict of arrays, with rows along axis 0")
        (length,) = lengths.pop()
        given = mask(batch) if callable(mask) else mask
        used = np.ones(length, bool) if given is None else np.asarray(as_array(given)) != 0
        if used.shape[:1] != (length,):
            raise ValueError(f"a mask of shape {used.shape} does not fit a batch of {length} rows")
        used = used.reshape(length, *(size for size in used.shape[1:] if size != 1))
        inputs = jax.tree.map(lambda array, used=used, seen=seen: _cleaned(array, used, seen), inputs)
        seen += length
        if length:
            yield Rows(inputs, used)
    if not seen:
        raise ValueError("the data has no rows")


def _joined(parts: list[Rows]) -> Rows:
    return Rows(
        *jax.tree.map(lambda *arrays: np.concatenate(arrays), *((rows.inputs, rows.mask) for rows in parts))
    )


def collect_rows(data: Any, mask: Mask = None) -> Rows:
    """All of `data`, read once, so that a generator serves for several passes."""
    parts = list(stream_rows(data, mask))
    if len({rows.shapes for rows in parts}) > 1:
        raise ValueError("batches differ in shape past their first axis; pad them, and pass a mask")
    rows = _joined(parts)
    return rows[rows.mask.reshape(len(rows), -1).any(axis=1)]


def regrouped(parts: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows in multiples of `size`, so that only the last of each shape needs filling up."""
    for _, alike in groupby(parts, lambda rows: rows.shapes):
        waiting, count = [], 0
        for rows in alike:
            waiting.append(rows)
            count += len(rows)
            if count >= size:
                rows, whole = _joined(waiting), count - count % size
                yield rows[:whole]
                waiting, count = [rows[whole:]], count - whole
        if count:
            yield _joined(waiting)


def _host_array(values: Any) -> np.ndarray:
    array = np.asarray(as_array(values))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _cleaned(array: np.ndarray, used: np.ndarray, first_row: int) -> np.ndarray:
    """Zero any NaN in the padding, which would otherwise reach gradients; refuse it elsewhere."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if not used.all() and used.shape == array.shape[: used.ndim]:
        array = np.where(spread(used, array.shape, np) | np.isfinite(array), array, 0).astype(array.dtype)
    require_finite("the data", array, first_row)
    return array


def spread(mask: Any, shape: tuple[int, ...], xp: Any = jnp) -> Array:
    """`mask` broadcast to `shape`; where positions have been pooled away, an example counts if any did."""
    if len(shape) == 1:
        mask = mask.reshape(len(mask), -1).any(axis=1)
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"the model has rows of shape {shape} where the batch and its mask have {mask.shape}; "
            "pick other layers with layers=, or reshape the output in call="
        )
    return xp.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


class Footprint(NamedTuple):
    """What one example costs a model."""

    values: int
    work: int
    """Multiply-adds in its layers."""
    positions: int
    """Rows in its output."""

    def batch_size(self, most: int) -> int:
        """A power of two of examples whose activations fit in `BATCH_VALUES`."""
        return 2 ** int(np.log2(np.clip(BATCH_VALUES / self.values, 1, most)))


def footprint(model: Model, rows: Rows) -> Footprint:
    trace = jax.eval_shape(model.run, model.params, rows[[0, 0]].inputs, {})
    values = sum(leaf.size for leaf in jax.tree.leaves((trace.output, trace.features, trace.outputs)))
    work = sum(trace.outputs[name].size * features.shape[-1] for name, features in trace.features.items())
    return Footprint(values // 2, work // 2, max(math.prod(trace.output.shape[:-1]) // 2, 1))
