"""A Flax NNX module. Only copies of the user's module are ever touched."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from dkjax.models.adapters.common import (
    Adapted,
    Call,
    Skeleton,
    call_with_batch,
    narrow_class,
    original_class,
    take_apart,
)
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Masks


def from_nnx(module: nnx.Module, call: Call | None) -> Adapted:
    params, skeleton = _arrays(module)

    def build(params: Params, masks: Masks) -> nnx.Module:
        built = nnx.merge(nnx.graphdef(module), skeleton.filled(params), copy=True)
        built.__class__ = narrow_class(module, masks, _narrow_method) if masks else original_class(module)
        if not masks:
            for _, layer in nnx.iter_graph(built):
                _restate_widths(layer)
        return built

    apply = _Apply(nnx.graphdef(_for_inference(module)), skeleton, call or call_with_batch)
    trained, transient = (
        frozenset(_arrays(module, kind)[0]) for kind in (nnx.Param, (nnx.Intermediate, nnx.Cache))
    )
    return Adapted(apply, params, trained, build, getattr(module, "narrowing_masks", {}), transient)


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


def _narrow_method(name: str) -> Callable[..., PyTree]:
    def method(self: nnx.Module, *args: Any, **kwargs: Any) -> PyTree:
        # The arguments may hold state too, as an `nnx.Rngs` does.
        stateful = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, nnx.Pytree)]
        graph, state = nnx.split((self, stateful))
        params, skeleton = take_apart(state, dot=".")

        def at_full_width(wide: Params) -> tuple[PyTree, nnx.State]:
            module, copies = nnx.merge(graph, skeleton.filled(wide), copy=True)
            module.__class__ = original_class(self)
            copy_of = dict(zip(map(id, stateful), copies, strict=True))
            output = getattr(module, name)(
                *(copy_of.get(id(argument), argument) for argument in args),
                **{key: copy_of.get(id(argument), argument) for key, argument in kwargs.items()},
            )
            return output, nnx.state((module, copies), nnx.All(nnx.Variable, nnx.Not(nnx.Param)))

        masks = {f"0.{path}": own for path, own in self.narrowing_masks.items()}  # pyright: ignore
        output, changed = run_narrowed(at_full_width, params, masks)
        nnx.update((self, stateful), changed)
        return output

    return method
