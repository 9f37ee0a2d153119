"""Naive float64 NumPy versions of what the library computes, and data with planted structure."""

import tracemalloc
from contextlib import contextmanager

import jax
import numpy as np
import pytest

SLOPES = {"relu": 0.0, "leaky_relu": 0.01, "identity": 1.0}


def layer_inputs(network, x):
    """The input of each layer, then the output."""
    values = [np.asarray(x, float)]
    for index, (weight, bias) in enumerate(network.layers):
        z = values[-1] @ np.asarray(weight, float) + np.asarray(bias, float)
        last = index == len(network.layers) - 1
        values.append(z if last else np.where(z > 0, z, SLOPES[network.activation] * z))
    return values


def forward(network, x):
    return layer_inputs(network, x)[-1]


def relative_error(original, other, x):
    reference = forward(original, x)
    return np.sqrt(np.sum((forward(other, x) - reference) ** 2) / np.sum((reference - reference.mean(0)) ** 2))


def eigenvalues(a):
    return np.linalg.svd(np.asarray(a, float), compute_uv=False) ** 2 / len(a)


def dof(a, lam):
    mu = eigenvalues(a)
    return np.sum(mu / (mu + lam))


def planted(random, rows, mu):
    """Rows whose sample second moment has exactly the eigenvalues `mu`."""
    left = np.linalg.qr(random.standard_normal((rows, len(mu))))[0]
    right = np.linalg.qr(random.standard_normal((len(mu), len(mu))))[0]
    return (left * np.sqrt(rows * np.asarray(mu))) @ right


@contextmanager
def compilations():
    """Collects the name of every program compiled inside the block."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_refused_early(call, way_out):
    """`call()` fails with a message that names `way_out`, before it has allocated 50 MB."""
    with pytest.raises(ValueError, match=way_out):
        call()  # the first call also imports
    tracemalloc.start()
    with pytest.raises(ValueError, match=way_out):
        call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e7
