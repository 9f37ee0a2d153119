"""The method "bayes" for a table: choose among a few models on held-out rows, then sample on every row."""

from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from dkjax.posterior.chains import Checkpoint
from dkjax.posterior.posterior import Posterior
from dkjax.posterior.sampling import require_few_parameters, sample_posterior
from dkjax.regression.choosing import best_radius
from dkjax.regression.conformal import Conformal
from dkjax.regression.folds import Fold, Folds, Inputs, Targets
from dkjax.regression.repeats import Dataset
from dkjax.regression.sizing import Sizing, Tested, describe
from dkjax.regression.wide_network import Trainer
from dkjax.runtime.progress import Progress

MAX_ROWS = 100_000
LAM = 1e-2  # a posterior averages over many networks, so each can be narrower than a single fit
WIDTHS = (16, 24, 32, 48, 64)  # few sizes, so that few programs are compiled
EXTREME_LEVEL = 1e-6  # float32 finds no quantile further out

Noise = Literal["constant", "varying"]


class Sampling(NamedTuple):
    """The user's settings. None leaves the widths or the wide network's radius to be chosen."""

    hidden: tuple[int, ...] | None
    radius: float | None
    sampler: Literal["mclmc", "nuts"]
    effort: int | None
    checkpoint: Checkpoint | None


class Calibration(NamedTuple):
    """The candidates' scores on the choosing rows, and the winner's on the reporting rows."""

    candidates: dict[str, float]
    """Mean log predictive density, in the target's units."""
    chosen: str
    log_likelihood: float
    conformal: Conformal

    def coverage(self, level: float = 0.9) -> float:
        """The share of reporting rows inside intervals that were calibrated on the choosing rows alone."""
        return self.conformal.coverage(level)


def calibrated_interval(
    posterior: Posterior, conformal: Conformal, x: Inputs, level: float
) -> tuple[Targets, Targets]:
    """Each output's predictive interval, at the level that held a share `level` of its held-out targets."""
    levels = np.clip(conformal.threshold(level).astype(float), EXTREME_LEVEL, 1 - EXTREME_LEVEL)
    ends = [np.array(posterior.interval(x, own))[..., output] for output, own in enumerate(levels)]
    low, high = np.stack(ends, axis=-1)
    return low, high


def fit_bayes(
    data: Dataset, folds: Folds, trainer: Trainer, settings: Sampling, progress: Progress
) -> tuple[Posterior, Sizing, Calibration]:
    (choosing,), (reporting,), final = folds
    rows, hidden = len(data.y), settings.hidden
    if rows > MAX_ROWS:
        raise ValueError(f"sampling is limited to {MAX_ROWS:,} rows, not {rows:,}; use the method 'erm'")
    require_few_parameters((final.x.shape[1], *(hidden or WIDTHS[:1] * len(trainer.hidden)), final.y.shape[1]))
    (wide,) = best_radius([choosing], trainer, settings.radius, progress)
    if hidden is None:
        needed = max(wide.widths(LAM))
        hidden = (min((width for width in WIDTHS if width >= needed), default=WIDTHS[-1]),) * len(trainer.hidden)

    def sample(noise: Noise, trial: bool) -> Posterior:
        fold, stage = (choosing, f"trying {noise} noise") if trial else (final, "sampling")
        return sample_posterior(
            jax.random.fold_in(trainer.key, 0 if trial else 1),
            fold.x[:rows],
            fold.y[:rows],
            mask=fold.training[:rows] / data.copies.sizes[data.copies.of_row],  # copies share one row's likelihood
            noise_floor=_noise_floor(fold),
            hidden=hidden,
            noise=noise,
            activation=trainer.activation,
            sampler=settings.sampler,
            chains=2 if trial else 4,
            warmup=60 if trial else 80,
            draws=40 if trial else 80,
            effort=settings.effort or int(np.clip(256 * (2000 / rows) ** 0.5, 64, 256)),
            checkpoint=settings.checkpoint,
            progress=lambda _, done: progress(stage, done),
        )

    trials = {"constant": sample("constant", trial=True), "varying": sample("varying", trial=True)}
    usable = {noise: trial for noise, trial in trials.items() if trial.verdict.status != "failed"}
    densities = {noise: _log_densities(trial, choosing) for noise, trial in usable.items()}
    noise = _better(densities, data.families.of_row[choosing.held_out])
    trial = trials[noise]
    posterior = sample(noise, trial=False) if usable else trial
    if posterior.verdict.status == "failed":
        raise FloatingPointError(f"sampling failed; the method 'erm' needs none. {posterior.verdict}")
    held_out = np.append(choosing.held_out, reporting.held_out)
    levels = np.abs(2 * trial.cdf(choosing.x[held_out], choosing.y[held_out]) - 1)
    calibration = Calibration(
        candidates={f"{name} noise": float(values.mean()) for name, values in densities.items()},
        chosen=f"{noise} noise",
        log_likelihood=float(_log_densities(trial, reporting).mean()),
        conformal=Conformal.of(levels, data.families.of_row[held_out]),
    )
    notes = [
        f"The small network is the posterior mean, with {calibration.chosen}. On those rows its 90% intervals "
        f"covered {calibration.coverage():.0%}, and its log-likelihood was {calibration.log_likelihood:.3g} a row.",
        *posterior.remarks(),
    ]
    test = Tested(reporting, reporting.predict(wide.network), trial.predict(reporting.x[reporting.held_out]))
    return posterior, describe(data, wide, LAM, posterior.networks.sizes, [test], notes), calibration


def _noise_floor(fold: Fold) -> Float[np.ndarray, " outputs"]:
    """The rounding error of a target recorded in coarse steps, which no density should claim to beat."""
    steps = [np.diff(np.unique(column)) for column in fold.y[fold.training].T]
    return np.array([max(gaps.min() / 12**0.5 if len(gaps) > 1 else 0, 1e-3) for gaps in steps])


def _log_densities(posterior: Posterior, fold: Fold) -> Float[np.ndarray, " rows"]:
    """Of the held-out targets, in their own units."""
    return posterior.log_likelihood(*fold.held_out_rows).astype(float) - fold.target.log_volume


def _better(densities: dict[str, Float[np.ndarray, " rows"]], families: Int[np.ndarray, " rows"]) -> Noise:
    """Varying noise includes constant noise and forgives outliers, so it yields only to a clear lead."""
    if len(densities) < 2:
        return "constant" if "constant" in densities else "varying"
    lead = densities["constant"] - densities["varying"]
    return "constant" if lead.mean() > lead.std() / len(np.unique(families)) ** 0.5 else "varying"
