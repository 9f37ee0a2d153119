"""Is Eq. 12 a fair description? Canonical spectra of networks before and after training on real tables."""

from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_diabetes

import dkjax as dk
from experiments.harness import (
    Results,
    at_scale,
    claim_parser,
    figure,
    load_split,
    mean_and_error,
    show,
    standardised,
)
from experiments.students import keys


def spectra(x, y, seeds, width, steps):
    """For each stage, seed and layer: the eigenvalues, the fitted power law, and an exponential's fit."""
    (x,), (y,) = standardised(x), standardised(y)

    def train(key):
        start = dk.init_network(key, (x.shape[1], width, width, width, 1))
        return start, dk.fit_erm(
            key, x, y, init=start, radii=dk.Radii(4.0, 4.0), steps=steps, batch_size=128
        ).network

    def describe(spectrum):
        decay = spectrum.decay()
        ranks = np.arange(decay.first, decay.last + 1)
        covariance = np.cov(ranks, np.log(spectrum.eigenvalues[ranks - 1]), aweights=1 / ranks)
        exponential = covariance[0, 1] ** 2 / np.prod(np.diag(covariance))
        return decay._asdict() | {"eigenvalues": spectrum.eigenvalues, "exponential": exponential}

    def layers(networks, index):
        return dk.analyze(jax.tree.map(lambda leaf: leaf[index], networks), x[:8192]).layers.values()

    stages = dict(zip(("before", "after"), jax.jit(jax.vmap(train))(seeds), strict=True))
    return {
        stage: [list(map(describe, layers(networks, index))) for index in range(len(seeds))]
        for stage, networks in stages.items()
    }


def main(argv=None):
    options = claim_parser(__doc__)
    options.add_argument("--data", type=Path, help="folder of benchmark tables; by default, diabetes alone")
    args = options.parse_args(argv)
    results, table = Results("decay", args), []
    width, seeds, steps = at_scale(args, (16, 2, 10), (128, 3, 4000), (1024, 8, 20_000))
    tables = {"diabetes": load_diabetes(return_X_y=True)}
    if args.data:
        tables |= {name: load_split(args.data, name, 0)[:2] for name in ("concrete", "kin8nm", "protein")}
    with figure(args, "decay", columns=min(len(tables), 2), rows=-(-len(tables) // 2)) as axes:
        for (name, data), ax in zip(tables.items(), axes, strict=True):
            for stage, runs in results.get(name, spectra, *data, keys(args.seed, seeds), width, steps).items():
                row = {"table": name, "stage": stage}
                for index, layer in enumerate(zip(*runs, strict=True)):
                    style = f"C{index}" + {"before": ":", "after": "-"}[stage]
                    ax.loglog(
                        np.arange(width) + 1,
                        layer[0]["eigenvalues"],
                        style,
                        label=f"layer {index + 1}, {stage}",
                    )
                    row[f"s{index + 1}"] = "{:.2f} +- {:.2f}".format(*mean_and_error([run["s"] for run in layer]))
                fits = [fit for run in runs for fit in run]
                table.append(
                    row
                    | {
                        key: np.median([fit[key] for fit in fits])
                        for key in ("r_squared", "exponential", "worst_factor")
                    }
                )
            ax.set(title=name, xlabel="rank j", ylabel="eigenvalue / trace", ylim=(1e-8, 1.5))
        axes[0].legend(fontsize="small")
    show(table)


if __name__ == "__main__":
    main()
