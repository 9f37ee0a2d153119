"""Budgets of multiply-adds and parameters, and losses of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dkjax as dk
from dkjax.shrinking.augmentation import augmented
from dkjax.shrinking.rows import collect_rows
from tests.models import zoo
from tests.models.zoo import TOKENS, relative_error

X = np.random.default_rng(0).standard_normal((600, 8), "f")
NETWORK = dk.init_network(jax.random.key(0), (8, 160, 96, 2))
QUICK = {"tune": False, "augment": False, "effort": 1e-9}


@pytest.mark.parametrize("share", [0.05, 0.3, 0.9])
@pytest.mark.parametrize("budget", ["flops", "parameters"])
def test_a_budget_is_met_from_below_within_three_percent(budget, share):
    small = dk.shrink(NETWORK, X, **{budget: share}, **QUICK)
    counts = [sum(weight.size for weight, _ in network.layers) for network in (small.model, NETWORK)]
    assert [small.flops, small.original_flops] == counts and small.parameters == small.model.parameters
    assert 0.97 * share <= getattr(small, budget) / getattr(small, f"original_{budget}") <= share
    assert f"Measured speed-up: {small.speedup:.2f}" in repr(small)


def test_a_budget_out_of_reach_is_refused_with_the_least_that_is_possible():
    with pytest.raises(ValueError, match=f"out of reach.* {11 / (8 * 160 + 160 * 96 + 96 * 2):.3g} of them"):
        dk.shrink(NETWORK, X, flops=1e-4)


def test_one_price_takes_from_whichever_of_heads_and_units_matters_less():
    apply, params = zoo.transformer(["fused, rotary", "dense"])
    params = jax.tree.map(lambda array: array + 0.2 * zoo.Draw(1)(*array.shape), params)

    def widths(faint_block, faint):
        scaled = jax.tree.map(np.copy, params)
        scaled[faint_block][faint] *= 1e-3
        small = dk.shrink(apply, TOKENS, variables=scaled, flops=0.9, **QUICK)
        heads, units = small.widths.values()
        assert small.flops == 5 * (heads * (4 * 8 * 4 + 2 * 5 * 4) + units * 2 * 8)  # attention's own products too
        return heads, units

    assert (widths(0, "out"), widths(1, "down")) == ((3, 6), (4, 1))


def shared_trunk(params, x):
    hidden = jnp.tanh(x @ params["trunk"])
    return {
        "large": 1e3 * (hidden @ params["a"]),
        "small": hidden @ params["b"],
        "class": (x[:, 0] > 0).astype(int),
    }


def trunk_params():
    """Each output reads its own half of the units."""
    draw, first_half = zoo.Draw(0), (np.arange(8) < 4)[:, None]
    return {"trunk": draw(8, 8), "a": draw(8, 3) * first_half, "b": draw(8, 3) * ~first_half}


def test_several_outputs_each_count_relative_to_their_own_spread():
    params = trunk_params()
    small = dk.shrink(shared_trunk, X[100:], variables=params, validation=X[:100], widths=(6,), **QUICK)
    after, before = small.model(X[:100]), shared_trunk(params, X[:100])
    errors = [relative_error(after[name], before[name]) for name in ("large", "small")]
    assert small.error == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-3)


@pytest.mark.parametrize("reduce", [jnp.mean, lambda losses: losses], ids=["mean", "each"])
def test_a_loss_of_the_users_own_decides_which_units_stay(reduce):
    def loss(original, output):
        return reduce(jnp.abs(original["small"] - output["small"]))

    params = trunk_params()
    exact, rough = (
        dk.shrink(shared_trunk, X[100:], variables=params, validation=X[:100], widths=(width,), loss=loss, **QUICK)
        for width in (4, 2)
    )
    assert exact.kept["a"].tolist() == [4, 5, 6, 7] and exact.error < 1e-4
    expected = loss(shared_trunk(params, X[:100]), rough.model(X[:100])).mean()
    assert rough.error == pytest.approx(float(expected), rel=1e-3) and "mean loss" in repr(rough)


def test_integer_codes_that_are_not_tokens_are_never_made_up(random):
    params = {"table": zoo.Draw(0)(1000, 8), "up": zoo.Draw(1)(8, 6), "down": zoo.Draw(2)(6, 2)}

    def apply(params, codes):
        return (
            jnp.tanh((params["table"][codes] + jnp.log(codes % 7 - 2.5)[..., None]) @ params["up"]) @ params["down"]
        )

    codes = 7 * random.integers(140, size=(40, 3)) + 3
    assert (
        dk.shrink(apply, codes, variables=params, widths={"down": 3}, tune=False, effort=1e-9).augmentation is None
    )


def test_a_text_of_few_ids_is_spliced_unless_a_token_has_a_fixed_place(random):
    tokens = random.integers(1, 20, size=(40, 6))
    rows, method, _ = augmented(random, collect_rows(tokens), True, True, accepts=np.isfinite)
    windows = {(*one[cut:], *other[:cut]) for one in tokens for other in tokens for cut in range(6)}
    assert method == "spliced sequences" and rows.examples == 360
    assert set(map(tuple, rows.inputs)) <= windows and len(np.unique(rows.inputs, axis=0)) > 300
    tokens[:, 0] = 0
    assert augmented(random, collect_rows(tokens), True, True, accepts=np.isfinite).method is None
