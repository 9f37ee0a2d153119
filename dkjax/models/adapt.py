"""Recognising the kind of model that a user has brought."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp

from dkjax.models.plain import from_network
from dkjax.models.protocol import Model, Params, is_key
from dkjax.models.traced import Call, call_with_batch
from dkjax.network.layers import Network
from dkjax.runtime.checks import require_finite

LayerFilter = str | Sequence[str] | Callable[[str], bool] | None


def _family(model: Any) -> str:
    """Told from the class's ancestry, so that Flax is imported only for those who use it."""
    homes = {".".join(cls.__module__.split(".")[:2]) for cls in type(model).__mro__}
    return "nnx" if "flax.nnx" in homes else "linen" if "flax.linen" in homes else "other"


def adapt(model: Any, batch: Any, variables: Any, call: Call | None, layers: LayerFilter) -> Model:
    if isinstance(model, Network) and call is not None:
        raise ValueError("call= is for Flax models; a Network takes an array of inputs")
    adapted = _recognised(model, batch, variables, call or call_with_batch)
    if not adapted.layers:
        reasons = "".join(f"; {name}: {reason}" for name, reason in adapted.left_whole.items())
        raise ValueError(f"the model has no dense or convolutional layer that dkjax recognises{reasons}")
    for name, values in adapted.params.items():
        if jnp.issubdtype(values.dtype, jnp.floating) and name in (adapted.trained or adapted.params):
            require_finite(f"the model's {name}", values)
    return adapted if layers is None else _filtered(adapted, layers)


def _recognised(model: Any, batch: Any, variables: Any, call: Call) -> Model:
    from_linen_library = _family(model) == "linen"
    if from_linen_library != (variables is not None):
        raise ValueError("variables= goes with a Linen module, and only with one")
    if isinstance(model, Network):
        return from_network(model)
    if _family(model) == "nnx":
        from dkjax.models.nnx import from_nnx

        return from_nnx(model, batch, call)
    from dkjax.models.linen import NarrowLinen, from_linen

    if isinstance(model, NarrowLinen):
        return from_linen(model.module, model.variables, batch, call)
    if from_linen_library:
        return from_linen(model, variables, batch, call)
    raise TypeError(
        f"expected a dkjax Network or a Flax module, not {type(model).__name__}; "
        "for other libraries, pass a layer's activations to spectrum or shrink_layer"
    )


def _filtered(model: Model, layers: LayerFilter) -> Model:
    patterns: Any = [layers] if isinstance(layers, str) else layers
    wanted = layers if callable(layers) else lambda name: any(fnmatchcase(name, p) for p in patterns)
    if not any(map(wanted, model.layers)):
        raise ValueError(f"layers= matches none of {list(model.layers)}")
    return replace(
        model,
        layers=tuple(filter(wanted, model.layers)),
        blocks=tuple(block for block in model.blocks if wanted(block.name)),
        left_whole={name: reason for name, reason in model.left_whole.items() if wanted(name)},
    )


def verified(model: Model) -> Model:
    """The model with only those blocks that were seen to shrink correctly."""
    if model.outputs != 1:
        raise ValueError("the model returns several arrays; pick one, as in call=lambda model, x: model(x)[0]")
    failing = model.failing(model.blocks) if model.blocks else {}
    blocks = tuple(block for block in model.blocks if block.name not in failing)
    model = replace(model, blocks=blocks, left_whole=model.left_whole | failing)
    if not blocks:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in model.left_whole.items())
        raise ValueError(f"no layer of this model can shrink ({reasons})")
    return model


def flax_arrays(model: Any) -> Params:
    """A shrunk Flax model's arrays by name."""
    if _family(model) == "nnx":
        from dkjax.models.nnx import flattened

        params = flattened(model)
    else:
        from dkjax.models.linen import flattened

        params = flattened(model.variables)
    return {name: jax.random.key_data(a) if is_key(a) else jnp.asarray(a) for name, a in params.items()}


def flax_model(like: Any, params: Params) -> Any:
    """The inverse of `flax_arrays`, given the original model."""
    if _family(like) == "linen":
        from dkjax.models.linen import rebuilt
    elif _family(like) == "nnx":
        from dkjax.models.nnx import rebuilt
    else:
        raise ValueError("the file holds a shrunk Flax model; pass the original module as like=")
    return rebuilt(like, params)
