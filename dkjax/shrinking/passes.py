"""The passes over data that shrinking makes. Each holds one batch of activations and some moments."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dkjax.models.protocol import Model, Params, Runner, by_example
from dkjax.runtime.devices import paced
from dkjax.shrinking.distances import DISTANCES
from dkjax.shrinking.error_bars import ratio_upper_limit
from dkjax.shrinking.holdout import HeldOut
from dkjax.shrinking.rows import Rows, masked_batches, spread
from dkjax.spectra.moments import MAX_JOINT_WIDTH, Moments

Finalized = tuple[np.ndarray, np.ndarray]  # a mean and a covariance


class Error(NamedTuple):
    """A measured error, and its standard error over independent examples."""

    value: float
    standard_error: float
    loss: float
    """The mean over examples of their `example_losses`."""
    variance: float | None = None
    """Of the original's output, in the units of `Passes.slopes`, where the error is relative to that."""


class Footprint(NamedTuple):
    """What one example costs a model."""

    values: int
    work: int
    positions: int

    def batch_size(self, most: int) -> int:
        return 2 ** int(np.log2(np.clip(2**26 / self.values, 1, most)))


def footprint(model: Model, rows: Rows) -> Footprint:
    trace = jax.eval_shape(model.run, model.params, rows.take(np.zeros(2, int)).inputs, {})
    values = sum(leaf.size for leaf in jax.tree.leaves((trace.output, trace.features, trace.outputs)))
    work = sum(trace.outputs[name].size * features.shape[-1] for name, features in trace.features.items())
    return Footprint(values // 2, work // 2, max(math.prod(trace.output.shape[:-1]) // 2, 1))


class Passes:
    """Compares any parameters with a model's original ones."""

    def __init__(self, model: Model, rows: Rows, loss: str, seed: int) -> None:
        self.widest = 0  # of any block: its inputs plus its outputs
        for block in model.blocks:
            *features, outputs = model.params[block.weight].shape
            if (size := math.prod(features) + outputs) > MAX_JOINT_WIDTH:
                raise ValueError(
                    f"layer {block.name} has {size:,} inputs and outputs, past the limit of {MAX_JOINT_WIDTH:,}; "
                    "leave it out with layers="
                )
            self.widest = max(self.widest, size)
        self.model, self.loss = model, loss
        self.original = jax.device_put(model.params)
        self.footprint = footprint(model, rows)
        self._size = self.footprint.batch_size(most=1024)
        self._key = jax.random.key(seed)
        self._unit = 1.0
        if loss == "rms":  # gradients are squared, and would overflow for an output in very large units
            first = rows.first(self._size)
            self._unit = (
                self.error(self.original, HeldOut(first, np.arange(first.examples))).variance or 1.0
            ) ** 0.5
        elif _are_probabilities(model.run, self.original, rows.first(2).inputs):
            raise ValueError("loss='kl' needs logits, but the model returns probabilities; take their log in call=")

    def targets(self, params: Params, name: str, rows: Rows) -> Finalized:
        """The moments of a layer's features under `params` beside its original outputs."""
        params = jax.device_put(params)
        stream = (_targets(self.model.run, name, params, self.original, *batch) for batch in self._of(rows))
        return _accumulate(stream)[name]

    def slopes(self, params: Params | None, rows: Rows) -> dict[str, tuple[Finalized, np.ndarray]]:
        """For each block: the moments of its features beside the loss's gradient in its outputs, and the
        loss's mean Hessian in those outputs. None is the original, whose gradient is zero and is left out."""
        names, params = tuple(block.name for block in self.model.blocks), jax.device_put(params)
        found = _accumulate(
            _slopes(self.model.run, self.loss, names, params, self.original, *batch, self._key, index, self._unit)
            for index, batch in enumerate(self._of(rows))
        )
        hessians = {name: found["probe", name] for name in names}
        return {
            name: (found["slope", name], covariance + np.outer(mean, mean))
            for name, (mean, covariance) in hessians.items()
        }

    def error(self, params: Params, held_out: HeldOut) -> Error:
        """The mean KL divergence, or the output's root-mean-square change over its standard deviation."""
        params, (rows, family) = jax.device_put(params), held_out
        stream = (_losses(self.model.run, self.loss, params, self.original, *batch) for batch in self._of(rows))
        parts = zip(*jax.device_get(list(paced(stream))), strict=True)
        sums, counts, means, scatters = (np.concatenate(part, dtype=float)[: rows.examples] for part in parts)
        each, scales, power, variance = max(sums.mean(), 0.0), counts, 1.0, None
        if self.loss == "rms":
            centre = counts @ means / counts.sum()
            scales, power = scatters + counts * np.sum((means - centre) ** 2, axis=1), 0.5
            if scales.sum() < (floor := max(1e-8 * centre @ centre, 1e-36)) * counts.sum():
                scales = floor * counts  # a constant output still has a size
            variance = float(scales.sum() / counts.sum() / self._unit**2)
        value = float(max(sums.sum(), 0) / scales.sum()) ** power
        return Error(value, (ratio_upper_limit(sums, scales, family) ** power - value) / 2, each, variance)

    def accepts(self, rows: Rows) -> np.ndarray:
        stream = (
            _losses(self.model.run, self.loss, self.original, self.original, *batch) for batch in self._of(rows)
        )
        return np.isfinite(np.concatenate([part[0] for part in stream])[: rows.examples])

    def _of(self, rows: Rows) -> Iterable[Rows]:
        return (batch for batch, _ in masked_batches([rows], self._size))


def _accumulate(stream: Iterable[dict[Any, tuple[Array, Array]]]) -> dict[Any, Finalized]:
    moments: dict[Any, Moments] = {}
    for parts in paced(stream):
        for key, (values, mask) in parts.items():
            moments[key] = (moments.get(key) or Moments.zeros(values.shape[-1])).update(values, mask)
    finalized = {key: total.finalize()[1:] for key, total in moments.items()}
    for key, (_, covariance) in finalized.items():
        if not np.isfinite(covariance).all():
            raise ValueError(f"the model gives a NaN or an infinity at layer {np.ravel(key)[-1]}")
    return finalized


@partial(jax.jit, static_argnums=0)
def _are_probabilities(run: Runner, params: Params, batch: Any) -> Array:
    output = run(params, batch, {}).output
    return jnp.all(output >= 0) & jnp.all(jnp.abs(output.sum(axis=-1, dtype=jnp.float32) - 1) < 0.01)


def _beside(mask: Array, *arrays: Array) -> tuple[Array, Array]:
    values = jnp.concatenate([array.astype(jnp.float32) for array in arrays], axis=-1)
    return values, spread(mask, values.shape[:-1])


def _as_rows(output: Array, mask: Any, loss: str) -> Array:
    """The output as (examples, ..., values), where the loss compares along the last axis."""
    output = by_example(output, len(mask)).astype(jnp.float32)
    output = output[..., None] if output.shape == mask.shape or output.ndim == 1 else output
    if loss == "kl" and output.shape[-1] == 1:  # one logit stands for two classes
        return jnp.concatenate([jnp.zeros_like(output), output], axis=-1)
    return output


def example_losses(loss: str, reference: Array, output: Array, mask: Array) -> Array:
    """The loss summed over each example's counted positions."""
    losses = DISTANCES[loss].between(_as_rows(reference, mask, loss), _as_rows(output, mask, loss))
    return jnp.where(spread(mask, losses.shape), losses, 0).reshape(len(losses), -1).sum(axis=1)


@dataclass(frozen=True)
class Comparison:
    """`example_losses` between two sets of parameters. Equal comparisons share compiled programs."""

    run: Runner
    loss: str

    def __call__(self, original: Params, params: Params, batch: tuple[Any, Array]) -> Array:
        inputs, mask = batch
        reference, output = (self.run(weights, inputs, {}).output for weights in (original, params))
        return example_losses(self.loss, reference, output, mask)


@partial(jax.jit, static_argnums=(0, 1))
def _targets(run: Runner, name: str, params: Params, original: Params, batch: Any, mask: Array) -> Any:
    now, before = run(params, batch, {}), run(original, batch, {})
    # A layer that writes to a residual stream can also make up for what earlier layers left out of it.
    drift = before.skips[name] - now.skips[name] if name in now.skips else 0
    return {name: _beside(mask, now.features[name], before.outputs[name] + drift)}


@partial(jax.jit, static_argnums=(0, 1, 2))
def _slopes(
    run: Runner,
    loss: str,
    names: tuple[str, ...],
    params: Params | None,
    original: Params,
    batch: Any,
    mask: Array,
    key: Array,
    index: int,
    unit: float,
) -> Any:
    reference = run(original, batch, {})

    def nudged(nudges: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        trace = run(params or original, batch, nudges)
        return _as_rows(trace.output, mask, loss) / unit, trace.features

    zeros = {name: jnp.zeros_like(reference.outputs[name]) for name in names}
    output, pull_back, features = jax.vjp(nudged, zeros, has_aux=True)
    (slopes,) = pull_back(
        jax.grad(lambda y: example_losses(loss, _as_rows(reference.output, mask, loss) / unit, y, mask).sum())(
            output
        )
    )
    noise = DISTANCES[loss].probe(jax.random.fold_in(key, index), output)
    (probes,) = pull_back(jnp.where(spread(mask, output.shape[:-1])[..., None], noise, 0))
    return {
        ("slope", name): _beside(mask, features[name], *[slopes[name]] * (params is not None)) for name in names
    } | {("probe", name): _beside(mask, probes[name]) for name in names}


@partial(jax.jit, static_argnums=(0, 1))
def _losses(run: Runner, loss: str, params: Params, original: Params, batch: Any, mask: Array) -> Any:
    reference = _as_rows(run(original, batch, {}).output, mask, loss)
    used = spread(mask, reference.shape[:-1])
    counts = used.reshape(len(used), -1).sum(axis=1)
    flat, used = reference.reshape(len(used), -1, reference.shape[-1]), used.reshape(len(used), -1, 1)
    means = jnp.sum(flat, axis=1, where=used) / jnp.maximum(counts, 1)[:, None]
    scatters = jnp.sum((flat - means[:, None]) ** 2, axis=(1, 2), where=used)
    return example_losses(loss, reference, run(params, batch, {}).output, mask), counts, means, scatters
