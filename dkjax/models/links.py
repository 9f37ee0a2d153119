"""Which axes of a step's inputs and outputs run over the same things, so that those can be removed together.

An axis that no link mentions is one that the step mixes up, as a sum does.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dkjax.models.program import Program, ScanOperands, Step, Value

Indices = Int[np.ndarray, " _"]
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp complex
    conj digamma imag real igamma igammac bessel_i0e bessel_i1e
    convert_element_type copy cos cosh device_put div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p logistic lt max mesh_cast min mul name ne neg nextafter not or pow
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
REDUCTIONS = (
    "reduce_sum",
    "reduce_max",
    "reduce_min",
    "reduce_prod",
    "reduce_and",
    "reduce_or",
    "argmax",
    "argmin",
)
_ACROSS_DEVICES = ("psum", "pmax", "pmin", "psum_invariant", "pvary")
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


class Axis(NamedTuple):
    value: Value
    number: int

    @property
    def size(self) -> int:
        return self.value.shape[self.number]


class End(NamedTuple):
    """One of the axes that a link joins."""

    axis: Axis
    item_at: Callable[[Indices], Indices] = lambda positions: positions

    def items(self, count: int) -> Indices:
        """Which of the link's `count` items each position holds, or -1."""
        items = self.item_at(np.arange(self.axis.size))
        return np.where((items >= 0) & (items < count), items, -1)


class Link(NamedTuple):
    """Axes along which the same `size` items lie."""

    step: Step
    size: int
    ends: list[End]
    contracts: bool = False
    """Whether the step is a product that sums over these items."""


def links_by_axis(program: Program) -> dict[Axis, list[tuple[Link, End]]]:
    found = defaultdict(list)
    for step, _ in program.all_steps():
        for link in step_links(step):
            for end in link.ends:
                found[end.axis].append((link, end))
    return found


def step_links(step: Step) -> Iterator[Link]:
    settings, inputs, outputs = step.settings, step.inputs, step.outputs
    match step.name:
        case name if name in ELEMENTWISE or name in ("iota", "empty"):
            yield from _aligned(step, outputs + inputs)
        case name if name in _ACROSS_DEVICES:
            summed = [axis for axis in settings["axes"] if isinstance(axis, int)]  # the others are names
            for operand, result in zip(inputs, outputs, strict=True):
                yield from _paired(step, _axes(operand, but=summed), _axes(result))
        case "random_bits":
            yield from _aligned(step, outputs)
        case "optimization_barrier":
            for pair in zip(inputs, outputs, strict=True):
                yield from _aligned(step, pair)
        case "broadcast_in_dim":
            sources = {int(new): Axis(inputs[0], old) for old, new in enumerate(settings["broadcast_dimensions"])}
            for axis in _axes(outputs[0]):
                source = sources.get(axis.number)
                yield _same(step, axis, *([source] if source and source.size == axis.size else []))
        case "transpose":
            yield from _paired(step, [_axes(inputs[0])[old] for old in settings["permutation"]], _axes(outputs[0]))
        case name if name in REDUCTIONS:
            yield from _paired(step, _axes(inputs[0], but=settings["axes"]), _axes(outputs[0]))
        case "squeeze":
            yield from _paired(step, _axes(inputs[0], but=settings["dimensions"]), _axes(outputs[0]))
        case "index" | "unstack":
            yield from _paired(step, _axes(inputs[0], but=[settings.get("axis", 0)]), *map(_axes, outputs))
        case "stack":
            yield from _paired(step, _axes(outputs[0], but=[settings["axis"]]), *map(_axes, inputs))
        case name if name in (*_CUMULATIVE, "sort"):
            yield from _aligned(step, outputs + inputs, but=[settings["dimension" if name == "sort" else "axis"]])
        case "rev":
            yield from _aligned(step, outputs + inputs, but=settings["dimensions"])
        case "pad":
            padded = [axis for axis, padding in enumerate(settings["padding_config"]) if any(padding)]
            yield from _aligned(step, [outputs[0], inputs[0]], but=padded)
        case name if name.startswith("reduce_window_"):
            pooled = [axis for axis, size in enumerate(settings["window_dimensions"]) if size > 1]
            yield from _whole(step, [outputs[0], inputs[0]], but=pooled)
        case "dynamic_slice":
            yield from _whole(step, [outputs[0], inputs[0]])
        case "dynamic_update_slice":
            yield from _whole(step, [outputs[0], *inputs[:2]])
        case "concatenate":
            yield from _parts(step, outputs[0], inputs, settings["dimension"])
        case "split":
            yield from _parts(step, inputs[0], outputs, settings["axis"])
        case name if name in _RULES:
            yield from _RULES[name](step)
        case _ if step.bodies:
            yield from _through_bodies(step)


def _axes(value: Value, but: Sequence[int] = ()) -> list[Axis]:
    return [Axis(value, number) for number in range(len(value.shape)) if number not in but]


def _same(step: Step, *axes: Axis, contracts: bool = False) -> Link:
    return Link(step, axes[0].size, [End(axis) for axis in axes], contracts)


def _paired(step: Step, *axes: Sequence[Axis]) -> Iterator[Link]:
    return (_same(step, *together) for together in zip(*axes, strict=True))


def _aligned(step: Step, values: Sequence[Value], but: Sequence[int] = ()) -> Iterator[Link]:
    """Each axis of the first value, with that axis of the others unless they are broadcast along it."""
    for axis in _axes(values[0], but):
        sized = [value for value in values if value.shape[axis.number :][:1] == (axis.size,)]
        yield _same(step, *(Axis(value, axis.number) for value in sized))


