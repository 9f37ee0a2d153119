"""Wide layers, long batches and long streams."""

import tracemalloc

import numpy as np
import pytest

import dkjax as dk
from tests import oracles


def test_too_wide_a_layer_is_refused_early_with_a_way_out():
    oracles.assert_refused_early(lambda: dk.Moments.zeros(100_000), "subset of the units")
    oracles.assert_refused_early(lambda: dk.spectrum(np.ones((2, 16_385), "f")), "gram_eigenvalues")


def test_a_stream_holds_no_more_for_ten_times_the_rows(random):
    batch = random.standard_normal((3000, 16), "f")

    def peak(batches):
        tracemalloc.start()
        assert dk.spectrum(batch for _ in range(batches)).rows == 3000 * batches
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(300) < 1.5 * peak(30)


@pytest.mark.parametrize(("rows", "width"), [(9001, 5), (300, 230), (300, 901)])
def test_long_batches_and_widths_that_do_not_divide_into_bands(random, rows, width):
    a, weights = 3 + random.standard_normal((rows, width), "f"), random.random(rows, "f")
    count, mean, covariance = dk.Moments.zeros(width).update(a, weights).update(a, weights).finalize()
    assert count == pytest.approx(2 * weights.sum(dtype=float))
    np.testing.assert_allclose(mean, np.average(a.astype(float), 0, weights), atol=1e-5)
    np.testing.assert_allclose(covariance, np.cov(a.T, aweights=weights, bias=True), atol=1e-5)
