import jax
import numpy as np

from dkjax.models.model import read_model
from dkjax.shrinking import sensitivities
from dkjax.shrinking.measuring import Meter
from dkjax.shrinking.rows import collect_rows
from tests import oracles

DEPTH = 7


def apply(params, batch):
    """A linear chain with one output, beside an output that is made early and a mask that is used late."""
    early = batch["x"][:, :1]
    hidden, _ = jax.lax.scan(lambda h, w: (h @ w, None), batch["x"] @ params["first"], params["middle"])
    return early, (hidden @ params["last"]) * (batch["used"][:, None] > 0), batch["used"]


def test_a_deep_models_metrics_are_its_jacobians_and_its_blocks_share_programs(random, monkeypatch):
    shapes = {"first": (3, 3), "middle": (DEPTH, 3, 3), "last": (3, 1)}
    params = {name: random.standard_normal(shape, "f") / 1.5 for name, shape in shapes.items()}
    rows = collect_rows({"x": random.standard_normal((64, 3), "f"), "used": np.ones(64, int)})
    meter = Meter(read_model(apply, rows.inputs, params), "rms", rows)
    monkeypatch.setattr(sensitivities, "LAYERS_AT_ONCE", 2)
    with oracles.compilations() as names:
        metrics = sensitivities.metrics(meter, meter.model.params, rows, seed=0)
    assert names.count("jit(_pulled_back)") == 3  # the first stretch, two alike, and the last
    variance = np.var(apply(params, rows.inputs)[1])
    for step in range(DEPTH):
        jacobian = np.linalg.multi_dot([np.eye(3), *params["middle"][step + 1 :], params["last"]])
        np.testing.assert_allclose(metrics[f"middle[{step}]"], jacobian @ jacobian.T / variance / 2, rtol=2e-3)
