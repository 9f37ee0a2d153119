"""A scikit-learn estimator that sizes its own network."""

from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dkjax.network.layers import layer_shapes
from dkjax.posterior.chains import Checkpoint
from dkjax.posterior.posterior import Posterior
from dkjax.regression.bayes import Sampling, calibrated_interval, fit_bayes
from dkjax.regression.choosing import choose
from dkjax.regression.folds import Targets, cross_validation, single_split
from dkjax.regression.frames import prediction_frame, training_frame, with_text_names
from dkjax.regression.least_squares import NetworkPredictor, fit_least_squares
from dkjax.regression.missing_codes import refuse_missing_codes
from dkjax.regression.repeats import find_repeats
from dkjax.regression.wide_network import Trainer
from dkjax.runtime.checks import require_finite
from dkjax.runtime.progress import Progress, silent

MIN_ROWS = 10

TableLike = Any  # whatever scikit-learn takes: a data frame, an array or nested lists


class Regressor(RegressorMixin, BaseEstimator):
    """A norm-constrained regression network whose widths come from its layers' degrees of freedom.

    It scales its own inputs and target. In a data frame, columns of text are categories.

    Args:
        method: "erm" minimises the squared error over the paper's class F, with conformal intervals.
            "bayes" samples the posterior under the uniform-ball prior, with radii and noise learned.
        hidden: "auto" trains a network of widths `start` and shrinks it; a tuple is trained as it is.
        radius: of every ball in the ERM fits, on standardised data; "auto" picks it on held-out rows.
        steps: of each training run; by default 1,200 to 12,000, growing with the rows.
        sampler, effort: for "bayes", as in `sample_posterior`.
        impute: whether to fill missing numbers with the training median instead of refusing them.

    Attributes:
        network_: for "erm", the fitted `Network`, from standardised inputs to standardised targets.
        posterior_, calibration_: for "bayes", the draws with their verdict, and held-out scores.
        conformal_: the sorted held-out scores that calibrate the intervals.
        sizing_: each layer's widths and `N`, and held-out errors. It prints as a table.
    """

    def __init__(
        self,
        method: Literal["erm", "bayes"] = "erm",
        *,
        hidden: Literal["auto"] | Sequence[int] = "auto",
        start: Sequence[int] = (72, 72, 72),
        radius: Literal["auto"] | float = "auto",
        activation: str = "relu",
        steps: int | None = None,
        sampler: Literal["mclmc", "nuts"] = "mclmc",
        effort: int | None = None,
        impute: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.method = method
        self.hidden = hidden
        self.start = start
        self.radius = radius
        self.activation = activation
        self.steps = steps
        self.sampler: Literal["mclmc", "nuts"] = sampler
        self.effort = effort
        self.impute = impute
        self.random_state = random_state

    def fit(
        self,
        X: TableLike,
        y: TableLike,
        *,
        groups: TableLike | None = None,
        not_missing: Sequence[float] = (),
        progress: Progress = silent,
        checkpoint: Checkpoint | None = None,
    ) -> Self:
        """Make every choice on some held-out rows, measure the error on others, then fit on every row.

        `groups` has a label for each row, such as its patient. Rows with one label are held out together, as
        copies of a row always are, so the error and the intervals are those for a new group.
        A value such as -9999 far from the rest of its column stops the fit, unless it is among `not_missing`.
        With a `dk.Checkpoints` and a fixed `random_state`, sampling resumes where a killed fit stopped.
        """
        self._check_settings()
        table, units, notes = training_frame(self._table(X), self.impute)
        if y is None:
            raise ValueError("Regressor requires y to be passed, but the target y is None")
        targets = _targets(y, len(table))
        refuse_missing_codes(pd.DataFrame(targets, table.index, ["y"] * targets.shape[1]), table, not_missing)
        data = find_repeats(table, targets, groups)
        if data.independent_rows < MIN_ROWS:
            related = f", which copies and groups make {data.independent_rows}" * (len(table) >= MIN_ROWS)
            raise ValueError(f"fitting needs {MIN_ROWS} independent rows, but n_samples = {len(table)}{related}")
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        random = np.random.default_rng(seed)
        hidden = None if isinstance(self.hidden, str) else tuple(self.hidden)
        radius = None if self.radius == "auto" else float(self.radius)
        trainer = Trainer(jax.random.key(seed), hidden or tuple(self.start), self.activation, self.steps)
        if self.method == "erm":
            folds = cross_validation(random, data)
            recipe = choose(folds.choosing, trainer, radius, hidden is None, progress)
            (self.network_, self.noise_, self.conformal_), self.sizing_ = fit_least_squares(
                data, folds, recipe, progress
            )
            self.posterior_, self.calibration_ = None, None
        else:
            folds = single_split(random, data)
            settings = Sampling(hidden, radius, self.sampler, self.effort, checkpoint)
            self.posterior_, self.sizing_, self.calibration_ = fit_bayes(data, folds, trainer, settings, progress)
            self.network_, self.noise_, self.conformal_ = None, None, self.calibration_.conformal
        self.encoding_, self.target_ = folds.final.encoding, folds.final.target
        self.flat_target_ = np.asarray(y).ndim == 1
        self.units_ = units
        self.sizing_.notes.extend(notes)
        validate_data(self, with_text_names(X), skip_check_array=True)
        return self

    def predict(self, X: TableLike, return_std: bool = False) -> Any:
        """The prediction for each row and, if asked, the standard deviation of a new observation there."""
        table, predictor = self._known_table(X), self._predictor()
        mean = self.target_.restore(np.concatenate([predictor.predict(x) for x in self.encoding_.batches(table)]))
        if not return_std:
            return self._shaped(mean)
        std = np.concatenate([predictor.std(x) for x in self.encoding_.batches(table)])
        return self._shaped(mean), self._shaped(std * self.target_.spread)

    def predict_interval(
        self, X: TableLike, level: float = 0.9, of: Literal["observation", "mean"] = "observation"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of an interval for a new observation or, with "bayes", for the mean.

        An interval for an observation is calibrated on the rows that `fit` held out.
        """
        table = self._known_table(X)
        batches = self.encoding_.batches(table)
        if self.posterior_ is not None and of == "observation":
            parts = [calibrated_interval(self.posterior_, self.conformal_, x, level) for x in batches]
        else:
            parts = [self._predictor().interval(x, level, of) for x in batches]
        low, high = np.concatenate(parts, axis=1)
        return self._shaped(self.target_.restore(low)), self._shaped(self.target_.restore(high))

    def log_likelihood(self, X: TableLike, y: TableLike) -> Float[np.ndarray, " rows"]:
        """The log predictive density of each row's `y`, in the target's units."""
        table = self._known_table(X)
        targets = _targets(y, len(table))
        if targets.shape[1] != len(self.target_.spread):
            raise ValueError(f"y has {targets.shape[1]} columns, but the model predicts {len(self.target_.spread)}")
        if not self.target_.spread.all():
            raise ValueError("the target was constant in training, so it has no density")
        size = self.encoding_.batch_rows
        parts = np.split(self.target_.standardise(targets), range(size, len(table), size))
        densities = map(self._predictor().log_likelihood, self.encoding_.batches(table), parts)
        return np.concatenate(list(densities)) - self.target_.log_volume

    def unfamiliar(self, X: TableLike) -> Bool[np.ndarray, "rows columns"]:
        """For each cell of `X`, whether it lies outside the training range or is an unseen category."""
        table = self._known_table(X)
        return self.encoding_.unfamiliar(table)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = self.impute
        return tags

    def _predictor(self) -> Posterior | NetworkPredictor:
        if self.network_ is None or self.noise_ is None:
            return cast(Posterior, self.posterior_)
        return NetworkPredictor(self.network_, self.noise_, self.conformal_)

    def _check_settings(self) -> None:
        if self.method not in ("erm", "bayes"):
            raise ValueError(f"method must be 'erm' or 'bayes', not {self.method!r}")
        widths = self.start if isinstance(self.hidden, str) and self.hidden == "auto" else self.hidden
        if np.ndim(widths) != 1 or len(widths) == 0:
            raise ValueError(f"hidden must be 'auto' or a tuple of widths, not {widths!r}")
        layer_shapes((1, *widths, 1))
        if self.radius != "auto" and (isinstance(self.radius, str) or not self.radius > 0):
            raise ValueError(f"radius must be 'auto' or a positive number, not {self.radius!r}")

    def _table(self, X: TableLike) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame) and 0 not in X.shape:
            return X
        return pd.DataFrame(check_array(X, dtype=float, ensure_all_finite=False, estimator=self))  # pyright: ignore

    def _known_table(self, X: TableLike) -> pd.DataFrame:
        check_is_fitted(self)
        table = self._table(X)
        validate_data(self, with_text_names(X), skip_check_array=True, reset=False)
        return prediction_frame(table, self.encoding_, self.units_, self.impute)

    def _shaped(self, values: Targets) -> Float[np.ndarray, "rows *outputs"]:
        return values[:, 0] if self.flat_target_ else values


def _targets(y: TableLike, rows: int) -> Targets:
    targets: Any = check_array(y, ensure_2d=False, dtype=float, ensure_all_finite=False)  # pyright: ignore
    if len(targets) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(targets)}")
    require_finite("y", targets)
    return targets.reshape(rows, -1)
