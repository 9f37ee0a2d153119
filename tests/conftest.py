import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jaxtyping import install_import_hook

# The numerical code's annotations, array shapes included, are checked at every call.
CHECKED = """runtime network spectra training theory posterior shrinking models.costs models.layers models.removal
    regression.bayes regression.choosing regression.conformal regression.encoding regression.folds
    regression.least_squares regression.linear regression.repeats regression.sizing regression.wide_network"""
install_import_hook(
    [f"dkjax.{name}" for name in CHECKED.split()],
    "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",
)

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
