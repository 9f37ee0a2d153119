"""How much the model's loss minds a change in each layer's output, by passes backwards through the whole model."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dkjax.models.layers import Layer
from dkjax.models.program import Params
from dkjax.models.structure import Structure
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.devices import paced
from dkjax.shrinking.losses import Loss, example_losses, hessian_sample
from dkjax.shrinking.measuring import Meter
from dkjax.shrinking.rows import Rows
from dkjax.shrinking.sweep import Statistics, finalized, with_rows
from dkjax.spectra.moments import Moments

Metric = Float[np.ndarray, "outputs outputs"]


class _Tap(NamedTuple):
    input: Array
    gradient: Array
    """With respect to the layer's output."""


def metrics(meter: Meter, params: Params, rows: Rows, seed: int) -> dict[str, Metric]:
    """Each reading layer's Gauss-Newton metric: errors `e` in its outputs cost the mean of `e @ metric @ e`."""
    layers, moments = meter.model.readers, {}
    for taps, mask in _backward(meter, params, rows, seed):
        for name, tap in taps.items():
            moments[name] = with_rows(moments.get(name), layers[name], None, [tap.gradient], mask)
    found = {}
    for name in layers:
        count, mean, covariance = finalized(moments.pop(name), name)
        found[name] = ((covariance + np.outer(mean, mean)) * count / rows.examples / 2).astype(np.float32)
    return found


def gradients(meter: Meter, params: Params, rows: Rows) -> dict[str, Statistics]:
    """The moments of each reading layer's features beside the loss's gradient in its outputs."""
    layers = meter.model.readers
    moments: dict[str, Moments] = {}
    for taps, mask in _backward(meter, params, rows, None):
        for name, tap in taps.items():
            moments[name] = with_rows(moments.get(name), layers[name], tap.input, [tap.gradient], mask)
    return {name: finalized(moments.pop(name), name) for name in layers}


def _backward(
    meter: Meter, params: Params, rows: Rows, seed: int | None
) -> Iterator[tuple[dict[str, _Tap], AnyArray]]:
    """Pull back the loss's gradient or, given a seed, noise whose covariance is the loss's Hessian."""
    model = meter.model
    placed, unsharded = model.placed(params), jax.device_put(jax.device_get(params))

    def one(number: int, inputs: PyTree, mask: AnyArray) -> tuple[dict[str, _Tap], AnyArray]:
        output = meter.outputs(placed, inputs)
        if seed is None:
            cotangent = _gradient(
                meter.loss, meter.output_weights, meter.outputs(meter.original, inputs), output, mask
            )
        else:
            cotangent = _hessian_sample(meter.loss, meter.output_weights, seed, number, output, mask)
        return _pulled_back(model.structure, tuple(model.readers), unsharded, inputs, cotangent), mask

    return paced(one(number, *batch) for number, batch in enumerate(meter.batches(rows)))


@partial(jax.jit, static_argnums=0)
def _gradient(loss: Loss, weights: Array, reference: PyTree, output: PyTree, mask: Array) -> PyTree:
    return jax.grad(lambda output: jnp.sum(example_losses(loss, reference, output, mask)[0] * weights[None]))(
        output
    )


@partial(jax.jit, static_argnums=0)
def _hessian_sample(loss: Loss, weights: Array, seed: Array, number: Array, output: PyTree, mask: Array) -> PyTree:
    return hessian_sample(loss, weights, jax.random.fold_in(jax.random.key(seed), number), output, mask)


@partial(jax.jit, static_argnums=(0, 1))
def _pulled_back(
    structure: Structure, names: tuple[str, ...], params: Params, batch: PyTree, cotangent: PyTree
) -> dict[str, _Tap]:
    def perturbed(perturbations: dict[str, Array]) -> tuple[PyTree, dict[str, Array]]:
        inputs = {}

        def tap(layer: Layer, x: Array, y: Array) -> Array:
            inputs[layer.name] = x
            return y + perturbations.get(layer.name, 0)

        return structure.run(params, batch, tap), inputs

    products = {name: structure.at(batch)[1][name].step.outputs[0] for name in names}
    zeros = {name: jnp.zeros(value.shape, value.dtype) for name, value in products.items()}
    _, pull_back, inputs = jax.vjp(perturbed, zeros, has_aux=True)
    (found,) = pull_back(cotangent)
    return {name: _Tap(inputs[name], found[name]) for name in names}
