"""What the paper's bounds and rates come to for a fitted network, as a table."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from dkjax.network.layers import Network, activations
from dkjax.network.rescaling import canonical
from dkjax.runtime.annotations import AnyArray
from dkjax.runtime.checks import regression_rows
from dkjax.runtime.tabular import Tabular
from dkjax.spectra.spectrum import Spectrum
from dkjax.spectra.stream import spectrum
from dkjax.theory.estimates import plug_in_estimates

# Each quantity's description, and what it is an estimate of.
_ROWS = {
    "sup_bound": ("largest output, Rinf (Lemma 1)", "bound"),
    "sensitivity_bound": ("sensitivity, G (Eq. 20)", "bound"),
    "delta1": ("approximation error, delta1 (Eq. 7)", "bound"),
    "delta2": ("deviation, delta2", "term"),
    "trivial_bound": ("squared error: trivial, (2 Rinf)^2", "bound"),
    "erm_bound": ("squared error: least squares", "bound"),
    "posterior_mean_bound": ("squared error: posterior mean (Corollary 1)", "bound"),
    "erm_failure_bound": ("chance that least squares is worse", "bound"),
    "contraction_bound": ("posterior radius (Theorem 3)", "bound"),
    "contraction_tail_bound": ("posterior mass outside it", "bound"),
    "erm_rate": ("squared error: Theorem 2", "rate"),
    "general_rate": ("squared error: Table 1, general", "rate"),
    "finite_rate": ("squared error: finite teacher (Eq. 11)", "rate"),
    "polynomial_rate": ("squared error: polynomial decay (Eq. 14)", "rate"),
    "kernel_rate": ("squared error: one hidden layer (4.4.3)", "rate"),
    "rademacher_rate": ("generalisation gap: 1/sqrt(n) (section 5)", "rate"),
}
# The explicit bounds, with the power that makes each a squared error.
_EXPLICIT = {
    "erm_bound": ("least squares", 1),
    "posterior_mean_bound": ("posterior mean", 1),
    "contraction_bound": ("posterior radius", 2),
}


@dataclass(frozen=True, repr=False)
class BoundEstimates(Tabular):
    """Estimates of the bounds and rates. Keys are the names of the functions in `dkjax.theory`."""

    log_finite: dict[str, float]
    """Natural logarithms, if the teacher lies in the smallest class F that holds the network."""
    log_general: dict[str, float]
    """Natural logarithms, if the teacher has the network's kernels and F is Theorem 1's class."""
    sigma: float
    lam: np.ndarray
    """For each hidden layer, the least at which its width meets Eq. 9, relative to its trace."""
    dof: np.ndarray
    s: np.ndarray
    """Each hidden layer's fitted decay; NaN where too few eigenvalues are resolved."""
    balanced_widths: tuple[int, ...]

    def columns(self) -> dict[str, list[str]]:
        names = [name for name in _ROWS if name in self.log_general]
        return {
            "quantity": [_ROWS[name][0] for name in names],
            "estimate of a": [_ROWS[name][1] for name in names],
            "teacher in F": [_number(self.log_finite.get(name)) for name in names],
            "Theorem 1's F": [_number(self.log_general[name]) for name in names],
        }

    def remarks(self) -> list[str]:
        remarks = [
            f"All are estimates: the norms and spectra are the fitted network's; sigma = {self.sigma:.3g}.",
            "A rate has an unknown constant, set to 1 here, so its size cannot be compared with a bound's.",
            f"With the teacher in F, {_verdict(self.log_finite)}.",
            f"With Theorem 1's F, {_verdict(self.log_general)}.",
            f"Eqs. 9 and 10 balance at widths {self.balanced_widths}: a heuristic, with no measured error.",
        ]
        if "polynomial_rate" not in self.log_general:
            remarks.append(f"Eq. 14 is left out: it needs 0 < s < 1, and the fits gave {self.s.round(2)}.")
        return remarks


def estimate_bounds(
    network: Network, x: AnyArray, y: AnyArray, *, sigma: float | None = None, delta: float = 0.1, r: float = 5.0
) -> BoundEstimates:
    """Estimate the paper's bounds and rates for a network with one output that was fitted to `x` and `y`.

    Args:
        sigma: the noise level. By default the residuals' root mean square, which is low on training rows.
        delta: Theorem 1's trade of width against norms.
        r: the deviation in Theorems 2 and 3; least squares fails with probability `4 exp(-r)`.
    """
    if not isinstance(network, Network):
        raise TypeError(f"the bounds are for a dkjax Network, not a {type(network).__name__}")
    x, y = regression_rows(x, y)
    if not all(np.isfinite(block).all() for block in jax.tree.leaves(network)):
        raise ValueError("the network's weights hold a NaN or an infinity")
    s = np.array([_decay(spectrum(a)) for a in activations(canonical(network, x), x)])
    decay = s if np.all((s > 0) & (s < 1)) else None
    found = jax.device_get(plug_in_estimates(network, x, y, sigma=sigma, s=decay, delta=delta, r=r))
    if found.sigma == 0:
        raise ValueError("the network fits y exactly, so the noise level cannot be estimated; pass sigma")
    finite, general = (
        {name: float(value) for name, value in logs._asdict().items() if value is not None}
        for logs in (found.finite, found.general)
    )
    widths = tuple(found.balance.widths.tolist())
    return BoundEstimates(finite, general, float(found.sigma), found.lam, found.dof, s, widths)


def _decay(layer: Spectrum) -> float:
    try:
        return layer.decay().s
    except ValueError:  # too few eigenvalues to fit
        return math.nan


def _verdict(logs: dict[str, float]) -> str:
    useful = [words for name, (words, power) in _EXPLICIT.items() if power * logs[name] < logs["trivial_bound"]]
    return f"the trivial bound is beaten for: {', '.join(useful)}" if useful else "the trivial bound is smallest"


def _number(logarithm: float | None) -> str:
    """Three digits of a number given by its logarithm, even beyond float64."""
    if logarithm is None:
        return "-"
    if abs(logarithm) < 700 or math.isinf(logarithm):
        return f"{math.exp(logarithm):.3g}"
    exponent, rest = divmod(logarithm / math.log(10), 1)
    return f"{10**rest:.3g}e{exponent:+.0f}"
