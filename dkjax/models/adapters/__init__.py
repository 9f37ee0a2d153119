"""One short adapter for each kind of model. It turns the model into a function of named arrays, and back."""

from functools import partial
from typing import Any

from dkjax.models.adapters.common import Adapted, Call, library_of
from dkjax.models.adapters.function import Function, from_function, function_of
from dkjax.models.adapters.network import from_network
from dkjax.models.adapters.without_masks import WithoutMasks
from dkjax.network.layers import Network


def adapt(model: object, variables: object = None, call: Call | None = None) -> Adapted:
    adapted = _by_library(model, variables, call)
    try:
        hash(adapted.apply)
    except TypeError:  # it holds something that can change, such as a dict of settings, so it shares no programs
        return adapted._replace(apply=partial(adapted.apply))
    return adapted


def _by_library(model: Any, variables: object, call: Call | None) -> Adapted:
    """A library is imported only for those who bring one of its models."""
    library = library_of(model)
    if variables is not None and (library in ("flax.nnx", "equinox") or isinstance(model, Network | Function)):
        raise ValueError(
            "variables= goes with a function or a Linen module; this model holds its own. "
            "Anything else that it takes, such as an Equinox State, is passed in call="
        )
    if isinstance(model, Network):
        return from_network(model, call)
    if library == "flax.nnx":
        from dkjax.models.adapters.nnx import from_nnx

        return from_nnx(model, call)
    if library == "equinox":
        from dkjax.models.adapters.equinox import from_equinox

        return from_equinox(model, call)
    if library == "torch" or not callable(model):
        raise TypeError(
            f"expected a Network, a Flax or Equinox module, or a function, not {type(model).__name__}; "
            "for other libraries, pass a layer's activations to spectrum or shrink_layer"
        )
    if not isinstance(model, Function):
        if variables is None:
            raise ValueError("a function or a Linen module needs its parameters, as variables=")
        model = Function(function_of(model), variables, {})
    owner = getattr(model.function, "__self__", None)
    if library_of(owner) == "flax.linen" or isinstance(model.function, WithoutMasks):
        from dkjax.models.adapters.linen import from_linen

        return from_linen(model, call)
    return from_function(model, call)
