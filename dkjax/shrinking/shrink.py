"""Making a model narrower, with an error measured on rows that neither fitted nor chose anything."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dkjax.models.adapt import LayerFilter, adapt, verified
from dkjax.models.protocol import Model, narrow
from dkjax.models.traced import Call
from dkjax.network.layers import Network
from dkjax.runtime.progress import Progress, silent
from dkjax.runtime.tabular import Tabular, by_reason
from dkjax.runtime.threads import one_blas_thread
from dkjax.shrinking.distances import DISTANCES
from dkjax.shrinking.fitting import Candidate, LeverageSearch, Search
from dkjax.shrinking.holdout import split_rows
from dkjax.shrinking.passes import Passes
from dkjax.shrinking.rows import Mask, collect_rows

SMALL_BLOCK = 1024  # inputs plus outputs; up to here, spinning BLAS threads cost XLA more than they save
METHODS = {"elimination": Search, "leverage": LeverageSearch}


@dataclass(frozen=True, repr=False)
class Shrunk(Tabular):
    """A narrower model and what it cost."""

    model: Any
    """Of the same kind as the original. For Linen it is callable, and has `variables` and `apply`."""
    widths: dict[str, int]
    error: float
    """On held-out rows: the output's root-mean-square change over its standard deviation, or the mean KL."""
    standard_error: float
    untuned_error: float
    """What `error` was before tuning."""
    loss: str
    tolerance: float | None
    kept: dict[str, np.ndarray]
    """Which of the original units each layer's units came from."""
    original_widths: dict[str, int]
    parameters: int
    original_parameters: int
    curve: tuple[Candidate, ...]
    """Each size that was tried, with its error on the rows that choose."""
    estimated_curve: tuple[Candidate, ...]
    """An estimate for every size, of the error that a refit alone would leave."""
    left_whole: dict[str, str]
    augmentation: str | None
    synthetic_rows: int

    @property
    def variables(self) -> Any:
        """A Linen model's narrower variables."""
        return self.model.variables

    @property
    def apply(self) -> Any:
        """For a Linen model: like the module's `apply`, but for the narrower variables."""
        return self.model.apply

    def columns(self) -> dict[str, Any]:
        before, after = list(self.original_widths.values()), list(self.widths.values())
        return {"layer": list(self.widths), "width before": before, "width after": after}

    def remarks(self) -> list[str]:
        unit = "mean KL divergence" if self.loss == "kl" else "of the output's standard deviation"
        remarks = [
            f"Parameters: {self.original_parameters:,} -> {self.parameters:,}.",
            f"Held-out error: {self.error:.3g} +- {self.standard_error:.2g} ({unit}).",
        ]
        if self.tolerance is not None and self.widths == self.original_widths:
            remarks.append(f"No narrower model met the tolerance of {self.tolerance:g}; this is the original.")
        elif self.tolerance is not None and self.error > self.tolerance:
            remarks.append(f"That is above the tolerance of {self.tolerance:g}, which it met on other rows.")
        if self.augmentation:
            remarks.append(f"Fitting also used {self.synthetic_rows:,} synthetic rows ({self.augmentation}).")
        return remarks + by_reason(self.left_whole)


