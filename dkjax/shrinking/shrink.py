"""Making a model narrower, with an error measured on rows that neither fitted nor chose anything."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Literal, cast

import numpy as np
from jaxtyping import PyTree

from dkjax.models.adapters import adapt
from dkjax.models.adapters.common import Call
from dkjax.models.costs import Widths
from dkjax.models.model import LayerFilter, Model, device_count, read_model
from dkjax.models.rebuilding import rebuilt, verified
from dkjax.network.layers import Network
from dkjax.runtime.annotations import Numbers
from dkjax.runtime.progress import Progress, silent
from dkjax.runtime.threads import one_blas_thread
from dkjax.shrinking.cutting import Cut
from dkjax.shrinking.fitting import Budgeted, Fitter, Method, cost_of, multiples
from dkjax.shrinking.holdout import split_rows
from dkjax.shrinking.losses import DISTANCES, Loss
from dkjax.shrinking.measuring import Meter
from dkjax.shrinking.result import Shrunk
from dkjax.shrinking.rows import Mask, collect_rows
from dkjax.spectra.moments import MAX_JOINT_WIDTH

SMALL_LAYER = 1024  # inputs plus outputs; up to here, spinning BLAS threads cost XLA more than they save

Shares = dict[Budgeted, float | None]
GivenWidths = Numbers | Sequence[int] | Mapping[str, int] | None


def shrink(
    model: object,
    data: object,
    *,
    flops: float | None = None,
    parameters: float | None = None,
    tolerance: float | None = None,
    keep: float | None = None,
    widths: GivenWidths = None,
    validation: object = None,
    groups: Numbers | None = None,
    variables: PyTree = None,
    call: Call | None = None,
    layers: LayerFilter = None,
    mask: Mask = None,
    loss: Loss | str = "rms",
    tune: bool | int = True,
    augment: bool = True,
    effort: float = 1.0,
    multiple_of: int = 1,
    method: Literal["elimination", "leverage"] = "elimination",
    seed: int = 0,
    progress: Progress = silent,
) -> Shrunk:
    """Remove the units, heads and channels that matter least, refit the layers that read them, and tune the result.

    Give one of `flops`, `parameters`, `tolerance`, `keep` and `widths`. The caller's model is not changed.

    Args:
        model, data, variables, call, layers, mask: as for `analyze`. No labels are needed.
        flops, parameters: the share of the original's multiply-adds, or of its parameters, that may remain.
        tolerance: the largest error to accept; the narrowest model found to meet it is returned.
        keep: the share of units to keep, shared out between the layers.
        widths: one for each layer that can shrink, or a dict for some of them.
        validation: the inputs on which to report the error. By default some of `data` is held out for that.
        groups: a label for each row of `data`. Rows with one label, such as one patient's, are held out together.
        loss: "rms" is the output's root-mean-square change over its standard deviation, and "kl" is for logits.
            A function `loss(original_output, output)` gives a value for each example, or their mean.
        tune: whether to train the result towards the original's outputs, or for how many steps.
        augment: whether a small table or a short text may be filled out with synthetic rows for fitting.
        effort: scales the work that is spent on ranking units, correcting and tuning.
        multiple_of: makes the chosen widths multiples of this.
        method: "leverage" builds Theorem 1's network instead, and never tunes it.
    """
    shares: Shares = {"flops": flops, "parameters": parameters, "keep": keep}
    settings = Method(method, tune, augment, effort, multiple_of)
    _check_request(shares, tolerance, widths, loss, settings)
    if method == "leverage" and not (isinstance(model, Network) and layers is None):
        raise ValueError("the method 'leverage' is for a whole Network")
    if validation is not None and mask is not None and not callable(mask):
        raise ValueError("with validation=, mask must be a function from a batch to its mask")
    random = np.random.default_rng(seed)
    parts = split_rows(
        random,
        collect_rows(data, mask),
        None if validation is None else collect_rows(validation, mask),
        None if groups is None else np.asarray(groups),
        searching=tolerance is not None,
    )
    wide = read_model(model, parts.fit.inputs, variables, call, layers)
    widest = _widest_layer(wide)
    trial_batch = parts.fit.take(np.arange(4 * device_count(wide.params)) % parts.fit.examples).inputs
    wide = verified(wide, trial_batch)
    fit = _request(wide, shares, tolerance, widths, multiple_of)
    with one_blas_thread() if widest <= SMALL_LAYER else nullcontext():
        fitter = Fitter(Meter(wide, loss, parts.fit), parts, settings, random, progress)  # pyright: ignore
        cut = fit(fitter)
        progress("reporting the error", 0)
        return _reported(fitter, cut, rebuilt(wide, cut.params, cut.kept, trial_batch), tolerance)


def _request(
    model: Model, shares: Shares, tolerance: float | None, widths: GivenWidths, multiple_of: int
) -> Callable[[Fitter], Cut]:
    """What to ask of the fitter. A size that the model cannot have is refused here, before any long work."""
    if tolerance is not None:
        return lambda fitter: fitter.meeting(tolerance)
    if widths is not None:
        named = _named_widths(widths, model)
        return lambda fitter: fitter.attempt(named)[0]
    budgeted: Budgeted = next(name for name in shares if shares[name] is not None)  # pyright: ignore
    share = cast(float, shares[budgeted])
    cost = cost_of(model, budgeted)
    least = cost(np.minimum(multiples(model, multiple_of), cost.full)) / cost.total
    if budgeted != "keep" and least > share:
        raise ValueError(
            f"{budgeted}={share:g} is out of reach: at its narrowest, the model keeps {least:.3g} of them. "
            "analyze says why layers are left whole"
        )
    return lambda fitter: fitter.within(
        budgeted, round(share * cost.total) if budgeted == "keep" else share * cost.total
    )


def _reported(fitter: Fitter, cut: Cut, small: object, tolerance: float | None) -> Shrunk:
    """The error and the speed are measured on the very model that is returned."""
    model, meter, report = fitter.model, fitter.meter, fitter.parts.report
    adapted, sources = adapt(small, call=model.call), cut.sources or cut.kept
    error = meter.error(adapted.params, report, adapted.apply)
    if not math.isfinite(error.value):
        raise ValueError("the model's output holds a NaN or an infinity for some of the held-out rows")
    kept = {name: np.array([sources[group.name] for group in stack]) for name, stack in model.stacks.items()}
    widths = np.array([units.shape[1] for units in kept.values()])
    return Shrunk(
        model=small,
        widths=dict(zip(kept, widths.tolist(), strict=True)),
        original_widths=model.widths,
        kinds={name: stack[0].kind for name, stack in model.stacks.items()},
        kept={name: units if len(units) > 1 else units[0] for name, units in kept.items()},
        error=error.value,
        standard_error=error.standard_error,
        untuned_error=(error if cut.untuned is None else meter.error(cut.untuned, report)).value,
        loss="custom" if callable(meter.loss) else meter.loss,
        tolerance=tolerance,
        parameters=model.parameters(widths),
        original_parameters=model.parameters.total,
        flops=model.flops(widths),
        original_flops=model.flops.total,
        speedup=meter.speedup(adapted, report.rows),
        standalone=not adapted.masks,
        augmentation=fitter.augmented.method,
        synthetic_rows=fitter.augmented.rows.examples - fitter.parts.fit.examples,
        curve=tuple(sorted(fitter.measured, key=lambda candidate: candidate.parameters)),
        estimated_curve=tuple(fitter.estimated_curve()),
        left_whole=model.left_whole,
        left_whole_shares=model.left_whole_shares,
    )


def _check_request(shares: Shares, tolerance: float | None, widths: object, loss: object, method: Method) -> None:
    if sum(size is not None for size in (*shares.values(), tolerance, widths)) != 1:
        raise ValueError("give exactly one of flops, parameters, tolerance, keep and widths")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or positive, not {tolerance}")
    for name, share in shares.items():
        if share is not None and not 0 < share <= 1:
            raise ValueError(f"{name} is a share of the original's, above 0 and at most 1, not {share}")
    if not callable(loss) and loss not in DISTANCES:
        raise ValueError(f"loss must be one of {list(DISTANCES)} or a function of two outputs, not {loss!r}")
    if method.name not in ("elimination", "leverage"):
        raise ValueError(f"method must be 'elimination' or 'leverage', not {method.name!r}")
    if method.tune < 0 or method.multiple_of < 1 or not 0 < method.effort < math.inf:
        raise ValueError(f"tune cannot be negative, and multiple_of and effort must be positive; got {method}")


def _widest_layer(model: Model) -> int:
    sizes = {name: layer.features + layer.outputs for name, layer in model.readers.items()}
    for name, size in sizes.items():
        if size > MAX_JOINT_WIDTH:
            raise ValueError(
                f"layer {name} has {size:,} inputs and outputs, past the limit of {MAX_JOINT_WIDTH:,}; "
                "leave it out with layers="
            )
    return max(sizes.values(), default=0)


def _named_widths(widths: GivenWidths, model: Model) -> Widths:
    full = model.widths
    if not isinstance(widths, Mapping):
        if np.asarray(widths).shape != (len(full),):
            raise ValueError(f"widths needs one value for each of {list(full)}, not {widths}")
        widths = dict(zip(full, np.asarray(widths).tolist(), strict=True))
    for name, width in widths.items():
        if name not in full:
            reason = model.left_whole.get(name, f"the layers that can are {list(full)}")
            raise ValueError(f"{name!r} cannot shrink: {reason}")
        if not isinstance(width, int | np.integer) or not 1 <= width <= full[name]:
            raise ValueError(f"the width of {name} must be a whole number from 1 to {full[name]}, not {width}")
        if width % model.shards(name):
            raise ValueError(
                f"{name} is sharded, so its width must be a multiple of {model.shards(name)}, not {width}"
            )
    return np.array([widths.get(name, width) for name, width in full.items()], int)
