"""The default Regressor against a grid search over MLPRegressor, a 3 x 256 network and simpler sizings."""

import os

import jax
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import dkjax as dk
from dkjax.network.layers import count_parameters
from dkjax.regression.folds import Fold, predictions
from dkjax.regression.wide_network import Trainer
from experiments.benchmarks import peers
from experiments.harness import Results, load_split, mean_and_error, parser, rmse, show, timed

SPLITS = {"concrete": 20, "energy": 20, "yacht": 20, "kin8nm": 3}


def default(data, seed, steps):
    x, y, x_test, y_test = data
    model, seconds = timed(dk.Regressor(random_state=seed, steps=steps).fit, x, y)
    found = {"rmse": rmse(model.predict(x_test), y_test), "seconds": seconds}
    return found | {"radius": model.sizing_.radius, "parameters": model.network_.parameters}


def grid_search(data, seed, steps):
    x, y, x_test, y_test = data
    model, seconds = timed(peers.fitted, peers.grid_search(seed, steps or 2000), x, y)
    return {"rmse": rmse(model.predict(x_test), y_test), "seconds": seconds}


def at_widths(data, seed, steps, radius, hidden, shrunk=None):
    """Trained as the Regressor trains, on all training rows, at the radius that it validated."""
    x, y, x_test, y_test = data
    fold = Fold.of(pd.DataFrame(x), y[:, None], np.arange(0))
    with threadpool_limits(1, "blas"):
        (wide,) = Trainer(jax.random.key(seed), hidden, "relu", steps).wides([(fold, radius)])
        network = wide.retrained(wide.cut(shrunk)) if shrunk else wide.network
    return rmse(fold.target.restore(predictions(network, fold.encoding.encode(pd.DataFrame(x_test)))), y_test)


def uniform_widths(inputs, parameters):
    sizes = np.array([count_parameters((inputs, m, m, m, 1)) for m in range(1, 73)])
    return (int(np.argmin(abs(sizes - parameters))) + 1,) * 3


def fixed(data, seed, steps):
    x, y, x_test, y_test = data
    return rmse(dk.Regressor(hidden=(64, 64), random_state=seed, steps=steps).fit(x, y).predict(x_test), y_test)


def ratio(runs, peer):
    """The geometric mean over tables of the default's RMSE over the peer's, with its paired standard error."""
    runs = runs.dropna(subset=peer)
    logs = [mean_and_error(np.log(table["dkjax"] / table[peer])) for _, table in runs.groupby("table")]
    means, errors = np.transpose(logs)
    value = np.exp(means.mean())
    return {"peer": peer, "RMSE ratio": value, "standard error": value * np.linalg.norm(errors) / len(logs)}


def main(argv=None):
    args = parser(__doc__, data=True).parse_args(argv)
    os.environ["PYTHONWARNINGS"] = "ignore"  # for the grid search's worker processes
    results, rows = Results("regressor", args), []
    splits = {"yacht": 1} if args.quick else SPLITS
    for split in range(max(splits.values())):
        for name in (name for name, count in splits.items() if split < count):
            job = load_split(args.data, name, split), args.seed + split, 20 if args.quick else None
            found = results.get(f"{name}/{split}/dkjax", default, *job)
            share = found["parameters"] / count_parameters((job[0][0].shape[1], 256, 256, 256, 1))
            row = {"table": name, "dkjax": found["rmse"], "parameter share": share}
            uniform = uniform_widths(job[0][0].shape[1], found["parameters"])
            for peer, widths in {"3 x 256": [(256,) * 3], "uniform": [(72,) * 3, uniform]}.items():
                row[peer] = results.get(f"{name}/{split}/{peer}", at_widths, *job, found["radius"], *widths)
            row["2 x 64"] = results.get(f"{name}/{split}/fixed", fixed, *job)
            if split < 3:
                grid = results.get(f"{name}/{split}/grid", grid_search, *job)
                row |= {"grid": grid["rmse"], "grid seconds": grid["seconds"], "seconds": found["seconds"]}
            rows.append(row)
            print(row, flush=True)
    runs = pd.DataFrame(rows)
    show(runs.groupby("table").mean().reset_index())
    show([ratio(runs, peer) for peer in ("3 x 256", "uniform", "2 x 64", "grid")])
    print(f"parameter share: mean {runs['parameter share'].mean():.3f}, most {runs['parameter share'].max():.3f}")
    print(f"first 3 splits: {runs['seconds'].sum():.0f} s against {runs['grid seconds'].sum():.0f} s")


if __name__ == "__main__":
    main()
