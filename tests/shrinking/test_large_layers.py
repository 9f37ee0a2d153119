"""Layers past a limit."""

import numpy as np

import dkjax as dk
from tests import oracles

X = np.random.default_rng(0).standard_normal((64, 3)).astype("f")
Y = np.abs(X[:, 0])
WIDE = dk.Network(
    (dk.Layer(np.ones((3, 40_000), "f"), np.ones(40_000, "f")), dk.Layer(np.ones((40_000, 1), "f"), Y[:1]))
)


def test_too_wide_a_layer_is_refused_early_with_a_way_out():
    oracles.assert_refused_early(lambda: dk.shrink(WIDE, X, keep=0.5), "leave it out with layers=")
