import os

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile(
    "seeded", derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
