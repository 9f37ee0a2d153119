"""Running a function on narrower parameters than its code was written for.

The function is traced at the original shapes, which needs no original values. Its program then runs with the
removed positions left out of every shape, so a width or a number of heads in the code does no harm.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import auto_axes
from jaxtyping import Array, PyTree

from dkjax.models.links import ELEMENTWISE, Axis, links_by_axis
from dkjax.models.naming import path_name
from dkjax.models.program import Operands, Params, Program, Settings, Step, Value, evaluate
from dkjax.models.removal import Masks
from dkjax.models.tracing import CUSTOM_DERIVATIVES, Shapes, shape_of, trace
from dkjax.runtime.annotations import AnyArray

ValueMasks = Callable[[Value], list[np.ndarray]]
"""For each axis of a value, which positions remain."""


def run_narrowed(
    function: Callable[[Params], PyTree], params: Params, masks: Masks, original: Shapes | None = None
) -> PyTree:
    """`function(params)`, where `masks` say which part of the original parameters these are.

    Given the `original` parameters' types, it computes in full float32 and on one device, as fitting does.
    """
    masks = {name: own for name, own in masks.items() if name in params and params[name].shape == _counts(own)}
    wide = {name: tuple(map(len, own)) for name, own in masks.items()}
    shapes = original or {name: shape_of(array, wide.get(name)) for name, array in params.items()}
    program, output = trace(lambda params, _: function(params), shapes, None, plain=original is not None)
    program, names = program.pruned(), sorted(params)
    sources = {value: masks[name] for value, name in zip(program.inputs, names, strict=True) if name in masks}
    kept = _spread(program, sources)
    for step, _ in program.all_steps():
        _narrow(step, kept)
    # A parameter that inference never used, such as an auxiliary head's, is still as wide as it was.
    arguments = [
        jnp.asarray(params[name] if name in masks else _taken(params[name], kept(value)), value.dtype)
        for value, name in zip(program.inputs, names, strict=True)
    ]
    results, state_shapes = list(evaluate(program, arguments)), _wide_state(program, sources, kept)
    leaves, structure = jax.tree.flatten_with_path(output)
    for number, ((path, _), value) in enumerate(zip(leaves, program.outputs, strict=True)):
        if value.shape in state_shapes and not f".{path_name(path)}".endswith(tuple(f".{name}" for name in masks)):
            results[number] = _filled(results[number], kept(value))
    return structure.unflatten(results)


def _wide_state(program: Program, narrow: Container[Value], kept: ValueMasks) -> set[tuple[int, ...]]:
    """The shapes of what came in at the original width, as a cache of keys does, and so has to go back at it."""
    constants = [value for step in program.steps for value in step.inputs if value.constant is not None]
    wide = [value for value in (*program.inputs, *constants) if value not in narrow]
    return {value.shape for value in wide if _counts(kept(value)) != value.shape}


def _counts(masks: Sequence[np.ndarray]) -> tuple[int, ...]:
    return tuple(int(mask.sum()) for mask in masks)


def _spread(program: Program, sources: dict[Value, list[np.ndarray]]) -> ValueMasks:
    """Each value's masks. An item of a link goes everywhere once all its positions have gone at one end."""
    links, kept = links_by_axis(program), defaultdict(lambda: True)
    kept |= {Axis(value, number): mask for value, own in sources.items() for number, mask in enumerate(own)}
    waiting = [axis for axis, mask in kept.items() if not np.all(mask)]
    while waiting:
        axis = waiting.pop()
        for link, source in links[axis]:
            items, stays = source.items(link.size), np.ones(link.size + 1, bool)
            stays[items] = False
            stays[items[kept[axis]]] = stays[-1] = True
            for end in link.ends:
                mask = kept[end.axis] & stays[end.items(link.size)]
                if np.any(mask != kept[end.axis]):
                    kept[end.axis] = mask
                    waiting.append(end.axis)
    return lambda value: [np.broadcast_to(kept[Axis(value, n)], size) for n, size in enumerate(value.shape)]


