"""Building the narrower model, and checking by trial that it computes what it should."""

from collections.abc import Callable
from functools import partial
from itertools import compress

import jax
import numpy as np
from jaxtyping import Array, PyTree

from dkjax.models.adapters import adapt
from dkjax.models.adapters.common import Adapted, Apply
from dkjax.models.groups import Stacks
from dkjax.models.model import Model
from dkjax.models.narrowing import run_narrowed
from dkjax.models.program import Params
from dkjax.models.removal import Kept, all_groups, composed, masks, narrowed, silenced
from dkjax.models.tracing import shape_of
from dkjax.network.layers import Network

MASKING = 1e4  # the least size of the constants with which models mask their logits
ROUNDING = 2e-5  # the relative error that float32 may gather in a deep model


def verified(model: Model, batch: PyTree) -> Model:
    """The model with only those groups for which removing units was seen to equal silencing them."""
    if not any(axis is not None for axis in model.structure.output_axes):
        raise ValueError("the model returns no real-valued array with a row for each example; pick one with call=")
    needs_trial = model.stacks and not isinstance(model.original, Network)
    if needs_trial and (fault := _removal_fault(model, model.stacks, batch)):
        faults = {name: _removal_fault(model, {name: stack}, batch) for name, stack in model.stacks.items()}
        reasons = {name: own for name, own in faults.items() if own}
        model = model.leaving_whole(reasons or dict.fromkeys(model.stacks, fault))
    if not model.stacks:
        listed = "; ".join(f"{name}: {reason}" for name, reason in model.left_whole.items())
        raise ValueError(f"no layer of this model can shrink ({listed})")
    return model


def rebuilt(model: Model, params: Params, kept: Kept, batch: PyTree) -> object:
    """The user's kind of model with the kept units: on its own code if that can be, and else through dkjax."""
    narrow = model.placed(narrowed(params, model.stacks, kept))
    standalone = model.adapted.build(narrow, {})
    if isinstance(standalone, Network):
        return standalone
    own = adapt(standalone, call=model.call)
    if _infers(model, own, silenced(params, model.stacks, kept), batch) and _trains(model, own, batch):
        return standalone
    return model.adapted.build(narrow, composed(model.adapted.masks, masks(params, model.stacks, kept)))


def _removal_fault(model: Model, stacks: Stacks, batch: PyTree) -> str | None:
    # Each step of a scan keeps other units, as it will in the end.
    kept = {
        group.name: np.sort(np.roll(np.arange(group.width), number)[::2])
        for number, group in enumerate(all_groups(stacks))
    }
    narrow = partial(run_narrowed, masks=masks(model.params, stacks, kept), original=model.structure.shapes)
    removed = jax.jit(lambda params, batch: narrow(lambda wide: model.adapted.apply(wide, batch), params))
    compute = partial(removed, jax.device_get(narrowed(model.params, stacks, kept)), batch)
    return _fault(model, compute, silenced(model.params, stacks, kept), batch)


def _infers(model: Model, own: Adapted, expected: Params, batch: PyTree) -> bool:
    """Whether the model's own code gives the right output, as it does not where it uses a width as a number."""
    shapes = tuple((name, shape_of(array)) for name, array in own.params.items())
    compute = partial(_in_float32, own.apply, shapes, jax.device_get(own.params), batch)
    return not _fault(model, compute, expected, batch)


def _trains(model: Model, own: Adapted, batch: PyTree) -> bool:
    """Whether the model's own code can be trusted to run in its other modes, which may have heads of their own."""
    valid = [_traces(apply, model.params, batch) for apply in model.adapted.training]
    if (own.has_modes or not all(valid)) and _has_idle_reader(model, own):
        return False
    return all(_traces(apply, own.params, batch) for apply in compress(own.training, valid))


def _has_idle_reader(model: Model, own: Adapted) -> bool:
    """Whether an array that inference does not use is shaped as though it read units that have gone."""
    used = {value.parameter.name for value in model.structure.program.pruned().uses() if value.parameter}
    narrower = {name for name, array in own.params.items() if array.shape != model.params[name].shape}
    cut = [group for group in model.groups if group.readers[0].parameter.name in narrower]
    sizes = {axis.size for group in cut for axis in group.axes}
    return any(sizes.intersection(model.params[name].shape) for name in model.adapted.trained - used)


def _fault(model: Model, compute: Callable[[], PyTree], expected: Params, batch: PyTree) -> str | None:
    """How a narrower model falls short of the original with the `expected` parameters, if it does."""
    try:
        found = jax.tree.leaves(compute())
    except Exception as error:  # whatever a model raises at another width means that it cannot run at that width
        return f"without some of its units, the model raises {type(error).__name__}: {error}".splitlines()[0]
    shapes = tuple(model.structure.shapes.items())
    wanted = jax.tree.leaves(_in_float32(model.adapted.apply, shapes, jax.device_get(expected), batch))
    for one, other, axis in zip(found, wanted, model.structure.output_axes, strict=True):
        if one.shape != other.shape or (axis is not None and not _is_close(one, other)):
            return "removing its units changed the output more than silencing them does"
    return None


def _is_close(found: Array, wanted: Array) -> bool:
    """To half of float32's digits in the output's spread, which neither an offset nor masked logits may inflate."""
    one, other = np.asarray(found, float), np.asarray(wanted, float)
    masked = ((one == other) & (np.abs(other) >= MASKING)) | (np.isnan(one) & np.isnan(other))
    one, other = one[~masked], other[~masked]
    if not (np.isfinite(one).all() and np.isfinite(other).all()):
        return False
    spread = np.linalg.norm(other - other.sum() / max(other.size, 1))
    return bool(np.linalg.norm(one - other) <= 3e-4 * spread + ROUNDING * np.linalg.norm(other))


@partial(jax.jit, static_argnums=(0, 1))
def _in_float32(apply: Apply, shapes: tuple, params: Params, batch: PyTree) -> PyTree:
    return run_narrowed(lambda wide: apply(wide, batch), params, {}, original=dict(shapes))


def _traces(apply: Apply, params: Params, batch: PyTree) -> bool:
    try:
        jax.eval_shape(partial(apply), params, batch)  # a partial is hashable, whatever the model holds
    except Exception:  # the trial is a guess at how the model is trained, and may well be no valid call
        return False
    return True
