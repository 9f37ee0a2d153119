"""Finding which units can be removed, from the computation itself.

Walk back from a layer's input through steps that treat each unit on its own, to the parameters that make
those units. The units stay on the last axis throughout, as Flax lays them out.
"""

from collections import defaultdict

from dkjax.models.protocol import READS_INPUT, Block
from dkjax.models.tracing import PRODUCTS, Program, Step, Value

ELEMENTWISE = frozenset(
    """abs add and asinh atan atanh cbrt ceil clamp convert_element_type copy cos cosh div eq erf erfc exp exp2
    expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul name ne neg not or pow round
    rsqrt select_n sharding_constraint sign sin sinh sqrt square stop_gradient sub tanh""".split()  # noqa: SIM905
)
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")


class Unshrinkable(Exception):
    """Carries the reason why a layer's input must stay whole."""


def find_blocks(program: Program) -> tuple[list[Block], dict[str, str]]:
    """The blocks that can shrink, and a reason for each other layer."""
    readers: dict[Value, list[Step | None]] = defaultdict(list)
    for step in program.steps:
        for value in step.inputs:
            readers[value].append(step)
    for value in program.outputs:
        readers[value].append(None)
    needed = set(program.outputs)
    for step in reversed(program.steps):
        if needed.intersection(step.outputs):
            needed.update(step.inputs)
    blocks, reasons = [], {}
    for name, layer in program.layers.items():
        try:
            if layer.outputs[0] not in needed:
                raise Unshrinkable("it does not reach the output on which the error is measured")
            blocks.append(_block(name, layer, readers))
        except Unshrinkable as reason:
            reasons[name] = str(reason)
    return blocks, reasons


def _block(name: str, layer: Step, readers: dict[Value, list[Step | None]]) -> Block:
    weight = _own_weight(layer, readers)
    values, steps, producers, waiting = [], {layer}, [], [layer.inputs[0]]
    while waiting:
        value = waiting.pop()
        if value in values:
            continue
        values.append(value)
        if value.step is None:
            if value.param is None:
                raise Unshrinkable(READS_INPUT if value.from_data else "a constant has its width")
            producers.append(value.param)
        elif value.step.name in PRODUCTS:
            if value.step.inputs[1].param is None:
                raise Unshrinkable("its input comes from attention, or another product of activations")
            producers.append(_own_weight(value.step, readers))
        else:
            steps.add(value.step)
            waiting += _unit_inputs(value.step)
    outsiders = [reader for value in values for reader in readers[value] if reader not in steps]
    if any(reader is not None and reader.name in REDUCTIONS for reader in outsiders):
        raise Unshrinkable("its units are normalised together, as by LayerNorm or softmax")
    if outsiders:
        raise Unshrinkable("its units are also read elsewhere, as in a residual stream")
    width = min(value.shape[-1] for value in values)
    if not producers or any(value.shape[-1] % width for value in values):
        raise Unshrinkable("its units are cut into uneven parts")
    return Block(name, width, weight, _bias(layer, readers), tuple(dict.fromkeys(producers)))


def _own_weight(layer: Step, readers: dict[Value, list[Step | None]]) -> str:
    """The parameter of a layer that has the usual (..., in, out) layout and shares it with nothing."""
    (x, weight), settings = layer.inputs, layer.equation.params
    while weight.step and weight.step.name == "convert_element_type" and len(readers[weight]) == 1:
        weight = weight.step.inputs[0]
    if weight.step or weight.param is None or len(readers[weight]) > 1:
        raise Unshrinkable("its weight, or the one before it, is tied, shared or reshaped")
    rank, numbers = len(weight.shape), settings["dimension_numbers"]
    if layer.name == "dot_general":
        plain = rank == 2 and tuple(map(tuple, numbers[0])) == ((len(x.shape) - 1,), (0,)) and not numbers[1][0]
    else:
        layout = numbers.lhs_spec[1], numbers.out_spec[1], *numbers.rhs_spec[:2]
        plain = layout == (rank - 1, rank - 1, rank - 1, rank - 2) and settings["feature_group_count"] == 1
    if not plain:
        raise Unshrinkable("it, or the layer before it, is an attention projection or a grouped convolution")
    return weight.param


def _unit_inputs(step: Step) -> list[Value]:
    """The inputs of a step that carry the units, if the step keeps the units apart."""
    settings, first = step.equation.params, step.inputs[0] if step.inputs else Value(())
    width, last = step.outputs[0].shape[-1], len(first.shape) - 1
    if step.name in ELEMENTWISE:
        return [value for value in step.inputs if value.shape[-1:] == (width,)]
    if step.name == "broadcast_in_dim":
        on_last = tuple(settings["broadcast_dimensions"][-1:]) == (len(step.outputs[0].shape) - 1,)
        return [first] if on_last and first.shape[-1] == width else []
    if step.name == "concatenate":
        raise Unshrinkable("its input is a concatenation")
    if step.name in REDUCTIONS:
        apart = last not in settings["axes"]
    elif step.name.startswith("reduce_window_"):
        apart = settings["window_dimensions"][-1] == 1 and first.shape[-1] == width
    elif step.name == "reshape":  # flattening positions into the last axis repeats the units
        apart = last >= 0 and width % first.shape[-1] == 0
    elif step.name == "slice":  # a gated block may hold both halves in one matrix
        apart = settings["start_indices"][-1] % width == 0 and (settings["strides"] or (1,))[-1] == 1
    elif step.name == "split":
        apart = settings["axis"] != last or set(settings["sizes"]) == {width}
    elif step.name == "transpose":
        apart = settings["permutation"][-1] == last
    else:
        apart = step.name in ("pad", "squeeze") and first.shape[-1:] == (width,)
    if not apart:
        kind = "attention's heads" if step.name in ("reshape", "transpose") else f"the operation {step.name}"
        raise Unshrinkable(f"its input comes through {kind}")
    return [first]


def _bias(layer: Step, readers: dict[Value, list[Step | None]]) -> str | None:
    """The vector that is added to the layer's product and used nowhere else, if there is one."""
    step, *others = readers[layer.outputs[0]] or [None]
    if others or step is None or step.name != "add":
        return None
    value = step.inputs[step.inputs[0] is layer.outputs[0]]
    shaping = ("reshape", "broadcast_in_dim", "convert_element_type")
    while value.step and value.step.name in shaping and len(readers[value]) == 1:
        value = value.step.inputs[0]
    own = value.step is None and len(readers[value]) == 1 and value.shape == layer.outputs[0].shape[-1:]
    return value.param if own else None
