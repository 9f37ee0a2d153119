"""The Bayes estimator for a table: choose among a few models on held-out rows, then sample on every row."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from dkjax.posterior.chains import Checkpoint
from dkjax.posterior.posterior import Posterior, checked_level
from dkjax.posterior.sampling import require_few_parameters, sample_posterior
from dkjax.regression.folds import MAX_HELD_OUT, SMALL_TABLE, Fold
from dkjax.regression.sizing import Sizing, Trainer, best_radius, describe
from dkjax.runtime.progress import Progress

MAX_ROWS = 100_000
LAM = 1e-2  # a posterior averages over many networks, so each can be narrower than a single fit
WIDTHS = (16, 24, 32, 48, 64)  # few sizes, so that few programs are compiled
TRIAL = {"chains": 2, "warmup": 60, "draws": 40}
FINAL = {"chains": 4, "warmup": 80, "draws": 80}


class Sampling(NamedTuple):
    """The user's settings. None leaves the widths or the wide network's radius to be chosen."""

    hidden: tuple[int, ...] | None
    radius: float | None
    sampler: Any
    effort: int | None
    checkpoint: Checkpoint | None


class Calibration(NamedTuple):
    """The candidates' scores on the choosing rows, and the winner's on the reporting rows."""

    candidates: dict[str, float]
    """Mean log predictive density, in the target's units."""
    chosen: str
    log_likelihood: float
    choosing_levels: np.ndarray
    reporting_levels: np.ndarray
    """For each held-out target, the level of the narrowest predictive interval that holds it."""

    def nominal(self, level: float) -> float:
        """The predictive level whose intervals held this share of all the held-out targets."""
        return _conformal(np.append(self.choosing_levels, self.reporting_levels), level)

    def coverage(self, level: float = 0.9) -> float:
        """The share of reporting rows inside intervals that were calibrated on the choosing rows alone."""
        return float(np.mean(self.reporting_levels <= _conformal(self.choosing_levels, level)))


def _conformal(levels: np.ndarray, share: float) -> float:
    ordered = np.concatenate([[0], np.sort(levels, axis=None), [1]])
    nominal = np.interp(checked_level(share), np.linspace(0, 1, len(ordered)), ordered)
    return float(np.clip(nominal, 1e-6, 1 - 1e-6))


def fit_bayes(
    random: np.random.Generator,
    table: pd.DataFrame,
    y: np.ndarray,
    trainer: Trainer,
    settings: Sampling,
    progress: Progress,
) -> tuple[Posterior, Fold, Sizing, Calibration]:
    rows, hidden = len(y), settings.hidden
    if rows > MAX_ROWS:
        raise ValueError(f"sampling is limited to {MAX_ROWS:,} rows, not {rows:,}; use the method 'erm'")
    held = max(2, int(0.15 * rows)) if rows <= SMALL_TABLE else min(rows // 10, MAX_HELD_OUT)
    order = random.permutation(rows)
    split, final = Fold.of(table, y, order[: 2 * held]), Fold.of(table, y, order[:0])
    require_few_parameters((final.x.shape[1], *(hidden or WIDTHS[:1] * len(trainer.hidden)), y.shape[1]))
    choosing, reporting = (split._replace(held_out=part) for part in np.split(split.held_out, 2))
    (wide,) = best_radius([choosing], trainer, settings.radius, progress)
    if hidden is None:
        needed = max(wide.widths(LAM))
        hidden = (min((width for width in WIDTHS if width >= needed), default=WIDTHS[-1]),) * len(trainer.hidden)

    def sample(fold: Fold, noise: Any, stage: str, run: int, lengths: dict[str, Any]) -> Posterior:
        return sample_posterior(
            jax.random.fold_in(trainer.key, run),
            fold.x[:rows],
            fold.y[:rows],
            mask=fold.training[:rows],
            noise_floor=_noise_floor(fold),
            hidden=hidden,
            noise=noise,
            activation=trainer.activation,
            sampler=settings.sampler,
            effort=settings.effort or int(np.clip(256 * (2000 / rows) ** 0.5, 64, 256)),
            checkpoint=settings.checkpoint,
            progress=lambda _, done: progress(stage, done),
            **lengths,
        )

    trials = {noise: sample(split, noise, f"trying {noise} noise", 0, TRIAL) for noise in ("constant", "varying")}
    scores = {
        noise: _scores(trial, choosing) for noise, trial in trials.items() if trial.verdict.status != "failed"
    }
    noise = _better(scores)
    posterior = sample(final, noise, "sampling", 1, FINAL) if scores else trials[noise]
    if posterior.verdict.status == "failed":
        raise FloatingPointError(f"sampling failed; the method 'erm' needs none. {posterior.verdict}")
    x_report, y_report = reporting.held_out_rows
    calibration = Calibration(
        {f"{name} noise": float(score.mean()) for name, score in scores.items()},
        f"{noise} noise",
        float(_scores(trials[noise], reporting).mean()),
        *(np.abs(2 * trials[noise].cdf(*fold.held_out_rows) - 1) for fold in (choosing, reporting)),
    )
    notes = [
        f"The small network is the posterior mean, with {calibration.chosen}. On those rows its 90% intervals "
        f"covered {calibration.coverage():.0%}, and its log-likelihood was {calibration.log_likelihood:.3g} a row.",
        *posterior.remarks(),
    ]
    residuals = [(reporting, reporting.residuals(wide.network), y_report - trials[noise].predict(x_report))]
    sizes = posterior.networks.sizes
    return posterior, final, describe(wide, LAM, sizes, residuals, notes), calibration


def _noise_floor(fold: Fold) -> np.ndarray:
    """The rounding error of a target recorded in coarse steps, which no density should claim to beat."""
    steps = [np.diff(np.unique(column)) for column in fold.y[fold.training].T]
    return np.array([max(gaps.min() / 12**0.5 if len(gaps) > 1 else 0, 1e-3) for gaps in steps])


def _scores(posterior: Posterior, fold: Fold) -> np.ndarray:
    return posterior.log_likelihood(*fold.held_out_rows) - fold.target.log_volume


def _better(scores: dict[str, np.ndarray]) -> str:
    """Varying noise includes constant noise and forgives outliers, so it yields only to a clear lead."""
    if len(scores) < 2:
        return next(iter(scores), "varying")
    lead = scores["constant"] - scores["varying"]
    return "constant" if lead.mean() > lead.std() / len(lead) ** 0.5 else "varying"
