"""Copies of a row or a sequence count once, and related rows are left out together."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dkjax as dk
from dkjax.runtime.splitting import find_families

MU = 1 / np.arange(1, 257)


def test_fifty_rows_a_hundred_times_get_the_doubt_of_fifty(random):
    a = random.standard_normal((50, 256)) * np.sqrt(MU)
    copied, once = dk.spectrum(np.array_split(random.permutation(np.repeat(a, 100, 0)), 7)), dk.spectrum(a)
    assert (copied.rows, copied.distinct_rows) == (5000, 50)
    for lam in (1e-3, 0.1):
        assert copied.dof_range(lam)[:3] == pytest.approx(once.dof_range(lam)[:3], rel=1e-4)
    assert "50 rows are too few" in copied.dof_range(1e-3).doubt


def test_copies_are_found_among_more_rows_than_the_sample_holds(random):
    a = (random.standard_normal((5000, 32)) / np.sqrt(random.chisquare(5, (5000, 1)))).astype("f")
    copied = dk.spectrum(a[part] for part in np.split(random.permutation(100_000) % 5000, 40))
    found, once = copied.dof_range(0.1), dk.spectrum(a).dof_range(0.1)
    assert copied.distinct_rows == 5000
    assert np.diff(np.sort(found[:3])) == pytest.approx(np.diff(np.sort(once[:3])), rel=1e-3)


def test_past_the_exact_count_the_estimate_is_close_and_invents_no_copies(random):
    """The estimate's relative deviation is 0.55%, so each check fails by chance less than once in a million."""
    a = random.standard_normal((100_000, 8), "f")
    assert dk.spectrum([a, a[::-1]]).distinct_rows == pytest.approx(100_000, rel=0.03)
    assert dk.spectrum(a).distinct_rows == 100_000


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_one_frequent_row_raises_no_doubt(value, random):
    a = np.vstack([random.standard_normal((1000, 256)) * np.sqrt(MU), np.full((9000, 256), value)])
    truth = np.linalg.eigvalsh(0.1 * np.diag(MU) + 0.9 * value**2)
    found = dk.spectrum(random.permutation(a)).dof_range(1e-3)
    assert found.doubt is None
    assert found.estimate == pytest.approx(np.sum(truth / (truth + 1e-3)), rel=0.02)


@pytest.mark.parametrize("length", [7, 20_000])
def test_copied_sequences_count_once_across_chunks_and_paddings(length, random):
    count, times = (40, 100) if length == 7 else (2, 2)
    a = (random.standard_normal((count, 1, 8)) + random.standard_normal((count, length, 8))).astype("f")
    a[:, 0] = 1  # a first token that all sequences share does not make them copies
    padded = np.pad(a, ((0, 0), (0, 2), (0, 0)), constant_values=np.nan)
    batches = [jnp.asarray(a), padded[::-1], *[a, padded] * (times // 2 - 1)]
    copied = dk.spectrum(batches, mask=[np.isfinite(batch[..., 0]) for batch in batches])
    assert (copied.rows, copied.distinct_rows) == (times * count * length, count * length)
    assert copied.dof_range(0.1)[:3] == pytest.approx(dk.spectrum(a).dof_range(0.1)[:3], rel=1e-4)


@given(st.lists(st.lists(st.sampled_from([0.0, -0.0, 1.0, -1.0]), min_size=8, max_size=8), min_size=1, max_size=40))
def test_a_stream_finds_the_splitters_families(rows):
    a = np.array(rows + rows[::2])
    assert dk.spectrum(a).distinct_rows == len(find_families(a).sizes)


def test_groups_are_left_out_as_sequences_are(random):
    a = random.standard_normal((30, 1, 8)) + 0.1 * random.standard_normal((30, 20, 8))
    order, names = random.permutation(600), np.repeat([f"subject {index}" for index in range(30)], 20)
    grouped = dk.spectrum(np.split(a.reshape(600, 8)[order], 3), groups=np.split(names[order], 3))
    assert grouped.dof_range(0.1)[:3] == pytest.approx(dk.spectrum(a).dof_range(0.1)[:3], rel=1e-4)
    with pytest.raises(ValueError, match="one label for each of the 30"):
        dk.spectrum(a, groups=names)