def shrink(
    model: Any,
    data: Any,
    *,
    tolerance: float | None = None,
    widths: Sequence[int] | Mapping[str, int] | None = None,
    keep: float | None = None,
    validation: Any = None,
    groups: Any = None,
    variables: Any = None,
    call: Call | None = None,
    layers: LayerFilter = None,
    mask: Mask = None,
    loss: Literal["rms", "kl"] = "rms",
    tune: bool | int = True,
    augment: bool = True,
    effort: float = 1.0,
    multiple_of: int = 1,
    method: Literal["elimination", "leverage"] = "elimination",
    seed: int = 0,
    progress: Progress = silent,
) -> Shrunk:
    """Remove the units that matter least to the output, refit the next layers, and tune the result.

    Give one of `tolerance`, `widths` and `keep`. The caller's model is not changed.

    Args:
        model, data, variables, call, layers, mask: as for `analyze`. No labels are needed.
        tolerance: the largest error to accept; the narrowest model found to meet it is returned.
        widths: one for each layer that can shrink, or a dict for some of them.
        keep: the share of units to keep, shared out between the layers.
        validation: the inputs on which to report the error. By default some of `data` is held out for that.
        loss: "rms" is the output's root-mean-square change over its standard deviation; "kl" is for logits.
        tune: whether to train the result towards the original's outputs, or for how many steps.
        multiple_of: makes the widths chosen for `tolerance` or `keep` multiples of this.
        method: "leverage" builds Theorem 1's network instead, and never tunes it.
    """
    _check_request(tolerance, widths, keep, loss, tune, multiple_of)
    if method not in METHODS or (method == "leverage" and not (isinstance(model, Network) and layers is None)):
        raise ValueError(f"method must be 'elimination' or, for a whole Network, 'leverage', not {method!r}")
    if validation is not None and mask is not None and not callable(mask):
        raise ValueError("with validation=, mask must be a function from a batch to its mask")
    random = np.random.default_rng(seed)
    held_out = None if validation is None else collect_rows(validation, mask)
    groups = None if groups is None else np.asarray(groups)
    fit, choose, report = split_rows(random, collect_rows(data, mask), held_out, groups, tolerance is not None)
    adapted = verified(adapt(model, fit.first(2).inputs, variables, call, layers))
    search = METHODS[method](
        Passes(adapted, fit, loss, seed), fit, choose, augment, effort, tune, multiple_of, random, progress
    )
    with one_blas_thread() if search.passes.widest <= SMALL_BLOCK else nullcontext():
        if tolerance is not None:
            cut = search.narrowest(tolerance)
        elif keep is not None:
            cut, _ = search.attempt(search.share(round(keep * sum(search.full.values()))))
        else:
            cut, _ = search.attempt(_named_widths(widths, adapted))
        progress("reporting the error", 0)
        params = narrow(cut.params, adapted.blocks, cut.kept)
        error = search.passes.error(params, report)
        estimated_curve = tuple(search.estimated(error))
    return Shrunk(
        model=adapted.build(params),
        widths={name: len(units) for name, units in cut.kept.items()},
        error=error.value,
        standard_error=error.standard_error,
        untuned_error=(error if cut.untuned is None else search.passes.error(cut.untuned, report)).value,
        loss=loss,
        tolerance=tolerance,
        kept=cut.sources or cut.kept,
        original_widths=search.full,
        parameters=adapted.count(params),
        original_parameters=adapted.count(adapted.params),
        curve=tuple(sorted(search.measured, key=lambda candidate: candidate.parameters)),
        estimated_curve=estimated_curve,
        left_whole=adapted.left_whole,
        augmentation=search.augmented.method,
        synthetic_rows=search.augmented.rows.examples - fit.examples,
    )


def _check_request(
    tolerance: float | None, widths: Any, keep: float | None, loss: str, tune: int, multiple_of: int
) -> None:
    if sum(goal is not None for goal in (tolerance, widths, keep)) != 1:
        raise ValueError("give exactly one of tolerance, widths and keep")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or positive, not {tolerance}")
    if keep is not None and not 0 < keep <= 1:
        raise ValueError(f"keep is a share above 0 and at most 1, not {keep}")
    if loss not in DISTANCES:
        raise ValueError(f"loss must be one of {list(DISTANCES)}, not {loss!r}")
    if tune < 0 or multiple_of < 1:
        raise ValueError(f"tune cannot be negative nor multiple_of below 1; got {tune} and {multiple_of}")


def _named_widths(widths: Any, model: Model) -> dict[str, int]:
    full = {block.name: block.width for block in model.blocks}
    if not isinstance(widths, Mapping):
        if np.shape(widths) != (len(full),):
            raise ValueError(f"widths needs one value for each of {list(full)}, not {widths}")
        widths = dict(zip(full, widths, strict=True))
    for name, width in widths.items():
        if name not in full:
            reason = model.left_whole.get(name, f"the layers that can are {list(full)}")
            raise ValueError(f"{name!r} cannot shrink: {reason}")
        if not isinstance(width, int | np.integer) or not 1 <= width <= full[name]:
            raise ValueError(f"the width of {name} must be a whole number from 1 to {full[name]}, not {width}")
    return full | {name: int(width) for name, width in widths.items()}
