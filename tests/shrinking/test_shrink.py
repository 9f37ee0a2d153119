import jax
import numpy as np
import pytest
from scipy.special import softmax

import dkjax as dk
from dkjax.network.rescaling import rescale
from tests import oracles

X, FRESH = np.random.default_rng(1).standard_normal((2, 3000, 4)).astype("f")


@pytest.fixture(scope="module")
def network():
    return jax.device_get(dk.init_network(jax.random.key(0), (4, 24, 24, 2)))


def edited(network, edit):
    copy = jax.tree.map(np.array, network)
    edit(*copy.layers)
    return copy


def test_analyze_gives_the_canonical_spectra_whatever_the_units_scales(network, random):
    expected = oracles.layer_inputs(dk.canonical(network, X), X)[1:-1]
    scrambled = rescale(network, list(np.exp(2 * random.standard_normal((2, 24)))))
    analysis = dk.analyze(scrambled, iter(np.split(X, [700, 701])))
    assert list(analysis.layers) == ["hidden1", "hidden2"]
    for spectrum, a in zip(analysis.layers.values(), expected, strict=True):
        assert spectrum.rows == len(X)
        assert np.count_nonzero(spectrum.sample.rows.any(axis=1)) > 1900  # rows, not padding
        np.testing.assert_allclose(spectrum.eigenvalues, oracles.eigenvalues(a), atol=1e-5)


def test_analyze_flags_only_the_full_layer(network):
    def make_second_layer_rank_one(first, second, last):
        second.weight[:], second.bias[:] = np.abs(second.weight[:, :1]), 0

    analysis = dk.analyze(edited(network, make_second_layer_rank_one), X, lam=1e-6)
    assert analysis.full == ["hidden1"]
    assert "hidden1: N nearly fills" in repr(analysis)
    assert analysis.dof()["hidden2"].estimate == pytest.approx(1, abs=0.01)


def test_neither_dead_units_nor_an_untrained_layer_get_advice_to_widen(network):
    for model in (network, edited(network, lambda first, second, last: first.bias[:3].fill(-100))):
        analysis = dk.analyze(model, X, lam=2e-6)
        assert analysis.full and "wider" not in repr(analysis)


def test_the_reported_error_is_the_true_one_and_tuning_lowers_it(network):
    untuned, tuned = (dk.shrink(network, X, widths=(8, 6), validation=FRESH, tune=steps) for steps in (False, 400))
    for small in (untuned, tuned):
        assert small.model.hidden == tuple(small.widths.values()) == (8, 6)
        assert small.parameters == small.model.parameters
        assert small.error == pytest.approx(oracles.relative_error(network, small.model, FRESH), rel=1e-3)
    assert tuned.error < 0.9 * untuned.error < 0.4


def test_reporting_rows_choose_nothing(network):
    one, other = (dk.shrink(network, X, keep=0.5, validation=rows, tune=False) for rows in (FRESH, 3 * FRESH))
    assert sum(one.widths.values()) == 24
    jax.tree.map(np.testing.assert_array_equal, one.model, other.model)


def test_dead_and_duplicate_units_go_first_at_no_error(network):
    def plant(first, second, last):
        first.bias[:4] = -100
        first.weight[:, 4:8], first.bias[4:8] = 3 * first.weight[:, 8:12], 3 * first.bias[8:12]

    planted = edited(network, plant)
    small = dk.shrink(planted, X, widths={"hidden1": 16}, tune=False)
    assert oracles.relative_error(planted, small.model, FRESH) < 1e-3
    assert small.kept["hidden1"].min() >= 4
    assert dk.analyze(planted, X).layers["hidden1"].dead == 4


def test_a_wholly_dead_layer(network):
    dead = edited(network, lambda first, second, last: first.bias.fill(-100))
    assert [dof.estimate for dof in dk.analyze(dead, X).dof().values()] == pytest.approx([0, 1], abs=1e-3)
    small = dk.shrink(dead, X, tolerance=0.05, tune=False)
    assert small.model.hidden == (1, 1)
    np.testing.assert_allclose(dk.forward(small.model, FRESH), oracles.forward(dead, FRESH), atol=1e-5)


