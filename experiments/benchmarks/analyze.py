"""analyze against PyTorch hooks with float64 sums; and how closely shrink meets a tolerance on fresh rows."""

import jax
import numpy as np
import torch  # noqa: F401  (before any clock starts)

import dkjax as dk
from experiments.benchmarks.peers import with_hooks
from experiments.benchmarks.shrink import train
from experiments.harness import Results, load_split, parser, show, standardised, timed


def with_dkjax(network, x):
    return [layer.eigenvalues for layer in dk.analyze(network, x).layers.values()]


def speed(seed, quick):
    network = dk.init_network(jax.random.key(seed), (32, *3 * [16 if quick else 512], 1))
    x = np.random.default_rng(seed).standard_normal((1000 if quick else 200_000, 32), np.float32)
    runs = {
        "dkjax, cold": with_dkjax,
        "dkjax, warm": with_dkjax,
        "PyTorch": with_hooks,
        "PyTorch again": with_hooks,
    }
    return [{name: timed(run, network, x)[1] for name, run in runs.items()}]


def error_over_tolerance(network, x, fresh, tolerance, seed, quick):
    rows = np.random.default_rng(seed).permutation(x)[:3000]
    small = dk.shrink(network, rows, tolerance=tolerance, seed=seed, tune=5 if quick else True)
    reference = dk.forward(network, fresh)
    return np.sqrt(np.mean((dk.forward(small.model, fresh) - reference) ** 2)) / reference.std() / tolerance


def main(argv=None):
    args = parser(__doc__, data=True).parse_args(argv)
    results, ratios = Results("analyze", args), []
    print("Seconds for a 3 x 512 network and 200,000 rows")
    show(results.get("speed", speed, args.seed, args.quick))
    for name in ("kin8nm", "protein"):
        x, y, _, _ = load_split(args.data, name, 0)
        (x,), (y,) = standardised(x), standardised(y)
        x, fresh = np.array_split(np.random.default_rng(args.seed).permutation(np.column_stack([x, y])), 2)
        start = dk.init_network(jax.random.key(args.seed), (x.shape[1] - 1, 64, 64, 1))
        network = train(start, x[:, :-1], x[:, -1], 3e-3, 3000)
        for run, tolerance in enumerate([0.2] if args.quick else np.geomspace(0.05, 0.3, 10)):
            job = network, x[:, :-1], fresh[:, :-1], tolerance, args.seed + run, args.quick
            ratios.append(results.get(f"{name}/{run}", error_over_tolerance, *job))
    within = np.sum(np.array(ratios) <= 1.1)
    print(f"Fresh error over tolerance: median {np.median(ratios):.2f}, most {max(ratios):.2f}")
    print(f"At most 1.1 in {within} of {len(ratios)} runs")


if __name__ == "__main__":
    main()
