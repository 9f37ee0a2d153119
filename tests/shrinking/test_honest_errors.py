"""The reported error is the error on new rows, however few, repeated or related the given ones are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import dkjax as dk
from dkjax.shrinking.augmentation import nearby_rows
from tests import oracles

NETWORK = jax.device_get(dk.init_network(jax.random.key(0), (4, 64, 1)))
FRESH = np.random.default_rng(1).standard_normal((20_000, 4), "f")


def misses(small):
    return abs(small.error - oracles.relative_error(NETWORK, small.model, FRESH)) > 2 * small.standard_error


def test_copies_give_what_the_distinct_rows_give(random):
    x = random.standard_normal((200, 4), "f")
    once, copied = (dk.shrink(NETWORK, rows, tolerance=0.1, tune=False) for rows in (x, np.tile(x, (10, 1))))
    assert copied.widths == once.widths
    assert (copied.error, copied.standard_error) == pytest.approx((once.error, once.standard_error), rel=0.02)
    assert oracles.relative_error(NETWORK, copied.model, FRESH) < 0.1


def test_relatives_stay_on_one_side(random):
    subjects = np.repeat(np.arange(40), 25)
    x = (random.standard_normal((40, 4))[subjects] + 1e-3 * random.standard_normal((1000, 4))).astype("f")
    grouped, ungrouped = (dk.shrink(NETWORK, x, keep=0.7, tune=False, groups=g) for g in (subjects, None))
    assert misses(ungrouped) and not misses(grouped)


def test_rows_that_validate_do_not_fit(random):
    x = random.standard_normal((100, 4), "f")
    leaky, clean = (dk.shrink(NETWORK, rows, keep=0.3, tune=False, validation=x[60:]) for rows in (x, x[:60]))
    assert leaky.error == clean.error
    with pytest.raises(ValueError, match="not also in validation"):
        dk.shrink(NETWORK, x, keep=0.3, validation=x)


def test_too_few_distinct_rows_are_refused_with_the_number_needed():
    with pytest.raises(ValueError, match=r"at least 32 distinct rows .* not 31"):
        dk.shrink(NETWORK, np.tile(FRESH[:31], (9, 1)), keep=0.5)
    with pytest.raises(ValueError, match="at least 48 distinct rows"):
        dk.shrink(NETWORK, FRESH[:47], tolerance=0.1)
    with pytest.raises(ValueError, match="validation needs at least 16"):
        dk.shrink(NETWORK, FRESH[:100], keep=0.5, validation=FRESH[-15:])


@pytest.mark.parametrize("rows", [32, *(pytest.param(rows, marks=pytest.mark.slow) for rows in (64, 200))])
def test_error_bars_hold_their_level_over_100_seeds(rows):
    """Bars that hold 95% of the time miss more than 11 of 100 with probability 0.004."""
    samples = (np.random.default_rng(seed).standard_normal((rows, 4), "f") for seed in range(2, 102))
    missed = sum(misses(dk.shrink(NETWORK, x, keep=0.15, tune=False, augment=False)) for x in samples)
    print(f"{rows} rows: {missed} of 100 bars missed")
    assert missed <= 11


def test_synthetic_rows_keep_codes_indicators_ranges_and_sums(random):
    shares, codes = random.dirichlet(np.ones(3), 200), random.integers(50, size=200)
    x = np.column_stack([shares, codes, np.where(codes % 2, 0.7, -1.3)]).astype("f")
    new = nearby_rows(random, x, 5000)
    np.testing.assert_allclose(new[:, :3].sum(axis=1), 1, atol=1e-5)
    assert new[:, :3].min() >= shares.min() - 1e-7 and len(np.unique(new[:, 0])) > 4000
    assert {tuple(row) for row in new[:, 3:]} <= {tuple(row) for row in x[:, 3:]}


def test_synthetic_rows_that_the_model_cannot_take_are_dropped_and_the_rest_are_reported(random):
    module = nn.Sequential([lambda x: jnp.log(x[:, 1:] - x[:, :1]), nn.Dense(8), nn.relu, nn.Dense(1)])
    x = np.sort(random.random((200, 2), "f"), axis=1)
    small = dk.shrink(module, x, variables=module.init(jax.random.key(0), x), keep=0.5, tune=20)
    assert small.augmentation == "nearby rows" and 100_000 < small.synthetic_rows < 130_000
    assert np.isfinite(small.error) and f"{small.synthetic_rows:,} synthetic rows" in repr(small)