def test_keeping_every_unit_changes_nothing(network):
    small = dk.shrink(network, (batch for batch in np.split(X, 3)), keep=1.0)
    assert small.error == 0
    jax.tree.map(np.testing.assert_array_equal, small.model, network)


def test_a_tolerance_is_met_on_fresh_rows_without_a_compilation_for_each_candidate(network):
    with oracles.compilations() as names:
        small = dk.shrink(network, X, tolerance=0.15, tune=200)
    assert 0.1 < oracles.relative_error(network, small.model, FRESH) < 0.165
    assert names.count("jit(_descend)") <= 3 < len(small.curve)
    assert names.count("jit(_pulled_back)") <= 1


def test_an_impossible_tolerance_returns_the_original_and_says_so():
    network = dk.init_network(jax.random.key(0), (4, 3, 2))
    small = dk.shrink(network, X, tolerance=1e-6, tune=False)
    jax.tree.map(np.testing.assert_array_equal, small.model, network)
    assert "No narrower model met the tolerance" in repr(small)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_outputs_units_do_not_matter(network, unit):
    scaled = network.with_layers([*network.layers[:2], jax.tree.map(lambda block: unit * block, network.layers[2])])
    errors = [dk.shrink(model, X, widths=(8, 6), tune=400).error for model in (network, scaled)]
    assert errors[1] == pytest.approx(errors[0], rel=0.15)


def test_kl_is_the_mean_divergence(network):
    small = dk.shrink(network, X, widths=(8, 6), loss="kl", validation=FRESH, tune=False)
    p, q = (softmax(oracles.forward(model, FRESH), axis=1) for model in (network, small.model))
    assert small.error == pytest.approx(np.mean(np.sum(p * np.log(p / q), axis=1)), rel=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"keep": 0.5, "tolerance": 0.1}, "exactly one"),
        ({"keep": 50}, "at most 1"),
        ({"widths": (8,)}, "one value for each"),
        ({"widths": (8, 99)}, "from 1 to 24"),
        ({"widths": {"hidden9": 3}}, "hidden1"),
        ({"keep": 0.5, "data": X[:5]}, "at least 32"),
        ({"keep": 0.5, "data": [X, np.full((3, 4), np.nan)]}, "row 3000, column 0"),
    ],
)
def test_bad_requests_are_named(network, options, message):
    with pytest.raises(ValueError, match=message):
        dk.shrink(network, **{"data": X} | options)


def test_one_logit_stands_for_two_classes():
    network = dk.init_network(jax.random.key(0), (4, 16, 1))
    small = dk.shrink(network, X, widths=(3,), loss="kl", validation=FRESH, tune=False)
    p, q = (softmax(oracles.forward(model, FRESH) * [0, 1], axis=1) for model in (network, small.model))
    assert small.error == pytest.approx(np.mean(np.sum(p * np.log(p / q), axis=1)), rel=1e-2)


def test_leverage_is_theorem_1s_construction(network):
    small = dk.shrink(network, X, widths=(16, 12), method="leverage", validation=FRESH)
    assert small.error == pytest.approx(oracles.relative_error(network, small.model, FRESH), rel=1e-3)
    scales = small.model.layers[0].weight / network.layers[0].weight[:, small.kept["hidden1"]]
    np.testing.assert_allclose(scales, np.tile(scales[0], (4, 1)), rtol=1e-4)


def test_the_estimated_curve_is_exact_for_the_last_layer(network):
    small = dk.shrink(network, X, layers="hidden2", widths=(12,), tune=False)
    (estimate,) = (point for point in small.estimated_curve if point.widths == small.widths)
    assert (estimate.parameters, estimate.error) == pytest.approx((small.parameters, small.error), rel=0.2)
