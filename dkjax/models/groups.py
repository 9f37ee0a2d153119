"""The one way to find what can shrink in a model: groups of units that can be removed one by one."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from dkjax.models.following import POSITIONS, READS_INPUT, Flow, Graph, flows
from dkjax.models.layers import Layer, without_steps
from dkjax.models.links import Axis, Indices
from dkjax.models.program import PRODUCTS, Parameter, Program

Kind = Literal["unit", "channel", "head"]


class Ownership(NamedTuple):
    """An axis of a parameter, and the unit that each index along it belongs to, or -1."""

    parameter: Parameter
    axis: int
    units: Indices


class UnitGroup(NamedTuple):
    """Units that some layers read. Removing one is the same as setting its part of the `readers` to zero."""

    name: str
    kind: Kind
    width: int
    writers: tuple[Ownership, ...]
    readers: tuple[Ownership, ...]
    layers: dict[str, Indices]
    """For each layer that reads the units, the unit that each of its features belongs to, or -1."""
    axes: dict[Axis, Indices]
    """Every axis of the program along which the units lie."""

    @property
    def unit_size(self) -> int:
        """The features in one head, or else 1."""
        return int(np.sum(self.layers[next(iter(self.layers))] == 0)) if self.kind == "head" else 1

    @property
    def has_constants(self) -> bool:
        """Whether a constant has an entry for each unit, as the slopes of ALiBi do."""
        values = [axis.value for axis in self.axes]
        return any(value.constant is not None or (value.step and value.step.name == "iota") for value in values)


Stacks = dict[str, tuple[UnitGroup, ...]]
"""Groups that have to keep one width: a group on its own, or one for each step of a scan."""


def find_groups(program: Program, layers: dict[str, Layer]) -> tuple[Stacks, dict[str, str]]:
    """What can shrink, and the reason for each layer whose input cannot."""
    graph, groups, reasons = Graph(program, layers), [], {}
    owned: dict[Axis, np.ndarray] = {}
    for layer in layers.values():
        starts = [Axis(layer.input, number) for number in layer.layout.input_axes]
        if not graph.uses[layer.step.outputs[0]] and layer.step.outputs[0] not in graph.outputs:
            reasons[layer.name] = "it does not reach the output on which the error is measured"
        elif layer.obstacle:
            reasons[layer.name] = layer.obstacle
        elif not any(start in owned and owned[start].all() for start in starts):
            found, reasons[layer.name] = _groups_read_by(layer, starts, graph, owned)
            groups += found
            for group in found:
                owned |= {axis: owned.get(axis, False) | (units >= 0) for axis, units in group.axes.items()}
    stacks, unequal = _stacked(groups, program)
    shrinking = {axis.value for stack in stacks.values() for group in stack for axis in group.axes}
    reasons |= {name: reason for group, reason in unequal for name in group.layers}
    return stacks, {name: reason for name, reason in reasons.items() if layers[name].input not in shrinking}


def _groups_read_by(
    layer: Layer, starts: list[Axis], graph: Graph, owned: dict[Axis, np.ndarray]
) -> tuple[list[UnitGroup], str]:
    reasons = []
    for start in starts:
        for flow in flows(graph, start, ~owned.get(start, np.zeros(start.size, bool))):
            groups = [_group(axes, flow, graph) for axes in _alike(flow)]
            groups = [group for group in groups if group.writers and group.readers and not _overlaps(group, owned)]
            if groups:
                return groups, ""
            reasons.append(flow.reason or "no parameter makes its inputs one by one")
    # A wrong reading of a reshape ends at the input or at an image's rows, which says little.
    telling = [reason for reason in reasons if reason not in (READS_INPUT, POSITIONS)]
    return [], [*telling, *reasons[::-1], "it sums over no inputs"][0]


def _alike(flow: Flow) -> Iterator[dict[Axis, Indices]]:
    """Sets of free units that lie on the same axes equally often. A concatenation has one for each part."""
    size, free = len(flow.unit_of), np.unique(flow.unit_of[flow.free])
    if len(free) < 2:
        return
    units = {axis: np.append(flow.unit_of, size)[labels] for axis, labels in flow.labels.items()}
    counts = np.array([np.bincount(found, minlength=size + 1)[free] for found in units.values()])
    alike = defaultdict(list)
    for unit, column in zip(free, counts.T, strict=True):
        alike[column.tobytes()].append(unit)
    for members in alike.values():
        if len(members) > 1:
            number = np.full(size + 1, -1)
            number[members] = range(len(members))
            yield {axis: number[found] for axis, found in units.items() if number[found].max() >= 0}


def _group(axes: dict[Axis, Indices], flow: Flow, graph: Graph) -> UnitGroup:
    writers, readers, layers = [], [], {}
    for axis, units in axes.items():
        if axis.value.parameter:
            (readers if axis in flow.reading else writers).append(
                Ownership(axis.value.parameter, axis.number, units)
            )
    for layer in graph.layers.values():
        for place, number in enumerate(layer.feature_axes):
            if (axis := Axis(layer.weight, number)) in axes and axis in flow.reading:
                shape = [layer.weight.shape[other] for other in layer.feature_axes]
                layers[layer.name] = axes[axis][np.indices(shape)[place]].ravel()
    kind, width = _kind(axes, layers, graph), int(next(iter(axes.values())).max()) + 1
    return UnitGroup(next(iter(layers), ""), kind, width, tuple(writers), tuple(readers), layers, axes)


def _kind(axes: dict[Axis, Indices], layers: dict[str, Indices], graph: Graph) -> Kind:
    """A head owns several features, and passes through a product of two activations."""
    readers = [step for axis in axes for step in graph.uses[axis.value] if step.name in PRODUCTS]
    owns_several = any(np.sum(units == 0) > 1 for units in layers.values())
    if owns_several and any(all(value.from_data for value in step.inputs) for step in readers):
        return "head"
    steps = [*readers, *(axis.value.step for axis in axes if axis.value.step)]
    return "channel" if any(step.name == "conv_general_dilated" for step in steps) else "unit"


def _overlaps(group: UnitGroup, owned: dict[Axis, np.ndarray]) -> bool:
    return any(np.any(owned[axis] & (units >= 0)) for axis, units in group.axes.items() if axis in owned)


def _stacked(groups: list[UnitGroup], program: Program) -> tuple[Stacks, list[tuple[UnitGroup, str]]]:
    """Join the groups that own the same part of a stacked parameter. All its steps shrink, or none does."""
    slices = defaultdict(set)
    for value in program.inputs:
        if value.parameter:
            slices[value.parameter.name, len(value.parameter.index)].add(value.parameter.index)
    stack_of, covered, first_owner = list(range(len(groups))), defaultdict(set), {}
    for number, group in enumerate(groups):
        for part, index in _stacked_parts(group):
            covered[part].add(index)
            low, high = sorted((stack_of[number], stack_of[first_owner.setdefault(part, number)]))
            stack_of = [low if stack == high else stack for stack in stack_of]
    stacks, unequal = {}, []
    for leader in dict.fromkeys(stack_of):
        members = [group for group, stack in zip(groups, stack_of, strict=True) if stack == leader]
        parts = [(part, index) for group in members for part, index in _stacked_parts(group)]
        if any(covered[part] != slices[part[0], len(index)] for part, index in parts):
            unequal += [(group, "stacked layers keep one width, and one cannot shrink") for group in members]
        elif len(members) > 1 and members[0].has_constants:
            unequal += [(group, "stacked layers share a constant for each unit") for group in members]
        else:
            name = base = without_steps(members[0].name)
            while name in stacks:  # one layer reads a concatenation of several groups
                name = f"{base}:{1 + sum(other.partition(':')[0] == base for other in stacks)}"
            labels = [name] if len(members) == 1 else [f"{name}[{step}]" for step in range(len(members))]
            stacks[name] = tuple(group._replace(name=label) for group, label in zip(members, labels, strict=True))
    return stacks, unequal


def _stacked_parts(group: UnitGroup) -> Iterator[tuple[tuple[str, int, bytes], tuple[int, ...]]]:
    for parameter, axis, units in (*group.writers, *group.readers):
        if parameter.index:
            yield (parameter.name, axis, units.tobytes()), parameter.index
