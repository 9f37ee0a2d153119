"""Past a limit dkjax refuses before it allocates, and a Ctrl-C stops it wherever it is."""

import os
import signal
import threading
import tracemalloc
from concurrent.futures import CancelledError

import jax
import numpy as np
import pandas as pd
import pytest

import dkjax as dk
from dkjax.files.tables import ReadOptions, read_training_table
from dkjax.regression import linear
from dkjax.regression.folds import Fold
from dkjax.runtime.threads import in_threads, unless_stopped
from dkjax.training import descent
from tests import oracles

KEY, RADII = jax.random.key(0), dk.Radii(2.0, 1.0)
X = np.random.default_rng(0).standard_normal((64, 3)).astype("f")
Y = np.abs(X[:, 0])
WIDE = dk.Network(
    (dk.Layer(np.ones((3, 40_000), "f"), np.ones(40_000, "f")), dk.Layer(np.ones((40_000, 1), "f"), Y[:1]))
)
MANY_CATEGORIES = pd.DataFrame({"kind": pd.Categorical(np.arange(60_000) % 5000)})
TOO_LARGE = {
    "subset of the units": lambda: dk.Moments.zeros(100_000),
    "gram_eigenvalues": lambda: dk.spectrum(np.ones((2, 16_385), "f")),
    "leave it out with layers=": lambda: dk.shrink(WIDE, X, keep=0.5),
    "fewer columns and categories": lambda: dk.Regressor().fit(MANY_CATEGORIES, np.arange(60_000)),
    "fit_erm": lambda: dk.sample_posterior(KEY, X, Y, hidden=(400, 400)),
    "the method 'erm'": lambda: dk.Regressor("bayes", hidden=(4000, 4000)).fit(X, Y),
}


@pytest.mark.parametrize("way_out", TOO_LARGE)
def test_a_job_past_a_limit_is_refused_early_with_a_way_out(way_out):
    with pytest.raises(ValueError, match=way_out):
        TOO_LARGE[way_out]()  # the first call also imports
    tracemalloc.start()
    with pytest.raises(ValueError, match=way_out):
        TOO_LARGE[way_out]()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e7


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_file_past_a_limit_is_refused(suffix, tmp_path, monkeypatch):
    table, path = pd.DataFrame(X, columns=list("abc")), tmp_path / f"table{suffix}"
    (table.to_csv if suffix == ".csv" else table.to_parquet)(path, index=False)
    monkeypatch.setattr("dkjax.regression.encoding.MAX_CELLS", X.size)
    assert read_training_table(path, "c", ReadOptions()).rows_read == 64
    monkeypatch.setattr("dkjax.regression.encoding.MAX_CELLS", X.size - 1)
    with pytest.raises(ValueError, match="64 rows of 3 values are past the limit"):
        read_training_table(path, "c", ReadOptions())
    monkeypatch.setattr("dkjax.files.delimited.MAX_BYTES", 10)
    with pytest.raises(ValueError, match="Split it" if suffix == ".csv" else "cells"):
        read_training_table(path, "c", ReadOptions())


def test_a_stream_holds_no_more_for_ten_times_the_rows(random):
    batch = random.standard_normal((3000, 16), "f")

    def peak(batches):
        tracemalloc.start()
        assert dk.spectrum(batch for _ in range(batches)).rows == 3000 * batches
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(300) < 1.5 * peak(30)


@pytest.mark.parametrize(("rows", "width"), [(9001, 5), (300, 230), (300, 901)])
def test_long_batches_and_widths_that_do_not_divide_into_bands(random, rows, width):
    a, weights = 3 + random.standard_normal((rows, width), "f"), random.random(rows, "f")
    count, mean, covariance = dk.Moments.zeros(width).update(a, weights).update(a, weights).finalize()
    assert count == pytest.approx(2 * weights.sum(dtype=float))
    np.testing.assert_allclose(mean, np.average(a.astype(float), 0, weights), atol=1e-5)
    np.testing.assert_allclose(covariance, np.cov(a.T, aweights=weights, bias=True), atol=1e-5)


def test_a_long_tables_linear_model_is_least_squares(monkeypatch):
    monkeypatch.setattr(linear, "LONG_TABLE", 10)
    fold = Fold.of(pd.DataFrame(X), (X[:, 1] + Y)[:, None], np.arange(10))
    x = np.column_stack([fold.x, np.ones(len(fold.x))])
    weight = np.linalg.lstsq(x[fold.training], fold.y[fold.training])[0]
    np.testing.assert_allclose(linear.linear_residuals(fold), (fold.y - x @ weight)[:10], atol=1e-4)


def test_rounds_change_nothing_share_one_program_and_leave_the_start_alone(monkeypatch):
    start, seen = dk.init_network(KEY, (3, 8, 1)), []
    options = {"init": start, "radii": dk.Radii(9.0, 9.0), "steps": 50, "batch_size": 16}
    whole = dk.fit_erm(KEY, X, Y, **options)
    monkeypatch.setattr(descent, "LONGEST_ROUND", 20)
    with oracles.compilations() as names:
        in_rounds = dk.fit_erm(KEY, X, Y, **options, progress=lambda _, done: seen.append(done))
    assert (seen, names) == ([0, 0.4, 0.8], [])
    jax.tree.map(np.testing.assert_array_equal, (in_rounds, start), (whole, dk.init_network(KEY, (3, 8, 1))))


def test_ctrl_c_reaches_training_in_other_threads():
    stopped, shares = threading.Event(), []

    def progress(stage, done):
        shares.append(done)
        if len(shares) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        unless_stopped(stage, done)

    def train(_):
        try:
            dk.fit_erm(KEY, X, Y, hidden=(32,), radii=RADII, steps=10**7, progress=progress)
        except CancelledError:
            stopped.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            in_threads(train, [0])
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped.wait(60) and shares[-1] < 0.1
