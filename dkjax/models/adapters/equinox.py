"""An Equinox module. By Equinox's convention it takes one example, and is mapped over the batch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from dkjax.models.adapters.common import Adapted, Call, call_with_batch, training_calls
from dkjax.models.adapters.subclassing import Library, class_for, has_modes, masks_of, original_class
from dkjax.models.naming import Skeleton, take_apart
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Masks


def from_equinox(module: eqx.Module, call: Call | None) -> Adapted:
    params, skeleton = take_apart(module)

    def build(params: Params, masks: Masks) -> eqx.Module:
        built = skeleton.filled(params)
        if not masks:
            _restate_widths(built)
        return _as_class(built, class_for(module, masks, _EQUINOX))

    inferring, call = take_apart(eqx.nn.inference_mode(module))[1], call or _call_on_each_example
    guesses = [*training_calls(call, lambda module: module), *training_calls(call, _for_training)]
    return Adapted(
        _Apply(inferring, call),
        params,
        frozenset(name for name, array in params.items() if eqx.is_inexact_array(array)),
        build,
        masks_of(module),
        training=tuple(_Apply(inferring, guess) for guess in guesses),
        has_modes=has_modes(module, _EQUINOX),
    )


@dataclass(frozen=True)
class _Apply:
    skeleton: Skeleton
    call: Call

    def __call__(self, params: Params, batch: PyTree) -> PyTree:
        return self.call(self.skeleton.filled(params), batch)


def _call_on_each_example(module: Callable[..., PyTree], batch: PyTree) -> PyTree:
    return jax.vmap(partial(call_with_batch, module))(batch)


def _for_training(module: Any) -> Any:
    return eqx.nn.inference_mode(module, False)


def _restate_widths(module: eqx.Module) -> None:
    """Make Equinox's own layers, in a freshly built module, say what their arrays now are."""
    for field, value in _widths(module).items():
        if getattr(module, field) != "scalar":
            object.__setattr__(module, field, value)
    for part in jax.tree.leaves(module, is_leaf=lambda part: isinstance(part, eqx.Module) and part is not module):
        if isinstance(part, eqx.Module):
            _restate_widths(part)


def _widths(layer: eqx.Module) -> dict[str, int]:
    match layer:
        case eqx.nn.Linear():
            return {"out_features": layer.weight.shape[-2], "in_features": layer.weight.shape[-1]}
        case eqx.nn.Conv() | eqx.nn.ConvTranspose():
            outputs, inputs = layer.weight.shape[-layer.num_spatial_dims - 2 :][:2]
            groups = max(layer.groups * outputs // layer.out_channels, 1)
            return {"out_channels": outputs, "in_channels": inputs * groups, "groups": groups}
        case eqx.nn.MultiheadAttention():
            return {"num_heads": layer.query_proj.weight.shape[-2] // layer.qk_size}
        case eqx.nn.GroupNorm() if layer.weight is not None and layer.channels:
            channels = layer.weight.shape[-1]
            return {"channels": channels, "groups": layer.groups * channels // layer.channels}
        case eqx.nn.Embedding():
            return {"embedding_size": layer.weight.shape[-1]}
        case eqx.nn.MLP():
            return {"width_size": max(linear.weight.shape[-1] for linear in layer.layers[1:] or layer.layers)}
    return {}


def _as_class(module: eqx.Module, cls: type) -> eqx.Module:
    module = copy.copy(module)
    object.__setattr__(module, "__class__", cls)
    return module


def _run_method(module: eqx.Module, name: str, args: tuple, kwargs: dict) -> PyTree:
    params, skeleton = take_apart(_as_class(module, original_class(module)))
    return run_narrowed(
        lambda wide: getattr(skeleton.filled(wide), name)(*args, **kwargs), params, masks_of(module)
    )


_EQUINOX = Library(eqx.Module, _run_method)
