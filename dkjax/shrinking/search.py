"""The one width search."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Size = TypeVar("Size")
Result = TypeVar("Result")


def narrowest(sizes: Sequence[Size], attempt: Callable[[Size], Result | None], start: int = 0) -> Result | None:
    """The result of the first of `sizes` that is good enough, or None if there is no such size.

    `sizes` run from narrow to wide, and `attempt` gives None for one that is too narrow. Attempts are dear, so
    the search begins at the index `start`, doubles its stride until the verdict changes, and then bisects.

    >>> narrowest(range(100), lambda width: width if width >= 37 else None, start=40)
    37
    """
    too_narrow, wide_enough, best = -1, len(sizes), None
    index, stride = start, 1
    while wide_enough - too_narrow > 1:
        if not too_narrow < index < wide_enough:
            index = (too_narrow + wide_enough) // 2
        result = attempt(sizes[index])
        if result is None:
            too_narrow, index = index, index + stride
        else:
            wide_enough, best, index = index, result, index - stride
        stride *= 2
    return best
