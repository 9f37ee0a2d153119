"""How a schema describes one kind of saved record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Fields = dict[str, Any]


class Stored(NamedTuple):
    """A record as a file holds it. Its fields are numbers, text, arrays, containers and other `Stored` records."""

    kind: str
    fields: Fields


@dataclass(frozen=True)
class Record:
    """One kind of record. `kind`, `fields` and `optional` are the format; the rest ties it to today's code."""

    kind: str
    cls: str
    """The class, as "module:name". It is imported only to load a record of this kind."""
    fields: tuple[str, ...]
    optional: tuple[str, ...] = ()
    """Fields that are written only if the object has them."""
    memory_only: tuple[str, ...] = ()
    """Fields that are never written. They load as None, unless the step from format 1 fills them."""
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The attribute that holds a field, where the two names differ."""
    before_saving: Callable[[Fields], Fields] = lambda fields: fields
    after_loading: Callable[[Fields, object], Fields] = lambda fields, like: fields
    """Also gets the `like` that was passed to `load`."""
    format_1: str | None = None
    """What format 1 called this kind."""
    from_format_1: Callable[[Fields], Fields] = lambda fields: fields
    """Turns format 1's fields into today's. The records inside them have already taken their own step."""

    def attribute(self, name: str) -> str:
        return self.attributes.get(name, name)
