import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dkjax as dk
from dkjax.regression.conformal import Conformal


@given(st.integers(4, 60), st.integers(1, 99), st.integers(1, 7))
def test_the_threshold_is_the_conformal_rank_among_distinct_rows(rows, percent, copies):
    scores = np.random.default_rng(rows).random((rows, 2))
    conformal = Conformal.of(np.repeat(scores, copies, axis=0), np.repeat(np.arange(rows), copies))
    rank = -(-(rows + 1) * percent // 100)
    expected = np.vstack([np.sort(scores, axis=0), [np.inf, np.inf]])[rank - 1]
    np.testing.assert_array_equal(conformal.threshold(percent / 100), expected)


@pytest.mark.parametrize(("heavy", "expected"), [(0, 16), (18, 19)])
def test_a_much_copied_row_widens_the_interval_if_it_is_missed_and_never_narrows_it(heavy, expected):
    rows = np.append(np.arange(19), np.full(100, heavy))
    assert Conformal.of(rows[:, None] + 1.0, rows).threshold(0.8) == expected


def test_coverage_checks_one_half_with_the_others_threshold():
    conformal = Conformal.of(np.array([[3, 1, 2, 0.5, 2.5, 9]]).T, np.arange(6))
    assert [conformal.coverage(level) for level in (0.25, 0.5, 0.75)] == pytest.approx([1 / 3, 1 / 3, 2 / 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "rows", "copied"), [("erm", 15, False), ("erm", 15, True), ("bayes", 10, False), ("bayes", 34, True)]
)
def test_intervals_hold_from_the_least_number_of_rows(method, rows, copied):
    """The rows are the fewest that give a 90% interval, and for "bayes" also the fewest that calibrate one.

    Intervals that cover 90% fail this with probability 0.002: the margin is three standard errors.
    """
    covered = []
    for seed in range(100):
        random = np.random.default_rng(seed)
        x = random.uniform(-1, 1, (rows + 256, 2))
        y = np.abs(x[:, 0]) + x[:, 1] + 0.2 * random.standard_normal(len(x))
        # Random copies fill the table to 64 rows, so that all seeds share their compiled programs.
        used = np.append(np.arange(rows), random.integers(rows, size=(64 - rows) * copied))
        model = dk.Regressor(method, hidden=(4,), radius=3.0, steps=200, effort=16, random_state=seed)
        low, high = model.fit(x[used], y[used]).predict_interval(x[rows:])
        covered.append(np.mean((low <= y[rows:]) & (y[rows:] <= high)))
    mean, error = np.mean(covered), np.std(covered) / 10
    print(f"{method}, {rows} rows{' and copies' * copied}: {mean:.1%} +- {error:.1%}")
    assert mean > 0.9 - 3 * error
