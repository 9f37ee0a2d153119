"""Batches on an accelerator, which a CPU imitates here by being treated as out of the host's reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dkjax as dk
from dkjax.spectra import device_rows, stream


@pytest.fixture
def accelerator(monkeypatch):
    for module in (device_rows, stream):
        monkeypatch.setattr(module, "on_host", lambda array: not isinstance(array, jax.Array))


def test_batches_that_the_caller_frees_give_the_hosts_result(accelerator, random):
    a = (random.standard_normal((900, 1, 8)) + random.standard_normal((900, 5, 8))).astype("f")
    a[850, 3] *= 1000

    def freed_after_use():
        for part in np.split(np.concatenate([a, a[:450]]), [300, 600, 650, 950, 1250]):  # two have other shapes
            yield (batch := jnp.array(part))
            batch.delete()

    found, expected = dk.spectrum(freed_after_use()), dk.spectrum(np.concatenate([a, a[:450]]))
    assert found.distinct_rows == 4500 and found.outliers[0].largest == ["(850, 3)"]
    np.testing.assert_array_equal(found.sample.rows, expected.sample.rows)
    np.testing.assert_array_equal(found.sample.largest[0], a[850, 3])


def test_the_host_reads_a_batch_only_once_the_next_is_under_way(accelerator):
    batches = stream.SpectrumStream("a layer")
    batches.add(jnp.ones((300, 5, 8)).at[1, 2, 3].set(np.nan))
    with pytest.raises(ValueError, match="row 7, column 3"):
        batches.add(jnp.ones((300, 5, 8)))
