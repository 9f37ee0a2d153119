from hypothesis import given
from hypothesis import strategies as st

from dkjax.shrinking.search import narrowest


@given(st.integers(1, 200), st.integers(0, 200), st.integers(0, 199))
def test_the_search_finds_the_boundary_in_few_attempts_from_any_start(count, least, start):
    tried = []

    def attempt(width):
        tried.append(width)
        return width if width >= least else None

    assert narrowest(range(count), attempt, start % count) == (least if least < count else None)
    assert len(tried) == len(set(tried)) <= 2 * abs(min(least, count) - start % count).bit_length() + 2
