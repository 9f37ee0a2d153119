"""Sharing a budget out between layers, at one price for units, heads and channels."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float
from scipy.optimize import isotonic_regression

from dkjax.models.costs import Cost, Widths


def allowed_widths(full: int, multiple_of: int, fast: bool) -> np.ndarray:
    """The widths to choose from. Products run fast at widths that fill whole vector registers and tiles."""
    widths = np.arange(1, full + 1)
    alignment = np.select([widths > 512, widths > 128, widths > 16], [32, 16, 8], 1) if fast else 1
    return widths[(widths % np.lcm(alignment, multiple_of) == 0) | (widths == full)]


class Allocation:
    """Widths that lose least for what they cost.

    Args:
        losses: for each stack of groups, the loss at each width from 0 to its full one.
        multiples: what each one's width must be a multiple of.
    """

    def __init__(self, losses: Sequence[Float[np.ndarray, " _"]], multiples: Sequence[int], cost: Cost) -> None:
        self.losses, self.multiples, self.cost = losses, multiples, cost

    @cached_property
    def path(self) -> list[Widths]:
        """From the narrowest widths to the full ones. Each step down loses least for what it saves."""
        allowed = self._allowed(fast=True)
        marginals = list(map(_marginal_losses, self.losses, allowed))
        levels = np.array([len(widths) - 1 for widths in allowed])
        widths, marginal = self.cost.full.copy(), np.array([own[-1] for own in marginals])
        path = [widths.copy()]
        while levels.any():
            prices = marginal / np.maximum(self.cost.marginal(widths), 1e-9)
            stack = int(np.argmin(np.where(levels > 0, prices, np.inf)))
            levels[stack] -= 1
            widths[stack], marginal[stack] = allowed[stack][levels[stack]], marginals[stack][levels[stack]]
            path.append(widths.copy())
        return path[::-1]

    def within(self, budget: float, slack: float) -> Widths:
        """The best widths that cost at most `budget`. They are fast ones, unless those leave over `slack` of it."""
        widths = next((widths for widths in self.path[::-1] if self.cost(widths) <= budget), self.path[0])
        least, full = (1 - slack) * budget, self.cost.full
        for fast in (True, False):
            widths = self._filled(widths, budget, fast, full)
            if self.cost(widths) >= least:
                return widths
        # No further step fits, but giving one up may make room for others that fit better.
        trades = []
        for stack in np.flatnonzero(widths > self.multiples).tolist():
            narrower, limits = widths.copy(), full.copy()
            narrower[stack] = limits[stack] = (widths[stack] - 1) // self.multiples[stack] * self.multiples[stack]
            trades.append(self._filled(narrower, budget, False, limits))
        return min(
            (trade for trade in trades if least <= self.cost(trade) <= budget), key=self.loss, default=widths
        )

    def loss(self, widths: Widths) -> float:
        return float(sum(own[width] for own, width in zip(self.losses, widths, strict=True)))

    def _filled(self, widths: Widths, budget: float, fast: bool, limits: Widths) -> Widths:
        """Widen by one step at a time, wherever that saves most loss for its cost, while the budget lasts."""
        allowed = self._allowed(fast)
        while True:
            steps, spent = [], self.cost(widths)
            for stack in np.flatnonzero(widths < limits).tolist():
                wider = widths.copy()
                wider[stack] = allowed[stack][allowed[stack] > widths[stack]][0]
                if (cost := self.cost(wider)) <= budget:
                    saved = self.losses[stack][widths[stack]] - self.losses[stack][wider[stack]]
                    steps.append((saved / max(cost - spent, 1), wider))
            if not steps:
                return widths
            widths = max(steps, key=lambda step: step[0])[1]

    def _allowed(self, fast: bool) -> list[np.ndarray]:
        return [
            allowed_widths(int(full), own, fast) for full, own in zip(self.cost.full, self.multiples, strict=True)
        ]


def _marginal_losses(losses: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """For each width, the loss that a unit of the step up to it saves, along the convex hull of the losses."""
    sizes = np.diff(widths)
    saved = -np.diff(losses[widths]) / sizes
    return np.append(np.inf, isotonic_regression(saved, weights=sizes, increasing=False).x if len(sizes) else [])
