import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dkjax.runtime.threads import in_threads, one_blas_thread


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture
def three_blas_threads():
    """Set by a thread that has ended, as by an environment variable: a live one would lock others out."""
    original = threadpool_info()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threadpool_limits, 3, "blas").result()
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threadpool_limits, original).result()


@pytest.mark.skipif(not blas_threads(), reason="this BLAS has no thread setting")
def test_the_users_blas_threads_come_back_after_overlapping_calls(three_blas_threads):
    second_entered, first_left, seen = threading.Event(), threading.Event(), []

    def job(_):
        seen.append(blas_threads())
        second_entered.set()
        first_left.wait(60)

    second = threading.Thread(target=in_threads, args=(job, [0]))
    with one_blas_thread():
        second.start()
        second_entered.wait(60)
    first_left.set()
    second.join()
    assert (seen, blas_threads()) == ([{1}], {3})
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda job: 1 / job, [0])
    assert blas_threads() == {3}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_x64", True),
        ("default_device", "cpu"),
        ("default_matmul_precision", "bfloat16"),
        ("default_prng_impl", "rbg"),
        ("numpy_rank_promotion", "warn"),
        ("debug_nans", True),
        ("disable_jit", True),
    ],
)
def test_workers_have_the_callers_jax_settings(name, value):
    def setting(_):
        return jax.config.values[f"jax_{name}"]

    with getattr(jax, name)(value):
        assert in_threads(setting, range(2)) == [value, value]
    assert in_threads(setting, [0]) == [setting(0)] != [value]


def test_workers_compute_in_float64_when_the_caller_does():
    with jax.enable_x64(True):
        assert in_threads(lambda small: float(jnp.ones(()) + small), [2.0**-40]) == [1 + 2.0**-40]
