"""A Flax Linen module: a function of its variables, which has to be talked into inference mode."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from dkjax.models.adapters.common import Adapted, Apply, Call, call_with_batch
from dkjax.models.adapters.function import Function, from_function
from dkjax.models.program import Params


def from_linen(model: Function, call: Call | None) -> Adapted:
    if not isinstance(model.variables, Mapping) or "params" not in model.variables:
        raise ValueError("variables must be what the module's init returns, such as {'params': params}")
    state = {path: leaf for path, leaf in flatten_dict(model.variables).items() if not _is_recorded(path, leaf)}
    adapted = from_function(replace(model, variables=unflatten_dict(state)), call or call_with_batch)
    trained = frozenset(name for name in adapted.params if name.startswith("params."))
    return adapted._replace(apply=_Inferring(adapted.apply), trained=trained)


def _is_recorded(path: tuple[str, ...], leaf: object) -> bool:
    """What a run has sown or cached holds data, and is no part of the model."""
    collection, is_sown = path[0], isinstance(leaf, tuple)
    return collection in ("intermediates", "cache", "perturbations") or (is_sown and collection != "params")


@dataclass(frozen=True)
class _Inferring:
    apply: Apply

    def __call__(self, params: Params, batch: PyTree) -> PyTree:
        with nn.intercept_methods(_infer):
            return self.apply(params, batch)


def _infer(method: Callable[..., Any], args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> object:
    """Switch dropout off and read running averages, whatever mode the model asks for."""
    layer = context.module

    def changed(**fields: Any) -> Callable[..., Any]:
        return partial(layer.clone(parent=None, name=None, **fields).apply, layer.variables)

    if context.method_name != "__call__":
        return method(*args, **kwargs)
    if isinstance(layer, nn.Dropout):
        return args[0] if args else kwargs["inputs"]
    if isinstance(layer, nn.BatchNorm) and not layer.use_running_average:
        return changed(use_running_average=True)(args[0] if args else kwargs["x"])
    if isinstance(layer, nn.MultiHeadDotProductAttention) and layer.dropout_rate:
        method = changed(dropout_rate=0.0)
    return method(*args, **kwargs)
