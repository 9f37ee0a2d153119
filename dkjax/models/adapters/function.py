"""A plain function with its pytree of parameters, which is also what Haiku makes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxtyping import PyTree

from dkjax.models.adapters.common import Adapted, Call, has_options, library_of, training_calls
from dkjax.models.naming import Skeleton, take_apart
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


def function_of(code: Any) -> Callable[..., PyTree]:
    """A Linen module's `apply`, or the function itself."""
    return code.apply if library_of(code) == "flax.linen" else code


def from_function(model: Function, call: Call | None) -> Adapted:
    params, skeleton = take_apart(model.variables)
    function, call = model.apply if model.masks else model.function, call or _call_with_whole_batch
    guesses = training_calls(call, lambda model: partial(model.function, model.variables))

    def build(params: Params, masks: Masks) -> Function:
        return Function(model.function, skeleton.filled(params), masks)

    return Adapted(
        _Apply(function, skeleton, call),
        params,
        frozenset(params),
        build,
        model.masks,
        training=tuple(_Apply(function, skeleton, guess) for guess in guesses),
        has_modes=has_options(model.function),
    )


def _call_with_whole_batch(model: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
    return model(batch)
