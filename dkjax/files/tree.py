"""Between a result and the tree that a file stores: JSON whose leaves name tensors."""

from collections.abc import Callable
from pkgutil import resolve_name
from urllib.parse import quote

import jax
import numpy as np

from dkjax.files.checksums import Tensors
from dkjax.files.record import Fields, Record, Stored
from dkjax.files.schemas import RECORDS

_BY_CLASS = {record.cls: record for record in RECORDS}
_BY_KIND = {record.kind: record for record in RECORDS}
_BY_FORMAT_1 = {record.format_1: record for record in RECORDS if record.format_1}


def record_of(value: object) -> Record | None:
    return _BY_CLASS.get(f"{type(value).__module__}:{type(value).__name__}")


def encode(value: object, tensors: Tensors, place: str = "") -> object:
    """The JSON node for `value`. Its arrays are added to `tensors`, each named after its place in the tree."""

    def each(items: Fields) -> Fields:
        return {key: encode(item, tensors, f"{place}/{quote(key, safe='')}") for key, item in items.items()}

    if record := record_of(value):
        names = [*record.fields, *(name for name in record.optional if hasattr(value, record.attribute(name)))]
        fields = {name: getattr(value, record.attribute(name)) for name in names}
        return {"kind": record.kind, "fields": each(record.before_saving(fields))}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"names": value.tolist()}
    if isinstance(value, np.ndarray | jax.Array):
        tensors[place] = np.asarray(value)
        return {"jax" if isinstance(value, jax.Array) else "numpy": place}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": each(value)}
    if isinstance(value, tuple | list) and type(value) in (tuple, list):  # a named tuple needs a schema
        return {type(value).__name__: [encode(item, tensors, f"{place}/{i}") for i, item in enumerate(value)]}
    if isinstance(value, range):
        return {"tuple": list(value)}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"dkjax cannot save the {type(value).__name__} at {place}")


def decode(node: object, tensors: Tensors) -> object:
    """The stored tree: a JSON node with its tensors put in place, and each record as a `Stored`."""
    match node:
        case {"kind": str(kind), "fields": dict(fields)}:
            return Stored(kind, {name: decode(item, tensors) for name, item in fields.items()})
        case {"names": list(names)}:
            return np.array(names, object)
        case {"numpy": str(name)}:
            return tensors[name]
        case {"jax": str(name)}:
            return jax.device_put(tensors[name])
        case {"dict": dict(items)}:
            return {key: decode(item, tensors) for key, item in items.items()}
        case {"tuple": list(items)}:
            return tuple(decode(item, tensors) for item in items)
        case {"list": list(items)}:
            return [decode(item, tensors) for item in items]
        case None | str() | int() | float():
            return node
    raise TypeError(f"{node!r:.60} is not a node")


def from_format_1(tree: object) -> object:
    """The stored tree of format 2 for one of format 1."""

    def step(stored: Stored) -> Stored:
        record = _BY_FORMAT_1.get(stored.kind)  # a kind that is gone is left to the step of the record around it
        return Stored(record.kind, record.from_format_1(stored.fields)) if record else stored

    return _map_records(step, tree)


def checked(tree: object) -> Stored:
    """The tree, if it is one record and every record in it has the fields of its schema."""

    def check(stored: Stored) -> Stored:
        record = _BY_KIND[stored.kind]
        if wrong := (stored.fields.keys() ^ record.fields) - {*record.optional, *record.memory_only}:
            raise KeyError(f"the {record.kind}'s {min(wrong)}")
        return stored

    if not isinstance(tree, Stored):
        raise TypeError("it holds no record")
    _map_records(check, tree)
    return tree


def build(tree: Stored, like: object) -> object:
    """The result that a stored tree describes."""

    def restored(stored: Stored) -> object:
        record = _BY_KIND[stored.kind]
        fields = record.after_loading(dict.fromkeys(record.memory_only) | stored.fields, like)
        try:
            return _instance(record.cls, {record.attribute(name): value for name, value in fields.items()})
        except (TypeError, ValueError) as error:
            raise ValueError(f"it is damaged (its {record.kind} is not valid: {error})") from error

    return _map_records(restored, tree)


def _instance(cls: str, attributes: Fields) -> object:
    # By scikit-learn's convention, what a fit learned ends in "_" and is no argument of the constructor.
    learned = [name for name in attributes if name.endswith("_")]
    result = resolve_name(cls)(**{name: value for name, value in attributes.items() if name not in learned})
    for name in learned:
        setattr(result, name, attributes[name])
    return result


def _map_records(function: Callable[[Stored], object], tree: object) -> object:
    """Apply `function` to every record, innermost first."""
    if isinstance(tree, Stored):
        return function(Stored(tree.kind, {key: _map_records(function, item) for key, item in tree.fields.items()}))
    if isinstance(tree, dict):
        return {key: _map_records(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list) and type(tree) in (tuple, list):
        return type(tree)(_map_records(function, item) for item in tree)
    return tree
