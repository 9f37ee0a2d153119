"""fit_erm's training risk against long projected SGD."""

from functools import partial

import jax
import numpy as np
import optax

import dkjax as dk
from dkjax.runtime.threads import in_threads
from dkjax.training.descent import rise_and_fall
from experiments.harness import Results, load_split, parser, show, standardised


def risks(x, y, seed, quick):
    steps = 50 if quick else 30_000
    peers = [optax.sgd(rise_and_fall(rate, steps), momentum=0.9) for rate in (0.03, 0.1, 0.2)]

    def risk(radius, job):
        run, options = job
        key = jax.random.key(seed + run)
        return float(dk.fit_erm(key, x, y, hidden=(50, 50), radii=dk.Radii(radius, radius), **options).risk)

    rows = []
    for radius in (1.0, 2.0, 4.0):
        ours = in_threads(partial(risk, radius), [(run, {"steps": 50} if quick else {}) for run in range(4)])
        jobs = [(run, {"optimizer": peer, "steps": steps}) for peer in peers for run in range(2)]
        best = np.nanmin(in_threads(partial(risk, radius), jobs))
        rows.append({"radius": radius, "best SGD": best, "dkjax median": np.median(ours), "worst": max(ours)})
        rows[-1]["ratio"] = np.median(ours) / best
    return rows


def main(argv=None):
    args = parser(__doc__, data=True).parse_args(argv)
    results = Results("erm", args)
    x, y, _, _ = load_split(args.data, "concrete", 0)
    print("Training risk, 8-50-50-1 on concrete")
    show(results.get("risks", risks, *standardised(x), *standardised(y), args.seed, args.quick))


if __name__ == "__main__":
    main()
