"""What an adapter gives, and what the adapters share."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxtyping import PyTree

from dkjax.models.program import Params
from dkjax.models.removal import Masks

Call = Callable[[Any, PyTree], PyTree]
"""Calls a model on a batch."""
Apply = Callable[[Params, PyTree], PyTree]


class Adapted(NamedTuple):
    apply: Apply
    """Runs a batch in inference mode. It is equal for models of one structure, so that they share programs."""
    params: Params
    trained: frozenset[str]
    """The parameters proper, where others are statistics or random-number state."""
    build: Callable[[Params, Masks], object]
    """The user's kind of model with these arrays. Given masks, it runs through `run_narrowed`."""
    masks: Masks = {}  # noqa: RUF012
    """Those that the model runs with already."""
    transient: frozenset[str] = frozenset()
    """Arrays that the model records as it runs. They hold data, so they are never saved."""
    training: tuple[Apply, ...] = ()
    """Guesses at how the model is called in training. They may well be no valid calls."""
    has_modes: bool = False
    """Whether the model may also be called in ways that those guesses miss."""


def call_with_batch(model: Callable[..., PyTree], batch: PyTree) -> PyTree:
    """A tuple gives positional arguments, and a dict keyword arguments."""
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def library_of(model: object) -> str | None:
    homes = [f"{cls.__module__}." for cls in type(model).__mro__]
    libraries = ("flax.nnx", "flax.linen", "equinox", "torch")
    return next((name for name in libraries if any(home.startswith(f"{name}.") for home in homes)), None)


def has_options(function: Callable[..., object]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.default is not parameter.empty for parameter in parameters)


def training_calls(call: Call, for_training: Callable[[Any], Callable[..., PyTree]]) -> tuple[Call, Call]:
    """Two guesses at how a model is trained: as it is called now, and with every flag such as `train` negated."""
    return (
        lambda model, batch: call(for_training(model), batch),
        lambda model, batch: call(partial(_with_flags_negated, for_training(model)), batch),
    )


def _with_flags_negated(model: Callable[..., PyTree], /, *args: object, **kwargs: object) -> PyTree:
    bound = inspect.signature(model).bind(*args, **kwargs)
    bound.apply_defaults()
    bound.arguments.update({name: not flag for name, flag in bound.arguments.items() if isinstance(flag, bool)})
    return model(*bound.args, **bound.kwargs)
