"""A Flax Linen module and its variables as a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from dkjax.models.protocol import Model, Params
from dkjax.models.traced import Call, from_function


class NarrowLinen(NamedTuple):
    """A Linen module with narrower variables than its fields declare."""

    module: nn.Module
    variables: Any

    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        """Like the module's own `apply`, with each layer as wide as its kernel."""
        with nn.intercept_methods(_follow_kernels):
            return self.module.apply(variables, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(self.variables, *args, **kwargs)


def _standing_alone(layer: nn.Module, **changes: Any) -> Callable[..., Any]:
    return partial(layer.clone(parent=None, name=None, **changes).apply, layer.variables)


def _follow_kernels(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if isinstance(layer, nn.Dense | nn.Conv) and context.method_name == "__call__":
        width = nn.unbox(layer.get_variable("params", "kernel")).shape[-1]
        if width != layer.features:
            method = _standing_alone(layer, features=width)
    return method(*args, **kwargs)


def _infer(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Switch dropout off and read running averages, whatever mode the model asks for."""
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    layer = context.module
    if isinstance(layer, nn.Dropout):
        return args[0] if args else kwargs["inputs"]
    if isinstance(layer, nn.BatchNorm) and not layer.use_running_average:
        return _standing_alone(layer, use_running_average=True)(args[0] if args else kwargs["x"])
    if isinstance(layer, nn.MultiHeadDotProductAttention) and layer.dropout_rate:
        method = _standing_alone(layer, dropout_rate=0.0)
    return method(*args, **kwargs)


def flattened(variables: Mapping[str, Any]) -> Params:
    """Each array by its path. What `init` sowed is output and not state, and is left out."""
    leaves = flatten_dict(nn.unbox(variables)).items()
    return {
        ".".join(part.replace(".", "/") for part in path): leaf for path, leaf in leaves if hasattr(leaf, "shape")
    }


def _nested(params: Params) -> Any:
    return unflatten_dict(
        {tuple(part.replace("/", ".") for part in name.split(".")): a for name, a in params.items()}
    )


def rebuilt(module: nn.Module, params: Params) -> NarrowLinen:
    return NarrowLinen(module, _nested(jax.device_put(params)))


@dataclass(frozen=True, eq=False)
class _Apply:
    module: nn.Module
    call: Call

    def __call__(self, params: Params, batch: Any) -> Any:
        with nn.intercept_methods(_infer):
            return self.call(NarrowLinen(self.module, _nested(params)), batch)


def from_linen(module: nn.Module, variables: Mapping[str, Any], batch: Any, call: Call) -> Model:
    if "params" not in variables:
        raise ValueError("variables must be what the module's init returns, such as {'params': params}")
    params = flattened(variables)
    trained = frozenset(name for name in params if name.startswith("params."))
    return from_function(_Apply(module, call), params, batch, partial(rebuilt, module), trained)
