"""A shrunk Linen module from a file of format 1, which has neither masks nor the original shapes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from dkjax.models.adapters.function import Function
from dkjax.models.naming import take_apart


@dataclass(frozen=True, eq=False)
class WithoutMasks:
    """Stands in for a module's `apply`, and finds the masks at each call.

    The module itself knows the shapes. In that format the units always repeat along an axis in whole runs, so
    every mask that keeps the same share of each run describes the same layout.
    """

    apply: Callable[..., PyTree]

    def __call__(self, variables: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        rngs = kwargs.get("rngs")
        rngs = {"params": jax.random.key(0), **(rngs if isinstance(rngs, Mapping) else {})}
        as_init = kwargs | {"mutable": True, "rngs": rngs}
        wide, _ = take_apart(jax.eval_shape(lambda: self.apply({}, *args, **as_init)[1]))
        masks = {
            name: list(map(_runs, wide[name].shape, array.shape))
            for name, array in take_apart(variables)[0].items()
            if name in wide and wide[name].shape != array.shape
        }
        return Function(self.apply, variables, masks).apply(variables, *args, **kwargs)


def _runs(before: int, after: int) -> np.ndarray:
    runs = math.gcd(before, after)
    return np.arange(before) % (before // runs) < after // runs
