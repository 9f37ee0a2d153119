import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the processes that tests start, beside other test workers

settings.register_profile(
    "seeded", derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def command_cache(tmp_path_factory):
    """Keeps the commands that tests start out of the user's own cache."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder := tmp_path_factory.mktemp("compiled"))
    return folder


@pytest.fixture
def random():
    return np.random.default_rng(0)
