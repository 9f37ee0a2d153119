from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkjax.models.costs import Cost
from dkjax.shrinking.allocation import Allocation
from dkjax.shrinking.augmentation import renamed_tokens
from dkjax.shrinking.least_squares import LeastSquares
from dkjax.shrinking.selection import Reader, rank_units


class Layer:
    """A layer that reads six units, each through `taps` features, beside two features that are no unit's."""

    def __init__(self, random, taps, bias):
        self.units, self.bias = random.permutation(np.append(np.arange(6 * taps) % 6, [-1, -1])), bias
        size = len(self.units)
        self.a = 1 + random.standard_normal((200, size)) @ (np.eye(size) + 0.2 * random.random((size, size)))
        weight, self.root = random.standard_normal((size, 3)), random.standard_normal((3, 3))
        self.z = self.a @ weight + 0.1 * random.standard_normal((200, 3))
        joint = np.hstack([self.a, self.z])
        self.problem = LeastSquares.of(joint.mean(0), np.cov(joint.T, bias=True), weight, bias)

    def features(self, units):
        return np.flatnonzero(np.isin(self.units, [*units, -1]))

    def fitted(self, units):
        design = np.column_stack([self.a[:, self.features(units)], np.full(200, self.bias)])
        return design @ np.linalg.lstsq(design, self.z)[0]


@given(st.integers(0, 2**31 - 1), st.lists(st.sampled_from([1, 3]), min_size=1, max_size=2), st.booleans())
def test_ranking_is_brute_force_backward_elimination(seed, taps, bias):
    readers = [Layer(np.random.default_rng([seed, number]), count, bias) for number, count in enumerate(taps)]

    def error(units):
        return sum(np.sum(((one.z - one.fitted(units)) @ one.root) ** 2) / 200 for one in readers)

    order, costs = rank_units([Reader(one.problem, one.units, one.root @ one.root.T) for one in readers])
    for kept in range(1, 6):
        best = min(error(np.delete(order[: kept + 1], drop)) for drop in range(kept + 1))
        assert error(order[:kept]) == pytest.approx(best, rel=1e-3)
        assert costs[kept:].sum() == pytest.approx(best - error(order), rel=1e-3, abs=1e-4)
    weight, shift = readers[0].problem.refit(readers[0].features(order[:3]))
    np.testing.assert_allclose(readers[0].a @ weight + shift, readers[0].fitted(order[:3]), atol=5e-3)


def allocation(savings, prices, multiple_of=1):
    full, each = np.array([len(own) for own in savings]), np.arange(len(savings))
    losses = [np.append(np.cumsum(own[::-1])[::-1], 0) for own in savings]
    return Allocation(
        losses, [multiple_of] * len(full), Cost(1.0 * full * prices, each, each, each, 1 / full, full)
    )


@given(st.integers(0, 2**31 - 1))
def test_every_point_of_the_path_loses_least_for_its_cost(seed):
    shared = allocation(-np.sort(-np.random.default_rng(seed).random((3, 4))), prices=[1, 2, 5])
    others = [np.array(widths) for widths in product(range(1, 5), repeat=3)]
    for widths in shared.path:
        best = min(shared.loss(other) for other in others if shared.cost(other) <= shared.cost(widths))
        assert shared.loss(widths) == pytest.approx(best)


def test_widths_are_fast_ones_unless_that_wastes_the_budget():
    savings = [np.linspace(9, 5, 200), np.linspace(6, 1, 200)]
    assert allocation(savings, [1, 1]).within(250, slack=0.03).tolist() == [200, 48]
    assert allocation(savings, [1, 1]).within(250, slack=0).sum() == 250
    assert allocation([own[:20] for own in savings], [1, 1], multiple_of=8).within(26, slack=0).tolist() == [16, 8]


def test_renaming_replaces_rare_ids_consistently_and_keeps_common_ones(random):
    tokens = np.minimum(random.zipf(1.3, (32, 100)), 5000).astype(np.int16)
    renamed = renamed_tokens(random, tokens)
    users = {token: (tokens == token).any(axis=1).sum() for token in np.unique(tokens)}
    users = np.vectorize(users.get)(tokens)
    assert renamed.dtype == tokens.dtype and renamed.min() >= 1 and renamed.max() <= 5000
    assert np.all((renamed == tokens)[users > 8]) and np.mean((renamed != tokens)[users <= 2]) > 0.99
    for old, new in zip(tokens, renamed, strict=True):
        assert len(set(zip(old, new, strict=True))) == len(set(old))
