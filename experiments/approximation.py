"""Theorem 1: approximation error against width, for leverage sampling, uniform sampling and dkjax's default."""

import jax
import numpy as np

import dkjax as dk
from experiments.harness import Results, at_scale, claim_parser, curve, figure, show, slope
from experiments.students import keys


def wide_networks(width):
    """A quadrature of the sphere teacher, whose units are alike; and two layers of very unequal units."""
    sphere = dk.theory.sphere_teacher(jax.random.key(0), 3)
    uneven = dk.init_network(jax.random.key(1), (3, width // 2, width // 2, 1))
    return sphere, {"sphere": sphere.discretize(jax.random.key(2), width), "random, 2 layers": uneven}


def measure(network, x, width, seeds, seed):
    """Errors on the rows that the theorem speaks of, over the output's standard deviation."""
    widths, reference = (width,) * len(network.hidden), np.asarray(dk.forward(network, x))
    found = {}
    for sampling in ("uniform", "leverage"):
        built = jax.vmap(
            lambda key, sampling=sampling: dk.theory.build_quadrature(
                key, network, x, widths, oversampling=2, sampling=sampling, max_draws=10
            )
        )(keys(seed, seeds))
        found[sampling] = built.error / reference.std()
    small = dk.shrink(network, x, widths=widths, tune=False, seed=seed)
    return found | {
        "default, untuned": [np.sqrt(np.mean((dk.forward(small.model, x) - reference) ** 2)) / reference.std()],
        "bound": built.delta1 / reference.std(),
        "conditions hold": built.conditions_hold,
    }


def main(argv=None):
    args = claim_parser(__doc__).parse_args(argv)
    results, table = Results("approximation", args), []
    full, widths, seeds = at_scale(
        args, (32, [4, 8], 2), (512, [8, 16, 32, 64, 128], 8), (8192, [16, 64, 256, 1024], 32)
    )
    sphere, networks = wide_networks(full)
    networks = {"sphere": networks["sphere"]} if args.quick else networks
    x = sphere.sample_inputs(jax.random.key(3), 4 * full)
    with figure(args, "approximation", columns=len(networks)) as axes:
        for (name, network), ax in zip(networks.items(), axes, strict=True):
            runs = [results.get(f"{name}/{m}", measure, network, x, m, seeds, args.seed) for m in widths]
            found = {key: np.array([run[key] for run in runs]) for key in runs[0]}
            holds = found.pop("conditions hold")
            for method, errors in found.items():
                curve(ax, widths, errors, method)
                table.append(
                    {"network": name, "method": method, **slope(widths, errors), "last": errors[-1].mean()}
                )
            ax.set(title=name, xlabel="width", ylabel="error / standard deviation")
            within = found["leverage"][holds] <= found["bound"][holds]
            print(
                f"{name}: conditions held in {holds.sum()} of {holds.size} draws, and the bound in {within.sum()}"
            )
        axes[0].legend()
    show(table)


if __name__ == "__main__":
    main()
