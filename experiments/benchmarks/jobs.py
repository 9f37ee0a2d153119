"""The jobs that `speed` times. Each takes a scratch folder and a scale, which is 1 at the usual size."""

import subprocess
import sys
from functools import partial
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import jax
import joblib
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import dkjax as dk
from experiments.benchmarks import peers
from experiments.benchmarks.posterior import stock
from experiments.benchmarks.shrink import magnitude, train
from experiments.harness import rmse

SEED, INPUTS = 41, 11


class Job(NamedTuple):
    size: str
    contenders: dict
    """By name, dkjax first. One that returns a float returns its error on fresh rows."""
    work: float = np.nan
    """The multiply-adds that the job cannot do without."""


def table(rows, fresh=False):
    random = np.random.default_rng([SEED, fresh])
    x = random.standard_normal((int(rows), INPUTS), np.float32)
    y = np.sin(x[:, 0] * x[:, 1]) + np.abs(x[:, 2] - x[:, 3]) + np.tanh(2 * x[:, 4]) * x[:, 5] / 2
    return x, ((y + 0.2 * random.standard_normal(len(x)) - 1.1) / 1.1).astype("f")


def frame(rows):
    x, y = table(rows)
    return pd.DataFrame(x, columns=[f"x{index}" for index in range(INPUTS)]).assign(y=y)


def network(*hidden):
    """Made on the host, so that it compiles nothing before the clock starts."""
    random, sizes = np.random.default_rng(SEED), (INPUTS, *hidden, 1)
    weights = [random.normal(0, (2 / m) ** 0.5, (m, n)).astype("f") for m, n in pairwise(sizes)]
    return dk.Network(tuple(dk.Layer(weight, np.zeros(weight.shape[1], "f")) for weight in weights))


