"""A measured spectrum, and what its rows can say about the degree of freedom."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.optimize import root_scalar

from dkjax.spectra.decay import Decay, fit_decay
from dkjax.spectra.eigen import EPSILON, denoised, interruptibly
from dkjax.spectra.leave_out import ExcessCurve, RowSample
from dkjax.spectra.outliers import Outliers

PerUnit = Float[np.ndarray, " width"]


class UnresolvedWarning(UserWarning):
    """The rows are too few, or too uneven, to pin `N(lam)` down."""


class DofRange(NamedTuple):
    """An estimate of `N(lam)`. `low` and `high` bracket it in expectation, not with certainty."""

    estimate: float
    low: float
    """The paper's plug-in value."""
    high: float
    """The leave-one-out value, at most the width: the cautious input to Eq. 9."""
    doubt: str | None
    """Why `estimate` may be well below the truth, or None."""


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """The spectrum of one layer's sum kernel, as a float64 record on the host."""

    rows: int
    distinct_rows: int
    """The evidence that the rows give: copies of a row, or of a sequence, count once."""
    mean: PerUnit
    covariance: Float[np.ndarray, "width width"]
    sample: RowSample | ExcessCurve | None = None
    """What the upper end of `dof_range` needs. Only the curve is ever saved."""
    outliers: tuple[Outliers, ...] = ()

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def mean_squares(self) -> PerUnit:
        return np.diag(self.covariance) + self.mean**2

    @property
    def dead(self) -> int:
        """The number of units that were zero on every row."""
        return int(np.sum(self.mean_squares == 0))

    @property
    def trace(self) -> float:
        return float(self.mean_squares.sum())

    @property
    def resolution(self) -> float:
        """The size of eigenvalue that float32 rounding alone could produce."""
        # Sums are centred, so their rounding follows the variance, with a wide margin for a mean that jumps.
        sums = 4 * EPSILON * min(100 * float(np.trace(self.covariance)), 2 * self.trace)
        mean = (100 * EPSILON) ** 2 * self.trace
        return max(sums + mean, -4 * float(self._rounded_eigenvalues[-1]))

    @cached_property
    def eigenvalues(self) -> PerUnit:
        """Of `gram(a) / rows`: one for each unit, descending and never negative."""
        return denoised(self._rounded_eigenvalues, self._largest_rank)

    def dof(self, lam: ArrayLike | Sequence[float], method: str = "debiased") -> float | np.ndarray:
        """An estimate of `N(lam)` (Eq. 5), for one `lam` or an array, in the eigenvalues' own units.

        "sample" is the paper's plug-in value `Nhat(lam)`, which is biased low. "debiased" is `Nhat(l)` at the
        `l` that solves `l / (1 - Nhat(l) / distinct_rows) = lam`; it warns when `dof_range` has a doubt.
        """
        if method not in ("debiased", "sample"):
            raise ValueError(f"method must be 'debiased' or 'sample', not {method!r}")
        lams = np.asarray(lam, dtype=float)
        if method == "sample":
            values = [self._plug_in(self._resolvable(value)) for value in lams.flat]
        else:
            ranges = [self.dof_range(value) for value in lams.flat]
            values = [found.estimate for found in ranges]
            doubts = [(value, found) for value, found in zip(lams.flat, ranges, strict=True) if found.doubt]
            if doubts:
                value, found = max(doubts)
                message = f"N({value:.3g}) is about {found.low:.3g} to {found.high:.3g}: {found.doubt}"
                warnings.warn(message, UnresolvedWarning, stacklevel=2)
        return np.reshape(values, lams.shape) if lams.ndim else values[0]

    def dof_range(self, lam: ArrayLike) -> DofRange:
        """The debiased `N(lam)`, with the range that the rows support."""
        lam = self._resolvable(lam)
        low, estimate = self._plug_in(lam), self._debiased(lam)
        # Leave-one-out would give this if every row had the same leverage, as the correction assumes.
        even = low / max(1 - low / self.distinct_rows, EPSILON)
        high = min(max(even, low + self._leave_out_excess(lam)), self.width)
        doubts = [str(found) for found in self.outliers]
        if estimate > 0.9 * self.distinct_rows:
            copies = "" if self.distinct_rows == self.rows else f" (the rest of the {self.rows:,} are copies)"
            doubts.append(
                f"{self.distinct_rows} rows are too few to resolve it{copies}; use more rows or a larger lam"
            )
        elif high - even > 0.1 * estimate + 1:
            doubts.append("heavy tails, rarely active units or correlated rows bias it low; use more rows")
        return DofRange(estimate, low, max(float(high), estimate), "; ".join(doubts) or None)

    def leverage(self, lam: ArrayLike) -> PerUnit:
        """Each unit's share of the plug-in `N(lam)`: the diagonal of `S (S + lam)^-1`."""
        return self._eigenvectors**2 @ self._shares(self._resolvable(lam))

    def decay(self, first: int = 2, last: int | None = None) -> Decay:
        """Fit Eq. 12 to the eigenvalues of rank `first` to `last`.

        By default this leaves out the largest, which is mostly the mean, and the tail that the finite width,
        the finite sample or rounding bends down.
        """
        if last is None:
            resolved = int(np.sum(self.eigenvalues > self.resolution))
            last = min(resolved, max(min((self.width - self.dead) // 2, self.distinct_rows // 4), first + 2))
        return fit_decay(self.eigenvalues, first, last)

    def scaled(self, scales: PerUnit) -> "Spectrum":
        """The spectrum after multiplying each unit by its scale. A unit that is then large is so by choice."""
        mean, covariance = self.mean * scales, self.covariance * scales * scales[:, None]
        if not isinstance(self.sample, RowSample):
            return Spectrum(self.rows, self.distinct_rows, mean, covariance)
        sample = self.sample.scaled(scales)
        before, after = self.sample.share_of(self.trace), sample.share_of(float(self.mean_squares @ scales**2))
        rows = [found.times(after / before) for found in self.outliers if found.kind == "rows"]
        return Spectrum(self.rows, self.distinct_rows, mean, covariance, sample, tuple(filter(None, rows)))

    def without_rows(self) -> "Spectrum":
        """The same results, with the sample of rows reduced to the one curve that `dof_range` takes from it."""
        if not isinstance(self.sample, RowSample):
            return self
        curve = self.sample.curve(self._second_moment(), self.rows, self.resolution) if self.trace else None
        return replace(self, sample=curve)

    def __repr__(self) -> str:
        distinct = f" ({self.distinct_rows:,} distinct)" if self.distinct_rows < self.rows else ""
        summary = f"{self.rows:,} rows{distinct}, {self.width} units, {self.dead} dead, trace {self.trace:.4g}"
        few = ["too few rows to see every direction"] if self.distinct_rows < self.width else []
        return f"Spectrum({'; '.join([summary, *few, *map(str, self.outliers)])})"

    def _second_moment(self) -> Float[np.ndarray, "width width"]:
        return self.covariance + np.outer(self.mean, self.mean)

    @property
    def _largest_rank(self) -> int:
        return min(self.distinct_rows, self.width - self.dead)

    @cached_property
    def _rounded_eigenvalues(self) -> PerUnit:
        return interruptibly(np.linalg.eigvalsh, self._second_moment())[::-1]

    @cached_property
    def _eigenvectors(self) -> Float[np.ndarray, "width width"]:
        return interruptibly(np.linalg.eigh, self._second_moment())[1][:, ::-1]

    def _resolvable(self, given: ArrayLike) -> float:
        lam = np.asarray(given, float).item()
        if not lam >= 0:
            raise ValueError(f"lam must be zero or positive, not {lam}")
        if self._largest_rank and lam + self.eigenvalues[self._largest_rank - 1] < self.resolution:
            refusal = f"lam = {lam:.3g} is below what float32 sums resolve here; use {self.resolution:.2g} or more"
            raise ValueError("; ".join([refusal, *map(str, self.outliers)]))
        return lam

    def _shares(self, lam: float) -> PerUnit:
        mu = self.eigenvalues
        return mu / np.where(mu > 0, mu + lam, 1)

    def _plug_in(self, lam: float) -> float:
        return float(self._shares(lam).sum())

    def _debiased(self, lam: float) -> float:
        """Without a root the rows are exhausted, and the estimate is their number."""
        if lam == 0 or np.isinf(lam):
            return self._plug_in(lam)

        def mismatch(log_share: float) -> float:
            share = np.exp(log_share)
            return share - (1 - self._plug_in(share * lam) / self.distinct_rows)

        floor = np.log(1e-9)
        if mismatch(floor) >= 0:
            return self._plug_in(0.0)
        return self._plug_in(np.exp(root_scalar(mismatch, bracket=(floor, 0)).root) * lam)

    def _leave_out_excess(self, lam: float) -> float:
        if self.sample is None or self.trace == 0 or np.isinf(lam):
            return 0.0
        lam = max(lam, self.resolution)
        if isinstance(self.sample, ExcessCurve):
            return self.sample.excess(lam)
        return self.sample.excess(self._second_moment(), self.rows, lam)
