"""Tuning: a short training of a shrunk model towards the original's outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from dkjax.models.model import Model
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Kept, masks, narrowed, reading_parameters, silenced, widened
from dkjax.models.structure import Structure
from dkjax.runtime.progress import Progress
from dkjax.shrinking.cutting import Cut
from dkjax.shrinking.losses import Loss, example_losses
from dkjax.shrinking.measuring import Error, Meter
from dkjax.shrinking.rows import Rows
from dkjax.training.descent import descend, rise_and_fall
from dkjax.training.optimizers import scale_blocks, soap

Blocks = dict[str, list[Array | np.ndarray]]
"""The arrays that are trained, each as one matrix or vector for every step of its scan."""


class Tuning(NamedTuple):
    """On what to tune, and for how long."""

    rows: Rows
    references: PyTree
    """The original's outputs for the rows, or None if each step has to compute its own."""
    steps: int
    batch_size: int
    seed: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Distillation:
    """The task of training some of a narrower model's arrays, for `descend`."""

    structure: Structure = field(metadata={"static": True})
    loss: Loss = field(metadata={"static": True})
    masks: tuple[tuple[str, tuple[bytes, ...]], ...] = field(metadata={"static": True})
    """As bytes, because a static field has to be hashable."""
    original: Params
    start: Params
    in_use: Params
    """Which entries of each reading layer's weight belong to kept units."""
    output_weights: Float[Array | np.ndarray, " outputs"]
    longest_steps: PyTree

    def row_losses(self, params: Blocks, batch: tuple[Rows, PyTree]) -> Float[Array, " rows"]:
        rows, reference = batch

        def outputs(params: Params, masks: dict[str, list[np.ndarray]]) -> PyTree:
            structure = self.structure
            output = run_narrowed(lambda wide: structure.apply(wide, rows.inputs), params, masks, structure.shapes)
            return structure.compared(output, rows.examples)

        student = self.start | {
            name: jnp.stack(own).reshape(self.start[name].shape) for name, own in params.items()
        }
        student |= {name: jnp.where(used, student[name], 0) for name, used in self.in_use.items()}
        masks = {name: [np.frombuffer(mask, bool) for mask in own] for name, own in self.masks}
        reference = outputs(self.original, {}) if reference is None else reference
        losses, _ = example_losses(self.loss, reference, outputs(student, masks), rows.mask)
        return jnp.sum(losses * self.output_weights[None], axis=1)

    def optimizer(self, params: Blocks, steps: int) -> optax.GradientTransformation:
        return optax.chain(
            soap(b1=0.92, b2=0.97, refresh=max(20, _widest(params) // 3)),  # eigenvectors of wide layers are dear
            scale_blocks(self.longest_steps),
            optax.scale_by_learning_rate(rise_and_fall(1.0, steps)),
        )

    def project(self, params: Blocks) -> Blocks:
        return params


def distilled(
    meter: Meter, cut: Cut, error: Error, tuning: Tuning, padded: Mapping[str, int], progress: Progress
) -> Cut:
    """Train the weights around the shrunk units, in arrays of the `padded` widths, which several cuts can share."""
    model, stacks = meter.model, meter.model.stacks
    wide, held = model.balanced(cut.params), _padded_units(model, cut.kept, padded)
    start = narrowed(wide, stacks, held)
    blocks = {name: _as_blocks(start[name], stacked) for name, stacked in _trained(model).items()}
    step_size = min(
        0.07, 1 / float(np.mean([len(cut.kept[group.name]) * group.unit_size for group in model.groups]))
    )
    # Which units remain matters to the program only if it has a constant for each.
    pattern = {g.name: held[g.name] if g.has_constants else np.arange(len(held[g.name])) for g in model.groups}
    task = Distillation(
        model.structure,
        meter.loss,
        tuple((name, tuple(mask.tobytes() for mask in own)) for name, own in masks(wide, stacks, pattern).items()),
        model.host_params,
        start,
        _entries_in_use(model, cut.kept, held),
        meter.output_weights / np.float32(error.value**meter.power + 1e-12),  # the optimiser's epsilon is absolute
        jax.tree.map(lambda block: np.float32(step_size * _typical_entry(block)), blocks),
    )
    work = tuning.batch_size * model.flops.total + _widest(blocks) * optax.tree.size(blocks)
    task, rows = jax.device_put((task, (tuning.rows, tuning.references)))
    options = {"steps": tuning.steps, "batch_size": tuning.batch_size, "step_work": work, "progress": progress}
    convolves = any(step.name == "conv_general_dilated" for step in model.structure.flops)
    blocks, _ = descend(jax.random.key(tuning.seed), blocks, task, rows, step_by_step=convolves, **options)
    tuned: Params = {
        name: np.reshape(own, start[name].shape).astype(start[name].dtype) for name, own in blocks.items()
    }
    return Cut(silenced(widened(start | tuned, wide, stacks, held), stacks, cut.kept), cut.kept, untuned=cut.params)


def _entries_in_use(model: Model, kept: Kept, held: Kept) -> Params:
    """In the readers' narrowed weights, which entries read kept units rather than padding."""
    if all(len(held[name]) == len(units) for name, units in kept.items()):
        return {}
    ones: Params = {name: np.broadcast_to(True, array.shape) for name, array in model.params.items()}
    in_use = narrowed(silenced(ones, model.stacks, kept), model.stacks, held)
    return {name: in_use[name] for name in reading_parameters(model.stacks)}


def _padded_units(model: Model, kept: Kept, padded: Mapping[str, int]) -> Kept:
    """The units that the arrays hold: the kept ones, and enough silenced ones to fill the padded widths."""
    held = {}
    for name, stack in model.stacks.items():
        for group in stack:
            others = np.setdiff1d(np.arange(group.width), kept[group.name])
            held[group.name] = np.sort(np.append(kept[group.name], others)[: padded[name]])
    return held


def _trained(model: Model) -> dict[str, int]:
    """The parameters to tune, each with its number of stacking axes. Running statistics stay as they are."""
    parameters = [owner.parameter for group in model.groups for owner in (*group.writers, *group.readers)]
    parameters += [layer.bias.parameter for layer in model.readers.values() if layer.bias]
    names = model.adapted.trained - model.structure.statistics
    is_float = {name: jnp.issubdtype(model.params[name].dtype, jnp.floating) for name in names}
    return {parameter.name: parameter.leading_axes for parameter in parameters if is_float.get(parameter.name)}


def _as_blocks(array: Array | np.ndarray, stacking_axes: int) -> list[Array | np.ndarray]:
    """The optimiser rotates the two sides of a matrix, so any other shape becomes the squarest that it can be."""
    shape = array.shape[stacking_axes:]
    if len(shape) > 2:
        shape = min(((math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(1, len(shape))), key=max)
    return list(np.asarray(array, np.float32).reshape(-1, *shape))


def _typical_entry(block: np.ndarray) -> float:
    """The root mean square of the entries that are not zero."""
    return float(np.linalg.norm(block) / max(np.count_nonzero(block), 1) ** 0.5)


def _widest(blocks: Blocks) -> int:
    return max(min(block.shape) for block in jax.tree.leaves(blocks))
