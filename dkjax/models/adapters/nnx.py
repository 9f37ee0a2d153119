"""A Flax NNX module. Only copies of the user's module are ever touched."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from dkjax.models.adapters.common import Adapted, Call, call_with_batch, training_calls
from dkjax.models.adapters.subclassing import Library, class_for, has_modes, masks_of, original_class
from dkjax.models.naming import Skeleton, take_apart
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Masks


def from_nnx(module: nnx.Module, call: Call | None) -> Adapted:
    params, skeleton = _arrays(module)

    def build(params: Params, masks: Masks) -> nnx.Module:
        built = nnx.merge(nnx.graphdef(module), skeleton.filled(params), copy=True)
        built.__class__ = class_for(module, masks, _NNX)
        if not masks:
            for _, layer in nnx.iter_graph(built):
                _restate_widths(layer)
        return built

    graph, call = nnx.graphdef(_for_inference(module)), call or call_with_batch
    return Adapted(
        _Apply(graph, skeleton, call),
        params,
        frozenset(_arrays(module, nnx.Param)[0]),
        build,
        masks_of(module),
        transient=frozenset(_arrays(module, (nnx.Intermediate, nnx.Cache))[0]),
        training=tuple(_Apply(graph, skeleton, guess) for guess in training_calls(call, _for_training)),
        has_modes=has_modes(module, _NNX),
    )


def _arrays(module: nnx.Module, *kind: nnx.filterlib.Filter) -> tuple[Params, Skeleton]:
    state = jax.tree.map(
        lambda leaf: leaf if hasattr(leaf, "shape") else jnp.asarray(leaf), nnx.state(module, *kind)
    )
    return take_apart(state, dot=".")


@dataclass(frozen=True)
class _Apply:
    graph: nnx.GraphDef
    skeleton: Skeleton
    call: Call

    def __call__(self, params: Params, batch: PyTree) -> PyTree:
        return self.call(nnx.merge(self.graph, self.skeleton.filled(params), copy=True), batch)


class _RunningAverages(nnx.BatchNorm):
    def __call__(self, x: Array, use_running_average: bool | None = None, **options: Any) -> Array:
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


def _for_training(module: Any) -> Any:
    module.train()
    return module


def _restate_widths(layer: object) -> None:
    """Make one of Flax's own layers say what its arrays now are. A stacked layer's have more axes in front."""
    match layer:
        case nnx.Linear():
            layer.in_features, layer.out_features = layer.kernel.shape[-2:]
        case nnx.Conv():
            if layer.feature_group_count > 1:
                layer.feature_group_count = layer.feature_group_count * layer.kernel.shape[-1] // layer.out_features
            layer.kernel_shape = layer.kernel.shape[-len(layer.kernel_shape) :]
            layer.in_features = layer.kernel.shape[-2] * layer.feature_group_count
            layer.out_features = layer.kernel.shape[-1]
        case nnx.ConvTranspose():
            layer.kernel_shape = layer.kernel.shape[-len(layer.kernel_shape) :]
            layer.in_features, layer.out_features = layer.kernel.shape[-2:][:: -1 if layer.transpose_kernel else 1]
        case nnx.LinearGeneral():
            inputs, outputs = len(layer.in_features), len(layer.out_features)
            shape = layer.kernel.shape[-inputs - outputs :]
            layer.in_features, layer.out_features = shape[:inputs], shape[inputs:]
        case nnx.Einsum():
            layer.kernel_shape = layer.kernel.shape[-len(layer.kernel_shape) :]
            if layer.bias is not None and layer.bias_shape is not None:
                layer.bias_shape = layer.bias.shape[-len(layer.bias_shape) :]
        case nnx.MultiHeadAttention():
            layer.num_heads, layer.num_kv_heads = layer.query.kernel.shape[-2], layer.key.kernel.shape[-2]
            layer.in_features, layer.in_kv_features = layer.query.kernel.shape[-3], layer.key.kernel.shape[-3]
            layer.qkv_features, layer.out_features = layer.num_heads * layer.head_dim, layer.out.kernel.shape[-1]
        case nnx.BatchNorm():
            layer.num_features = layer.mean.shape[-1]
        case nnx.GroupNorm() if layer.scale is not None:
            layer.num_groups = layer.scale.shape[-1] // layer.group_size
        case nnx.Embed():
            layer.features = layer.embedding.shape[-1]


def _run_method(module: nnx.Module, name: str, args: tuple, kwargs: dict) -> PyTree:
    # The arguments may hold state too, as an `nnx.Rngs` does.
    stateful = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, nnx.Pytree)]
    graph, state = nnx.split((module, stateful))
    params, skeleton = take_apart(state, dot=".")

    def at_full_width(wide: Params) -> tuple[PyTree, nnx.State]:
        original, copies = nnx.merge(graph, skeleton.filled(wide), copy=True)
        original.__class__ = original_class(module)
        copy_of = dict(zip(map(id, stateful), copies, strict=True))
        output = getattr(original, name)(
            *(copy_of.get(id(argument), argument) for argument in args),
            **{key: copy_of.get(id(argument), argument) for key, argument in kwargs.items()},
        )
        # Only what the method changed is written back, since a module that `jax.jit` closes over may not change.
        unchanged = set(map(id, wide.values()))

        def has_changed(_: object, variable: object) -> bool:
            return not unchanged.issuperset(map(id, jax.tree.leaves(variable)))

        return output, nnx.state((original, copies), nnx.All(nnx.Variable, nnx.Not(nnx.Param), has_changed))

    masks = {f"0.{path}": own for path, own in masks_of(module).items()}
    output, changed = run_narrowed(at_full_width, params, masks)
    nnx.update((module, stateful), changed)
    return output


_NNX = Library(nnx.Module, _run_method)
