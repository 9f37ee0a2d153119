"""All that a model's jaxpr says about it. It depends on shapes alone, so it is read once for each architecture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from dkjax.models.adapters.common import Apply
from dkjax.models.costs import Term, flop_terms
from dkjax.models.groups import Stacks, find_groups
from dkjax.models.layers import Layer, by_example, example_axis, find_layers, largest_parameters, layer_name
from dkjax.models.program import PRODUCTS, Parameter, Params, Program, Step, Value, evaluate
from dkjax.models.tracing import Shapes, has_product, shape_of, trace
from dkjax.runtime.batching import count_rows

PRIME = 1009  # examples in the batch that is traced: an axis whose size it divides runs over the examples
_INDEX_STEPS = ("gather", "select_n", "broadcast_in_dim", "reshape", "clamp", "convert_element_type", "add")


@dataclass(frozen=True, eq=False)
class Structure:
    apply: Apply
    shapes: Shapes
    examples: int
    program: Program
    """In float32, with its scans unrolled, for a batch of that many examples."""
    output: PyTree
    _programs: dict = field(default_factory=dict)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return find_layers(self.program, self.examples)

    @cached_property
    def groups(self) -> tuple[Stacks, dict[str, str]]:
        """What can shrink, and the reason for each layer that cannot."""
        stacks, reasons = find_groups(self.program, self.layers)
        return stacks, reasons | self._uncaptured()

    @cached_property
    def flops(self) -> dict[Step, Term]:
        return flop_terms(self.program, self.examples)

    @cached_property
    def output_axes(self) -> list[int | None]:
        """Where each of the outputs has its examples. Those that have none, or hold integers, are not compared."""
        return [
            example_axis(leaf.shape, self.examples) if jnp.issubdtype(leaf.dtype, jnp.floating) else None
            for leaf in jax.tree.leaves(self.output)
        ]

    @property
    def activations(self) -> int:
        """About how many values a pass holds for one example."""
        results = sum(step.outputs[0].size for step in self.flops if step.outputs[0].from_data)
        features = sum(one.step.outputs[0].size // one.outputs * one.features for one in self.layers.values())
        return (features + results + self.program.outputs[0].size) // self.examples

    @property
    def positions(self) -> int:
        """The rows of output for one example."""
        outputs = zip(self.program.outputs, self.output_axes, strict=True)
        rows = [value.size // value.shape[-1] for value, axis in outputs if axis is not None]
        return max(max(rows, default=1) // self.examples, 1)

    @cached_property
    def statistics(self) -> set[str]:
        """Vectors under a square root, such as running variances, which tuning could make negative."""
        sources = largest_parameters(self.program)
        roots = [step.inputs[0] for step in self.program.steps if step.name in ("sqrt", "rsqrt")]
        vectors = [sources[value] for value in roots if value in sources and len(sources[value].shape) == 1]
        return {value.parameter.name for value in vectors if value.parameter}

    @cached_property
    def reads_tokens(self) -> bool:
        """Whether the batch is ids that only pick rows of a table, so that any id in its range is valid."""
        uses, looked_up = self.program.pruned().uses(), False
        waiting = [value for value in self.program.inputs if value.from_data]
        while waiting:
            for step in uses[value := waiting.pop()]:
                shifted = step.name == "add" and all(other.shape for other in step.inputs)
                gives_ids = step.name in _INDEX_STEPS and jnp.issubdtype(step.outputs[0].dtype, jnp.integer)
                if step.name == "gather" and step.inputs[1] is value and not step.inputs[0].from_data:
                    looked_up = True
                elif gives_ids and not shifted:
                    waiting += step.outputs
                elif step.outputs[0].dtype != bool:
                    return False
        return looked_up

    def at(self, batch: PyTree) -> tuple[Program, dict[str, Layer]]:
        """The program and its layers for batches shaped like this one."""
        shapes = jax.tree.map(shape_of, batch)
        if (key := tuple(jax.tree.leaves(shapes))) not in self._programs:
            program, _ = trace(self.apply, self.shapes, shapes, plain=True, unroll=True)
            layers = find_layers(program, count_rows(batch))
            layers = {name: layer._replace(layout=self.layers[name].layout) for name, layer in layers.items()}
            self._programs[key] = program, layers
        return self._programs[key]

    def layer_inputs(self, names: Sequence[str], params: Params, batch: PyTree) -> dict[str, Array]:
        """What each of these layers reads, as (examples, ..., features)."""
        program, layers = self.at(batch)
        program = program.computing([layers[name].input for name in names], program.inputs)
        arrays = evaluate(program, arguments(program.inputs, params, jax.tree.leaves(batch)))
        return {
            name: layers[name].layout.inputs(x, count_rows(batch)) for name, x in zip(names, arrays, strict=True)
        }

    def compared(self, output: PyTree, examples: int) -> PyTree:
        """The output with its examples first and in float32, and with None for whatever is not compared."""
        leaves, structure = jax.tree.flatten(output)
        return structure.unflatten(
            None if axis is None else by_example(leaf, axis, examples).astype(jnp.float32)
            for leaf, axis in zip(leaves, self.output_axes, strict=True)
        )

    def _uncaptured(self) -> dict[str, str]:
        """The reason for each weight that is multiplied with data somewhere other than in a layer."""
        captured, uses = {layer.parameter.name for layer in self.layers.values()}, self.program.pruned().uses()
        reasons = {}
        for value, source in largest_parameters(self.program).items():
            if source.parameter and source.parameter.name not in captured and len(source.shape) > 1:
                for reason in filter(None, map(_hidden_by, uses[value])):
                    reasons[layer_name(source.parameter)] = f"not captured: {reason}"
        for name in self.shapes.keys() - captured:
            if name.endswith(".kernel"):
                reasons.setdefault(layer_name(Parameter(name)), "not captured: inference does not apply it to data")
        return dict(sorted(reasons.items()))


def _hidden_by(step: Step) -> str | None:
    """How a step that reads a weight keeps its product from being a layer, if it does."""
    if step.name in PRODUCTS:
        return None
    if step.name in ("scan", "while", "cond") and has_product(step.name, step.settings):
        return "it runs in a branch, or in a loop or scan whose steps share its weight or pick it by an index"
    if step.name.startswith("ragged_dot") or has_product(step.name, step.settings):
        return f"it is applied inside `{step.name}`"
    if step.name == "gather" and step.outputs[0].from_data and len(step.inputs[0].shape) > 2:
        return "the data pick one of its matrices, as they pick an expert"
    return None


def arguments(inputs: Sequence[Value], params: Params, data: Sequence[Array | np.ndarray]) -> list[Array]:
    """An array for each of a program's inputs: a parameter, or else the next of `data`."""
    rest = iter(data)
    return [
        jnp.asarray(value.parameter.of(params) if value.parameter else next(rest), value.dtype) for value in inputs
    ]