def batches(rows, width, length=4000):
    """Eight batches over and over, so that the data takes little memory."""
    count = max(int(rows) // length, 1)
    values = np.maximum(np.random.default_rng(SEED).standard_normal((min(count, 8), length, width), np.float32), 0)
    return list(islice(cycle(values), count))


def once(path, write):
    """A file that the first process makes for all."""
    if not path.exists():
        write(path)
    return path


def csv(folder, rows):
    return once(folder / f"{rows:.0f}.csv", partial(frame(rows).to_csv, index=False, float_format="%.5g"))


def command(module, *arguments):
    start = ["-c", "from dkjax.commands.main import main; main()"] if module is dk else ["-m", module.__name__]
    return partial(subprocess.run, [sys.executable, *start, *arguments], check=True, capture_output=True)


def spectrum(folder, scale):
    data = batches(160_000 * scale, 896)
    rows = len(data) * len(data[0])
    contenders = {
        "dkjax": lambda: dk.spectrum(data).eigenvalues,
        "NumPy": partial(peers.numpy_pass, data),
        "PyTorch": partial(peers.torch_pass, data),
    }
    return Job(f"{rows:,} x 896", contenders, rows * 896**2 / 2)


def analyze(folder, scale):
    model, (x, _) = network(448, 448, 448), table(150_000 * scale)
    contenders = {
        "dkjax": lambda: [layer.eigenvalues for layer in dk.analyze(model, x).layers.values()],
        "PyTorch hooks": partial(peers.with_hooks, model, x),
    }
    return Job(f"{len(x):,} rows, 3 x 448", contenders, len(x) * (model.parameters + 3 * 448**2 / 2))


def shrink(folder, scale):
    path = once(
        folder / "wide", lambda path: dk.save(train(network(192, 192, 192), *table(20_000), 2e-3, 3000), path)
    )
    model, (x, _), (fresh, _) = dk.load(path), table(10_000 * scale), table(4000, fresh=True)
    reference = np.load(once(folder / "outputs.npy", lambda path: np.save(path, dk.forward(model, fresh))))

    def pruned(steps):
        labels = peers.torch_outputs(peers.torch_network(model), x)
        small = peers.torch_training(magnitude(jax.device_get(model), 40), x, labels, 128, steps)
        return rmse(peers.torch_outputs(small, fresh), reference)

    contenders = {"dkjax": lambda: rmse(dk.forward(dk.shrink(model, x, widths=(40,) * 3).model, fresh), reference)}
    contenders |= {f"PyTorch, {steps:,} steps": partial(pruned, steps) for steps in (3000, 12_000, 48_000)}
    return Job(f"{len(x):,} rows, 3 x 192 to 40", contenders)


def fit_erm(folder, scale):
    start, (x, y), steps = network(96, 96), table(19_200 * scale), int(5000 * scale)
    options = {"hidden": start.hidden, "radii": dk.Radii(4.0, 4.0), "steps": steps, "batch_size": 192}
    contenders = {
        "dkjax": lambda: dk.fit_erm(jax.random.key(SEED), x, y, **options),
        "PyTorch": partial(peers.torch_training, start, x, y[:, None], 192, steps),
        "scikit-learn": partial(peers.fitted, peers.sklearn_network(start.hidden, 192, 50), x, y),
    }
    return Job(f"{steps:,} steps, 2 x 96", contenders, 3 * start.parameters * 192 * steps)


def sample_posterior(folder, scale):
    (x, y), fresh = table(600 * scale), table(2000, fresh=True)

    def ours():
        return float(np.exp(-dk.sample_posterior(jax.random.key(SEED), x, y).log_likelihood(*fresh).mean()))

    def theirs(length):
        return float(np.exp(-stock(jax.random.key(SEED), x, y, *fresh, length)[1].mean()))

    stocks = {f"NumPyro, {length} + {length} draws": partial(theirs, length) for length in (75, 150, 300)}
    return Job(f"{len(x):,} rows, 1 x 50", {"dkjax": ours} | stocks)


def posterior_predict(folder, scale):
    def sample(path):
        dk.save(dk.sample_posterior(jax.random.key(SEED), *table(200), hidden=(40, 40), effort=16), path)

    posterior, (x, _) = dk.load(once(folder / "posterior", sample)), table(30_000 * scale)
    used = [reason is None for reason in posterior.verdict.left_out]
    draws = jax.tree.map(lambda values: np.concatenate(values[used]), posterior.networks)
    contenders = {"dkjax": partial(posterior.predict, x), "PyTorch": partial(peers.torch_mean, draws, x)}
    count = len(draws.layers[0].bias)
    return Job(f"{len(x):,} rows, {count} draws", contenders, len(x) * count * draws.parameters)


def regressor_fit(folder, scale):
    (x, y), (fresh, observed) = table(1500 * scale), table(2000, fresh=True)

    def error(model):
        return rmse(peers.fitted(model, x, y).predict(fresh), observed)

    models = {"dkjax": dk.Regressor(random_state=SEED), "grid search": peers.grid_search(SEED)}
    return Job(f"{len(x):,} rows", {name: partial(error, model) for name, model in models.items()})


def fitted_models(folder):
    """A Regressor, and a scikit-learn pipeline of the same widths."""
    x = frame(1500)
    y = x.pop("y")
    ours = once(folder / "regressor", lambda path: dk.save(dk.Regressor(random_state=SEED).fit(x, y), path))
    model = peers.scaled(peers.sklearn_network(dk.load(ours).network_.hidden, 128, 5))
    return ours, once(folder / "pipeline", lambda path: joblib.dump(peers.fitted(model, x, y), path))


def regressor_predict(folder, scale):
    (ours, theirs), x = fitted_models(folder), frame(200_000 * scale).drop(columns="y")
    models = {"dkjax": dk.load(ours), "scikit-learn": joblib.load(theirs)}
    return Job(f"{len(x):,} rows", {name: partial(model.predict, x) for name, model in models.items()})


def fit_command(folder, scale):
    path = csv(folder, 1500 * scale)
    contenders = {
        "dkjax": command(dk, "fit", path, "--target", "y", "--out", folder / "run", "--overwrite"),
        "grid search": command(peers, "fit", path, folder / "grid"),
    }
    return Job(f"{1500 * scale:,.0f} rows", contenders)


def predict_command(folder, scale):
    (ours, theirs), path = fitted_models(folder), csv(folder, 100_000 * scale)
    contenders = {
        "dkjax": command(dk, "predict", ours, path),
        "scikit-learn": command(peers, "predict", theirs, path),
    }
    return Job(f"{100_000 * scale:,.0f} rows", contenders)


def spectrum_command(folder, scale):
    data = batches(40_000 * scale, 640)
    path = once(folder / f"{scale}.npy", lambda path: np.save(path, np.vstack(data)))
    contenders = {"dkjax": command(dk, "spectrum", path), "NumPy": command(peers, "spectrum", path)}
    return Job(f"{len(data) * len(data[0]):,} x 640", contenders)


def demo_command(folder):
    path = once(folder / "diabetes.csv", partial(load_diabetes(as_frame=True).frame.to_csv, index=False))
    return Job(
        "442 rows", {"dkjax": command(dk, "demo"), "grid search": command(peers, "fit", path, folder / "grid")}
    )


def long_stream(folder):
    data = batches(10_000_000, 256)
    contenders = {"dkjax": lambda: dk.spectrum(data).eigenvalues, "NumPy": partial(peers.numpy_pass, data)}
    return Job("10,000,000 x 256", contenders, 1e7 * 256**2 / 2)


def wide_layer(folder):
    data = batches(16_000, 8192)

    def ours():
        found = dk.spectrum(data)
        return found.dof_range(1e-4 * found.trace)

    return Job("16,000 x 8,192", {"dkjax": ours, "NumPy": partial(peers.numpy_pass, data)})


def long_table(folder):
    job = fit_command(folder, 1_000_000 / 1500)
    return job._replace(contenders={"dkjax": job.contenders["dkjax"]})


def at_three_sizes(job):
    return [partial(job, scale=scale) for scale in (0.1, 1, 10)]


JOBS = {
    "spectrum": [*at_three_sizes(spectrum), long_stream, wide_layer],
    "analyze": at_three_sizes(analyze),
    "shrink": at_three_sizes(shrink),
    "fit_erm": at_three_sizes(fit_erm),
    "sample_posterior": at_three_sizes(sample_posterior),
    "Posterior.predict": at_three_sizes(posterior_predict),
    "Regressor.fit": at_three_sizes(regressor_fit),
    "Regressor.predict": at_three_sizes(regressor_predict),
    "dkjax fit": [*at_three_sizes(fit_command), long_table],
    "dkjax predict": at_three_sizes(predict_command),
    "dkjax spectrum": at_three_sizes(spectrum_command),
    "dkjax demo": [demo_command],
}
