"""Pictures of results. Each function draws on the given matplotlib Axes, or on a new one, and returns it."""

from contextlib import suppress

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from dkjax.regression.regressor import Regressor, TableLike
from dkjax.shrinking.analyze import Analysis
from dkjax.shrinking.result import Shrunk
from dkjax.spectra.spectrum import Spectrum


def spectrum(result: Spectrum | Analysis, ax: Axes | None = None) -> Axes:
    """Eigenvalues against their rank, with the power law of Eq. 12 over the range that it was fitted on."""
    ax = _axes(ax, xlabel="rank", ylabel="eigenvalue / trace", xscale="log", yscale="log")
    for name, layer in _layers(result).items():
        values = layer.eigenvalues[layer.eigenvalues > layer.resolution] / layer.trace
        (line,) = ax.plot(np.arange(len(values)) + 1, values, ".-", markersize=3, label=name)
        with suppress(ValueError):  # too few eigenvalues for a fit
            decay = layer.decay()
            ranks = np.array([decay.first, decay.last], float)
            ax.plot(ranks, decay.a * ranks ** (-1 / decay.s) / layer.trace, "--", color=line.get_color())
            line.set_label(f"{name}, s = {decay.s:.2f}")
    return _with_legend(ax)


def dof(result: Spectrum | Analysis, ax: Axes | None = None) -> Axes:
    """`N` against `lam`, with the range that the rows support shaded."""
    ax = _axes(ax, xlabel="lam / trace", ylabel="degree of freedom N", xscale="log")
    for name, layer in _layers(result).items():
        shares, (estimate, low, high) = _dof_path(layer)
        (line,) = ax.plot(shares, estimate, label=name)
        ax.fill_between(shares, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return _with_legend(ax)


def bias_variance(
    result: Spectrum | Analysis, ax: Axes | None = None, *, n: int, noise: float, weight_norm: float = 1.0
) -> Axes:
    """Estimates of the two terms that Eq. 10 balances, at width `m = N(lam)`: `4 R^2 lam` and `noise^2 m^2 / n`.

    `R` is `weight_norm`, the norm of the weights that read the layer.
    """
    ax = _axes(ax, xlabel="width", ylabel="squared error (estimate)", xscale="log", yscale="log")
    widest = 2.0
    for name, layer in _layers(result).items():
        shares, (widths, _, _) = _dof_path(layer)
        ax.plot(widths, 4 * weight_norm**2 * shares * layer.trace, label=f"bias, {name}")
        widest = max(widest, widths.max())
    ends = np.array([1, widest])
    ax.plot(ends, noise**2 * ends**2 / n, "k--", label="variance")
    return _with_legend(ax)


def size_error(result: Shrunk, ax: Axes | None = None) -> Axes:
    """Error against the number of parameters: estimated for every size, and measured for those tried."""
    measure = "KL divergence" if result.loss == "kl" else "error / standard deviation"
    ax = _axes(ax, xlabel="parameters", ylabel=measure)
    for curve, style, label in [
        (result.estimated_curve, "-", "estimate, refit only"),
        (result.curve, "o", "tried"),
    ]:
        ax.plot([point.parameters for point in curve], [point.error for point in curve], style, label=label)
    ax.errorbar(result.parameters, result.error, 2 * result.standard_error, fmt="k*", label="result, held out")
    if result.tolerance is not None:
        ax.axhline(result.tolerance, color="0.5", linestyle=":", label="tolerance")
    ax.set_ylim(bottom=0)
    return _with_legend(ax)


def predicted(regressor: Regressor, ax: Axes | None = None, *, X: TableLike = None, y: TableLike = None) -> Axes:
    """Predictions against observations: for `X` and `y`, or else on the rows that `fit` held out for its error."""
    observed, predictions = regressor.sizing_.observed, regressor.sizing_.predicted
    if X is not None and y is not None:
        observed, predictions = np.asarray(y, float), regressor.predict(X)
    elif X is not None or y is not None:
        raise ValueError("pass both X= and y=, or neither")
    if observed is None or predictions is None:
        raise ValueError(
            "a saved Regressor holds none of your rows; pass X= and y=, best rows that it has not seen"
        )
    ax = _axes(ax, xlabel="observed", ylabel="predicted")
    ends = [observed.min(), observed.max()]
    ax.plot(ends, ends, color="0.5", linewidth=1)
    ax.scatter(observed, predictions, s=10, alpha=0.5, linewidths=0, rasterized=True)
    return ax


def calibration(regressor: Regressor, ax: Axes | None = None) -> Axes:
    """The share of held-out rows that intervals cover, where other held-out rows calibrated those intervals."""
    ax = _axes(ax, xlabel="level of the interval", ylabel="share of rows covered", xlim=(0, 1), ylim=(0, 1))
    levels = np.linspace(0.05, 0.95, 19)
    covered = [regressor.conformal_.coverage(level) for level in levels]
    rows = len(regressor.conformal_.second_half)
    chance = 2 * np.sqrt(2 * levels * (1 - levels) / rows)
    ax.fill_between(levels, levels - chance, levels + chance, color="0.9", label="expected by chance")
    ax.plot(levels, covered, "o-", markersize=3, label="measured")
    return _with_legend(ax)


def _axes(ax: Axes | None, **settings: object) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.set(**settings)
    return ax


def _with_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def _layers(result: Spectrum | Analysis) -> dict[str, Spectrum]:
    layers = result.layers if isinstance(result, Analysis) else {"activations": result}
    # Matplotlib would read what lies between two dollar signs as a formula.
    return {name.replace("$", r"\$"): layer for name, layer in layers.items() if layer.trace > 0}


def _dof_path(layer: Spectrum) -> tuple[Float[np.ndarray, " lams"], Float[np.ndarray, "3 lams"]]:
    shares = np.geomspace(1e-6, 1, 31)
    return shares, np.transpose([layer.dof_range(share * layer.trace)[:3] for share in shares])
