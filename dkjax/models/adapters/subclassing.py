"""A subclass of the user's module, whose methods run on arrays that are narrower than their code expects."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from dkjax.models.adapters.common import has_options
from dkjax.models.removal import Masks

FrozenMasks = tuple[tuple[str, tuple[bytes, ...]], ...]


class Library(NamedTuple):
    """What a library of modules has to provide."""

    module_class: type
    run_method: Callable[[Any, str, tuple, dict], PyTree]
    """Given a narrow module, a method's name and its arguments, runs the original method narrowed."""


def original_class(module: object) -> type:
    return getattr(type(module), "original_class", type(module))


def masks_of(module: object) -> Masks:
    return getattr(type(module), "narrowing_masks", {})


def class_for(module: object, masks: Masks, library: Library) -> type:
    """The module's original class or, given masks, the subclass for them."""
    frozen = tuple((name, tuple(mask.tobytes() for mask in own)) for name, own in sorted(masks.items()))
    return _subclass(original_class(module), frozen, library) if masks else original_class(module)


def has_modes(module: object, library: Library) -> bool:
    """Whether a module has more than one way to run: several methods, optional arguments, or a switch."""
    has_switch = any(isinstance(attribute, bool) for attribute in vars(module).values())
    cls = original_class(module)
    return has_switch or _methods(cls, library) != ["__call__"] or has_options(cls.__call__)


def _methods(cls: type, library: Library) -> list[str]:
    """The public methods that a module's author wrote."""
    not_authored = {*dir(library.module_class), *getattr(cls, "__dataclass_fields__", ()), "set_view"}
    public = [name for name in dir(cls) if name == "__call__" or not (name.startswith("_") or name in not_authored)]
    members = {name: inspect.getattr_static(cls, name) for name in public}
    return [
        name
        for name, member in members.items()
        if callable(member) and hasattr(member, "__get__") and not isinstance(member, staticmethod)
    ]


@cache  # so that copies of a module have one type, and with it one tree structure
def _subclass(base: type, masks: FrozenMasks, library: Library) -> type:
    def pickled(self: Any, protocol: int) -> tuple:
        _, _, *state = super(subclass, self).__reduce_ex__(protocol)
        return _blank, (base, masks, library), *state

    methods = {name: _narrow_method(base, name, library) for name in _methods(base, library)}
    subclass = type(base)(base.__name__, (base,), methods | {"__reduce_ex__": pickled})
    subclass.original_class = base
    subclass.narrowing_masks = {name: [np.frombuffer(mask, bool) for mask in own] for name, own in masks}
    return subclass


def _blank(base: type, masks: FrozenMasks, library: Library) -> object:
    return object.__new__(_subclass(base, masks, library))


def _narrow_method(base: type, name: str, library: Library) -> Callable[..., PyTree]:
    """A method that takes no arrays, or needs their values, runs as it was written, and may call the others."""

    def method(self: object, *args: Any, **kwargs: Any) -> PyTree:
        if name == "__call__":
            return library.run_method(self, name, args, kwargs)
        if any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves((args, kwargs))):
            with suppress(jax.errors.JAXTypeError):
                return library.run_method(self, name, args, kwargs)
        return getattr(base, name)(self, *args, **kwargs)

    return method
