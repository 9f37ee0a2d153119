"""A plain function with its pytree of parameters, which is also what Haiku makes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import PyTree

from dkjax.models.adapters.common import Adapted, Call, Skeleton, take_apart
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Masks


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """`function(variables, ...)`, for variables that may be narrower than its code was written for."""

    function: Callable[..., PyTree]
    variables: PyTree
    masks: Masks

    def apply(self, variables: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        """Takes what the original function takes."""
        if not self.masks:
            return self.function(variables, *args, **kwargs)
        params, skeleton = take_apart(variables)
        return run_narrowed(lambda wide: self.function(skeleton.filled(wide), *args, **kwargs), params, self.masks)

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        return self.apply(self.variables, *args, **kwargs)


@dataclass(frozen=True)
class _Apply:
    function: Callable[..., PyTree]
    skeleton: Skeleton
    call: Call

    def __call__(self, params: Params, batch: PyTree) -> PyTree:
        return self.call(Function(self.function, self.skeleton.filled(params), {}), batch)


def from_function(model: Function, call: Call | None) -> Adapted:
    params, skeleton = take_apart(model.variables)
    apply = _Apply(model.apply if model.masks else model.function, skeleton, call or _call_with_whole_batch)

    def build(params: Params, masks: Masks) -> Function:
        return Function(model.function, skeleton.filled(params), masks)

    return Adapted(apply, params, frozenset(params), build, model.masks)


def _call_with_whole_batch(model: Function, batch: PyTree) -> PyTree:
    return model(batch)
