"""Reading a function's jaxpr into a `Program`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array, PyTree

from dkjax.models.program import PRODUCTS, Operands, Parameter, Program, ScanOperands, Settings, Step, Value
from dkjax.models.stacking import unstacked

Shapes = dict[str, jax.ShapeDtypeStruct]
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_PLAIN_CALLS = ("jit", "pjit", "closed_call")
_CALLS = (*_PLAIN_CALLS, *CUSTOM_DERIVATIVES, "remat2", "checkpoint")
_COPIES = ("sharding_constraint", "reshard", "mesh_cast", "device_put", "copy", "name", "convert_element_type")
_HALF_PRECISION = (jnp.bfloat16, jnp.float16)


def shape_of(array: Array | np.ndarray, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    """An array's type, or that type at another shape. Explicit sharding is a part of the type."""
    kind = jax.typeof(array)
    sharding = kind.sharding if any(kind.sharding.spec) else None
    return jax.ShapeDtypeStruct(kind.shape if shape is None else shape, kind.dtype, sharding=sharding)


def trace(
    function: Callable[[Any, PyTree], PyTree], params: Shapes, batch: PyTree, *, plain: bool, unroll: bool = False
) -> tuple[Program, PyTree]:
    """The program of `function(params, batch)`, and its output's shapes. Inputs are the parameters, then the batch.

    Args:
        plain: compute on one device and in full float32, whatever the function asks for. Half precision would
            hide small eigenvalues, and overflow in gradients.
        unroll: write out every scan over stacked layers, so that each layer is a step with weights of its own.
    """
    closed, output = jax.make_jaxpr(function, return_shape=True)(params, batch)
    reader = _Reader(plain, unroll)
    inputs = [reader.value(params[name], parameter=Parameter(name)) for name in sorted(params)]
    inputs += [reader.value(array, from_data=True) for array in jax.tree.leaves(batch)]
    outputs = reader.inline(closed, inputs)
    program = Program(inputs, reader.steps, outputs)
    return unstacked(program) if unroll else program, output


