"""Eq. 14 and section 4.4.3: excess risk against n when the eigenvalues decay polynomially.

Networks and kernel ridge regression both get their best regularisation at each n, judged on the truth.
"""

import jax
import numpy as np
import scipy.linalg

import dkjax as dk
from dkjax.runtime.threads import in_threads
from experiments.harness import Results, at_scale, claim_parser, curve, figure, show, slope
from experiments.students import erm_over_seeds, keys, signal, test_inputs

DIMENSIONS, NOISE = (2, 3, 6), 0.3


def unit_teacher(d, depth):
    """Scaled to an output of standard deviation 1."""
    key = jax.random.key(d)
    return dk.theory.sphere_teacher(key, d, hidden_layers=depth, norm=1 / signal(dk.theory.sphere_teacher(key, d)))


def best(risks):
    """The seeds' risks at the setting with the lowest mean."""
    return min(np.asarray(risks), key=np.mean)


def network_risks(teacher, seeds, n, most, hidden, steps):
    def risks(product):
        radius = product ** (1 / (len(hidden) + 1))
        return np.asarray(
            erm_over_seeds(teacher, seeds, n, NOISE, dk.Radii(radius, radius), most, hidden, steps)[0]
        )

    return best(in_threads(risks, [6.0, 12.0, 24.0, 48.0]))


def kernel_risks(teacher, seeds, n, most):
    x_test = test_inputs(teacher)[:4096]

    def risks(key):
        x, y = (np.asarray(rows)[:n] for rows in teacher.sample(jax.random.split(key)[0], most, NOISE))
        gram, across = (np.asarray(dk.theory.sphere_kernel(rows, x), float) for rows in (x, x_test))
        for ridge in np.geomspace(1e-4, 1e-1, 7):
            weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram + ridge * np.eye(n)), y)
            yield np.mean((across @ weights - teacher(x_test)) ** 2)

    return best(np.transpose([list(risks(key)) for key in seeds]))


def main(argv=None):
    args = claim_parser(__doc__).parse_args(argv)
    results, table = Results("polynomial_rate", args), []
    sizes, seeds, width, steps = at_scale(
        args,
        ([32, 64], 2, 4, 10),
        ([32, 128, 512, 3200], 4, 32, 1500),
        ([64, 256, 1024, 4096, 16_384], 16, 256, 20_000),
    )
    seed_keys, dimensions = keys(args.seed, seeds), DIMENSIONS[:1] if args.quick else DIMENSIONS
    with figure(args, "polynomial_rate", columns=len(dimensions)) as axes:
        for d, ax in zip(dimensions, axes, strict=True):
            shallow, deep, s = unit_teacher(d, 1), unit_teacher(d, 2), (d - 1) / (d + 2)
            learners = {
                "kernel ridge": (1 / (1 + s), kernel_risks, shallow),
                "1 hidden layer": (1 / (1 + s), network_risks, shallow, (2 * width,), steps),
                "2 hidden layers": (1 / (1 + 2 * s), network_risks, deep, (width, width), steps),
            }
            for name, (power, learn, teacher, *more) in learners.items():
                risks = np.array(
                    [results.get(f"{d}/{name}/{n}", learn, teacher, seed_keys, n, sizes[-1], *more) for n in sizes]
                )
                curve(ax, sizes, risks, name)
                table.append(
                    {
                        "s": s,
                        "learner": name,
                        "theory": -power,
                        **slope(sizes, risks),
                        "last": risks[-1].mean(),
                    }
                )
            ax.set(title=f"d = {d}, s = {s:.3g}", xlabel="n", ylabel="excess risk")
        axes[0].legend()
    show(table)


if __name__ == "__main__":
    main()
