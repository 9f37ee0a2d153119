"""A Flax Linen module: a function of its variables, which has to be talked into inference mode."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from dkjax.models.adapters.common import Adapted, Apply, Call, call_with_batch, take_apart
from dkjax.models.adapters.function import Function, from_function
from dkjax.models.program import Params


def from_linen(model: Function, call: Call | None) -> Adapted:
    if not isinstance(model.variables, Mapping) or "params" not in model.variables:
        raise ValueError("variables must be what the module's init returns, such as {'params': params}")
    # What `init` sowed is output, in tuples, and no part of the model.
    state = {path: leaf for path, leaf in flatten_dict(model.variables).items() if not isinstance(leaf, tuple)}
    adapted = from_function(replace(model, variables=unflatten_dict(state)), call or call_with_batch)
    trained = frozenset(name for name in adapted.params if name.startswith("params."))
    return adapted._replace(apply=_Inferring(adapted.apply), trained=trained)


@dataclass(frozen=True)
class _Inferring:
    apply: Apply

    def __call__(self, params: Params, batch: PyTree) -> PyTree:
        with nn.intercept_methods(_infer):
            return self.apply(params, batch)


def _infer(method: Callable[..., Any], args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> object:
    """Switch dropout off and read running averages, whatever mode the model asks for."""
    layer = context.module

    def changed(**fields: object) -> Callable[..., Any]:
        return partial(layer.clone(parent=None, name=None, **fields).apply, layer.variables)  # pyright: ignore

    if context.method_name != "__call__":
        return method(*args, **kwargs)
    if isinstance(layer, nn.Dropout):
        return args[0] if args else kwargs["inputs"]
    if isinstance(layer, nn.BatchNorm) and not layer.use_running_average:
        return changed(use_running_average=True)(args[0] if args else kwargs["x"])
    if isinstance(layer, nn.MultiHeadDotProductAttention) and layer.dropout_rate:
        method = changed(dropout_rate=0.0)
    return method(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class WithoutMasks:
    """A module whose narrower variables were saved in format 1, which has neither masks nor original shapes.

    The module itself knows the shapes. In that format the units always repeat along an axis in whole runs, so
    every mask that keeps the same share of each run describes the same layout.
    """

    module: nn.Module

    def apply(self, variables: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        keys = kwargs.get("rngs") if isinstance(kwargs.get("rngs"), Mapping) else {}
        options = kwargs | {"mutable": True, "rngs": {"params": jax.random.key(0), **keys}}  # pyright: ignore
        wide, _ = take_apart(jax.eval_shape(lambda: self.module.apply({}, *args, **options)[1]))
        masks = {
            name: list(map(_runs, wide[name].shape, array.shape))
            for name, array in take_apart(variables)[0].items()
            if name in wide and wide[name].shape != array.shape
        }
        return Function(self.module.apply, variables, masks).apply(variables, *args, **kwargs)


def _runs(before: int, after: int) -> np.ndarray:
    runs = math.gcd(before, after)
    return np.arange(before) % (before // runs) < after // runs
