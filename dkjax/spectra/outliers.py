"""A few rows or units that hold most of the trace. A `lam` that is relative to the trace then hides the rest."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from dkjax.runtime.annotations import AnyArray
from dkjax.spectra.device_rows import LowestRows

MOST = 0.5  # of the trace
ROW_OCTAVES = 5  # an outlying row's squared norm is over 2^5 times that of nine rows in ten
UNIT_RATIO = 200  # outlying units' mean square over the next unit's; decay like j^-3 stays below it
NAMED_ROWS = 5
FEW_UNITS = 10


class Outliers(NamedTuple):
    kind: Literal["rows", "units"]
    number: int
    share: float
    """Of the trace."""
    largest: list[str]
    """Where the largest are: an index, or "(sequence, position)"."""

    def times(self, factor: float) -> "Outliers | None":
        """The same with `factor` times the share, if that is still most of the trace."""
        return self._replace(share=min(factor * self.share, 1.0)) if factor * self.share > MOST else None

    def __str__(self) -> str:
        others = f" and {self.number - len(self.largest):,} more" if self.number > len(self.largest) else ""
        noun, verb = (self.kind[:-1], "holds") if self.number == 1 else (self.kind, "hold")
        which = f"{noun} {', '.join(self.largest)}{others}"
        return f"{which} {verb} {self.share:.1%} of the trace, so a lam relative to it hides the other {self.kind}"


def outlying_units(mean_squares: Float[np.ndarray, " width"]) -> Outliers | None:
    """The units above the steepest drop among the first few, if it is a cliff."""
    order = np.argsort(-mean_squares)[: np.count_nonzero(mean_squares)]
    sizes = mean_squares[order]
    if len(sizes) < 2:
        return None
    counts = np.arange(1, np.clip(len(sizes) // 8, 1, FEW_UNITS) + 1)
    drops = np.cumsum(sizes)[counts - 1] / counts / sizes[counts]
    number = int(np.argmax(drops)) + 1
    share = float(sizes[:number].sum() / sizes.sum())
    if drops.max() < UNIT_RATIO or share <= MOST:
        return None
    return Outliers("units", number, share, [str(unit) for unit in order[:number]])


class RowSizes:
    """A histogram of a stream's squared row norms, with one bin for each power of two, and its largest rows."""

    def __init__(self, width: int) -> None:
        self._largest = LowestRows(np.zeros(NAMED_ROWS, np.float32), width)  # ranked by minus the squared norm
        self._names = [""] * NAMED_ROWS
        self._counts, self._sums = np.zeros(256), np.zeros(256)

    def add(self, squares: Float32[np.ndarray, " rows"], batch: AnyArray, name: Callable[[int], str]) -> None:
        """Rows at zero, which masked ones are, do not count."""
        bins = squares.view(np.int32) >> 23  # the exponent's eight bits
        self._counts[1:] += np.bincount(bins, minlength=256)[1:]
        self._sums += np.bincount(bins, squares, 256)
        larger = np.flatnonzero(squares > -self._largest.ranks[-1])
        if len(larger):
            larger = larger[np.argsort(-squares[larger])[:NAMED_ROWS]]
            names = [*self._names, *map(name, larger.tolist())]
            self._names = [names[place] for place in self._largest.offer(-squares[larger], batch, larger)]

    def largest(self) -> Float[np.ndarray, "few width"]:
        return self._largest.first(int(np.count_nonzero(self._largest.ranks)))

    def outliers(self) -> Outliers | None:
        ordinary = np.searchsorted(np.cumsum(self._counts), 0.9 * self._counts.sum())
        outlying = slice(ordinary + ROW_OCTAVES + 1, None)
        if self._sums[outlying].sum() <= MOST * self._sums.sum():
            return None
        number = int(self._counts[outlying].sum())
        return Outliers("rows", number, float(self._sums[outlying].sum() / self._sums.sum()), self._names[:number])
