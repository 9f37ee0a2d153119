"""The one rule that calibrates intervals, for both methods: split conformal prediction.

A held-out target's score says how far an interval must reach to hold it. For one network that is the size of the
residual; for a posterior it is the level of the narrowest predictive interval around the target.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dkjax.posterior.posterior import checked_level
from dkjax.runtime.splitting import find_families

Scores = Float[np.ndarray, "_ outputs"]


class Conformal(NamedTuple):
    """Each output's scores in increasing order, one for each independent row. They belong to no row any more."""

    scores: Scores
    first_half: Scores
    second_half: Scores

    @staticmethod
    def of(scores: Float[np.ndarray, "rows outputs"], families: Int[np.ndarray, " rows"]) -> "Conformal":
        """From the scores of held-out rows, and a label that related rows share."""
        families = find_families(families).of_row
        first = families <= families.max() // 2
        return Conformal(*(_one_per_family(scores[rows], families[rows]) for rows in (slice(None), first, ~first)))

    def threshold(self, level: float) -> Float[np.ndarray, " outputs"]:
        """The score that a new row stays within with probability `level`; infinite if the rows are too few."""
        return _threshold(self.scores, level)

    def coverage(self, level: float) -> float:
        """A check of the rule: the share of one half of the rows within the threshold that the other half gives."""
        return float(np.mean(self.second_half <= _threshold(self.first_half, level)))


def _threshold(scores: Scores, level: float) -> Float[np.ndarray, " outputs"]:
    """The `ceil((n + 1) level)`-th smallest of n scores."""
    rank = max(int(np.ceil((len(scores) + 1) * checked_level(level) - 1e-9)), 1)
    return scores[rank - 1] if rank <= len(scores) else np.full(scores.shape[1], np.inf)


def _one_per_family(scores: Float[np.ndarray, "rows outputs"], families: Int[np.ndarray, " rows"]) -> Scores:
    """For n families, the quantiles at 1/n, 2/n, ..., 1. Without related rows these are the sorted scores.

    New rows may come in proportion to the families' sizes or not, so this is the larger quantile of the two cases.
    """
    of_row, sizes = find_families(families)
    levels = (np.arange(1, len(sizes) + 1) - 1e-6) / len(sizes)  # just below, so that rounding cannot skip a row
    by_row = np.quantile(scores, levels, axis=0, weights=np.ones(len(scores)), method="inverted_cdf")
    by_family = np.quantile(scores, levels, axis=0, weights=1 / sizes[of_row], method="inverted_cdf")
    return np.maximum(by_row, by_family)
