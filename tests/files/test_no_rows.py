"""No saved result holds a row or a target of the data that it came from."""

import json
import re

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import dkjax as dk
from tests.files import test_releases as releases

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, 2, (200, 3)).astype("f")
Y = (5000 + 300 * np.abs(X).sum(axis=1) + RANDOM.normal(0, 200, 200)).astype("f")
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
NETWORK = dk.init_network(KEY, (3, 6, 1), activation="leaky_relu")
SAMPLING = {"hidden": (2,), "chains": 2, "draws": 10, "sampler": "mclmc", "effort": 2}
FITTING = {"hidden": (2,), "steps": 50, "radius": 2.0, "effort": 2, "random_state": 0}

RESULTS = {
    "spectrum": lambda _: dk.spectrum(X),
    "analysis": lambda _: dk.analyze(NETWORK, X),
    "shrunk": lambda _: dk.shrink(NETWORK, X, widths=(3,), tune=False),
    "erm_fit": lambda _: dk.fit_erm(KEY, X, Y, init=NETWORK, radii=dk.Radii(2.0, 1.0), steps=20),
    "posterior": lambda checkpoint: dk.sample_posterior(KEY, X, standardised(Y), checkpoint=checkpoint, **SAMPLING),
    "regressor_erm": lambda _: dk.Regressor("erm", **FITTING).fit(FRAME, Y),
    "regressor_bayes": lambda checkpoint: dk.Regressor("bayes", **FITTING).fit(FRAME, Y, checkpoint=checkpoint),
}


def standardised(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def hidden_rows(network, x):
    return *dk.activations(network, x), *dk.activations(dk.canonical(network, x), x)


def stored_arrays(path):
    """Each tensor of a file, and the numbers in its metadata as one more."""
    with safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        in_text = re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", json.dumps(file.metadata()))
    return {name: np.ravel(values).astype(float) for name, values in (arrays | {"metadata": in_text}).items()}


def leaks(path, *planted):
    """The stored arrays that repeat planted values, up to float32 rounding.

    A column's least, median and greatest values are its summary, so they do not count. Nor do the matches that
    chance gives a long array. Each of its numbers has odds under 1 in 500 of matching, so demanding
    3 + 1% of them makes a false alarm rarer than 1 in 1,000 for an array of any length.
    """
    found = []
    for values in planted:
        ordered = np.sort(np.asarray(values, float).reshape(len(values), -1), axis=0)
        middle = len(ordered) // 2
        secret = np.delete(ordered, [0, middle - 1, middle, -1], axis=0).ravel()
        secret = secret[secret != 0]
        for name, stored in stored_arrays(path).items():
            distinct = np.unique(stored)
            matches = np.isclose(distinct[:, None], secret, rtol=1e-6, atol=0).any(axis=1).sum()
            if matches >= 3 + len(distinct) / 100:
                found.append(name)
    return found


@pytest.mark.parametrize("kind", RESULTS)
def test_a_saved_result_and_its_checkpoints_hold_no_row_or_target(kind, tmp_path):
    dk.save(RESULTS[kind](dk.Checkpoints(tmp_path)), tmp_path / kind)
    files = list(tmp_path.iterdir())
    assert (len(files) > 1) == (kind in ("posterior", "regressor_bayes"))
    planted = X, Y, standardised(X), standardised(Y), *hidden_rows(NETWORK, X)
    assert [(path.name, name) for path in files for name in leaks(path, *planted)] == []


@pytest.mark.parametrize("kind", ["spectrum", "analysis", "regressor_erm", "regressor_bayes"])
def test_a_format_1_file_loses_its_rows_when_it_is_saved_again(kind, tmp_path):
    network = dk.load(releases.SAVED / "v1" / "network.safetensors")
    planted = releases.X, np.abs(releases.X).sum(axis=1), *hidden_rows(network, releases.X)
    old = releases.SAVED / "v1" / f"{kind}.safetensors"
    assert leaks(old, *planted)
    dk.save(dk.load(old), tmp_path / kind)
    assert not leaks(tmp_path / kind, *planted)
