import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dkjax.runtime.batching import batches


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 7))
def test_batches_keep_every_row_in_order_and_only_the_last_is_filled_up(lengths, size):
    rows = np.arange(sum(lengths))
    found = list(batches(np.split(rows, np.cumsum(lengths, dtype=int)), size))
    assert [row for batch, real in found for row in batch[:real]] == list(rows)
    assert all(len(batch) == size for batch, _ in found) and all(real == size for _, real in found[:-1])
