"""A shrunk model as the arrays that a file can hold, and back again given the original's code."""

import jax
from jaxtyping import PyTree

from dkjax.files.record import Fields
from dkjax.files.tree import encode
from dkjax.models.adapters import adapt
from dkjax.models.adapters.common import library_of
from dkjax.models.adapters.function import Function, function_of
from dkjax.models.adapters.without_masks import WithoutMasks
from dkjax.models.program import Params
from dkjax.network.layers import Network
from dkjax.runtime.annotations import AnyArray


def as_arrays(model: object) -> Network | Fields:
    """Variables that are plain containers keep their nesting, so that loading needs only the function."""
    if isinstance(model, Network):
        return model
    adapted = adapt(model)
    is_of_format_1 = isinstance(model, Function) and isinstance(model.function, WithoutMasks)
    stored = {"masks": adapted.masks, "widths_from_module": is_of_format_1}
    if isinstance(model, Function) and _is_storable(model.variables):
        return stored | {"variables": model.variables}
    arrays = {name: array for name, array in adapted.params.items() if name not in adapted.transient}
    return stored | {"arrays": {name: jax.random.key_data(a) if _is_key(a) else a for name, a in arrays.items()}}


def from_arrays(stored: Network | Fields, like: object) -> object:
    if isinstance(stored, Network):
        return stored
    if like is None:
        raise ValueError(
            "the file holds a shrunk model without its code; pass the original module or function as like="
        )
    code, variables = like if isinstance(like, tuple) else (like, None)
    if library_of(code) == "flax.linen" and stored["widths_from_module"]:
        nested = stored["variables"] if "variables" in stored else _nested(stored["arrays"])
        return Function(WithoutMasks(function_of(code)), jax.device_put(nested), stored["masks"])
    holds_its_arrays = library_of(code) in ("flax.nnx", "equinox")
    if "variables" in stored:
        if holds_its_arrays or not callable(code):
            raise ValueError(
                "like= is another kind of model: the file holds the variables of a function or Linen module"
            )
        return Function(function_of(code), jax.device_put(stored["variables"]), stored["masks"])
    if variables is None and not holds_its_arrays:
        raise ValueError(
            "like= needs the original module or, for variables of your own class, (function, variables)"
        )
    original = adapt(code, variables)
    return original.build(_matched(stored["arrays"], original.params, original.transient), stored["masks"])


def _matched(arrays: Params, original: Params, transient: frozenset[str]) -> Params:
    if different := (arrays.keys() ^ original.keys()) - transient:
        raise ValueError(f"like= is another kind of model: only one of the two has {min(different)}")
    keys = {
        name: jax.random.wrap_key_data(jax.device_put(arrays[name]), dtype=jax.typeof(original[name]).dtype)
        for name in arrays
        if _is_key(original[name])
    }
    return original | jax.device_put(arrays) | keys


def _nested(arrays: Params) -> PyTree:
    """Format 1 joined a path with dots, and wrote a dot inside a part as a slash."""
    from flax.traverse_util import unflatten_dict

    return unflatten_dict(
        {tuple(part.replace("/", ".") for part in name.split(".")): a for name, a in arrays.items()}
    )


def _is_storable(variables: PyTree) -> bool:
    try:
        encode(variables, {})
    except TypeError:
        return False
    return True


def _is_key(array: AnyArray) -> bool:
    return jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