def _narrow(step: Step, kept: ValueMasks) -> None:
    """Rewrite the sizes among a step's settings."""
    before, after = [kept(value) for value in step.inputs], [kept(value) for value in step.outputs]
    if all(mask.all() for masks in before + after for mask in masks):
        return
    for value, masks in zip(step.inputs, before, strict=True):
        if value.constant is not None and jnp.shape(value.constant) == value.shape != _counts(masks):
            value.constant = _taken(jnp.asarray(value.constant), masks)
    settings, run = step.settings, step.run
    if step.name == "iota":
        step.run = lambda arrays, settings: [_taken(run(arrays, settings)[0], after[0])]
    elif step.name in CUSTOM_DERIVATIVES:
        step.run = _with_original_derivative(step, before, after)
    elif step.name == "slice":
        settings |= _window(settings, before[0])
    elif step.name == "split":
        settings["sizes"] = tuple(_counts(masks)[settings["axis"]] for masks in after)
    elif step.name == "conv_general_dilated":
        numbers = settings["dimension_numbers"]
        channels, per_group = _counts(before[0])[numbers.lhs_spec[1]], _counts(before[1])[numbers.rhs_spec[1]]
        settings["feature_group_count"] = channels // per_group
    elif "slice_sizes" in settings:
        settings["slice_sizes"] = tuple(map(min, settings["slice_sizes"], _counts(before[0])))
    else:
        settings |= dict.fromkeys(settings.keys() & {"shape", "new_sizes"}, _counts(after[0]))


def _window(settings: Settings, masks: list[np.ndarray]) -> Settings:
    """The slice that takes the same positions from what is left."""
    strides = settings["strides"] or [1] * len(masks)
    windows = map(slice, settings["start_indices"], settings["limit_indices"], strides)
    taken = []
    for mask, window in zip(masks, windows, strict=True):
        new_positions = np.cumsum(mask) - 1
        taken.append(new_positions[window][mask[window]].tolist())
    return {
        "start_indices": tuple(positions[0] if positions else 0 for positions in taken),
        "limit_indices": tuple(positions[-1] + 1 if positions else 0 for positions in taken),
        "strides": tuple(positions[1] - positions[0] if len(positions) > 1 else 1 for positions in taken),
    }


def _with_original_derivative(
    step: Step, before: list[list[np.ndarray]], after: list[list[np.ndarray]]
) -> Callable[[Operands, Settings], Operands]:
    """A custom derivative exists only at the original shapes, so it runs on arrays filled out with zeros."""
    run = step.run
    if all(inner.name in ELEMENTWISE for inner in step.bodies[0].steps):  # the zeros may as well come last
        before, after = ([[np.sort(mask)[::-1] for mask in masks] for masks in side] for side in (before, after))

    def at_full_width(*arrays: Array) -> Operands:
        return list(map(_taken, run(list(map(_filled, arrays, before)), step.settings), after))

    call = jax.custom_jvp(lambda *arrays: evaluate(step.bodies[0], arrays))
    call.defjvp(lambda primals, tangents: jax.jvp(at_full_width, primals, tangents))
    return lambda arrays, _: call(*arrays)


def _taken(array: AnyArray, masks: list[np.ndarray]) -> AnyArray:
    def take(array: Array, axis: int, mask: np.ndarray) -> Array:
        return array[(slice(None),) * axis + (slice(mask.sum()) if _is_prefix(mask) else np.flatnonzero(mask),)]

    return _along_masked_axes(take, array, masks)


def _filled(array: Array, masks: list[np.ndarray]) -> AnyArray:
    def fill(array: Array, axis: int, mask: np.ndarray) -> Array:
        array = jnp.pad(array, [(0, len(mask) - mask.sum() if n == axis else 0) for n in range(array.ndim)])
        return array if _is_prefix(mask) else jnp.take(array, np.argsort(np.argsort(~mask, kind="stable")), axis)

    return _along_masked_axes(fill, array, masks)


def _along_masked_axes(change: Callable[..., Array], array: AnyArray, masks: list[np.ndarray]) -> AnyArray:
    for axis, mask in enumerate(masks):
        if not mask.all():
            along: Callable[..., Any] = partial(change, axis=axis, mask=mask)
            if sharding := shape_of(array).sharding:
                along = auto_axes(along, out_sharding=sharding)
            array = along(jnp.asarray(array))
    return array


def _is_prefix(mask: np.ndarray) -> bool:
    """Then slices and pads do, which the compiler fuses away."""
    return bool(mask[: mask.sum()].all())
