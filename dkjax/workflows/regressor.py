"""A scikit-learn estimator that sizes its own network."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dkjax.network.layers import layer_shapes
from dkjax.network.rows import require_finite
from dkjax.workflows.encoding import require_complete
from dkjax.workflows.folds import make_folds, predictions
from dkjax.workflows.records import Progress, silent
from dkjax.workflows.sizing import Trainer, choose, fit_chosen

MIN_ROWS = 10


class Regressor(RegressorMixin, BaseEstimator):
    """A norm-constrained regression network whose widths come from its layers' degrees of freedom.

    It scales its own inputs and target. In a data frame, columns of text are categories.

    Args:
        method: "erm" minimises the squared error over the paper's class F.
        hidden: "auto" trains a network of widths `start` and shrinks it; a tuple is trained as it is.
        radius: of every weight's and bias's ball, on standardised data; "auto" picks it on held-out rows.
        steps: of each training run; by default 1,200 to 12,000, growing with the rows.
        impute: whether to fill missing numbers with the training median instead of refusing them.

    Attributes:
        network_: the fitted `Network`, from standardised inputs to standardised targets.
        sizing_: each layer's widths and `N`, and held-out errors. It prints as a table.
    """

    def __init__(
        self,
        method: Literal["erm"] = "erm",
        *,
        hidden: Literal["auto"] | Sequence[int] = "auto",
        start: Sequence[int] = (80, 80, 80),
        radius: Literal["auto"] | float = "auto",
        activation: str = "relu",
        steps: int | None = None,
        impute: bool = False,
        random_state: Any = None,
    ) -> None:
        self.method = method
        self.hidden = hidden
        self.start = start
        self.radius = radius
        self.activation = activation
        self.steps = steps
        self.impute = impute
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, progress: Progress = silent) -> Self:
        """Choose the radius and widths, measure the error on other rows, then fit on every row."""
        self._check_settings()
        table = self._table(X)
        if y is None:
            raise ValueError("Regressor requires y to be passed, but the target y is None")
        targets = _targets(y, len(table))
        if len(table) < MIN_ROWS:
            raise ValueError(f"fitting needs at least {MIN_ROWS} rows, but n_samples = {len(table)}")
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        folds = make_folds(np.random.default_rng(seed), table, targets)
        auto = isinstance(self.hidden, str)
        hidden: Any = self.start if auto else self.hidden
        trainer = Trainer(jax.random.key(seed), tuple(hidden), self.activation, self.steps)
        radius = None if self.radius == "auto" else float(self.radius)
        choice = choose(folds.choosing, trainer, radius, auto, progress)
        self.network_, self.sizing_ = fit_chosen(folds, choice, progress)
        self.encoding_, self.target_ = folds.final.encoding, folds.final.target
        self.flat_target_ = np.asarray(y).ndim == 1
        validate_data(self, X, skip_check_array=True)
        return self

    def predict(self, X: Any) -> Any:
        """The prediction for each row, in the target's units and shape."""
        x = self._inputs(X)
        return self._shaped(self.target_.restore(predictions(self.network_, x)))

    def unfamiliar(self, X: Any) -> np.ndarray:
        """For each cell of `X`, whether it lies outside the training range or is an unseen category."""
        table = self._known_table(X)
        return self.encoding_.unfamiliar(table)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = self.impute
        return tags

    def _check_settings(self) -> None:
        if self.method not in ("erm",):
            raise ValueError(f"method must be 'erm', not {self.method!r}")
        widths = self.start if isinstance(self.hidden, str) and self.hidden == "auto" else self.hidden
        if np.ndim(widths) != 1 or len(widths) == 0:
            raise ValueError(f"hidden must be 'auto' or a tuple of widths, not {widths!r}")
        layer_shapes((1, *widths, 1))
        if self.radius != "auto" and (isinstance(self.radius, str) or not self.radius > 0):
            raise ValueError(f"radius must be 'auto' or a positive number, not {self.radius!r}")

    def _table(self, X: Any) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame) and 0 not in X.shape:
            table = X.infer_objects()
        else:
            table = pd.DataFrame(check_array(X, dtype=float, ensure_all_finite=False, estimator=self))  # pyright: ignore
        require_complete(table, allow_missing=self.impute)
        return table

    def _known_table(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        table = self._table(X)
        validate_data(self, X, skip_check_array=True, reset=False)
        return table

    def _inputs(self, X: Any) -> np.ndarray:
        table = self._known_table(X)
        return self.encoding_.encode(table)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if self.flat_target_ else values


def _targets(y: Any, rows: int) -> np.ndarray:
    targets: Any = check_array(y, ensure_2d=False, dtype=float, ensure_all_finite=False)  # pyright: ignore
    if len(targets) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(targets)}")
    require_finite("y", targets)
    return targets.reshape(rows, -1)
