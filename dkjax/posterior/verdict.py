"""Judging chains by their predictions. Weights are not identified, so their own R-hat means nothing."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

MAX_R_HAT = 1.05
MIN_EFFECTIVE_DRAWS = 100
FEW_DIVERGENT = 0.01  # of all draws, for the verdict "converged"
MAX_DIVERGENT = 0.2  # of a chain's draws, for that chain to be used
STRAY_ERROR = 10.0  # times the typical chain's squared error


class Verdict(NamedTuple):
    """Whether the draws can be trusted, and what to change if not."""

    status: Literal["converged", "ensemble", "failed"]
    r_hat: float
    """Split R-hat of the predictions: the 95th percentile over training rows."""
    effective_draws: float
    """Of the predictions: the 5th percentile over training rows."""
    divergent: float
    """The share of the used chains' draws that diverged."""
    left_out: list[str | None]
    """For each chain, why predictions do not use it, or None."""

    def __str__(self) -> str:
        figures = f"R-hat {self.r_hat:.2f}, {self.effective_draws:.0f} effective draws"
        sentences = {
            "converged": f"Converged: the chains agree on their predictions ({figures}).",
            "ensemble": f"The chains differ ({figures}), so they serve as an ensemble and not as exact posterior "
            "draws. Trust the intervals as far as their held-out coverage goes. More effort for each draw, or a "
            "narrower network, brings the chains closer.",
            "failed": "Failed: no chain can be used. Standardise x and y, lengthen the warm-up, or let the noise "
            "and the radii be learned.",
        }
        remarks = [f"Chain {index} is left out: {why}." for index, why in enumerate(self.left_out) if why]
        if self.divergent > FEW_DIVERGENT:
            remarks.append(f"{self.divergent:.1%} of draws diverged; a longer warm-up may help.")
        return " ".join([sentences[self.status], *remarks])


def judge(
    predictions: Float[np.ndarray, "chains draws ..."],
    errors: Float[np.ndarray, "chains draws"],
    positions: Float[np.ndarray, "chains draws dimension"],
    diverged: Bool[np.ndarray, "chains draws"],
) -> Verdict:
    """The verdict from each draw's predictions at some rows, and its mean squared error on those."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    left_out = [_reason_to_leave_out(*chain) for chain in zip(predictions, positions, diverged, strict=True)]
    usable = np.array([fault is None for fault in left_out])
    if not usable.any():
        return Verdict("failed", np.nan, 0.0, 0.0, left_out)
    errors = errors.mean(axis=1)
    typical = np.quantile(errors[usable], 0.5, method="lower")
    for index in np.flatnonzero(usable & (errors > STRAY_ERROR * typical)):
        ratio = errors[index] / typical
        left_out[index] = f"its squared error on the training rows is {ratio:.0f} times the others'"
        usable[index] = False
    values = predictions[usable].reshape(usable.sum(), predictions.shape[1], -1).astype(float)
    values = values[..., np.ptp(values, axis=(0, 1)) > 0]
    r_hat, effective = 1.0, float(diverged[usable].size)
    if values.size:
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat = float(np.quantile(split_gelman_rubin(values), 0.95))
            sizes = effective_sample_size(values)
        effective = float(np.quantile(np.where(sizes > 0, np.minimum(sizes, effective), effective), 0.05))
    divergent = float(diverged[usable].mean())
    agree = r_hat < MAX_R_HAT and effective >= MIN_EFFECTIVE_DRAWS and divergent <= FEW_DIVERGENT
    return Verdict("converged" if agree else "ensemble", r_hat, effective, divergent, left_out)


def _reason_to_leave_out(predictions: np.ndarray, positions: np.ndarray, diverged: np.ndarray) -> str | None:
    if not np.isfinite(predictions).all():
        return "its predictions are not finite"
    if diverged.mean() > MAX_DIVERGENT:
        return f"{diverged.mean():.0%} of its draws diverged"
    if np.any(positions[1:] != positions[:-1], axis=1).mean() < 0.2:
        return "it hardly moved"
    return None
