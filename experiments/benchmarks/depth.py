"""How the time and the peak memory of `shrink` grow with depth, for a scanned transformer with random weights.

Each depth has a process of its own, and its time includes compilation.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import dkjax as dk
from experiments.harness import Results, parser, show, timed
from experiments.models import scanned


def measure(depth, tune, seed):
    params = scanned.init(seed, depth)
    tokens = np.random.default_rng(seed).integers(128, size=(128, scanned.LENGTH), dtype=np.int32)
    _, seconds = timed(lambda: dk.shrink(scanned.apply, tokens, variables=params, flops=0.5, loss="kl", tune=tune))
    return {
        "layers": depth,
        "tuning steps": tune,
        "seconds": seconds,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "weights, GB": sum(array.nbytes for array in jax.tree.leaves(params)) / 2**30,
    }


def in_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main(argv=None):
    options = parser(__doc__)
    options.add_argument("--tune", type=int, default=0, help="steps of tuning")
    args = options.parse_args(argv)
    results = Results("depth", args)
    show([results.get(str(depth), in_process, depth, args.tune, args.seed) for depth in (4, 48)])


if __name__ == "__main__":
    main()
