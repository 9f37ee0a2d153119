"""A traced function as a graph of steps, and the one interpreter that runs it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

Params = dict[str, Array | np.ndarray]
Settings = dict[str, Any]  # an equation's parameters, which differ from one primitive to the next
Operands = Sequence[Any]  # arrays, and constants of JAX's own scalar and array types
PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclass(frozen=True, order=True)
class Parameter:
    """One of a model's arrays or, where layers are stacked in one array, its slice at `index` along `axes`."""

    name: str
    index: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()

    def of(self, params: Params) -> Array | np.ndarray:
        if not self.index:
            return params[self.name]
        positions = dict(zip(self.axes, self.index, strict=True))
        return params[self.name][tuple(positions.get(axis, slice(None)) for axis in range(max(self.axes) + 1))]

    def at(self, axis: int, position: int) -> "Parameter":
        return Parameter(self.name, (*self.index, position), (*self.axes, self.array_axis(axis)))

    @property
    def leading_axes(self) -> int:
        """How many axes the layers are stacked along, if those come first in the array, and else 0."""
        return len(self.axes) if self.axes == tuple(range(len(self.axes))) else 0

    def array_axis(self, axis: int) -> int:
        """Which axis of the whole array this axis of the slice is."""
        for stacking in sorted(self.axes):
            axis += stacking <= axis
        return axis


@dataclass(eq=False)
class Value:
    """An array in a program. It is a step's result, a parameter, a constant or a part of the batch."""

    shape: tuple[int, ...]
    dtype: Any
    step: "Step | None" = field(default=None, repr=False)
    parameter: Parameter | None = None
    constant: Any = field(default=None, repr=False)
    from_data: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether it depends on neither parameters nor data."""
        if self.step is None or self.from_data:
            return self.constant is not None
        return all(value.is_constant for value in self.step.inputs)

    def computed(self) -> Any:
        """The array that a constant value stands for."""
        if self.step is None:
            return self.constant
        return _run(self.step, [value.computed() for value in self.step.inputs])[self.step.outputs.index(self)]


@dataclass(eq=False)
class Step:
    """One primitive. A scan, a branch or a call also has the programs inside it, as its `bodies`."""

    name: str
    run: Callable[[Operands, Settings], Operands]
    settings: Settings
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    bodies: tuple["Program", ...] = ()


Uses = dict[Value, list[Step]]


class Program(NamedTuple):
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]

    def computing(self, outputs: Sequence[Value], known: Sequence[Value] = ()) -> "Program":
        """Only the steps that lead to `outputs`, given the `known` values as its first inputs."""
        given, needed, steps = set(known), dict.fromkeys(outputs), []
        for step in reversed(self.steps):
            if any(value in needed and value not in given for value in step.outputs):
                steps.append(step)
                needed |= dict.fromkeys(step.inputs)
        sources = set(self.inputs) - given
        return Program([*known, *(value for value in needed if value in sources)], steps[::-1], list(outputs))

    def pruned(self) -> "Program":
        """Without the steps whose results nothing uses."""
        return self.computing(self.outputs, self.inputs)

    def all_steps(self, repeats: int = 1) -> Iterator[tuple[Step, int]]:
        """Every step, at any depth, with the number of times that it runs."""
        for step in self.steps:
            yield step, repeats
            for body in step.bodies:
                yield from body.all_steps(repeats * step.settings.get("length", 1))

    def uses(self) -> Uses:
        found = defaultdict(list)
        for step, _ in self.all_steps():
            for value in step.inputs:
                found[value].append(step)
        return found

    def signature(self) -> Hashable:
        """Equal for programs that compute the same function, such as two blocks of one model."""
        values = [*self.inputs, *(value for step in self.steps for value in step.outputs)]
        numbers = {value: number for number, value in enumerate(values)}

        def source(value: Value) -> Hashable:
            if value in numbers:
                return numbers[value]
            is_scalar = not value.shape and not isinstance(value.constant, jax.Array)
            return str(value.dtype), float(value.constant).hex() if is_scalar else id(value.constant)

        def operation(step: Step) -> Hashable:
            settings = {
                key: setting for key, setting in step.settings.items() if not step.bodies or key == "reverse"
            }
            return step.name, *settings.items(), *(body.signature() for body in step.bodies)

        steps = tuple((operation(step), *map(source, step.inputs)) for step in self.steps)
        return steps, *map(source, self.outputs)


class ScanOperands(NamedTuple):
    """Where a scan's constants, carry and stacked arrays lie among its inputs, and its carry among its outputs."""

    constants: slice
    carry: slice
    stacked: slice
    carried: int

    @staticmethod
    def of(step_inputs: Sequence[Any], step_outputs: Sequence[Any], body: Program) -> "ScanOperands":
        """Told from the ranks, since the names of a scan's settings differ between versions of JAX."""

        def unstacked(outer: Sequence[Any], inner: Sequence[Value]) -> int:
            return sum(len(one.shape) == len(other.shape) for one, other in zip(outer, inner, strict=True))

        whole, carried = unstacked(step_inputs, body.inputs), unstacked(step_outputs, body.outputs)
        return ScanOperands(slice(whole - carried), slice(whole - carried, whole), slice(whole, None), carried)


def evaluate(
    program: Program, arguments: Operands, tap: Callable[[Step, Operands, Array], Array] | None = None
) -> Operands:
    """Run a program. `tap` sees each product with its operands and result, and may replace the result."""
    arrays: dict[Value, Any] = dict(zip(program.inputs, arguments, strict=True))
    for step in program.steps:
        operands = [arrays.get(value, value.constant) for value in step.inputs]
        results = _run(step, operands)
        if tap and step.name in PRODUCTS:
            results = [tap(step, operands, results[0])]
        arrays.update(zip(step.outputs, results, strict=True))
    return [arrays.get(value, value.constant) for value in program.outputs]


def _run(step: Step, operands: Operands) -> Operands:
    """Control flow is built afresh around its bodies, which may have been narrowed since they were traced."""
    bodies = [lambda *arrays, body=body: evaluate(body, arrays) for body in step.bodies]
    if step.name == "cond":
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    if step.name in ("remat2", "checkpoint"):
        return jax.checkpoint(bodies[0], policy=step.settings["policy"])(*operands)
    if step.name != "scan":
        return step.run(operands, step.settings)
    where = ScanOperands.of(step.inputs, step.outputs, step.bodies[0])

    def one_step(carry: Operands, slices: Operands) -> tuple[Operands, Operands]:
        results = bodies[0](*operands[where.constants], *carry, *slices)
        return results[: where.carried], results[where.carried :]

    options = {key: step.settings[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(one_step, operands[where.carry], operands[where.stacked], **options)
    return [*carry, *stacked]
