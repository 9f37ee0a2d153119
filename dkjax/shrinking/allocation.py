"""Sharing a number of units out between layers."""

from collections.abc import Mapping

import numpy as np


def share_units(costs: Mapping[str, np.ndarray], total: int, multiple_of: int = 1) -> dict[str, int]:
    """Widths that add up to at most `total`, each next unit going to the layer where it saves most.

    `costs[name][k]` is what a layer's (k + 1)-th unit saves. Every layer gets at least `multiple_of` units.

    >>> share_units({"a": np.array([9.0, 5.0, 4.0]), "b": np.array([8.0, 1.0, 0.0])}, 4)
    {'a': 3, 'b': 1}
    """
    widths = {name: min(multiple_of, len(saved)) for name, saved in costs.items()}
    offers = []
    for name, saved in costs.items():
        starts = np.arange(0, len(saved), multiple_of)
        sizes = np.diff(starts, append=len(saved))
        # A unit is worth at least as much as any later one, which cannot be had without it.
        worth = np.maximum.accumulate((np.add.reduceat(saved, starts) / sizes)[::-1])[::-1]
        offers += [
            (-value, start, name, int(size)) for value, start, size in zip(worth, starts, sizes, strict=True)
        ][1:]
    spare = total - sum(widths.values())
    for *_, name, size in sorted(offers):
        if size > spare:
            break
        widths[name] += size
        spare -= size
    return widths
