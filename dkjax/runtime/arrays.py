"""Arrays from any library, as JAX or NumPy arrays."""

from typing import Any

import jax
import numpy as np

from dkjax.runtime.annotations import AnyArray

Tensor = Any
"""A JAX, NumPy or torch array, or nested lists. They share no type, and torch is optional."""


def is_tensor(values: object) -> bool:
    """Whether `values` is one array, rather than an iterable of batches."""
    return _is_nested(values) or hasattr(values, "shape")


def as_array(values: Tensor) -> Tensor:
    """A JAX array as it is; anything else, a torch tensor included, as a real NumPy array."""
    if _is_nested(values):
        raise ValueError("a nested tensor has no one shape; pad it, and pass a mask")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    if array.dtype.kind in "cOSUMm" or array.dtype.type is np.void:
        raise ValueError(f"expected an array of real numbers, not of {array.dtype}")
    return array


def units_last(batch: Tensor, mask: Tensor | None, axis: int) -> tuple[AnyArray, AnyArray | None]:
    """Activations as (..., units), with their mask. A nested tensor becomes padded sequences."""
    if _is_nested(batch):
        if mask is not None or axis % batch.dim() == 0:
            raise ValueError("a nested tensor takes no mask, and cannot have its units along axis 0")
        return _padded([_moved(as_array(part)[None], axis) for part in batch.detach().unbind()])
    batch = _moved(as_array(batch), axis)
    mask = None if mask is None else as_array(mask)
    if mask is not None and mask.shape != batch.shape[:-1]:
        raise ValueError(f"a batch of shape {batch.shape} needs a mask of shape {batch.shape[:-1]}")
    return batch, mask


def _is_nested(values: object) -> bool:
    return getattr(values, "is_nested", False) is True


def _moved(batch: AnyArray, axis: int) -> AnyArray:
    if axis in (-1, batch.ndim - 1):
        return batch
    if not -batch.ndim <= axis < batch.ndim:
        raise ValueError(f"a batch of shape {batch.shape} has no axis {axis}")
    return batch.__array_namespace__().moveaxis(batch, axis, -1)


def _padded(sequences: list[AnyArray]) -> tuple[np.ndarray, np.ndarray]:
    widths = sorted({sequence.shape[-1] for sequence in sequences})
    if len(widths) != 1:
        raise ValueError(f"the parts of a nested tensor have {widths} units; give the units' axis as axis=")
    rows = [sequence.reshape(-1, widths[0]) for sequence in sequences]
    lengths = np.array([len(part) for part in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = np.zeros((*mask.shape, widths[0]), np.float32)
    batch[mask] = np.concatenate(rows)
    return batch, mask
