"""A measured spectrum, and what its rows can say about the degree of freedom."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import brentq

from dkjax.spectra.decay import Decay, fit_decay

_EPSILON = float(np.finfo(np.float32).eps)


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


class RowSample(NamedTuple):
    """A bounded random sample of the rows, in whole sequences."""

    rows: np.ndarray
    sequences: np.ndarray
    """The sequence that each row belongs to."""
    share: float
    """The sample's share of all rows."""


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """The spectrum of one layer's sum kernel, as a float64 record on the host."""

    rows: int
    mean: np.ndarray
    covariance: np.ndarray
    sample: RowSample | None = None

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def mean_squares(self) -> np.ndarray:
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
        return 4 * _EPSILON * float(np.trace(self.covariance)) + (100 * _EPSILON) ** 2 * self.trace

    @cached_property
    def eigenvalues(self) -> np.ndarray:
        """Of `gram(a) / rows`: one for each unit, descending and never negative."""
        values = _interruptibly(np.linalg.eigvalsh, self._second_moment())[::-1].copy()
        values[values <= 2 * max(-values[-1], 0)] = 0  # rounding scatters zero eigenvalues to both sides
        values[min(self.rows, self.width - self.dead) :] = 0
        return values

    def dof(self, lam: Any, method: Literal["debiased", "sample"] = "debiased") -> Any:
        """An estimate of `N(lam)` (Eq. 5), for one `lam` or an array, in the eigenvalues' own units.

        "sample" is the paper's plug-in value `Nhat(lam)`, which is biased low. "debiased" is `Nhat(l)` at the
        `l` that solves `l / (1 - Nhat(l) / rows) = lam`; it warns when `dof_range` has a doubt.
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

    def dof_range(self, lam: Any) -> DofRange:
        """The debiased `N(lam)`, with the range that the rows support."""
        lam = self._resolvable(float(lam))
        low = self._plug_in(lam)
        estimate = self._debiased(lam)
        # Leave-one-out would give this if every row had the same leverage, as the correction assumes.
        even = low / max(1 - low / self.rows, _EPSILON)
        high = min(max(even, low + self._leave_out_excess(lam)), self.width)
        doubt = None
        if estimate > 0.9 * self.rows:
            doubt = f"{self.rows} rows are too few to resolve it; use more rows or a larger lam"
        elif high - even > 0.1 * estimate + 1:
            doubt = "heavy tails, rarely active units or correlated rows bias it low; use more rows"
        return DofRange(estimate, low, max(float(high), estimate), doubt)

    def leverage(self, lam: float) -> np.ndarray:
        """Each unit's share of the plug-in `N(lam)`: the diagonal of `S (S + lam)^-1`."""
        return self._eigenvectors**2 @ self._shares(self._resolvable(lam))

    def decay(self, first: int = 2, last: int | None = None) -> Decay:
        """Fit Eq. 12 to the eigenvalues of rank `first` to `last`.

        By default this leaves out the largest, which is mostly the mean, and the tail that the finite width,
        the finite sample or rounding bends down.
        """
        if last is None:
            resolved = int(np.sum(self.eigenvalues > self.resolution))
            last = min(resolved, max(min((self.width - self.dead) // 2, self.rows // 4), first + 2))
        return fit_decay(self.eigenvalues, first, last)

    def scaled(self, scales: np.ndarray) -> "Spectrum":
        """The spectrum after multiplying each unit by its scale."""
        sample = self.sample and self.sample._replace(rows=self.sample.rows * scales.astype(np.float32))
        covariance = self.covariance * scales * scales[:, None]
        return replace(self, mean=self.mean * scales, covariance=covariance, sample=sample)

    def __repr__(self) -> str:
        few = "; too few rows to see every direction" if self.rows < self.width else ""
        return f"Spectrum({self.rows:,} rows, {self.width} units, {self.dead} dead, trace {self.trace:.4g}{few})"

    def _second_moment(self) -> np.ndarray:
        return self.covariance + np.outer(self.mean, self.mean)

    @cached_property
    def _eigenvectors(self) -> np.ndarray:
        return _interruptibly(np.linalg.eigh, self._second_moment())[1][:, ::-1]

    def _resolvable(self, lam: float) -> float:
        if not lam >= 0:
            raise ValueError(f"lam must be zero or positive, not {lam}")
        rank = min(self.rows, self.width - self.dead)
        if rank and lam + self.eigenvalues[rank - 1] < self.resolution:
            raise ValueError(
                f"lam = {lam:.3g} is below what float32 sums resolve here; use {self.resolution:.2g} or more"
            )
        return lam

    def _shares(self, lam: float) -> np.ndarray:
        mu = self.eigenvalues
        return mu / np.where(mu > 0, mu + lam, 1)

    def _plug_in(self, lam: float) -> float:
        return float(self._shares(lam).sum())

    def _debiased(self, lam: float) -> float:
        """Without a root the rows are exhausted, and the estimate is their number."""
        if lam == 0 or np.isinf(lam):
            return self._plug_in(lam)

        def excess(log_share: float) -> float:
            share = np.exp(log_share)
            return share - (1 - self._plug_in(share * lam) / self.rows)

        floor = np.log(1e-9)
        if excess(floor) >= 0:
            return self._plug_in(0.0)
        root: Any = brentq(excess, floor, 0)
        return self._plug_in(np.exp(root) * lam)

    def _leave_out_excess(self, lam: float) -> float:
        """`sum h^2 / (1 - h)` over the eigenvalues `h` of each sequence's block of the hat matrix."""
        if self.sample is None or self.trace == 0 or np.isinf(lam):
            return 0.0
        order = np.argsort(self.sample.sequences, kind="stable")
        _, counts = np.unique(self.sample.sequences, return_counts=True)
        # A Cholesky factor whitens in a tenth of the time and a third of the memory that eigenvectors take.
        regularised = self._second_moment()
        regularised[np.diag_indices(self.width)] += max(lam, self.resolution)
        factor = cholesky(regularised.T, lower=True, overwrite_a=True)
        whitened = solve_triangular(factor, self.sample.rows[order].T, lower=True).T / self.rows**0.5
        total = 0.0
        for length in np.unique(counts):
            white = whitened[np.repeat(counts, counts) == length].reshape(-1, length, self.width)
            white = white if length <= self.width else white.mT
            h = np.minimum(np.linalg.eigvalsh(white @ white.mT), 1 - _EPSILON)
            total += float(np.sum(h**2 / (1 - h)))
        return total / self.sample.share


def _interruptibly(decompose: Callable[[np.ndarray], Any], matrix: np.ndarray) -> Any:
    """LAPACK does not hear Ctrl-C, but the thread that waits for it does."""
    pool = ThreadPoolExecutor(1)
    result = pool.submit(decompose, matrix)
    pool.shutdown(wait=False)
    return result.result()
