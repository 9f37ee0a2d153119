"""Theorem 3: the posterior's distance to the teacher as n grows, beside the theorem's radius."""

import numpy as np

import dkjax as dk
from experiments.harness import Results, at_scale, claim_parser, curve, figure, show, slope
from experiments.students import keys, posterior_distances, small_teacher

SIGMA, HIDDEN, LEVELS = 0.3, (8,), (0.05, 0.5, 0.95)


def main(argv=None):
    args = claim_parser(__doc__).parse_args(argv)
    results, (teacher, radii) = Results("contraction", args), small_teacher()
    sizes, seeds, draws = at_scale(
        args,
        ([64, 128], 2, 10),
        ([32, 128, 512, 2048, 8192], 6, 100),
        ([4**power for power in range(3, 10)], 16, 500),
    )

    def measure(n):
        runs = [posterior_distances(teacher, key, n, SIGMA, radii, HIDDEN, draws) for key in keys(args.seed, seeds)]
        return [[*np.quantile(distances, LEVELS), r_hat] for _, distances, r_hat in runs]

    found = np.array([results.get(str(n), measure, n) for n in sizes])
    problems = [dk.theory.Problem((4, *HIDDEN, 1), radii, teacher.input_norm, n, SIGMA) for n in sizes]
    radius = np.array([dk.theory.contraction_bound(problem, 1.0) for problem in problems])
    with figure(args, "contraction") as (ax,):
        for index, level in enumerate(LEVELS):
            curve(ax, sizes, found[..., index], f"{level:.0%} quantile")
        ax.plot(sizes, radius, "k--", label="Theorem 3's radius, r = 1")
        ax.axhline(
            2 * dk.theory.sup_bound((4, *HIDDEN, 1), radii, teacher.input_norm),
            color="0.5",
            label="trivial bound",
        )
        ax.set(xlabel="n", ylabel="distance to the teacher")
        ax.legend(loc="center right", fontsize="small")
    show([{"quantile": level, **slope(sizes, found[..., index])} for index, level in enumerate(LEVELS)])
    show(
        {
            "n": sizes,
            "95% quantile": found[..., 2].mean(1),
            "radius": radius,
            "median R-hat": np.median(found[..., 3], 1),
        }
    )


if __name__ == "__main__":
    main()
