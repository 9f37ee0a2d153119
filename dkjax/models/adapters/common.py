"""What an adapter gives, and what the adapters share."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, keystr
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


def call_with_batch(model: Callable[..., PyTree], batch: PyTree) -> PyTree:
    """A tuple gives positional arguments, and a dict keyword arguments."""
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def library_of(model: object) -> str | None:
    homes = [f"{cls.__module__}." for cls in type(model).__mro__]
    libraries = ("flax.nnx", "flax.linen", "equinox", "torch")
    return next((name for name in libraries if any(home.startswith(f"{name}.") for home in homes)), None)


class Skeleton(NamedTuple):
    """A pytree with its arrays taken out."""

    structure: Any
    names: tuple[str | None, ...]
    others: tuple[Hashable, ...]

    def filled(self, params: Params) -> PyTree:
        leaves = zip(self.names, self.others, strict=True)
        return self.structure.unflatten([other if name is None else params[name] for name, other in leaves])


def take_apart(tree: PyTree, dot: str = "/") -> tuple[Params, Skeleton]:
    """Each array by its path, whose parts are joined by dots. A dot inside a part is written as `dot`."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    params, names = {}, []
    for path, leaf in leaves:
        name = _path_name(path, dot) if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) else None
        if name in params:
            raise ValueError(f"two of the model's arrays are both named {name}; rename one")
        if name is not None:
            params[name] = leaf
        names.append(name)
    others = tuple(leaf if name is None else None for name, (_, leaf) in zip(names, leaves, strict=True))
    return params, Skeleton(structure, tuple(names), others)


def _path_name(path: KeyPath, dot: str) -> str:
    boxed = len(path) > 1 and path[-1] == GetAttrKey("value")  # Flax keeps arrays in boxes
    return ".".join(keystr((key,), simple=True).replace(".", dot) for key in (path[:-1] if boxed else path))


def original_class(module: object) -> type:
    return getattr(type(module), "original_class", type(module))


def narrow_class(module: object, masks: Masks, method: Callable[[str], Callable[..., PyTree]]) -> type:
    """A subclass of the module's, in which `method(name)` stands in for each method that its author wrote."""
    base = original_class(module)
    authored = [cls for cls in base.__mro__ if cls.__name__ not in ("Module", "Pytree", "Generic", "object")]
    names = {
        name
        for cls in authored
        for name, member in vars(cls).items()
        if (name == "__call__" or not name.startswith("_")) and hasattr(member, "__get__")
        if not isinstance(member, property | staticmethod | classmethod) and name != "set_view"
    }
    subclass = type(base)(base.__name__, (base,), {name: method(name) for name in names})
    subclass.original_class, subclass.narrowing_masks = base, masks
    return subclass
