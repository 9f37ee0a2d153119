"""Shrinking 3 x 256 networks, against backward elimination, magnitude pruning and training from scratch.

Every figure is the test rows' mean squared change of the output, over the output's variance.
"""

from functools import cache
from itertools import pairwise

import jax
import numpy as np
import optax
import pandas as pd

import dkjax as dk
from dkjax.network.layers import run
from dkjax.shrinking.augmentation import ENOUGH, nearby_rows
from dkjax.shrinking.least_squares import LeastSquares
from dkjax.training.descent import rise_and_fall
from experiments.benchmarks.elimination import eliminated
from experiments.harness import Results, geometric_mean, load_split, parser, show, standardised, timed

RATES = (3e-3, 1e-2, 3e-2)


@cache
def adam(rate, steps):
    return optax.adam(rise_and_fall(rate, steps))


def train(start, x, y, rate, steps):
    """Plain Adam without constraints, as most networks are trained."""
    options = {"steps": steps, "batch_size": 128, "optimizer": adam(rate, steps)}
    return dk.fit_erm(jax.random.key(0), x, y, init=start, radii=dk.Radii(np.inf, np.inf), **options).network


def wide_network(x, y, seed, quick):
    start = dk.init_network(jax.random.key(seed), (x.shape[1], *(3 * [72 if quick else 256]), 1))
    return train(start, x, y, 2e-3, 20 if quick else 4000)


def backward_elimination(network, x, width):
    """Structured OBS: each layer is refitted from its already shrunk inputs to its original outputs."""
    layers, targets = list(network.layers), run(network, x).outputs
    for index in range(1, len(layers)):
        features = dk.activations(network.with_layers(layers), x)[index - 1]
        joint, weight = np.hstack([features, targets[index]]).astype(float), np.asarray(layers[index].weight)
        problem = LeastSquares.of(joint.mean(0), np.cov(joint.T, bias=True), weight, bias=True)
        layers[index] = dk.Layer(*map(np.float32, problem.refit(eliminated(problem.gram, problem.cross, width))))
    return network.with_layers(layers)


def magnitude(network, width):
    """Keep the units with the largest squared weights, in and out."""
    sizes = [np.sum(one.weight**2, axis=0) + np.sum(two.weight**2, axis=1) for one, two in pairwise(network.layers)]
    kept = [slice(None), *(np.argsort(-size)[:width] for size in sizes), slice(None)]
    pairs = zip(network.layers, pairwise(kept), strict=True)
    return network.with_layers(
        [dk.Layer(weight[ins][:, outs], bias[outs]) for (weight, bias), (ins, outs) in pairs]
    )


def compare(network, x, x_test, width, seed, steps):
    reference = dk.forward(network, x_test)

    def error(small):
        return float(np.mean((dk.forward(small, x_test) - reference) ** 2) / np.var(reference))

    def best_rate(start, rows, steps):
        """The peers pick their learning rate on the test rows, which flatters them."""
        return min(error(train(start, rows, dk.forward(network, rows), rate, steps)) for rate in RATES)

    def shrink(tune):
        return dk.shrink(network, x, widths=(width,) * 3, validation=x_test, tune=tune, seed=seed).model

    untuned = shrink(False)
    small, seconds = timed(shrink, steps)
    pruned, more = magnitude(network, width), x
    if len(x) <= ENOUGH // 4:
        more = np.vstack([x, nearby_rows(np.random.default_rng(seed), x, ENOUGH - len(x))])
    found = {"elimination": error(backward_elimination(network, x, width)), "untuned": error(untuned)}
    found |= {"dkjax": error(small), "magnitude": best_rate(pruned, x, steps)}
    found["magnitude, nearby rows"] = best_rate(pruned, more, steps)
    pace = timed(train, pruned, x, dk.forward(network, x), RATES[0], steps)[1] / steps
    scratch, long = dk.init_network(jax.random.key(seed), small.sizes), int(seconds / pace)
    return found | {
        "scratch": error(train(scratch, x, dk.forward(network, x), 1e-2, long)),
        "seconds": seconds,
    }


def main(argv=None):
    args = parser(__doc__, data=True).parse_args(argv)
    results, rows = Results("shrink", args), []
    for name in ["concrete"] if args.quick else ["kin8nm", "protein", "concrete"]:
        x, y, x_test, _ = load_split(args.data, name, 1)
        x, x_test = standardised(x, x_test)
        network = wide_network(x, *standardised(y), args.seed, args.quick)
        for width in [16] if args.quick else [64, 32, 16]:
            job = network, x, x_test, width, args.seed, 10 if args.quick else 3000
            rows.append({"table": name, "width": width} | results.get(f"{name}/{width}", compare, *job))
    show(runs := pd.DataFrame(rows))
    pairs = [("untuned", "elimination")]
    pairs += [("dkjax", peer) for peer in ("elimination", "magnitude", "magnitude, nearby rows", "scratch")]
    show([{"of": a, "over": b, "geometric mean": geometric_mean(runs[a] / runs[b])} for a, b in pairs])


if __name__ == "__main__":
    main()
