"""Copies of a row count once, and rows that are equal by nature count each."""

import numpy as np
import pandas as pd
import pytest

import dkjax as dk
from dkjax.regression import bayes
from dkjax.regression.folds import cross_validation, single_split
from dkjax.regression.repeats import find_repeats

# Able to learn 200 rows by heart, which is what makes a copy on the other side of a split dangerous.
MEMORISING = {"hidden": (32, 32), "radius": 8.0, "steps": 400, "random_state": 0}


def noisy(seed, rows=200):
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, 8))
    return x, x[:, 0] + random.standard_normal(rows)


def categories(random, rows, levels=(3, 4), noise=0.5):
    codes = np.column_stack([random.integers(count, size=rows) for count in levels])
    y = np.sin(3.0 * codes + 1).sum(axis=1) + noise * random.standard_normal(rows)
    return pd.DataFrame(codes).map("kind {}".format).rename(columns=str), y


def independent_rows(table, y, groups=None):
    return find_repeats(pd.DataFrame(table), np.reshape(y, (len(y), -1)), groups).independent_rows


def assert_honest(model, x, y):
    """On 120 held-out rows the error and the coverage have standard deviations of about 10% and 0.03."""
    low, high = model.predict_interval(x)
    assert model.sizing_.errors["small"] == pytest.approx(np.std(model.predict(x) - y), rel=0.35)
    assert 0.78 < np.mean((low <= y) & (y <= high)) < 0.99


def test_a_table_three_times_over_gives_what_the_table_gives():
    x, y = noisy(0)
    once, thrice = (dk.Regressor(**MEMORISING).fit(np.tile(x, (k, 1)), np.tile(y, k)) for k in (1, 3))
    np.testing.assert_array_equal(thrice.predict_interval(x), once.predict_interval(x))
    assert thrice.sizing_.errors == once.sizing_.errors
    assert "600 rows count as 200" in repr(thrice.sizing_)
    assert_honest(thrice, *noisy(1, 4000))


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_uneven_copies_leave_the_error_and_the_intervals_honest(random, jitter):
    x, y = noisy(0)
    rows = random.permutation(np.repeat(np.arange(200), random.integers(1, 5, 200)))
    model = dk.Regressor(**MEMORISING).fit(x[rows], y[rows] + jitter * random.standard_normal(len(rows)))
    assert len(model.conformal_.scores) == 120
    assert_honest(model, *noisy(1, 4000))


def test_copies_weigh_by_their_counts():
    x, _ = noisy(0, rows=50)
    model = dk.Regressor(**MEMORISING).fit(np.tile(x, (4, 1)), np.repeat([0.0, 0.0, 0.0, 4.0], 50))
    np.testing.assert_allclose(model.predict(x), 1, atol=0.2)


def test_the_posteriors_likelihood_counts_copies_once(random, monkeypatch):
    def stop(key, x, y, *, mask, **settings):
        raise InterruptedError(mask)

    monkeypatch.setattr(bayes, "sample_posterior", stop)
    x, y = noisy(0)
    rows = np.repeat(np.arange(200), random.integers(1, 5, 200))
    with pytest.raises(InterruptedError) as stopped:
        dk.Regressor("bayes", **MEMORISING).fit(x[rows], y[rows])
    assert sorted(np.bincount(rows, stopped.value.args[0])) == pytest.approx([0] * 60 + [1] * 140)


def test_the_least_number_of_rows_counts_copies_and_groups_once():
    x, y = noisy(0)
    with pytest.raises(ValueError, match="n_samples = 200, which copies and groups make 9"):
        dk.Regressor().fit(np.resize(x[:9], x.shape), np.resize(y[:9], 200))
    with pytest.raises(ValueError, match="make 4"):
        dk.Regressor("bayes").fit(x, y, groups=np.resize(["a", "b", "c", None], 200))
    with pytest.raises(ValueError, match="one label for each of the 200 rows"):
        dk.Regressor().fit(x, y, groups=[1, 2])


