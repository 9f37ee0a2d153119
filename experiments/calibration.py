"""Simulation-based calibration: under an exact sampler, the truth's rank among the draws is uniform."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import dkjax as dk
from dkjax.posterior import samplers
from dkjax.posterior.density import Architecture, Problem
from dkjax.posterior.prior import block_radii
from experiments.harness import Results, at_scale, claim_parser, figure, show

RADII, SIGMA, WARMUP = dk.Radii(2.0, 1.0), 0.3, 100
QUANTITIES = ["f(x1)", "f(x2)", "log-likelihood"]


@partial(jax.jit, static_argnames=("sizes", "rows", "draws", "thinning", "sampler"))
def one_simulation(key, sizes, rows, draws, thinning, sampler):
    truth_key, x_key, noise_key, start_key, chain_key = jax.random.split(key, 5)
    truth, x = dk.sample_prior(truth_key, sizes, RADII), jax.random.normal(x_key, (rows + 2, sizes[0]))
    y = dk.forward(truth, x[2:]) + SIGMA * jax.random.normal(noise_key, (rows, 1))
    radii, one = block_radii(RADII, len(sizes) - 1), jnp.ones(1)
    problem = Problem(
        x[2:], y, jnp.ones(rows), radii, SIGMA * one, one, 0 * one, Architecture(sizes, "relu", False)
    )
    start = samplers.start(chain_key, problem.pack(start_key, dk.sample_prior(start_key, sizes, RADII)))
    _, record = samplers.advance(start, problem, samplers.Settings(WARMUP, 64), sampler, WARMUP + draws * thinning)

    def quantities(network):
        f = dk.forward(network, x)
        return jnp.append(f[:2, 0], -jnp.sum((y - f[2:]) ** 2))

    drawn = jax.vmap(lambda z: quantities(problem.unpack(z)[0].network))(record.position[WARMUP::thinning])
    return jnp.sum(drawn < quantities(truth)[None], axis=0)


def ranks(key, sizes, rows, simulations, draws, thinning, sampler="nuts"):
    """From 0 to `draws`, as (simulations, quantities)."""
    simulate = partial(one_simulation, sizes=sizes, rows=rows, draws=draws, thinning=thinning, sampler=sampler)
    return np.asarray(jax.vmap(simulate)(jax.random.split(key, simulations)))


def main(argv=None):
    args = claim_parser(__doc__).parse_args(argv)
    results, table = Results("calibration", args), []
    design = at_scale(
        args, ((2, 2, 1), 5, 20, 19, 1), ((3, 8, 1), 30, 1000, 19, 10), ((8, 50, 1), 200, 10_000, 19, 30)
    )
    with figure(args, "calibration", columns=2) as axes:
        for sampler, ax in zip(samplers.SAMPLERS, axes, strict=True):
            found = np.array(results.get(sampler, ranks, jax.random.key(args.seed), *design, sampler))
            counts = [np.bincount(column // 2, minlength=10) for column in found.T]
            table.append(
                {"sampler": sampler} | dict(zip(QUANTITIES, stats.chisquare(counts, axis=1).pvalue, strict=True))
            )
            ax.axhspan(*stats.binom.interval(0.99, len(found), 0.1), color="0.9", label="99% band")
            for name, count in zip(QUANTITIES, counts, strict=True):
                ax.stairs(count, label=name)
            ax.set(title=sampler, xlabel="decile of the truth among the draws", ylabel="simulations")
        axes[0].legend()
    print("Chi-squared p-values for uniform ranks")
    show(table)


if __name__ == "__main__":
    main()
