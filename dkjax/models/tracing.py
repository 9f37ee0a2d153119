"""Reading a model's layers from its jaxpr, so that the model needs no edits and no hooks.

A layer is a matrix product or a convolution between the data and a parameter.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array

from dkjax.models.protocol import Params, Trace, by_example

PRODUCTS = ("dot_general", "conv_general_dilated")
CALLS = ("jit", "pjit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
VIEWS = ("convert_element_type", "transpose", "reshape", "sharding_constraint", "copy")


@dataclass(eq=False)
class Value:
    """An array in the traced program."""

    shape: tuple[int, ...]
    step: "Step | None" = None
    param: str | None = None
    """The parameter that this is, or is a view of."""
    from_data: bool = False
    known: Any = None
    """A constant's value."""


@dataclass(eq=False)
class Step:
    equation: Any
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


class Program(NamedTuple):
    """A jaxpr with its calls inlined."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]
    layers: dict[str, Step]


def trace(apply: Callable[..., Any], params: Params, batch: Any, *, inline_all: bool) -> Program:
    """Unless `inline_all`, a call that holds no layer stays whole, and so keeps any custom derivative."""
    closed = jax.make_jaxpr(apply)(params, batch)
    inputs = [Value(params[name].shape, param=name) for name in sorted(params)]
    inputs += [Value(leaf.shape, from_data=True) for leaf in jax.tree.leaves(batch)]
    steps: list[Step] = []

    def inline(closed: Any, arguments: list[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [Value(jnp.shape(value), known=value) for value in getattr(closed, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], constants + arguments, strict=True))

        def read(atom: Any) -> Value:
            return Value(jnp.shape(atom.val), known=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            step = Step(equation, [read(atom) for atom in equation.invars], [])
            if step.name in CALLS and (inline_all or has_product(equation)):
                step.outputs = inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], step.inputs)
            else:
                param = step.inputs[0].param if step.name in VIEWS else None
                from_data = any(value.from_data for value in step.inputs)
                step.outputs = [
                    Value(getattr(var.aval, "shape", ()), step, param, from_data) for var in equation.outvars
                ]
                steps.append(step)
            values.update(zip(equation.outvars, step.outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    outputs = inline(closed, inputs)
    return Program(inputs, steps, outputs, _name_layers(steps))


def has_product(equation: Any) -> bool:
    inner = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return equation.primitive.name in PRODUCTS or any(map(has_product, inner))


def layer_name(param: str) -> str:
    return param.removeprefix("params.").removesuffix(".kernel")


def _name_layers(steps: list[Step]) -> dict[str, Step]:
    layers: dict[str, Step] = {}
    for step in steps:
        if step.name in PRODUCTS and step.inputs[0].from_data and (param := step.inputs[1].param):
            calls = sum(other.inputs[1].param == param for other in layers.values())
            layers[layer_name(param) + (f"#{calls + 1}" if calls else "")] = step
    return layers


@dataclass(frozen=True)
class TracedRunner:
    """Runs `apply(params, batch)` one equation at a time, tapping the layers on the way."""

    apply: Callable[..., Any]
    biases: tuple[tuple[str, str], ...] = ()
    """The bias that follows a layer's product, by layer."""

    def __call__(self, params: Params, batch: Any, nudges: Mapping[str, Array]) -> Trace:
        with jax.default_matmul_precision("highest"):  # TF32's rounding would show in small eigenvalues and errors
            program, biases = trace(self.apply, params, batch, inline_all=False), dict(self.biases)
        arrays = dict(zip(program.inputs, jax.tree.leaves((params, batch)), strict=True))
        names = {step: name for name, step in program.layers.items()}
        examples, taps = len(jax.tree.leaves(batch)[0]), ({}, {}, {})

        for step in program.steps:
            primitive, operands = (
                step.equation.primitive,
                [arrays.get(value, value.known) for value in step.inputs],
            )
            results = primitive.bind(*operands, **primitive.get_bind_params(step.equation.params))
            if name := names.get(step):
                if name in nudges:
                    results = results + nudges[name].reshape(results.shape)
                bias = jnp.broadcast_to(params[biases[name]], results.shape) if name in biases else 0
                for tap, array in zip(taps, (*_read(step, operands[0]), results + bias), strict=True):
                    tap[name] = by_example(array, examples)
            arrays.update(zip(step.outputs, results if primitive.multiple_results else [results], strict=True))
        first = program.outputs[0]
        skips = {name: _skip(program, layer) for name, layer in program.layers.items()}
        streams = {name: by_example(arrays[skip], examples) for name, skip in skips.items() if skip}
        return Trace(arrays.get(first, first.known), *taps, streams)


def _skip(program: Program, layer: Step) -> Value | None:
    """The activations that are added to a layer's product, after any bias."""
    value = layer.outputs[0]
    while (
        len(readers := [step for step in program.steps if value in step.inputs]) == 1 and readers[0].name == "add"
    ):
        other = readers[0].inputs[readers[0].inputs[0] is value]
        if other.from_data:
            return other if other.shape == layer.outputs[0].shape else None
        value = readers[0].outputs[0]
    return None


def _read(step: Step, x: Array) -> tuple[Array, Array]:
    """A layer's input with its units last, and the features that its flattened weight multiplies."""
    settings = step.equation.params
    if step.name == "dot_general":
        (contracted, _), _ = settings["dimension_numbers"]
        rows = jnp.moveaxis(x, contracted, range(x.ndim - len(contracted), x.ndim))
        rows = rows.reshape(*rows.shape[: x.ndim - len(contracted)], -1)
        return rows, rows
    numbers = settings["dimension_numbers"]
    window = [step.inputs[1].shape[axis] for axis in numbers.rhs_spec[2:]]
    geometry = {key: settings[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    patches = jax.lax.conv_general_dilated_patches(
        x, window, dimension_numbers=numbers, precision=jax.lax.Precision.HIGHEST, **geometry
    )
    rows, patches = jnp.moveaxis(x, numbers.lhs_spec[1], -1), jnp.moveaxis(patches, numbers.out_spec[1], -1)
    # Patches come channel by channel; a kernel goes tap by tap.
    return rows, patches.reshape(*patches.shape[:-1], rows.shape[-1], -1).mT.reshape(patches.shape)
