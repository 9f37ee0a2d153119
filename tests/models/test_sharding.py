"""Sharded models, in a process of their own that has two devices."""

import subprocess
import sys

SCRIPT = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpy as np, pytest, dkjax as dk
from flax import nnx
from tests.models.zoo import TOKENS, relative_error

class Sharded(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(8, 12, kernel_metadata={"out_sharding": (None, "model")}, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(12, 8, kernel_metadata={"out_sharding": ("model", None)}, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)) / self.up.kernel.shape[1], out_sharding=jax.P("model"))

with jax.set_mesh(jax.make_mesh((2,), ("model",))):
    model = Sharded(nnx.Rngs(0))
    small = dk.shrink(model, TOKENS, keep=0.6, validation=TOKENS[:32], tune=5, effort=1e-9)
    assert small.widths == {"down": 6}
    assert small.model.up.kernel[...].sharding == model.up.kernel[...].sharding
    assert small.model.up.kernel[...].addressable_shards[0].data.shape == (8, 3)
    assert small.error == pytest.approx(relative_error(small.model(TOKENS[:32]), model(TOKENS[:32])), rel=1e-3)
    assert nnx.grad(lambda model: model(TOKENS).sum())(small.model).up.kernel.shape == (8, 6)
    with pytest.raises(ValueError, match="multiple of 2"):
        dk.shrink(model, TOKENS, widths=(5,))
"""


def test_an_explicitly_sharded_model_stays_sharded():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
