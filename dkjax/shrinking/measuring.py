"""Measuring a model against the original, as the user would run both: its error, and its speed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from dkjax.models.adapters.common import Adapted, Apply
from dkjax.models.model import Model
from dkjax.models.program import Params
from dkjax.models.structure import Structure
from dkjax.network.layers import Network
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.batching import count_rows, join_rows, take_rows
from dkjax.runtime.devices import has_accelerator, paced
from dkjax.shrinking.error_bars import ratio_upper_limit
from dkjax.shrinking.holdout import HeldOut
from dkjax.shrinking.losses import Loss, as_rows, example_losses, masked_sums
from dkjax.shrinking.rows import Rows, broadcast_mask, masked_batches


class Error(NamedTuple):
    """A measured error. The error on new rows lies within two standard errors of it, 95% of the time or more."""

    value: float
    standard_error: float


class Meter:
    """Compares any parameters with a model's original ones.

    Attributes:
        output_weights: an example's losses, so weighted, add up on average to `error ** power`.
    """

    def __init__(self, model: Model, loss: Loss, rows: Rows) -> None:
        self.model, self.power = model, 2 if loss == "rms" else 1
        self.loss: Loss = loss
        self.batch_size = model.batch_size(most=int(np.clip(2 ** np.ceil(np.log2(rows.examples)), 256, 1024)))
        self.original = model.placed(model.params)
        sample = rows.first(max(self.batch_size, 256 // model.structure.positions))
        if loss == "kl":
            _require_logits(self.outputs(self.original, next(self.batches(sample)).inputs))
        losses, scales = self._totals(None, self.original, sample)
        if not np.isfinite(losses).all():
            raise ValueError("the model's output holds a NaN or an infinity for some of the data")
        self.output_weights = (1 / scales.mean(axis=0) / scales.shape[1]).astype(np.float32)

    def batches(self, rows: Rows) -> Iterator[Rows]:
        return (batch for batch, _ in masked_batches([rows], self.batch_size))

    def outputs(self, params: Params, batch: PyTree, apply: Apply | None = None) -> PyTree:
        # An accelerator's default rounding of products would show in a small error.
        return _outputs(self.model.structure, apply or self.model.adapted.apply, has_accelerator(), params, batch)

    def error(self, params: Params, held_out: HeldOut, apply: Apply | None = None) -> Error:
        """The mean loss or, for "rms", the output's root-mean-square change over its standard deviation."""
        losses, scales = self._totals(apply, self.model.placed(params), held_out.rows)
        value = np.mean(np.maximum(losses.sum(axis=0), 0) / scales.sum(axis=0))
        limit = np.mean(
            [ratio_upper_limit(*pair, held_out.family) for pair in zip(losses.T, scales.T, strict=True)]
        )
        value, limit = float(value ** (1 / self.power)), float(limit ** (1 / self.power))
        return Error(value, (limit - value) / 2)

    def accepts(self, rows: Rows) -> np.ndarray:
        """On which rows the original's output is finite."""
        if isinstance(self.model.original, Network):
            return np.ones(rows.examples, bool)
        return self.original_outputs(rows, _finite)

    def original_outputs(self, rows: Rows, reduce: Callable[[PyTree], PyTree] = lambda output: output) -> PyTree:
        parts = paced(reduce(self.outputs(self.original, batch.inputs)) for batch in self.batches(rows))
        return take_rows(join_rows(jax.device_get(list(parts))), slice(rows.examples))

    def speedup(self, small: Adapted, rows: Rows) -> float:
        """How many times as fast `small` runs a batch: the best of several runs of each, taken in turn."""
        batch, structure = jax.device_put(next(self.batches(rows)).inputs), self.model.structure

        def seconds(apply: Apply, params: Params) -> float:
            start = perf_counter()
            jax.block_until_ready(_outputs(structure, apply, False, params, batch))
            return perf_counter() - start

        runs = [(self.model.adapted.apply, self.original), (small.apply, small.params)]
        repeats = int(np.clip(1e10 / (self.batch_size * self.model.flops.total + 1), 3, 20))  # short runs are noisy
        before, after = np.min([[seconds(*run) for run in runs] for _ in range(repeats)], axis=0)
        return float(before / after)

    def _totals(self, apply: Apply | None, params: Params, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """For each example and output, the loss and what it is relative to."""
        centres, batches = None, []
        for inputs, mask in self.batches(rows):
            reference = self.outputs(self.original, inputs)
            output = reference if params is self.original else self.outputs(params, inputs, apply)
            totals, centres = _batch_totals(self.loss, reference, output, mask, centres)
            batches.append(jax.device_get(totals))
        totals = jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float), *batches)
        if centres is None:
            return totals.losses[: rows.examples], totals.counts[: rows.examples]
        each_output = zip(totals.squares.T, totals.counts.T, totals.offsets, jax.device_get(centres), strict=True)
        scatters = np.column_stack([_scatters(*arrays) for arrays in each_output])
        return totals.losses[: rows.examples], scatters[: rows.examples]


