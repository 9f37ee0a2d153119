"""The bias-variance trade-off over widths, and where the widths chosen from the degree of freedom fall.

Two rules choose `lam`, and so the width `N(lam)`: the balance of Eq. 10, and the Regressor's held-out error.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import dkjax as dk
from dkjax.network.ball import norms
from dkjax.runtime.threads import in_threads
from experiments.harness import Results, at_scale, claim_parser, figure, show
from experiments.polynomial_rate import NOISE, unit_teacher
from experiments.students import keys, test_inputs

RADII = dk.Radii(6.0, 6.0)


@partial(jax.jit, static_argnames=("n", "widest", "steps"))
def fit_over_seeds(teacher, seeds, width, n, widest, steps):
    """Units past `width` start at zero and stay there, so that every width shares one program."""

    def one(key):
        data_key, start_key, fit_key = jax.random.split(key, 3)
        x, y = teacher.sample(data_key, n, NOISE)
        start, live = dk.init_network(start_key, (teacher.inputs, widest, 1)), jnp.arange(widest) < width
        (first, bias), last = start.layers
        start = start.with_layers(
            [dk.Layer(first * live[None], bias * live), last._replace(weight=last.weight * live[:, None])]
        )
        return dk.fit_erm(fit_key, x, y, init=start, radii=RADII, steps=steps, batch_size=256), x

    return jax.vmap(one)(seeds)


def balanced_width(fit, x):
    """Eq. 10 for the widest fit's canonical form, with the noise read off its residuals."""
    network = dk.canonical(fit.network, x)
    spectra = [dk.gram_eigenvalues(a) for a in dk.activations(network, x)]
    options = {"n": len(x), "variance": fit.risk, "oversampling": 1, "inputs": x.shape[1]}
    return dk.theory.balanced_widths(spectra, norms(network), **options).widths[0]


def measure(teacher, seeds, n, widths, steps):
    x = test_inputs(teacher)[:4096]
    fit = partial(fit_over_seeds, teacher, seeds, n=n, widest=widths[-1], steps=steps)

    def terms(width):
        outputs = np.asarray(jax.vmap(dk.forward, (0, None))(fit(width)[0].network, x))
        variance = outputs.var(axis=0, ddof=1).mean()
        return np.mean((outputs - np.asarray(teacher(x))) ** 2), variance

    def on_path(key):
        data = teacher.sample(jax.random.split(key, 3)[0], n, NOISE)
        return dk.Regressor(start=widths[-1:], steps=steps // 2, random_state=0).fit(*data).sizing_.chosen[0]

    rules = {"Eq. 10": jax.jit(jax.vmap(balanced_width))(*fit(widths[-1])), "Regressor": [*map(on_path, seeds[:3])]}
    chosen = {rule: min(int(np.median(picks)), widths[-1]) for rule, picks in rules.items()}
    risk, variance = np.transpose(in_threads(terms, widths))
    return {"risk": risk, "variance": variance, "chosen": {rule: (m, terms(m)[0]) for rule, m in chosen.items()}}


def main(argv=None):
    args = claim_parser(__doc__).parse_args(argv)
    results, table = Results("bias_variance", args), []
    grid = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    settings, widths, seeds, steps = at_scale(
        args,
        ([(2, 64)], [2, 4], 2, 10),
        ([(2, 512), (3, 256), (3, 2048), (6, 1024)], grid, 8, 2000),
        ([(2, 16_384), (3, 16_384), (4, 16_384), (6, 16_384)], [*grid, 128, 256, 512], 32, 20_000),
    )
    with figure(args, "bias_variance", columns=min(len(settings), 2), rows=-(-len(settings) // 2)) as axes:
        for (d, n), ax in zip(settings, axes, strict=True):
            found = results.get(f"{d}/{n}", measure, unit_teacher(d, 1), keys(args.seed, seeds), n, widths, steps)
            risk, variance = np.array(found["risk"]), np.array(found["variance"])
            for name, values in {
                "excess risk": risk,
                "variance": variance,
                "squared bias": risk - variance,
            }.items():
                ax.loglog(widths, np.where(values > 0, values, np.nan), "o-", markersize=4, label=name)
            ax.set(title=f"d = {d}, n = {n}", xlabel="width")
            ax.set_xticks(widths[::2], map(str, widths[::2]))
            ax.set_xticks([], minor=True)
            enough = widths[np.argmax(risk <= 1.25 * risk.min())]
            for (rule, (width, its_risk)), style in zip(found["chosen"].items(), (":", "--"), strict=True):
                ax.axvline(width, color="k", linestyle=style, label=rule)
                row = {"d": d, "n": n, "least within 1.25": enough, "rule": rule, "width": width}
                table.append(row | {"risk over best": its_risk / risk.min()})
        axes[-1].legend(fontsize="small")
    show(table)


if __name__ == "__main__":
    main()
