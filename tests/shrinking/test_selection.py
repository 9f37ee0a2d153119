from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkjax.shrinking.allocation import share_units
from dkjax.shrinking.augmentation import renamed_tokens
from dkjax.shrinking.selection import Regression, rank_units


@given(st.integers(0, 2**31 - 1), st.sampled_from([1, 3]), st.booleans())
def test_ranking_is_brute_force_backward_elimination(seed, taps, bias):
    random = np.random.default_rng(seed)
    a = 1 + random.standard_normal((200, 6 * taps)) @ (np.eye(6 * taps) + 0.2 * random.random((6 * taps,) * 2))
    weight, root = random.standard_normal((6 * taps, 3)), random.standard_normal((3, 3))
    z = a @ weight + 0.1 * random.standard_normal((200, 3))

    def fitted(units):
        design = np.column_stack([a[:, np.isin(np.arange(6 * taps) % 6, units)], np.full(200, bias)])
        return design @ np.linalg.lstsq(design, z)[0]

    def error(units):
        return np.sum(((z - fitted(units)) @ root) ** 2) / 200

    joint = np.hstack([a, z])
    problem = Regression.of(joint.mean(0), np.cov(joint.T, bias=True), weight, 6, bias)
    order, costs = rank_units(problem, root @ root.T)
    for kept in range(1, 6):
        best = min(error(np.delete(order[: kept + 1], drop)) for drop in range(kept + 1))
        assert error(order[:kept]) == pytest.approx(best, rel=1e-3)
        assert costs[kept:].sum() == pytest.approx(best - error(order), rel=1e-3, abs=1e-4)
    new_weight, new_bias = problem.refit(order[:3])
    np.testing.assert_allclose(a @ new_weight + new_bias, fitted(order[:3]), atol=5e-3)


@given(st.integers(0, 2**31 - 1), st.integers(3, 12))
def test_sharing_is_optimal_for_falling_costs(seed, total):
    costs = dict(zip("abc", -np.sort(-np.random.default_rng(seed).random((3, 4))), strict=True))

    def lost(widths):
        return sum(saved[width:].sum() for saved, width in zip(costs.values(), widths, strict=True))

    best = min(lost(widths) for widths in product(range(1, 5), repeat=3) if sum(widths) == total)
    assert lost(share_units(costs, total).values()) == pytest.approx(best)


def test_sharing_in_multiples():
    costs = {"a": np.linspace(9, 5, 20), "b": np.linspace(2, 1, 20)}
    assert share_units(costs, 26, multiple_of=8) == {"a": 16, "b": 8}


def test_renaming_replaces_rare_ids_consistently_and_keeps_common_ones(random):
    tokens = np.minimum(random.zipf(1.3, (32, 100)), 5000).astype(np.int16)
    renamed = renamed_tokens(random, tokens)
    users = {token: (tokens == token).any(axis=1).sum() for token in np.unique(tokens)}
    users = np.vectorize(users.get)(tokens)
    assert renamed.dtype == tokens.dtype and renamed.min() >= 1 and renamed.max() <= 5000
    assert np.all((renamed == tokens)[users > 8]) and np.mean((renamed != tokens)[users <= 2]) > 0.99
    for old, new in zip(tokens, renamed, strict=True):
        assert len(set(zip(old, new, strict=True))) == len(set(old))
