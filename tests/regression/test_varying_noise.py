import numpy as np
import pytest
from scipy import stats

import dkjax as dk


def test_the_regressor_finds_noise_that_varies_and_is_calibrated(random, tmp_path):
    x = random.uniform(-1, 1, (4300, 1))
    mean, noise = 100 * np.abs(x[:, 0]), 5 * np.exp(1.5 * x[:, 0])
    y = mean + noise * random.standard_normal(len(x))
    model = dk.Regressor("bayes", start=(16,), steps=300, effort=64, random_state=0).fit(x[:300], y[:300])
    dk.save(model, tmp_path / "model")
    model = dk.load(tmp_path / "model")
    assert model.calibration_.chosen == "varying noise"
    low, high = model.predict_interval(x[300:])
    # Calibrated on 90 rows, the coverage is Beta(82, 9): outside these limits about once in 300.
    assert 0.8 < np.mean((low <= y[300:]) & (y[300:] <= high)) < 0.98
    best = stats.norm.logpdf(y, mean, noise)[300:].mean()
    assert best - 0.08 < model.log_likelihood(x[300:], y[300:]).mean() < best + 0.01
    assert model.predict([[-0.7], [0.7]], return_std=True)[1] == pytest.approx(5 * np.exp([-1.05, 1.05]), rel=0.3)
    assert np.all(np.subtract(*model.predict_interval(x[300:], of="mean")[::-1]) < high - low)
