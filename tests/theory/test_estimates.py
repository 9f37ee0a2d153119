import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from dkjax import theory
from dkjax.network.layers import Layer, Network
from dkjax.theory.estimate_table import estimate_bounds

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (200, 2))
W1, B1, W2 = RANDOM.normal(size=(2, 32)), RANDOM.normal(size=32), RANDOM.normal(size=(32, 1)) / 32
NETWORK = Network((Layer(W1, B1), Layer(W2, np.zeros(1))))
A = np.maximum(X @ W1 + B1, 0)
Y = (A @ W2)[:, 0] + 0.1 * (-1) ** np.arange(200)


@pytest.fixture(scope="module")
def found():
    return estimate_bounds(NETWORK, X, Y)


def test_plug_in_values_against_numpy(found):
    rms = np.sqrt(np.mean(A**2, axis=0))
    live, norm = rms > 0, np.abs(W2[:, 0]) @ rms
    a = A[:, live] * np.sqrt(np.abs(W2[live, 0]) / (rms[live] * norm))
    mu = np.linalg.eigvalsh(a.T @ a / 200)
    dof = np.sum(mu / (mu + found.lam[0]))
    assert found.sigma == pytest.approx(0.1, rel=1e-4)
    assert found.dof[0] == pytest.approx(dof, rel=1e-4)
    assert 5 * dof * np.log(32 * dof / 0.1) == pytest.approx(32, rel=1e-3)
    assert math.exp(found.log_general["delta1"]) == pytest.approx(2 * norm * found.lam[0] ** 0.5, rel=1e-4)
    assert found.log_finite["delta1"] == -math.inf

    gain = np.sqrt(np.abs(W2[:, 0]) / np.sqrt(np.sum(W1**2, axis=0) + B1**2)) * live
    hidden = np.linalg.norm(W1 * gain) * np.linalg.norm(X, axis=1).max() + np.linalg.norm(B1 * gain)
    sup = np.linalg.norm(W2[live, 0] / gain[live]) * hidden
    assert math.exp(found.log_finite["sup_bound"]) == pytest.approx(sup, rel=1e-4)
    rate = (0.1**2 + sup**2) * 96 * math.log(200) / 200
    assert math.exp(found.log_finite["finite_rate"]) == pytest.approx(rate, rel=1e-4)


def test_the_pure_core_works_under_jit_and_vmap(found):
    logs = jax.jit(jax.vmap(lambda y: theory.plug_in_estimates(NETWORK, X, y).general.erm_bound))(
        np.stack([Y, Y + 100])
    )
    assert logs[0] == pytest.approx(found.log_general["erm_bound"], rel=1e-4)
    assert logs[1] > logs[0] + 0.1


def test_rescaling_units_changes_no_estimate(found):
    gains = np.geomspace(1e-2, 1e2, 32)
    rescaled = Network((Layer(W1 * gains, B1 * gains), Layer(W2 / gains[:, None], np.zeros(1))))
    again = estimate_bounds(rescaled, X, Y[:, None])
    assert again.log_finite == pytest.approx(found.log_finite, rel=1e-3)
    assert again.log_general == pytest.approx(found.log_general, rel=1e-3)
    assert again.balanced_widths == found.balanced_widths


def test_table_labels_each_quantity_and_shows_the_trivial_bound(found):
    table = found.table().set_index("quantity")
    assert len(table) == len(found.log_general) == 16
    for name, label in [
        ("trivial", "bound"),
        ("least squares", "bound"),
        ("Eq. 14", "rate"),
        ("4.4.3", "rate"),
    ]:
        assert set(table.filter(like=name, axis=0)["estimate of a"]) == {label}
    assert "With the teacher in F, the trivial bound is smallest." in repr(found)
    better = replace(found, log_finite=found.log_finite | {"erm_bound": -5.0, "sup_bound": 1000.5 * math.log(10)})
    assert "beaten for: least squares." in repr(better) and "3.16e+1000" in repr(better)


def test_a_dead_network_gives_no_nan_and_no_decay():
    dead = Network((Layer(W1, B1 - 99), Layer(W2, np.ones(1))))
    found = estimate_bounds(dead, X, Y)
    assert not np.isnan([*found.log_finite.values(), *found.log_general.values()]).any()
    assert "Eq. 14 is left out" in repr(found)
    with pytest.raises(ValueError, match="pass sigma"):
        estimate_bounds(dead, X, np.ones(200))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one output"):
        estimate_bounds(NETWORK, X, np.ones((200, 2)))
    with pytest.raises(ValueError, match=r"y holds a NaN .* row 3"):
        estimate_bounds(NETWORK, X, np.where(np.arange(200) == 3, np.nan, Y))
    with pytest.raises(TypeError, match="Network"):
        estimate_bounds(len, X, Y)  # pyright: ignore[reportArgumentType]