class _Reader:
    """Collects the steps of one jaxpr."""

    def __init__(self, plain: bool, unroll: bool) -> None:
        self.plain, self.unroll = plain, unroll
        self.steps: list[Step] = []

    def value(self, kind: Any, **origin: Any) -> Value:
        return Value(tuple(kind.shape), self._dtype(kind.dtype), **origin)

    def inline(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [self._constant(array) for array in getattr(closed, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, inner = equation.primitive.name, _inner_jaxprs(equation)
        kinds = _types(equation.outvars)
        if name in _CALLS and (name in _PLAIN_CALLS or self._must_open(equation)):
            return self.inline(inner[0], inputs)
        if name == "scan" and self.unroll and has_product(name, equation.params):
            where = ScanOperands.of(inputs, kinds, self._body(inner[0]))
            if any(len(value.shape) > 2 and not value.from_data for value in inputs[where.stacked]):
                return self._unrolled(equation, inputs, where)
        same_types = [value.dtype for value in inputs] == [self._dtype(kind.dtype) for kind in kinds]
        if self.plain and same_types and name in _COPIES:
            return inputs
        step = Step(name, self._binder(equation), self._settings(equation), inputs)
        step.bodies = tuple(map(self._body, inner))
        return self._add(step, kinds)

    def _add(self, step: Step, kinds: Sequence[Any]) -> list[Value]:
        from_data = any(value.from_data for value in step.inputs)
        step.outputs = [self.value(kind, step=step, from_data=from_data) for kind in kinds]
        self.steps.append(step)
        return step.outputs

    def _body(self, closed: Any) -> Program:
        reader = _Reader(self.plain, unroll=False)
        inputs = [reader.value(var.aval) for var in getattr(closed, "jaxpr", closed).invars]
        outputs = reader.inline(closed, inputs)
        return Program(inputs, reader.steps, outputs).pruned()

    def _unrolled(self, equation: JaxprEqn, inputs: list[Value], where: ScanOperands) -> list[Value]:
        carry, results = inputs[where.carry], {}
        indices = range(equation.params["length"])
        for index in reversed(indices) if equation.params["reverse"] else indices:
            slices = [self._slice(value, index) for value in inputs[where.stacked]]
            outputs = self.inline(equation.params["jaxpr"], [*inputs[where.constants], *carry, *slices])
            carry, results[index] = outputs[: where.carried], outputs[where.carried :]
        for place, var in enumerate(equation.outvars[where.carried :]):
            parts = [results[index][place] for index in indices]
            carry += self._add(Step("stack", lambda arrays, _: [jnp.stack(arrays)], {"axis": 0}, parts), [var.aval])
        return carry

    def _slice(self, value: Value, index: int) -> Value:
        step = Step("index", lambda arrays, settings: [arrays[0][settings["index"]]], {"index": index}, [value])
        return self._add(step, [jax.ShapeDtypeStruct(value.shape[1:], value.dtype)])[0]

    def _must_open(self, equation: JaxprEqn) -> bool:
        """Other calls stay whole, and so keep their custom derivative or their rematerialisation."""
        kinds = _types([*equation.invars, *equation.outvars])
        changes_type = any(kind.dtype in _HALF_PRECISION or not kind.sharding.mesh.empty for kind in kinds)
        hides_layer = has_product(equation.primitive.name, equation.params)
        return (self.plain and changes_type) or (self.unroll and hides_layer)

    def _dtype(self, dtype: Any) -> Any:
        return np.dtype(np.float32) if self.plain and dtype in _HALF_PRECISION else dtype

    def _constant(self, array: Any, kind: Any = None) -> Value:
        kind = kind or jax.typeof(array)
        dtype = self._dtype(kind.dtype)
        return self.value(kind, constant=array if dtype == kind.dtype else np.asarray(array, dtype))

    def _settings(self, equation: JaxprEqn) -> Settings:
        settings = dict(equation.params)
        if self.plain:
            for key in settings.keys() & {"dtype", "new_dtype", "preferred_element_type"}:
                settings[key] = settings[key] if settings[key] is None else self._dtype(settings[key])
            settings |= dict.fromkeys(settings.keys() & {"sharding", "out_sharding"})
            if equation.primitive.name in PRODUCTS:
                settings["precision"] = (jax.lax.Precision.HIGHEST,) * 2
        return settings

    def _binder(self, equation: JaxprEqn) -> Callable[[Operands, Settings], Operands]:
        primitive, kinds = equation.primitive, _types(equation.invars)

        def bind(arrays: Operands, settings: Settings) -> Operands:
            results = primitive.bind(*arrays, **primitive.get_bind_params(settings))
            return results if primitive.multiple_results else [results]

        def bind_at_own_precision(arrays: Operands, settings: Settings) -> Operands:
            arrays = [jnp.asarray(array, kind.dtype) for array, kind in zip(arrays, kinds, strict=True)]
            return [result.astype(self._dtype(result.dtype)) for result in bind(arrays, settings)]

        # A jaxpr that is not opened, such as a `while` loop's, has its types written into it.
        return bind_at_own_precision if self.plain and any(jaxprs_in_params(equation.params)) else bind


def _types(variables: Sequence[Any]) -> list[ShapedArray]:
    return [variable.aval for variable in variables]


def _inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    name, settings = equation.primitive.name, equation.params
    if name == "cond":
        return list(settings["branches"])
    return [settings.get("jaxpr") or settings["call_jaxpr"]] if name in (*_CALLS, "scan") else []


def has_product(name: str, settings: Settings) -> bool:
    """Whether a primitive is a product, or has one at any depth inside it."""
    inner = (equation for jaxpr in jaxprs_in_params(settings) for equation in jaxpr.eqns)
    return name in PRODUCTS or any(has_product(equation.primitive.name, equation.params) for equation in inner)
