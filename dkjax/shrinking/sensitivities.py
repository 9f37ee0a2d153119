"""How much the model's loss minds a change in each layer's output, by passes backwards through the model."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dkjax.models.model import Model
from dkjax.models.program import Operands, Params, Step, evaluate
from dkjax.models.structure import Structure
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.batching import count_rows
from dkjax.runtime.devices import paced
from dkjax.shrinking.losses import Loss, example_losses, hessian_sample
from dkjax.shrinking.measuring import Meter
from dkjax.shrinking.rows import Rows
from dkjax.shrinking.segments import Segment, Segmenter, as_inputs, run_segment
from dkjax.shrinking.sweep import Statistics, finalized, with_rows
from dkjax.spectra.moments import Moments

LAYERS_AT_ONCE = 8  # in one compiled backward pass

Metric = Float[np.ndarray, "outputs outputs"]
Place = tuple[int, int]
"""Which of a segment's steps a layer is, and which of that step's operands its input is."""


class _Tap(NamedTuple):
    input: Array
    gradient: Array
    """With respect to the layer's output."""


class _Stretch(NamedTuple):
    segment: Segment
    weights: list[Array]
    layers: dict[str, Place]


def metrics(meter: Meter, params: Params, rows: Rows, seed: int) -> dict[str, Metric]:
    """Each reading layer's Gauss-Newton metric: errors `e` in its outputs cost the mean of `e @ metric @ e`."""
    layers, moments = meter.model.readers, {}
    for taps, mask in paced(_backward(meter, params, rows, seed)):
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
    for taps, mask in paced(_backward(meter, params, rows, None)):
        for name, tap in taps.items():
            moments[name] = with_rows(moments.get(name), layers[name], tap.input, [tap.gradient], mask)
    return {name: finalized(moments.pop(name), name) for name in layers}


def _backward(
    meter: Meter, params: Params, rows: Rows, seed: int | None
) -> Iterator[tuple[dict[str, _Tap], AnyArray]]:
    """Pull back the loss's gradient or, given a seed, noise whose covariance is the loss's Hessian."""
    placed, stretches = meter.model.placed(params), []
    for number, (inputs, mask) in enumerate(meter.batches(rows)):
        stretches = stretches or _stretches(meter.model, inputs, jax.device_get(params))
        output = meter.outputs(placed, inputs)
        if seed is None:
            reference = meter.outputs(meter.original, inputs)
            cotangent = _gradient(meter.loss, meter.output_weights, reference, output, mask)
        else:
            cotangent = _hessian_sample(meter.loss, meter.output_weights, seed, number, output, mask)
        frontiers = [jax.tree.leaves(inputs)]
        for stretch in stretches[:-1]:
            frontiers.append(run_segment(stretch.segment, frontiers[-1], stretch.weights))
        cotangents = _as_raw_outputs(meter.model.structure, inputs, cotangent)
        for stretch in reversed(stretches):
            places, first = tuple(stretch.layers.values()), stretch is stretches[0]
            taps, cotangents = _pulled_back(
                stretch.segment, places, first, frontiers.pop(), stretch.weights, cotangents
            )
            yield dict(zip(stretch.layers, taps, strict=True)), mask


def _stretches(model: Model, batch: PyTree, params: Params) -> list[_Stretch]:
    """A deep model's backward pass, taken whole, would need far longer to compile than to run."""
    program, layers = model.structure.at(batch)
    segmenter, readers = Segmenter(program), [layers[name] for name in model.readers]
    starts = range(0, len(readers), LAYERS_AT_ONCE)
    frontiers = [segmenter.data, *(segmenter.frontier(readers[i - 1].step, readers[i].step) for i in starts[1:])]
    stretches = []
    for start, frontier, outputs in zip(starts, frontiers, [*frontiers[1:], program.outputs], strict=True):
        segment = segmenter.segment(frontier, outputs)
        places = {
            layer.name: (segment.program.steps.index(layer.step), layer.step.inputs.index(layer.input))
            for layer in readers[start : start + LAYERS_AT_ONCE]
        }
        stretches.append(_Stretch(segment, segment.weights(params), places))
    return stretches


@partial(jax.jit, static_argnums=0)
def _gradient(loss: Loss, weights: Array, reference: PyTree, output: PyTree, mask: Array) -> PyTree:
    return jax.grad(lambda output: jnp.sum(example_losses(loss, reference, output, mask)[0] * weights[None]))(
        output
    )


@partial(jax.jit, static_argnums=0)
def _hessian_sample(loss: Loss, weights: Array, seed: Array, number: Array, output: PyTree, mask: Array) -> PyTree:
    return hessian_sample(loss, weights, jax.random.fold_in(jax.random.key(seed), number), output, mask)


@partial(jax.jit, static_argnums=0)
def _as_raw_outputs(structure: Structure, batch: PyTree, cotangent: PyTree) -> list[Array]:
    """From a cotangent of the compared outputs, one for each of the program's real-valued outputs."""
    outputs = [jnp.zeros(value.shape, value.dtype) for value in structure.at(batch)[0].outputs]
    tree = jax.tree.structure(structure.output)
    _, pull_back = jax.vjp(lambda outputs: structure.compared(tree.unflatten(outputs), count_rows(batch)), outputs)
    return _real(pull_back(cotangent)[0])


@partial(jax.jit, static_argnums=(0, 1, 2))
def _pulled_back(
    segment: Segment, places: tuple[Place, ...], first: bool, activations: list, weights: list, cotangents: list
) -> tuple[list[_Tap], list[Array]]:
    """Each layer's tap and, unless this is the `first` segment, the cotangents of its real-valued activations."""
    steps = [segment.program.steps[place] for place, _ in places]

    def perturbed(activations: list, perturbations: list) -> tuple[list[Array], dict[int, list]]:
        seen = {}

        def tap(step: Step, operands: Operands, result: Array) -> Array:
            if step not in steps:
                return result
            seen[steps.index(step)] = list(operands)
            return result + perturbations[steps.index(step)]

        return _real(evaluate(segment.program, as_inputs(segment, activations, weights), tap)), seen

    zeros = [jnp.zeros(step.outputs[0].shape, step.outputs[0].dtype) for step in steps]
    _, pull_back, seen = jax.vjp(perturbed, activations, zeros, has_aux=True)
    earlier, found = pull_back(cotangents)
    taps = [_Tap(seen[number][side], found[number]) for number, (_, side) in enumerate(places)]
    return taps, [] if first else _real(earlier)


def _real(arrays: Operands) -> list[Array]:
    return [jnp.asarray(array) for array in arrays if jnp.issubdtype(jnp.result_type(array), jnp.inexact)]
