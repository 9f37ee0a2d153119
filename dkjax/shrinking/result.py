"""What `shrink` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import PyTree

from dkjax.models.layers import without_steps
from dkjax.runtime.tabular import Tabular
from dkjax.shrinking.fitting import Candidate

_UNITS = {"rms": "of the output's standard deviation", "kl": "mean KL divergence", "custom": "mean loss"}


@dataclass(frozen=True, repr=False)
class Shrunk(Tabular):
    """A narrower model and what it cost."""

    model: Any
    """Of the same kind as the original. For a function or Linen it is callable, and has `variables` and `apply`."""
    widths: dict[str, int]
    original_widths: dict[str, int]
    kinds: dict[str, str]
    """Whether each width counts units, channels or heads."""
    kept: dict[str, np.ndarray]
    """Which of the original units each layer's units came from. Layers under `scan` have a row for each step."""
    error: float
    """On held-out rows: the output's root-mean-square change over its standard deviation, or the mean loss."""
    standard_error: float
    """The error on new rows lies within twice this of `error`, at least 95% of the time."""
    untuned_error: float
    """What `error` was before tuning."""
    loss: str
    tolerance: float | None
    parameters: int
    original_parameters: int
    flops: int | None
    """Multiply-adds in the products and convolutions, for one example. A file of format 1 has None."""
    original_flops: int | None
    speedup: float | None
    """How many times as fast as the original it ran a batch, on the machine that shrank it."""
    standalone: bool
    """Whether the model's own code runs at the new widths. If not, `model` calls on dkjax to run it."""
    augmentation: str | None
    synthetic_rows: int
    curve: tuple[Candidate, ...]
    """Each size that was tried, with its error on the rows that choose."""
    estimated_curve: tuple[Candidate, ...]
    """An estimate for every size, of the error that a refit alone would leave."""
    left_whole: dict[str, str]
    left_whole_shares: dict[str, tuple[float, float]]
    """Those layers' shares of the original's parameters and multiply-adds."""

    @property
    def variables(self) -> PyTree:
        """The narrower variables of a function or a Linen module."""
        return self.model.variables

    @property
    def apply(self) -> Callable[..., PyTree]:
        """Like the original function, or the Linen module's `apply`, but for the narrower variables."""
        return self.model.apply

    def columns(self) -> dict[str, list]:
        return {
            "layer": list(self.widths),
            "counting": [f"{self.kinds[name]}s" for name in self.widths],
            "width before": list(self.original_widths.values()),
            "width after": list(self.widths.values()),
        }

    def remarks(self) -> list[str]:
        remarks = [f"Parameters: {self.original_parameters:,} -> {self.parameters:,}."]
        if self.speedup is not None:
            flops = f"{self.original_flops:,} -> {self.flops:,}"
            remarks.append(f"Multiply-adds for one example: {flops}. Measured speed-up: {self.speedup:.2f}.")
        margin = 2 * self.standard_error
        remarks.append(f"Held-out error: {self.error:.3g} +- {margin:.2g} at 95% confidence ({_UNITS[self.loss]}).")
        if self.tolerance is not None and self.widths == self.original_widths:
            remarks.append(f"No narrower model met the tolerance of {self.tolerance:g}; this is the original.")
        elif self.tolerance is not None and self.error > self.tolerance:
            remarks.append(f"That is above the tolerance of {self.tolerance:g}, which it met on other rows.")
        if self.augmentation:
            remarks.append(f"Fitting also used {self.synthetic_rows:,} synthetic rows ({self.augmentation}).")
        if not self.standalone:
            remarks.append("The model's code has its widths written in, so the result calls on dkjax to run it.")
        return remarks + left_whole_remarks(self.left_whole, self.left_whole_shares)


def left_whole_remarks(reasons: dict[str, str], shares: dict[str, tuple[float, float]]) -> list[str]:
    """One sentence for each reason why layers cannot shrink."""
    remarks = []
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, own in reasons.items() if own == reason]
        remark = f"Left whole ({reason}): {', '.join(dict.fromkeys(map(without_steps, names)))}"
        if known := [shares[name] for name in names if name in shares]:
            parameters, flops = np.sum(known, axis=0)
            remark += f", with {parameters:.1%} of the parameters and {flops:.1%} of the multiply-adds"
        remarks.append(f"{remark}.")
    return remarks
