"""A model's layers: the products and convolutions between the data and a parameter, each seen as a matrix."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from dkjax.models.links import Axis, step_links
from dkjax.models.program import PRODUCTS, Parameter, Params, Program, Settings, Step, Uses, Value

# What these steps do to a weight, NumPy can do without a copy. A constant factor is kept apart, as the gain.
_VIEWS: dict[str, Callable[[np.ndarray, Settings], np.ndarray]] = {
    "transpose": lambda array, settings: array.transpose(settings["permutation"]),
    "reshape": lambda array, settings: array.reshape(settings["new_sizes"]),
    "squeeze": lambda array, settings: array.squeeze(settings["dimensions"]),
    "rev": lambda array, settings: np.flip(array, settings["dimensions"]),
    "index": lambda array, settings: array[settings["index"]],
    **dict.fromkeys(("convert_element_type", "mul", "div"), lambda array, settings: array),
    "slice": lambda array, settings: array[
        *map(slice, settings["start_indices"], settings["limit_indices"], settings["strides"] or [1] * array.ndim)
    ],
}


class Layout(NamedTuple):
    """How a product's operand and result become (examples, ..., features) and (examples, ..., outputs)."""

    input_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    example_axis: int | None
    """Among the other axes, or None if none of them runs over the examples."""
    patches: tuple[tuple[str, object], ...] = ()
    """For a convolution, the settings that cut its input into patches."""

    def inputs(self, x: Array, examples: int) -> Shaped[Array, "examples ..."]:
        return self._rows(x, self.input_axes, examples)

    def outputs(self, y: Array, examples: int) -> Shaped[Array, "examples ..."]:
        return self._rows(y, self.output_axes, examples)

    def features(self, x: Array, examples: int) -> Shaped[Array, "examples ..."]:
        """What the layer's matrix multiplies: a dense layer's input, or a convolution's patches."""
        if not self.patches:
            return self.inputs(x, examples)
        settings: Settings = dict(self.patches)
        patches = jax.lax.conv_general_dilated_patches(x, precision=jax.lax.Precision.HIGHEST, **settings)
        return self.outputs(patches, examples)

    def _rows(self, array: Array, axes: tuple[int, ...], examples: int) -> Array:
        array = jnp.moveaxis(array, axes, range(-len(axes), 0))
        return by_example(array.reshape(*array.shape[: -len(axes) or None], -1), self.example_axis or 0, examples)


def by_example(array: Array, axis: int, examples: int) -> Shaped[Array, "examples ..."]:
    """Bring the examples to the front, and part them from any axis that the model has merged with them."""
    array = jnp.moveaxis(array, axis, 0)
    return array if len(array) == examples else array.reshape(examples, -1, *array.shape[1:])


def example_axis(shape: tuple[int, ...], examples: int) -> int | None:
    """Unambiguous where `examples` has a prime factor that no other size has."""
    return next((axis for axis, size in enumerate(shape) if size and size % examples == 0), None)


class Bias(NamedTuple):
    """A vector that is added to a layer's product or, like BatchNorm's mean, subtracted from it."""

    parameter: Parameter
    sign: int


class Layer(NamedTuple):
    name: str
    step: Step
    input: Value
    weight: Value
    parameter: Parameter
    layout: Layout
    feature_axes: tuple[int, ...]
    """The weight's axes that the product sums over, in the order of the features."""
    views: tuple[Step, ...]
    """The steps from the parameter to the weight."""
    bias: Bias | None
    skip: Value | None
    """The residual stream that the layer's output is added to."""
    obstacle: str | None
    """Why the layer cannot be refitted to fewer inputs."""

    @property
    def features(self) -> int:
        return int(np.prod([self.weight.shape[axis] for axis in self.feature_axes]))

    @property
    def outputs(self) -> int:
        return self.weight.size // self.features

    def matrix(self, params: Params) -> Shaped[np.ndarray, "features outputs"]:
        return self._gain() * self._weight_in(params).reshape(self.features, -1).astype(float)

    def write(self, params: Params, matrix: Shaped[np.ndarray, "features outputs"], shift: np.ndarray) -> None:
        """Set the weight, and add `shift` to the outputs, in place in host arrays."""
        weight = self._weight_in(params)
        weight[...] = matrix.reshape(weight.shape) / self._gain()
        if self.bias:
            bias = np.asarray(self.bias.parameter.of(params))
            bias[...] = bias + self.bias.sign * shift.reshape(bias.shape)

    def _gain(self) -> float:
        """The constant by which the model multiplies the parameter, such as one over the root of its width."""
        gain = 1.0
        for step in self.views:
            if factor := _factor(step):
                gain *= float(factor.computed()) ** (1 if step.name == "mul" else -1)
        return gain

    def _weight_in(self, params: Params) -> np.ndarray:
        weight = _viewed(np.asarray(self.parameter.of(params)), self.views)
        return np.moveaxis(weight, self.feature_axes, range(len(self.feature_axes)))


def layer_name(parameter: Parameter) -> str:
    """The path of the layer's weight, and its step in any scan: "blocks.up[3]"."""
    path = re.sub(r"^params\.|\.(kernel|weight|w)$", "", parameter.name)
    return path + "".join(f"[{index}]" for index in parameter.index)


def without_steps(name: str) -> str:
    return re.sub(r"(\[\d+\])+", "", name)