class _Totals(NamedTuple):
    losses: AnyArray
    counts: AnyArray
    squares: AnyArray
    """For each example and output, the reference's squared distance from a centre."""
    offsets: Sequence[AnyArray]
    """For each output, the reference less that centre, summed over the batch."""


def _scatters(squares: np.ndarray, counts: np.ndarray, offsets: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Each example's part of one output's scatter, `sum |y - centre|^2 - n |mean - centre|^2`."""
    count = counts.sum()
    variance = squares.sum() / count - np.sum((offsets.sum(axis=0) / count) ** 2)
    floor = max(1e-8 * np.sum(np.square(centre, dtype=float)), 1e-36)  # a constant output still has a size
    return squares / squares.sum() * variance * count if variance > floor else floor * counts


@partial(jax.jit, static_argnums=(0, 1, 2))
def _outputs(structure: Structure, apply: Apply, precise: bool, params: Params, batch: PyTree) -> PyTree:
    with jax.default_matmul_precision("highest") if precise else nullcontext():
        output = apply(params, batch)
    return structure.compared(jax.tree.map(_unsharded, output), count_rows(batch))


def _unsharded(array: Array) -> Array:
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


@partial(jax.jit, static_argnums=0)
def _batch_totals(
    loss: Loss, reference: PyTree, output: PyTree, mask: Array, centres: list[Array] | None
) -> tuple[_Totals, list[Array] | None]:
    """The first batch's means are the centres, so that a large mean costs the variance no digits."""
    losses, counts = example_losses(loss, reference, output, mask)
    if loss != "rms":
        return _Totals(losses, counts, counts, []), None
    arrays = as_rows(loss, reference, mask)
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    used = [broadcast_mask(mask, array.shape[:-1]).reshape(-1, 1) for array in arrays]
    centres = centres or [jnp.mean(row, axis=0, where=own) for row, own in zip(rows, used, strict=True)]
    centred = [jnp.where(own, row - centre[None], 0) for row, own, centre in zip(rows, used, centres, strict=True)]
    squares = masked_sums(
        [jnp.sum(c**2, axis=1).reshape(a.shape[:-1]) for c, a in zip(centred, arrays, strict=True)], mask
    )
    return _Totals(losses, counts, squares, [array.sum(axis=0, keepdims=True) for array in centred]), centres


@jax.jit
def _finite(output: PyTree) -> Array:
    """A logit may be minus infinity."""
    arrays = [array.reshape(len(array), -1) for array in jax.tree.leaves(output)]
    return jnp.all(jnp.stack([jnp.isfinite(array.max(axis=1)) for array in arrays]), axis=0)


def _require_logits(output: PyTree) -> None:
    for array in map(np.asarray, jax.tree.leaves(output)):
        if array.ndim > 1 and array.min() >= 0 and np.abs(array.sum(axis=-1) - 1).max() < 0.01:
            raise ValueError("loss='kl' needs logits, but the model returns probabilities; take their log in call=")
