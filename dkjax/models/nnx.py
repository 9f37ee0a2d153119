"""A Flax NNX module as a model. Only copies of the user's module are ever touched."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from dkjax.models.protocol import Model, Params, is_key
from dkjax.models.traced import Call, from_function


def flattened(module: nnx.Module, *kinds: Any) -> Params:
    """Each array by its path, in the order of the state's leaves."""
    leaves = jax.tree.leaves_with_path(nnx.state(module, *kinds))
    names = (jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value") for path, _ in leaves)
    return {
        name: leaf if hasattr(leaf, "shape") else jnp.asarray(leaf)
        for name, (_, leaf) in zip(names, leaves, strict=True)
    }


class _RunningAverages(nnx.BatchNorm):
    def __call__(self, x: Any, use_running_average: Any = None, **options: Any) -> Any:
        return super().__call__(x, True, **options)


def _for_inference(module: nnx.Module) -> nnx.Module:
    """A copy that infers even if its code passes `train=True` down to its layers."""
    copy = nnx.clone(module)
    copy.eval()
    for _, layer in nnx.iter_graph(copy):
        if isinstance(layer, nnx.Dropout):
            layer.rate = 0.0
        elif isinstance(layer, nnx.MultiHeadAttention):
            layer.dropout_rate = 0.0
        elif type(layer) is nnx.BatchNorm:
            layer.__class__ = _RunningAverages
    return copy


@dataclass(frozen=True)
class _Apply:
    graph: Any
    structure: Any
    names: tuple[str, ...]
    call: Call

    def __call__(self, params: Params, batch: Any) -> Any:
        state = self.structure.unflatten([params[name] for name in self.names])
        return self.call(nnx.merge(self.graph, state, copy=True), batch)


def from_nnx(module: nnx.Module, batch: Any, call: Call) -> Model:
    inference = _for_inference(module)
    graph, state = nnx.split(inference)
    params = flattened(inference)
    trained = frozenset(flattened(module, nnx.Param))
    apply = _Apply(graph, jax.tree.structure(state), tuple(params), call)
    return from_function(apply, params, batch, partial(rebuilt, module), trained)


def rebuilt(original: nnx.Module, params: Params) -> nnx.Module:
    """A module of the same class, in the same mode, with these arrays and the widths that they have."""
    graph, state = nnx.split(original)
    arrays = flattened(original)
    if different := set(arrays) ^ set(params):
        raise ValueError(f"like= is another kind of model: only one of the two has {min(different)}")
    leaves = [
        jax.random.wrap_key_data(params[name], impl=jax.random.key_impl(old))
        if is_key(old) and not is_key(params[name])
        else jax.device_put(params[name])
        for name, old in arrays.items()
    ]
    module = nnx.merge(graph, jax.tree.structure(state).unflatten(leaves), copy=True)
    for _, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.Linear | nnx.Conv):
            groups = getattr(layer, "feature_group_count", 1)
            layer.in_features, layer.out_features = layer.kernel.shape[-2] * groups, layer.kernel.shape[-1]
        if isinstance(layer, nnx.Conv):
            layer.kernel_shape = layer.kernel.shape
        if isinstance(layer, nnx.BatchNorm):
            layer.num_features = layer.mean.shape[-1]
    return module
