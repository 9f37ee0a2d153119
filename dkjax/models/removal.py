"""Taking units out of a model's parameters, or silencing them where they are."""

from collections import defaultdict
from collections.abc import Mapping

import jax
import numpy as np

from dkjax.models.groups import Stacks, UnitGroup
from dkjax.models.links import Indices
from dkjax.models.program import Parameter, Params

Kept = Mapping[str, Indices]
"""The units that each group keeps."""
Masks = dict[str, list[np.ndarray]]
"""For each narrowed parameter and each of its axes, which of the original indices remain."""


def all_groups(stacks: Stacks) -> list[UnitGroup]:
    return [group for stack in stacks.values() for group in stack]


def remaining(units: Indices, kept: Indices) -> np.ndarray:
    return (units < 0) | np.isin(units, kept)


def narrowed(params: Params, stacks: Stacks, kept: Kept) -> Params:
    """The parameters with only the kept units."""
    result, params = dict(params), jax.device_get(params)
    for name, slices in _selections(params, stacks, kept).items():
        parts = [np.asarray(parameter.of(params))[selection] for parameter, selection in slices.items()]
        axes = next(iter(slices)).axes
        stacked = np.stack(parts).reshape(*(params[name].shape[axis] for axis in axes), *parts[0].shape)
        result[name] = np.moveaxis(stacked, range(len(axes)), axes)
    return result


def widened(narrow: Params, params: Params, stacks: Stacks, kept: Kept) -> Params:
    """The inverse of `narrowed`: `params` with the kept units' entries taken from `narrow`."""
    result = dict(narrow)
    for name, slices in _selections(params, stacks, kept).items():
        result[name] = np.array(params[name])
        for parameter, selection in slices.items():
            np.asarray(parameter.of(result))[selection] = parameter.of(narrow)
    return result


def silenced(params: Params, stacks: Stacks, kept: Kept) -> Params:
    """The parameters at their full shapes, with zeros wherever a unit that is not kept would be read."""
    result: Params = {name: np.array(params[name]) for name in reading_parameters(stacks)}
    for group in all_groups(stacks):
        for parameter, axis, units in group.readers:
            np.moveaxis(np.asarray(parameter.of(result)), axis, 0)[~remaining(units, kept[group.name])] = 0
    return {**params, **result}


def reading_parameters(stacks: Stacks) -> set[str]:
    return {reader.parameter.name for group in all_groups(stacks) for reader in group.readers}


def masks(params: Params, stacks: Stacks, kept: Kept) -> Masks:
    """What a program needs to know to run the narrower model. A scan's first step stands for all its steps."""
    alike = {group.name: kept[stack[0].name] for stack in stacks.values() for group in stack}
    found = {}
    for parameter, own in _slice_masks(params, stacks, alike).items():
        found[parameter.name] = [np.ones(size, bool) for size in params[parameter.name].shape]
        for axis, mask in enumerate(own):
            found[parameter.name][parameter.array_axis(axis)] = mask
    return found


def composed(earlier: Masks, later: Masks) -> Masks:
    """The masks of a model that was narrowed twice."""
    result = earlier | later
    for name in earlier.keys() & later.keys():
        result[name] = [first.copy() for first in earlier[name]]
        for first, second in zip(result[name], later[name], strict=True):
            first[first] = second
    return result


def _slice_masks(params: Params, stacks: Stacks, kept: Kept) -> dict[Parameter, list[np.ndarray]]:
    found: dict[Parameter, list[np.ndarray]] = {}
    for group in all_groups(stacks):
        for parameter, axis, units in (*group.writers, *group.readers):
            shape = np.delete(params[parameter.name].shape, parameter.axes)
            found.setdefault(parameter, [np.ones(size, bool) for size in shape])
            found[parameter][axis] &= remaining(units, kept[group.name])
    return found


def _selections(params: Params, stacks: Stacks, kept: Kept) -> dict[str, dict[Parameter, tuple[np.ndarray, ...]]]:
    """For each narrowed parameter, the entries that remain in each of its slices, in their order."""
    by_name = defaultdict(dict)
    for parameter, own in sorted(_slice_masks(params, stacks, kept).items()):
        by_name[parameter.name][parameter] = np.ix_(*own)
    return by_name
