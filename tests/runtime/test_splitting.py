import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkjax.runtime.splitting import find_families

labels = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=20).map(np.array)


@given(labels)
def test_families_are_the_closure_of_copies_and_groups(pairs):
    values, groups = pairs.T
    related = (values[:, None] == values) | (groups[:, None] == groups)
    closure = np.linalg.matrix_power(related, len(related))
    families = find_families(values, groups=groups)
    np.testing.assert_array_equal(families.of_row[:, None] == families.of_row, closure)
    np.testing.assert_array_equal(families.sizes[families.of_row], closure.sum(axis=1))


@given(labels, st.integers(0, 3))
def test_a_split_uses_every_row_once_and_counts_families(pairs, count):
    families = find_families(*pairs.T)
    parts = families.split(np.random.default_rng(0), [count])
    first, rest = ({tuple(row) for row in pairs[part]} for part in parts)
    assert sorted(np.concatenate(parts)) == list(range(len(pairs)))
    assert not first & rest and len(first) == min(count, len(first | rest))


def test_equal_values_are_copies_however_they_are_spelled():
    assert find_families(np.array([0.0, -0.0, np.nan, -np.nan, 1.0])).of_row.tolist() == [0, 0, 1, 1, 2]
    with pytest.raises(ValueError, match="one label for each of the 2 rows"):
        find_families(np.arange(2), groups=np.arange(3))
