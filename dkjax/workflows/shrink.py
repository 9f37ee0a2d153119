"""Making a model narrower, with an error measured on rows that neither fitted nor chose anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dkjax.compression.allocation import share_units
from dkjax.compression.distances import DISTANCES
from dkjax.compression.tuning import nearby_rows
from dkjax.models.protocol import Model, Params, narrow
from dkjax.workflows.adapt import adapt
from dkjax.workflows.cutting import Cut, Cutter, Tuning, tuned
from dkjax.workflows.passes import Error, Passes
from dkjax.workflows.records import Progress, Tabular, silent
from dkjax.workflows.rows import Mask, Rows, collect_rows

MIN_ROWS = 16
MAX_HELD_OUT = 8192
MAX_REFIT_ROWS = 32_768
TUNING_ROWS = 131_072


class Candidate(NamedTuple):
    """One point of the size-against-error curve, measured on the rows that choose."""

    widths: dict[str, int]
    parameters: int
    error: float


@dataclass(frozen=True, repr=False)
class Shrunk(Tabular):
    """A narrower model and what it cost."""

    model: Any
    widths: dict[str, int]
    error: float
    """On held-out rows: the output's root-mean-square change over its standard deviation, or the mean KL."""
    standard_error: float
    loss: str
    tolerance: float | None
    kept: dict[str, np.ndarray]
    """Which of the original units each layer's units came from."""
    original_widths: dict[str, int]
    parameters: int
    original_parameters: int
    curve: tuple[Candidate, ...]
    left_whole: dict[str, str]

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
            remarks.append(
                f"No narrower model met the tolerance of {self.tolerance:g}; this is the original."
            )
        elif self.tolerance is not None and self.error > self.tolerance:
            remarks.append(f"That is above the tolerance of {self.tolerance:g}, which it met on other rows.")
        return remarks + [f"{name} was left whole: {reason}." for name, reason in self.left_whole.items()]


def shrink(
    model: Any,
    data: Any,
    *,
    tolerance: float | None = None,
    widths: Sequence[int] | Mapping[str, int] | None = None,
    keep: float | None = None,
    validation: Any = None,
    mask: Mask = None,
    loss: Literal["rms", "kl"] = "rms",
    tune: bool | int = True,
    multiple_of: int = 1,
    seed: int = 0,
    progress: Progress = silent,
) -> Shrunk:
    """Remove the units that matter least to the output, refit the next layers, and tune the result.

    Give one of `tolerance`, `widths` and `keep`. The caller's model is not changed.

    Args:
        data: an array of inputs, or an iterable of batches. No labels are needed.
        tolerance: the largest error to accept; the narrowest model found to meet it is returned.
        widths: one for each layer that can shrink, or a dict for some of them.
        keep: the share of units to keep, shared out between the layers.
        validation: the inputs on which to report the error. By default some of `data` is held out for that.
        mask: true for the rows (or positions) to use: an array, or a function from a batch to one.
        loss: "rms" is the output's root-mean-square change over its standard deviation; "kl" is for logits.
        tune: whether to train the result towards the original's outputs, or for how many steps.
        multiple_of: makes the widths chosen for `tolerance` or `keep` multiples of this.
    """
    _check_request(tolerance, widths, keep, loss, tune, multiple_of)
    random = np.random.default_rng(seed)
    held_out = None if validation is None else collect_rows(validation, mask)
    fit, choose, report = _split(random, collect_rows(data, mask), held_out)
    adapted = adapt(model, fit)
    if not adapted.blocks:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in adapted.left_whole.items())
        raise ValueError(f"no layer of this model can shrink ({reasons})")
    search = _Search(Passes(adapted, fit, loss, seed), fit, choose, tune, multiple_of, random, progress)
    if tolerance is not None:
        cut = search.narrowest(tolerance)
    elif keep is not None:
        cut, _ = search.attempt(search.share(round(keep * sum(search.full.values()))))
    else:
        cut, _ = search.attempt(_named_widths(widths, adapted))
    params = narrow(cut.params, adapted.blocks, cut.kept)
    error = search.passes.error(params, report)
    return Shrunk(
        model=adapted.build(params),
        widths={name: len(units) for name, units in cut.kept.items()},
        error=error.value,
        standard_error=error.standard_error,
        loss=loss,
        tolerance=tolerance,
        kept=cut.kept,
        original_widths=search.full,
        parameters=_count(params),
        original_parameters=_count(adapted.params),
        curve=tuple(sorted(search.tried, key=lambda candidate: candidate.parameters)),
        left_whole=adapted.left_whole,
    )