def test_groups_give_the_error_for_a_new_group(random):
    def subjects(seed, count):
        x, y = (np.repeat(values, 3, axis=0) for values in noisy(seed, count))
        return x + 0.01 * random.standard_normal(x.shape), y + 0.1 * random.standard_normal(len(y))

    model = dk.Regressor(**MEMORISING).fit(*subjects(0, 160), groups=np.arange(480) // 3)
    assert_honest(model, *subjects(1, 2000))


@pytest.mark.parametrize("split", [cross_validation, single_split])
@pytest.mark.parametrize("groups", [30, 5000])
def test_no_split_parts_a_group_or_a_row_from_its_copy(random, split, groups):
    x, y = noisy(0, rows=3 * groups)
    labels = np.arange(len(y)) // 3
    x[3], y[3] = x[0], y[0]  # joins the first two groups
    folds = split(random, find_repeats(pd.DataFrame(x), y[:, None], labels))
    labels = np.maximum(labels, 1)
    held_out = [set(labels[fold.held_out]) for fold in folds.choosing + folds.reporting]
    assert sum(map(len, held_out)) == len(set.union(*held_out))
    for fold, own in zip(folds.choosing + folds.reporting, held_out, strict=True):
        assert own and own.isdisjoint(labels[fold.training[: len(y)]])


TARGETS = {
    "continuous": lambda y: y,
    "whole numbers": np.round,
    "tenths": lambda y: np.round(y, 1),
    "yes or no": lambda y: 1.0 * (y > 0),
}
FEATURES = {
    "text": lambda table: table,
    "indicators": pd.get_dummies,
    "codes": lambda table: table.map(lambda name: 0.37 * int(name[5:])),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize(("levels", "noise"), [((2, 2), 0.5), ((5,), 0.5), ((3, 4), 0.01), ((4, 5, 10), 0.5)])
def test_rows_of_a_few_categories_are_independent(random, levels, noise, features, target):
    table, y = categories(random, 601, levels, noise)
    assert independent_rows(FEATURES[features](table), TARGETS[target](y)) == 601


def test_rows_that_are_equal_by_nature_are_told_from_copies(random):
    table, y = categories(random, 400)
    copied = np.repeat(np.arange(400), random.integers(1, 5, 400))
    assert independent_rows(table.iloc[copied], y[copied]) == 400
    assert independent_rows(pd.concat([table] * 3), np.tile(np.round(y), 3)) == 400
    assert independent_rows(table, np.where(random.random(400) < 0.8, 0, y)) == 400  # mostly no claim
    assert independent_rows(table, np.round(y), groups=np.arange(400) // 4) == 100
    flags = random.integers(2, size=(400, 30))
    assert independent_rows(flags[copied], np.round(y)[copied]) == 400
    assert independent_rows(np.linspace(0, 1, 400)[copied], y[copied] + 0.01 * random.random(len(copied))) == 400
    assert independent_rows(np.column_stack(np.divmod(copied, 20)), y[copied]) == 400  # a grid, measured once
    assert independent_rows(np.arange(2000) % 50, random.standard_normal(2000)) == 2000  # 40 people of each age


def test_a_table_of_categories_is_fitted_to_its_noise(random):
    (table, y), (new, y_new) = categories(random, 500), categories(random, 4000)
    model = dk.Regressor(**MEMORISING).fit(table, np.round(y))
    assert model.sizing_.errors["small"] == pytest.approx((0.5**2 + 1 / 12) ** 0.5, rel=0.2)
    assert_honest(model, new, np.round(y_new))


@pytest.mark.parametrize(("columns", "independent"), [(3, 50), (1, 750)])
def test_many_noisy_measurements_of_scattered_points_count_once(random, columns, independent):
    """With one column, the points are levels such as ages, and a new row will have one of them."""
    table = pd.DataFrame(np.repeat(random.standard_normal((50, columns)), 15, axis=0))
    assert find_repeats(table, random.standard_normal((750, 1))).independent_rows == independent


@pytest.mark.parametrize(("levels", "independent"), [(1000, 100), (2, 300)])
def test_a_row_number_does_not_hide_copies(random, levels, independent):
    """Rows of two levels are equal by nature, so they count each."""
    rows = np.tile(random.integers(levels, size=(100, 4)), (3, 1))
    table = pd.DataFrame(rows[:, :3]).assign(number=1001 + random.permutation(300))
    assert find_repeats(table, rows[:, 3:].astype(float)).independent_rows == independent