def read_structure(apply: Apply, params: Params, batch: PyTree, devices: int) -> Structure:
    """`devices` divides the number of examples, in case the model shards them."""
    shapes = jax.tree.map(lambda array: shape_of(array, (PRIME * devices, *array.shape[1:])), batch)
    leaves, structure = jax.tree.flatten(shapes)
    return _read(apply, tuple((name, shape_of(array)) for name, array in params.items()), tuple(leaves), structure)


@lru_cache(maxsize=16)
def _read(apply: Apply, shapes: tuple, leaves: tuple, structure: Any) -> Structure:
    batch = structure.unflatten(leaves)
    try:
        program, output = trace(apply, dict(shapes), batch, plain=True, unroll=True)
    except Exception as error:
        if not (isinstance(error, TypeError | AttributeError) and isinstance(batch, tuple) and len(batch) > 1):
            error.add_note(
                f"dkjax traced the model on a batch of {leaves[0].shape[0]} examples. "
                "It has to work under jax.jit, for any number of examples; call= says how to call it."
            )
            raise
        raise ValueError(
            f"the model cannot take a tuple of {len(batch)} arrays ({error}). No labels are needed, so for "
            "batches of (X, y) pass X alone, or call=lambda model, batch: model(batch[0])"
        ) from error
    if any(step.name == "random_bits" for step, _ in program.pruned().all_steps()):
        raise ValueError(
            "the model draws random numbers; switch that off, as in call=lambda f, x: f(x, train=False)"
        )
    return Structure(apply, dict(shapes), leaves[0].shape[0], program, output)
