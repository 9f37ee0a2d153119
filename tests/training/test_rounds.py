"""Training runs in rounds, between which it reports and can be stopped."""

import os
import signal
import threading
from concurrent.futures import CancelledError

import jax
import numpy as np
import pytest

import dkjax as dk
from dkjax.runtime.threads import in_threads, unless_stopped
from dkjax.training import descent
from tests import oracles

KEY, RADII = jax.random.key(0), dk.Radii(2.0, 1.0)
X = np.random.default_rng(0).standard_normal((64, 3)).astype("f")
Y = np.abs(X[:, 0])


def test_rounds_change_nothing_share_one_program_and_leave_the_start_alone(monkeypatch):
    start, seen = dk.init_network(KEY, (3, 8, 1)), []
    options = {"init": start, "radii": dk.Radii(9.0, 9.0), "steps": 50, "batch_size": 16}
    whole = dk.fit_erm(KEY, X, Y, **options)
    monkeypatch.setattr(descent, "MAX_STEPS_IN_ROUND", 20)
    with oracles.compilations() as names:
        in_rounds = dk.fit_erm(KEY, X, Y, **options, progress=lambda _, done: seen.append(done))
    assert (seen, names) == ([0, 0.4, 0.8], [])
    jax.tree.map(np.testing.assert_array_equal, (in_rounds, start), (whole, dk.init_network(KEY, (3, 8, 1))))


def test_ctrl_c_reaches_training_in_other_threads():
    stopped, shares = threading.Event(), []

    def progress(stage, done):
        shares.append(done)
        if len(shares) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        unless_stopped(stage, done)

    def train(_):
        try:
            dk.fit_erm(KEY, X, Y, hidden=(32,), radii=RADII, steps=10**7, progress=progress)
        except CancelledError:
            stopped.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            in_threads(train, [0])
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped.wait(60) and shares[-1] < 0.1
