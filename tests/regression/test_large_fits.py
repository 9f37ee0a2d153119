"""Long tables, limits, and accelerators."""

import jax
import numpy as np
import pandas as pd

import dkjax as dk
from dkjax.regression import linear
from dkjax.regression.folds import Fold
from dkjax.regression.wide_network import Trainer
from dkjax.runtime import threads
from tests import oracles

X = np.random.default_rng(0).standard_normal((64, 3)).astype("f")
Y = np.abs(X[:, 0])
MANY_CATEGORIES = pd.DataFrame({"kind": pd.Categorical(np.arange(60_000) % 5000)})


def test_too_large_a_fit_is_refused_early_with_a_way_out():
    oracles.assert_refused_early(
        lambda: dk.Regressor().fit(MANY_CATEGORIES, np.arange(60_000)), "fewer columns and categories"
    )
    oracles.assert_refused_early(lambda: dk.Regressor("bayes", hidden=(4000, 4000)).fit(X, Y), "the method 'erm'")


def test_training_on_many_columns_makes_no_matrix_of_columns_by_columns():
    """Such a matrix, which the optimiser would factor again and again, makes the time grow with their cube."""

    def program(columns):
        x = np.zeros((64, columns), "f")
        options = {"hidden": (8,), "radii": dk.Radii(2.0, 2.0), "optimizer": "soap"}
        return str(jax.make_jaxpr(lambda key: dk.fit_erm(key, x, Y, **options))(jax.random.key(0)))

    assert "[100,100]" in program(100) and "[1000,1000]" not in program(1000)


def test_a_long_tables_linear_model_is_least_squares(monkeypatch):
    monkeypatch.setattr(linear, "LONG_TABLE", 10)
    fold = Fold.of(pd.DataFrame(X), (X[:, 1] + Y)[:, None], np.arange(10))
    x = np.column_stack([fold.x, np.ones(len(fold.x))])
    weight = np.linalg.lstsq(x[fold.training], fold.y[fold.training])[0]
    np.testing.assert_allclose(linear.linear_predictions(fold), (x @ weight)[:10], atol=1e-4)


def test_an_accelerator_trains_all_folds_and_radii_at_once_to_the_same_risks(monkeypatch):
    folds = [Fold.of(pd.DataFrame(X), y, np.arange(10)) for y in (np.abs(X[:, :1]), X[:, :1])]
    jobs = [(fold, radius) for fold in folds for radius in (0.5, 0.8)]

    def risks():
        networks = Trainer(jax.random.key(0), (16,), "relu", 300).train(jobs)
        pairs = zip(networks, jobs, strict=True)
        return [np.mean((oracles.forward(net, f.x) - f.y)[f.training] ** 2) for net, (f, _) in pairs]

    threaded = risks()
    monkeypatch.setattr(threads, "has_accelerator", lambda: True)
    monkeypatch.setattr(threads, "in_threads", None)
    np.testing.assert_allclose(risks(), threaded, rtol=0.03)
