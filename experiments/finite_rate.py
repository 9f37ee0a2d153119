"""Eq. 11: excess risk against n for a finite teacher. Theory gives a slope near -1; the classical bound, -1/2."""

import numpy as np

from experiments.harness import Results, at_scale, claim_parser, curve, figure, show, slope
from experiments.students import erm_over_seeds, keys, posterior_distances, small_teacher

SIGMA, HIDDEN = 0.3, (8,)


def main(argv=None):
    args = claim_parser(__doc__).parse_args(argv)
    results, (teacher, radii) = Results("finite_rate", args), small_teacher()
    sizes, seeds, steps, draws = at_scale(
        args,
        ([64, 128], 2, 20, 10),
        ([128, 512, 2048, 8192, 16_384], 8, 4000, 100),
        ([2**power for power in range(7, 20, 2)], 32, 40_000, 500),
    )
    seed_keys = keys(args.seed, seeds)

    def erm(n, steps):
        return erm_over_seeds(teacher, seed_keys, n, SIGMA, radii, sizes[-1], HIDDEN, steps)

    def bayes(n):
        return [posterior_distances(teacher, key, n, SIGMA, radii, HIDDEN, draws)[0] for key in seed_keys]

    fits = {
        name: np.array([results.get(f"{name}/{n}", erm, n, length) for n in sizes])
        for name, length in {"ERM": steps, "ERM, 4 times the steps": 4 * steps}.items()
    }
    risks = {name: fit[:, 0] for name, fit in fits.items()}
    risks["posterior mean"] = np.array([results.get(f"posterior/{n}", bayes, n) for n in sizes])
    with figure(args, "finite_rate") as (ax,):
        for name, errors in risks.items():
            curve(ax, sizes, errors, name)
        for power, style in [(1, "k--"), (0.5, "k:")]:
            ax.plot(
                sizes,
                risks["ERM"][0].mean() * (sizes[0] / np.array(sizes)) ** power,
                style,
                label=f"slope -{power}",
            )
        ax.set(xlabel="n", ylabel="excess risk")
        ax.legend()
    show([{"estimator": name, **slope(sizes, errors), "last": errors[-1].mean()} for name, errors in risks.items()])
    below = fits["ERM"][:, 1] < 0
    print(f"ERM's training risk was below the teacher's in {below.sum()} of {below.size} fits")


if __name__ == "__main__":
    main()
