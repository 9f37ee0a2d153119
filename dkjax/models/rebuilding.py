"""Building the narrower model, and checking by trial that it computes what it should."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from dkjax.models.adapters import adapt
from dkjax.models.adapters.common import Adapted, call_with_batch, library_of
from dkjax.models.groups import Stacks
from dkjax.models.model import Model
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Kept, all_groups, composed, masks, narrowed, silenced
from dkjax.models.tracing import shape_of
from dkjax.network.layers import Network


def verified(model: Model, batch: PyTree) -> Model:
    """The model with only those groups for which removing units was seen to equal silencing them."""
    if not any(axis is not None for axis in model.structure.output_axes):
        raise ValueError("the model returns no real-valued array with a row for each example; pick one with call=")
    if not isinstance(model.original, Network) and model.stacks and not _removes(model, model.stacks, batch):
        failing = [name for name, stack in model.stacks.items() if not _removes(model, {name: stack}, batch)]
        reason = "removing its units changed the output more than silencing them does"
        model = model.leaving_whole(dict.fromkeys(failing or model.stacks, reason))
    if not model.stacks:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in model.left_whole.items())
        raise ValueError(f"no layer of this model can shrink ({reasons})")
    return model


def rebuilt(model: Model, params: Params, kept: Kept, batch: PyTree) -> object:
    """The user's kind of model with the kept units: on its own code if that can be, and else through dkjax."""
    narrow = model.placed(narrowed(params, model.stacks, kept))
    standalone = model.adapted.build(narrow, {})
    if isinstance(standalone, Network) or _stands_alone(
        model, standalone, silenced(params, model.stacks, kept), batch
    ):
        return standalone
    return model.adapted.build(narrow, composed(model.adapted.masks, masks(params, model.stacks, kept)))


def _removes(model: Model, stacks: Stacks, batch: PyTree) -> bool:
    # Each step of a scan keeps other units, as it will in the end.
    kept = {
        group.name: np.sort(np.roll(np.arange(group.width), number)[::2])
        for number, group in enumerate(all_groups(stacks))
    }
    narrow = partial(run_narrowed, masks=masks(model.params, stacks, kept), original=model.structure.shapes)
    removed = jax.jit(lambda params, batch: narrow(lambda wide: model.adapted.apply(wide, batch), params))
    expected = silenced(model.params, stacks, kept)
    return _agrees(
        model, lambda: removed(jax.device_get(narrowed(model.params, stacks, kept)), batch), expected, batch
    )


def _stands_alone(model: Model, candidate: object, expected: Params, batch: PyTree) -> bool:
    """A width that the code uses as a number, or a head that only training calls, shows in these trials."""
    own = adapt(candidate, call=model.call)
    shapes = tuple((name, shape_of(array)) for name, array in own.params.items())
    if not _agrees(
        model, lambda: _in_float32(own.apply, shapes, jax.device_get(own.params), batch), expected, batch
    ):
        return False
    original = model.adapted.build(model.params, model.adapted.masks)
    trials = [partial(_call_for_training, model.call, flip) for flip in (False, True)]
    return all(
        _traces(adapt(candidate, call=call), batch) or not _traces(adapt(original, call=call), batch)
        for call in trials
    )


def _agrees(model: Model, compute: Callable[[], PyTree], expected: Params, batch: PyTree) -> bool:
    try:
        found = jax.tree.leaves(compute())
    except Exception:  # whatever the model raises at another width means that it cannot run at that width
        return False
    shapes = tuple(model.structure.shapes.items())
    wanted = jax.tree.leaves(_in_float32(model.adapted.apply, shapes, jax.device_get(expected), batch))
    for one, other, axis in zip(found, wanted, model.structure.output_axes, strict=True):
        if one.shape != other.shape:
            return False
        if axis is not None:
            one, other = (np.nan_to_num(np.asarray(array, float), posinf=0, neginf=0) for array in (one, other))
            if np.linalg.norm(one - other) > 3e-4 * np.linalg.norm(other):  # half of float32's digits
                return False
    return True


@partial(jax.jit, static_argnums=(0, 1))
def _in_float32(apply: Callable[[Params, PyTree], PyTree], shapes: tuple, params: Params, batch: PyTree) -> PyTree:
    return run_narrowed(lambda wide: apply(wide, batch), params, {}, original=dict(shapes))


def _traces(adapted: Adapted, batch: PyTree) -> bool:
    try:
        jax.eval_shape(adapted.apply, adapted.params, batch)
    except Exception:  # the trial is a guess at how the model is trained, and may well be no valid call
        return False
    return True


def _call_for_training(call: Callable[..., PyTree] | None, flip: bool, model: Any, batch: PyTree) -> PyTree:
    """Call the model in its training mode and, if `flip`, with every boolean argument such as `train` negated."""
    library = library_of(model)
    if library == "flax.nnx":
        model.train()
    function = getattr(model, "function", None) if library is None else None
    owner = getattr(function, "__self__", None)
    signature = inspect.signature(model if function is None else owner or partial(function, None))

    def flipped(*args: Any, **kwargs: Any) -> PyTree:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update({name: not flag for name, flag in bound.arguments.items() if isinstance(flag, bool)})
        return model(*bound.args, **bound.kwargs)

    target = flipped if flip else model
    if call is not None:
        return call(target, batch)
    return (
        jax.vmap(partial(call_with_batch, target))(batch)
        if library == "equinox"
        else call_with_batch(target, batch)
    )
