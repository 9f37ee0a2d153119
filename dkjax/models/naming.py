"""A pytree as named arrays, and back."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, keystr
from jaxtyping import PyTree

from dkjax.models.program import Params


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
        name = path_name(path, dot) if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) else None
        if name in params:
            raise ValueError(f"two of the model's arrays are both named {name}; rename one")
        if name is not None:
            params[name] = leaf
        names.append(name)
    others = tuple(leaf if name is None else None for name, (_, leaf) in zip(names, leaves, strict=True))
    return params, Skeleton(structure, tuple(names), others)


def path_name(path: KeyPath, dot: str = "/") -> str:
    boxed = len(path) > 1 and path[-1] == GetAttrKey("value")  # Flax keeps arrays in boxes
    return ".".join(keystr((key,), simple=True).replace(".", dot) for key in (path[:-1] if boxed else path))
