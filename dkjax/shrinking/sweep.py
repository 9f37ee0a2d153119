"""Going through a model one layer at a time, with every batch waiting just before the layer.

A later layer does not start again from the inputs, so the cost grows in proportion to the depth, and only one
layer's moments exist at a time.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dkjax.models.layers import Layer, Layout
from dkjax.models.program import Params, Step, Value
from dkjax.models.structure import Structure
from dkjax.runtime.annotations import AnyArray
from dkjax.shrinking.rows import Rows, broadcast_mask
from dkjax.shrinking.segments import Segmenter, run_segment
from dkjax.spectra.moments import Moments

MAX_WAITING = 2**28  # activations; where more would have to wait, the batches start again from further back


class Statistics(NamedTuple):
    rows: float
    mean: Float[np.ndarray, " width"]
    covariance: Float[np.ndarray, "width width"]


class _Taps(NamedTuple):
    """A layer's input, its product, and the residual stream that it writes to: as values, or as arrays."""

    input: Value | Array
    output: Value | Array | None = None
    skip: Value | Array | None = None


class Sweep:
    """Runs the original and a student side by side. Ask for the layers in the order in which they run."""

    def __init__(self, structure: Structure, original: Params, batches: Sequence[Rows]) -> None:
        program, self._layers = structure.at(batches[0].inputs)
        self._segmenter, self._original = Segmenter(program), original
        self._masks = [batch.mask for batch in batches]
        self._frontier = self._segmenter.data
        self._last: Step | None = None
        self._teacher = [jax.tree.leaves(batch.inputs) for batch in batches]
        self._student = list(self._teacher)

    def statistics(self, name: str, student: Params | None = None) -> Statistics:
        """The moments of a layer's features or, given a student, of its features beside the original's outputs."""
        layer, frontier = self._layers[name], self._next_frontier(self._layers[name])
        taps = _Taps(layer.input) if student is None else _Taps(layer.input, layer.step.outputs[0], layer.skip)
        values, structure = jax.tree.flatten((taps, frontier))
        segment = self._segmenter.segment(self._frontier, values)
        teacher_weights = segment.weights(self._original)
        student_weights = segment.weights(student) if student else []
        moments = None
        for number, mask in enumerate(self._masks):
            original, self._teacher[number] = structure.unflatten(
                run_segment(segment, self._teacher[number], teacher_weights)
            )
            if not student:
                x, targets = original.input, []
            else:
                shrunk, self._student[number] = structure.unflatten(
                    run_segment(segment, self._student[number], student_weights)
                )
                x, targets = shrunk.input, [_target(original.output, original.skip, shrunk.skip)]
            moments = jax.block_until_ready(with_rows(moments, layer, x, targets, mask))
        self._frontier = frontier
        return finalized(moments, name)

    def _next_frontier(self, layer: Layer) -> list[Value]:
        """What the batches hold at the narrowest point between the last layer and this one."""
        frontier, self._last = self._segmenter.frontier(self._last, layer.step), layer.step
        too_many = sum(value.size for value in frontier) * len(self._masks) > MAX_WAITING
        return self._frontier if too_many else frontier


@jax.jit
def _target(output: Array, stream: Array | None, drifted: Array | None) -> Array:
    """A layer that writes to a residual stream can also make up for what earlier layers left out of it."""
    return output if stream is None or drifted is None else output + stream - drifted


def with_rows(
    moments: Moments | None, layer: Layer, x: Array | None, outputs: list[Array], mask: AnyArray
) -> Moments:
    """Add one batch: the layer's features for its input `x`, beside arrays that are laid out like its output."""
    width = layer.features * (x is not None) + layer.outputs * len(outputs)
    return (moments or Moments.zeros(width)).update(*_side_by_side(layer.layout, x, outputs, mask))


@partial(jax.jit, static_argnums=0)
def _side_by_side(layout: Layout, x: Array | None, outputs: list[Array], mask: Array) -> tuple[Array, AnyArray]:
    columns = [] if x is None else [layout.features(x, len(mask))]
    rows = jnp.concatenate(columns + [layout.outputs(y, len(mask)) for y in outputs], axis=-1)
    return rows, broadcast_mask(mask, rows.shape[:-1])


def finalized(moments: Moments | None, layer: str) -> Statistics:
    assert moments is not None
    statistics = Statistics(*moments.finalize())
    if not np.isfinite(statistics.covariance).all():
        raise ValueError(f"the model gives a NaN or an infinity at layer {layer}")
    return statistics