def _whole(step: Step, values: Sequence[Value], but: Sequence[int] = ()) -> Iterator[Link]:
    """The axes that all the values have at the same size."""
    return (link for link in _aligned(step, values, but) if len(link.ends) == len(values))


def _parts(step: Step, whole: Value, parts: Sequence[Value], along: int) -> Iterator[Link]:
    yield from _aligned(step, [whole, *parts], but=[along])
    starts = np.cumsum([0, *(part.shape[along] for part in parts)])
    ends = [
        End(Axis(part, along), lambda positions, start=start: start + positions)
        for part, start in zip(parts, starts, strict=False)
    ]
    yield Link(step, whole.shape[along], [End(Axis(whole, along)), *ends])


def _slice(step: Step) -> Iterator[Link]:
    strides = step.settings["strides"] or [1] * len(step.outputs[0].shape)
    for axis, start, stride in zip(_axes(step.inputs[0]), step.settings["start_indices"], strides, strict=True):
        part = End(Axis(step.outputs[0], axis.number), lambda positions, a=start, b=stride: a + b * positions)
        yield Link(step, axis.size, [End(axis), part])


def _tile(step: Step) -> Iterator[Link]:
    for old, new in zip(_axes(step.inputs[0]), _axes(step.outputs[0]), strict=True):
        yield Link(step, old.size, [End(old), End(new, lambda positions, size=old.size: positions % size)])


def _reshape(step: Step) -> Iterator[Link]:
    """A link for each factor that an old and a new axis have in common, the slowest first.

    Splitting features into (heads, size) gives two links from the features: one by head, and one across heads.
    """

    def stride(axis: Axis) -> int:
        return math.prod(axis.value.shape[axis.number + 1 :])

    def end(axis: Axis, low: int, count: int) -> End:
        return End(axis, lambda positions: positions * stride(axis) // low % count)

    if step.settings["dimensions"] is not None:
        return
    for pair in product(_axes(step.inputs[0]), _axes(step.outputs[0])):
        bottoms, tops = [stride(axis) for axis in pair], [stride(axis) * axis.size for axis in pair]
        low, high = max(bottoms), min(tops)
        if 0 < low < high and not (low % min(bottoms) or high % low or max(tops) % high):
            yield Link(step, high // low, [end(axis, low, high // low) for axis in pair])


def _gather(step: Step) -> Iterator[Link]:
    numbers, sizes = step.settings["dimension_numbers"], step.settings["slice_sizes"]
    sliced = _axes(step.inputs[0], but=(*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for axis, offset in zip(sliced, numbers.offset_dims, strict=True):
        if sizes[axis.number] == axis.size:
            yield _same(step, axis, Axis(step.outputs[0], offset))


def _scatter(step: Step) -> Iterator[Link]:
    numbers, (operand, _, updates) = step.settings["dimension_numbers"], step.inputs
    windows = _axes(operand, but=(*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    for axis, window in zip(windows, numbers.update_window_dims, strict=True):
        if updates.shape[window] == axis.size:
            yield _same(step, axis, Axis(updates, window), Axis(step.outputs[0], axis.number))


def _dot(step: Step) -> Iterator[Link]:
    (left, right), (contracted, batched) = step.inputs, step.settings["dimension_numbers"]
    for one, other in zip(*contracted, strict=True):
        yield _same(step, Axis(left, one), Axis(right, other), contracts=True)
    sources = [[Axis(left, one), Axis(right, other)] for one, other in zip(*batched, strict=True)]
    for operand, summed, shared in zip(step.inputs, contracted, batched, strict=True):
        sources += [[axis] for axis in _axes(operand, but=(*summed, *shared))]
    for axis, source in zip(_axes(step.outputs[0]), sources, strict=True):
        yield _same(step, axis, *source)


def _convolution(step: Step) -> Iterator[Link]:
    (x, kernel), (y,), numbers = step.inputs, step.outputs, step.settings["dimension_numbers"]
    read, written = Axis(x, numbers.lhs_spec[1]), [Axis(kernel, numbers.rhs_spec[0]), Axis(y, numbers.out_spec[1])]
    if (groups := step.settings["feature_group_count"]) == 1:
        yield _same(step, read, Axis(kernel, numbers.rhs_spec[1]), contracts=True)
        yield _same(step, *written)
    else:  # a depthwise or grouped convolution passes each group of channels through on its own
        ends = [End(axis, lambda positions, n=axis.size // groups: positions // n) for axis in (read, *written)]
        yield Link(step, groups, ends)


def _through_bodies(step: Step) -> Iterator[Link]:
    """A value outside is the same as its counterpart inside, but for the axis along which a scan stacks it."""
    for body in step.bodies:
        operands = step.inputs[len(step.inputs) - len(body.inputs) :]  # a branch's first input picks the body
        pairs = [*zip(operands, body.inputs, strict=True), *zip(step.outputs, body.outputs, strict=True)]
        if step.name == "scan":
            where = ScanOperands.of(step.inputs, step.outputs, body)
            pairs += zip(body.inputs[where.carry], body.outputs, strict=False)
        for outer, inner in pairs:
            yield from _paired(step, _axes(outer)[len(outer.shape) - len(inner.shape) :], _axes(inner))


_RULES = {
    "slice": _slice,
    "tile": _tile,
    "reshape": _reshape,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
}
