"""A parameter of its own for each of the layers that are stacked in one array, so that each keeps its own units."""

from collections.abc import Iterator
from typing import NamedTuple

from dkjax.models.program import Program, Step, Uses, Value


class _Pick(NamedTuple):
    """One slice of an array, as a step of a scan or `array[position]` takes it."""

    axis: int
    position: int
    steps: tuple[Step, ...]


def unstacked(program: Program) -> Program:
    """Where all of a parameter is used, and only slice by slice, its slices become further inputs."""
    uses, live = program.uses(), set(program.pruned().steps)
    inputs, replaced, dropped = list(program.inputs), {}, set()
    for value in inputs:  # grows, since a slice may be a stack itself
        picks = [pick for step in uses[value] for pick in _picks(step, uses)]
        if not value.parameter or not picks or _other_uses(value, picks, uses) & live:
            continue
        axis, positions = picks[0].axis, range(value.shape[picks[0].axis])
        if {(pick.axis, pick.position) for pick in picks} != {(axis, n) for n in positions}:
            continue
        shape = value.shape[:axis] + value.shape[axis + 1 :]
        slices = [Value(shape, value.dtype, parameter=value.parameter.at(axis, n)) for n in positions]
        for pick in picks:
            result = pick.steps[-1].outputs[0]
            replaced[result] = slices[pick.position]
            uses[slices[pick.position]] += uses[result]
            dropped.add(pick.steps[-1])
        inputs += slices
    steps = [step for step in program.steps if step not in dropped]
    for step in steps:
        step.inputs = [replaced.get(value, value) for value in step.inputs]
    return Program(inputs, steps, [replaced.get(value, value) for value in program.outputs])


def _other_uses(value: Value, picks: list[_Pick], uses: Uses) -> set[Step]:
    on_the_way = {value, *(step.outputs[0] for pick in picks for step in pick.steps[:-1])}
    return {step for each in on_the_way for step in uses[each]} - {step for pick in picks for step in pick.steps}


def _picks(step: Step, uses: Uses) -> Iterator[_Pick]:
    if step.name == "index":
        yield _Pick(0, step.settings["index"], (step,))
    elif step.name == "transpose":  # a scan along a later axis first brings that axis to the front
        axis, *others = step.settings["permutation"]
        if others == sorted(others):
            for second in uses[step.outputs[0]]:
                if second.name == "index":
                    yield _Pick(axis, second.settings["index"], (step, second))
    elif step.name == "slice":
        for second in uses[step.outputs[0]]:
            if second.name == "squeeze":
                axis, whole = second.settings["dimensions"][0], step.inputs[0].shape
                if second.outputs[0].shape == whole[:axis] + whole[axis + 1 :]:
                    yield _Pick(axis, step.settings["start_indices"][axis], (step, second))
