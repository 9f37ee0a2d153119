"""A Flax NNX module as a model. Only copies of the user's module are ever touched."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from flax import nnx

from dkjax.models.protocol import Model, Params
from dkjax.models.traced import Call, from_function


def _variables(module: nnx.Module) -> dict[str, Any]:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def flattened(module: nnx.Module) -> Params:
    return dict(zip(_variables(module), jax.tree.leaves(nnx.state(module)), strict=True))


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
    inference = nnx.clone(module)
    inference.eval()
    graph, state = nnx.split(inference)
    params = flattened(inference)
    trained = frozenset(name for name, variable in _variables(module).items() if isinstance(variable, nnx.Param))
    apply = _Apply(graph, jax.tree.structure(state), tuple(params), call)
    return from_function(apply, params, batch, partial(rebuilt, module), trained)


def rebuilt(original: nnx.Module, params: Params) -> nnx.Module:
    """A module of the same class, in the same mode, with these arrays and the widths that they have."""
    graph, state = nnx.split(original)
    leaves = [jax.device_put(params.get(name, array)) for name, array in flattened(original).items()]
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
