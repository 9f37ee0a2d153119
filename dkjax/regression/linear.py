"""The linear model that a table's network is compared with."""

import numpy as np

from dkjax.regression.folds import Fold, Targets
from dkjax.shrinking.least_squares import LeastSquares
from dkjax.spectra.stream import spectrum

LONG_TABLE = 100_000


def linear_predictions(fold: Fold) -> Targets:
    """On the held-out rows. A long table needs no tuned ridge, so its moments stand in for its rows."""
    from sklearn.linear_model import RidgeCV

    x, y = fold.held_out_rows
    if fold.training.sum() > LONG_TABLE:
        joint, inputs = spectrum(np.hstack([fold.x, fold.y]), mask=fold.training), x.shape[1]
        problem = LeastSquares.of(joint.mean, joint.covariance, np.zeros((inputs, y.shape[1])), bias=True)
        weight, bias = problem.refit(np.arange(inputs))
        return x @ weight + bias
    ridge = RidgeCV(alphas=np.logspace(-4, 4, 17)).fit(*(a[fold.training].astype(float) for a in (fold.x, fold.y)))
    return ridge.predict(x.astype(float)).reshape(y.shape)