class _Search:
    """Tries widths: fits on one set of rows, and judges on another."""

    def __init__(
        self,
        passes: Passes,
        fit: Rows,
        choose: Rows,
        tune: bool | int,
        multiple_of: int,
        random: np.random.Generator,
        progress: Progress,
    ) -> None:
        self.passes, self.choose, self.multiple_of, self.progress = passes, choose, multiple_of, progress
        self.full = {block.name: block.width for block in passes.model.blocks}
        self.tried: list[Candidate] = []
        plenty = _with_nearby_rows(random, fit)
        self.cutter = Cutter(passes, plenty[: min(max(len(fit), 8192), MAX_REFIT_ROWS)], progress)
        steps = 3000 if tune is True else int(tune)
        self.tuning = Tuning(plenty, steps, 128, 0.025, int(random.integers(2**31)))

    def share(self, total: int) -> dict[str, int]:
        costs = {name: ranking.costs for name, ranking in self.cutter.rankings.items()}
        return share_units(costs, total, self.multiple_of)

    def attempt(self, widths: dict[str, int], room: dict[str, int] | None = None) -> tuple[Cut, Error]:
        cut = self.cutter.cut(widths)
        if widths == self.full:
            return cut, Error(0.0, 0.0)
        cut = self.cutter.corrected(cut, self.choose, rounds=4)
        error = self.passes.error(cut.params, self.choose)
        if self.tuning.steps:
            self.progress(f"tuning {sum(widths.values())} units", 0)
            trained = tuned(self.passes, cut, self.tuning, room or widths)
            if (trained_error := self.passes.error(trained.params, self.choose)).value < error.value:
                cut, error = trained, trained_error
        size = _count(narrow(cut.params, self.passes.model.blocks, cut.kept))
        self.tried.append(Candidate(widths, size, error.value))
        return cut, error

    def narrowest(self, tolerance: float) -> Cut:
        """Bisect the number of units on a log scale, leaving two standard errors of margin."""
        best = self.cutter.cut(self.full)
        too_few, enough = sum(self.share(0).values()) - 1, sum(self.full.values())
        while enough - too_few > max(1, 0.06 * too_few):
            total = int(np.clip(round(np.sqrt(too_few * enough)), too_few + 1, enough - 1))
            widths = self.share(total)
            cut, error = self.attempt(widths, self._room(widths))
            if error.value + 2 * error.standard_error <= tolerance:
                best, enough = cut, total
            else:
                too_few = total
        return best

    def _room(self, widths: dict[str, int]) -> dict[str, int]:
        """One of four sizes of array that holds these widths, so that tuning compiles at most four times."""
        shares = max(widths[name] / full for name, full in self.full.items())
        share = 2.0 ** max(np.ceil(np.log2(shares)), -3)
        return {name: int(np.ceil(share * full)) for name, full in self.full.items()}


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
            raise ValueError(
                f"the width of {name} must be a whole number from 1 to {full[name]}, not {width}"
            )
    return full | {name: int(width) for name, width in widths.items()}


def _split(random: np.random.Generator, rows: Rows, report: Rows | None) -> tuple[Rows, Rows, Rows]:
    """The rows that fit, that choose and that report."""
    if len(rows) < MIN_ROWS:
        raise ValueError(f"shrink needs at least {MIN_ROWS} independent rows (or sequences), not {len(rows)}")
    rows = rows[random.permutation(len(rows))]
    held = min(len(rows) // 8, MAX_HELD_OUT)
    if report is None:
        report, rows = rows[:held], rows[held:]
    return rows[held:], rows[:held], report


def _with_nearby_rows(random: np.random.Generator, rows: Rows) -> Rows:
    """A small table of real-valued inputs, followed by new rows near its own. Other data stays as it is."""
    x = rows.inputs
    if not (isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind == "f" and rows.mask.ndim == 1):
        return rows
    total = min(TUNING_ROWS, 2**26 // x.shape[1])
    if len(x) > total // 4:
        return rows
    return Rows(np.vstack([x, nearby_rows(random, x, total - len(x))]), np.ones(total, bool))


def _count(params: Params) -> int:
    return sum(values.size for values in params.values())
