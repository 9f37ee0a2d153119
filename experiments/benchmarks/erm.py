"""fit_erm's training risk against long projected SGD, and its warm steps against PyTorch and scikit-learn."""

import warnings
from functools import partial
from itertools import pairwise

import jax
import numpy as np
import optax
from sklearn.neural_network import MLPRegressor

import dkjax as dk
from dkjax.estimators.descent import rise_and_fall
from dkjax.workflows.running import in_threads
from experiments.harness import Results, load_split, parser, show, standardised, warm_seconds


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


def torch_steps(sizes, x, y, batch, steps):
    import torch

    layers = [part for shape in pairwise(sizes) for part in (torch.nn.Linear(*shape), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = list(zip(torch.tensor(x).split(batch), torch.tensor(y).split(batch), strict=True))
    for step in range(steps):
        inputs, targets = batches[step % len(batches)]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def sklearn_steps(sizes, x, y, batch, steps):
    epochs = max(steps * batch // len(x), 1)
    with warnings.catch_warnings(action="ignore"):
        options = {"batch_size": batch, "max_iter": epochs, "n_iter_no_change": epochs}
        MLPRegressor(hidden_layer_sizes=sizes[1:-1], **options).fit(x, y[:, 0])


def dkjax_steps(optimizer, sizes, x, y, batch, steps):
    options = {"steps": steps, "batch_size": batch, "optimizer": optimizer}
    return dk.fit_erm(jax.random.key(0), x, y, hidden=sizes[1:-1], radii=dk.Radii(4.0, 4.0), **options)


def step_times(seed, quick):
    peers = {"PyTorch": torch_steps, "scikit-learn": sklearn_steps}
    runners = peers | {"dkjax": partial(dkjax_steps, "auto"), "dkjax soap": partial(dkjax_steps, "soap")}
    random, rows = np.random.default_rng(seed), []
    for sizes, batch, steps in [
        ((8, 50, 1), 32, 4096),
        ((8, 50, 50, 1), 128, 2048),
        ((9, 256, 256, 1), 256, 512),
    ]:
        x = random.standard_normal((4096, sizes[0]), np.float32)
        y, steps = np.sin(x.sum(axis=1, keepdims=True)), 128 if quick else steps
        row = {"network": "-".join(map(str, sizes)), "batch": batch}
        for name, run in runners.items():
            row[name] = 1e6 * warm_seconds(partial(run, sizes, x, y, batch, steps)) / steps
        rows.append(row | {"speed-up": min(row[name] for name in peers) / row["dkjax"]})
    return rows


def main(argv=None):
    args = parser(__doc__, data=True).parse_args(argv)
    results = Results("erm", args)
    x, y, _, _ = load_split(args.data, "concrete", 0)
    print("Microseconds a step")
    show(results.get("steps", step_times, args.seed, args.quick))
    print("Training risk, 8-50-50-1 on concrete")
    show(results.get("risks", risks, *standardised(x), *standardised(y), args.seed, args.quick))


if __name__ == "__main__":
    main()