def find_layers(program: Program, examples: int) -> dict[str, Layer]:
    """The layers by name, in the order in which they run."""
    uses, layers, calls = program.pruned().uses(), {}, Counter()
    computed, weights = set(program.inputs), largest_parameters(program)
    for step in program.steps:
        sides = [value.from_data for value in step.inputs]
        weight_first = sides == [False, True] and step.name == "dot_general"
        if step.name in PRODUCTS and (sides == [True, False] or weight_first):
            side = sides.index(True)
            if (leaf := weights.get(step.inputs[1 - side])) and leaf.parameter:
                calls[name := layer_name(leaf.parameter)] += 1
                name += f"#{calls[name]}" if calls[name] > 1 else ""
                layer = _layer(name, step, side, leaf.parameter, uses, examples)
                layers[name] = layer if layer.skip in computed else layer._replace(skip=None)
        computed.update(step.outputs)
    return layers


def largest_parameters(program: Program) -> dict[Value, Value]:
    """For each value that is computed from parameters alone, the largest of those."""
    largest = {value: value for value in program.inputs if value.parameter}
    for step in program.steps:
        sources = [largest[value] for value in step.inputs if value in largest]
        if sources and not any(value.from_data for value in step.inputs):
            largest |= dict.fromkeys(step.outputs, max(sources, key=lambda value: value.size))
    return largest


def _layer(name: str, step: Step, side: int, parameter: Parameter, uses: Uses, examples: int) -> Layer:
    x, weight, numbers = step.inputs[side], step.inputs[1 - side], step.settings["dimension_numbers"]
    views, obstacle = _views(weight, uses)
    if step.name == "dot_general":
        contracted, batched = numbers
        input_axes, feature_axes, patches = tuple(contracted[side]), tuple(contracted[1 - side]), ()
        count = len(weight.shape) - len(feature_axes) - len(batched[0])
        first = len(batched[0]) if side == 1 else len(step.outputs[0].shape) - count
        output_axes = tuple(range(first, first + count))
        if batched[0]:
            obstacle = "its weight holds several matrices that are applied side by side, as experts are"
    else:
        input_axes, output_axes, feature_axes = numbers.lhs_spec[1:2], numbers.out_spec[1:2], numbers.rhs_spec[1:]
        geometry = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
        window = tuple(weight.shape[axis] for axis in numbers.rhs_spec[2:])
        patches = (("filter_shape", window), *((key, step.settings[key]) for key in geometry))
    row_shape = tuple(size for axis, size in enumerate(x.shape) if axis not in input_axes)
    layout = Layout(input_axes, output_axes, example_axis(row_shape, examples), patches)
    if layout.example_axis is None:
        obstacle = "its rows do not run over the examples of the batch"
    bias = _bias(Axis(step.outputs[0], output_axes[0]), uses) if len(output_axes) == 1 else None
    return Layer(name, step, x, weight, parameter, layout, feature_axes, views, bias, _skip(step, uses), obstacle)


def _views(weight: Value, uses: Uses) -> tuple[tuple[Step, ...], str | None]:
    """The steps that make a weight of a parameter, if a new weight can be written back through them."""
    views, value = (), weight
    while True:
        if len(uses[value]) > 1 and any(step.name not in ("slice", "index") for step in uses[value]):
            return (), "its weight is tied: the model uses it in more than one place"
        step = value.step
        if step is None or step.name not in _VIEWS or (len(step.inputs) > 1 and not _factor(step)):
            break
        views, value = (step, *views), next(other for other in step.inputs if other is not _factor(step))
    blank = np.empty(value.shape, bool)
    if value.step or not np.may_share_memory(_viewed(blank, views), blank):
        return (), "its weight is computed before it is used, as by a mask or by weight or spectral normalisation"
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return (), f"its weight is of type {value.dtype}, which cannot be refitted"
    return views, None


def _factor(step: Step) -> Value | None:
    """The constant number that the step multiplies or divides by, if it does."""
    candidates = {"mul": step.inputs, "div": step.inputs[1:]}.get(step.name, [])
    return next((value for value in candidates if not value.shape and value.is_constant), None)


def _viewed(array: np.ndarray, views: tuple[Step, ...]) -> np.ndarray:
    for step in views:
        array = _VIEWS[step.name](array, step.settings)
    return array


def _bias(axis: Axis, uses: Uses) -> Bias | None:
    """Follow the product's outputs through changes of layout, to a vector that nothing else uses."""
    while len(uses[axis.value]) == 1:
        (step,) = uses[axis.value]
        joined = [[end.axis for end in link.ends] for link in step_links(step) if link.size == axis.size]
        others = [other for axes in joined if axis in axes for other in axes if other != axis]
        if step.name in ("transpose", "reshape", "squeeze") and others and others[0].size == axis.size:
            axis = others[0]
            continue
        is_shift = step.name == "add" or (step.name == "sub" and step.inputs[0] is axis.value)
        if not is_shift or len(others) != 2:
            return None
        vector = others[1].value
        while vector.step and vector.step.name in ("reshape", "broadcast_in_dim") and len(uses[vector]) == 1:
            vector = vector.step.inputs[0]
        if vector.parameter and len(uses[vector]) == 1 and vector.size == axis.size:
            return Bias(vector.parameter, 1 if step.name == "add" else -1)
        return None
    return None


def _skip(product: Step, uses: Uses) -> Value | None:
    value = product.outputs[0]
    while len(uses[value]) == 1 and (step := uses[value][0]).name == "add":
        other = step.inputs[1] if step.inputs[0] is value else step.inputs[0]
        if other.from_data:
            return other if other.shape == product.outputs[0].shape else None
        value = step.outputs[0]
    return None
