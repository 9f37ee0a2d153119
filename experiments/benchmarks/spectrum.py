"""The debiased degree of freedom against the plug-in value."""

import numpy as np
from scipy.optimize import brentq

import dkjax as dk
from experiments.harness import Results, parser, show


def accuracy(seed, quick):
    """Random ReLU features of Gaussian inputs, whose exact second moment is the arc-cosine kernel."""
    random = np.random.default_rng(seed)
    width, n, repeats = (64, 32, 2) if quick else (1024, 512, 12)
    weight = random.standard_normal((32, width))
    weight /= np.linalg.norm(weight, axis=0)
    angle = np.arccos(np.clip(weight.T @ weight, -1, 1))
    mu = np.linalg.eigvalsh((np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi))
    truths = n * np.array([0.1, 0.2, 0.4, 0.6, 0.8])
    lams = [brentq(lambda lam, goal=goal: np.sum(mu / (mu + lam)) - goal, 1e-9, 1e3) for goal in truths]

    def sample(rows):
        return dk.spectrum(np.maximum(random.standard_normal((rows, 32)) @ weight, 0))

    estimates = {"debiased, n": [], "plug-in, n": [], "plug-in, 8n": []}
    for _ in range(repeats):
        few = sample(n)
        estimates["debiased, n"].append([few.dof_range(lam).estimate for lam in lams])
        estimates["plug-in, n"].append(few.dof(lams, "sample"))
        estimates["plug-in, 8n"].append(sample(8 * n).dof(lams, "sample"))
    errors = {name: 100 * np.sqrt(np.mean((values / truths - 1) ** 2, 0)) for name, values in estimates.items()}
    return {"N / n": truths / n} | errors


def main(argv=None):
    args = parser(__doc__).parse_args(argv)
    results = Results("spectrum", args)
    print("Root-mean-square error of N, in percent")
    show(results.get("accuracy", accuracy, args.seed, args.quick))


if __name__ == "__main__":
    main()
