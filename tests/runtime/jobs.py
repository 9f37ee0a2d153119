"""The same jobs on any number of devices: `python -m tests.runtime.jobs OUT DEVICES [ADDRESS RANK]`."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dkjax as dk

RANDOM = np.random.default_rng(0)
ACTIVATIONS = (100 + RANDOM.standard_normal((20_000, 6)) + np.linspace(0, 3, 20_000)[:, None]).astype("f")
USED = (RANDOM.random(20_000) < 0.8) & (np.arange(20_000) >= 5000)  # one device has no row that counts
X = RANDOM.standard_normal((200, 3)).astype("f")
Y = np.abs(X[:, 0]) + 0.1 * RANDOM.standard_normal(200).astype("f")


def over_rows(place):
    moments = dk.Moments.zeros(6).update(place(ACTIVATIONS), place(USED))
    spectrum = dk.spectrum(map(place, np.split(ACTIVATIONS, [8000, 16_000])))
    options = {"hidden": (8,), "radii": dk.Radii(2.0, 1.0), "steps": 40, "optimizer": "blockwise", "batch_size": 30}
    fit = dk.fit_erm(jax.random.key(0), place(X), place(Y), mask=place(USED[-200:]), **options)
    unmasked = dk.fit_erm(jax.random.key(0), place(X), Y, **options | {"batch_size": None})
    broken = np.where(np.arange(200)[:, None] == 170, np.nan, X).astype("f")
    try:
        dk.fit_erm(jax.random.key(0), place(broken), place(Y), **options)
    except ValueError as error:
        complaint = str(error)
    return {
        "covariance": moments.finalize()[2],
        "mean": moments.finalize()[1],
        "dof": np.array(spectrum.dof_range(0.1)[:3]),
        "fit": np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(fit))]),
        "unmasked": unmasked.losses,
        "complaint": np.array(complaint),
    }


def over_chains(devices):
    options = {"hidden": (2,), "chains": 3, "warmup": 10, "draws": 4, "effort": 4, "sigma": 0.3}
    start = dk.init_network(jax.random.key(1), (3, 2, 1))
    posterior = dk.sample_posterior(jax.random.key(0), X, Y, init=start, devices=devices, **options)
    return {"draws": posterior.networks.layers[0].weight}


def in_other_layouts(mesh):
    """Arrays that are on a mesh but not sharded by rows, and a caller's own `shard_map`."""
    network = jax.device_put(dk.init_network(jax.random.key(0), (3, 8, 1)), NamedSharding(mesh, PartitionSpec()))
    columns = jax.device_put(ACTIVATIONS[:, :4], NamedSharding(mesh, PartitionSpec(None, "rows")))
    rows = jax.device_put(ACTIVATIONS, NamedSharding(mesh, PartitionSpec("rows")))
    empty = dk.Moments.zeros(6)
    means = jax.shard_map(lambda own: empty.update(own).mean.high[None], mesh=mesh, out_specs=PartitionSpec("rows"))
    return {
        "by columns": dk.spectrum(columns).covariance,
        "own map": np.asarray(means(rows)).mean(axis=0),
        "shrunk": dk.shrink(network, X, widths=[4], tune=2).untuned_error,
    }


def main(out, devices, address=None, rank=None):
    jax.config.update("jax_num_cpu_devices", int(devices))
    if address:
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, 2, int(rank), **options)
    # One case has explicit axes and the other automatic ones.
    mesh = Mesh(np.array(jax.devices()), ("rows",)) if address else jax.make_mesh((int(devices),), ("rows",))

    def place(rows):
        own = np.split(rows, jax.process_count())[jax.process_index()]
        return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("rows")), own)

    others = {} if address else in_other_layouts(mesh)
    np.savez(out, devices=jax.device_count(), **others, **over_rows(place), **over_chains(jax.devices()))


if __name__ == "__main__":
    main(*sys.argv[1:])
