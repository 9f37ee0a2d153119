"""What every script here shares: its options, resumable results, timing and the benchmark tables."""

import argparse
import json
import os
import platform
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from dkjax.files.writing import write_atomically


def parser(doc, data=False):
    options = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--out", type=Path, default=Path("results"), help="folder for results")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--quick", action="store_true", help="a tiny run that only shows the script works")
    if data:
        options.add_argument("--data", type=Path, required=True, help="folder of NAME.csv and NAME.splits.json")
    return options


class Results:
    """A JSON file of finished measurements. A rerun with the same options skips what is already there."""

    def __init__(self, name, args):
        self.path = args.out / f"{name}.json"
        options = {key: str(value) for key, value in vars(args).items() if key != "out"}
        device = jax.devices()[0]
        self.content = {
            "options": options,
            "seed": args.seed,
            "versions": {name: version(name) for name in ("dkjax", "jax", "numpy", "optax", "numpyro")},
            "device": f"{device.device_kind} ({platform.machine()}, {os.cpu_count()} cores)",
            "results": {},
        }
        if self.path.exists() and (saved := json.loads(self.path.read_text()))["options"] == options:
            self.content = saved

    def get(self, key, measure, *arguments):
        if key not in self.content["results"]:
            self.put(key, measure(*arguments))
        return self.content["results"][key]

    def put(self, key, value):
        self.content["results"][key] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
        write_atomically(self.path, json.dumps(self.content, indent=1).encode(), overwrite=True)


def timed(work, *arguments):
    """The result of `work`, and the seconds until it was ready."""
    start = time.perf_counter()
    result = jax.block_until_ready(work(*arguments))
    return result, time.perf_counter() - start


def warm_seconds(work, repeats=3):
    work()
    return min(timed(work)[1] for _ in range(repeats))


def load_split(folder, name, split):
    """Training inputs and targets, then test inputs and targets. The target is the last column."""
    table = pd.read_csv(folder / f"{name}.csv").to_numpy(float)
    test = json.loads((folder / f"{name}.splits.json").read_text())["test"][split]
    train = np.delete(table, test, axis=0)
    return train[:, :-1], train[:, -1], table[test, :-1], table[test, -1]


def standardised(train, *others):
    return [((values - train.mean(axis=0)) / train.std(axis=0)).astype("f") for values in (train, *others)]


def rmse(predicted, observed):
    return float(np.sqrt(np.mean((np.ravel(predicted) - np.ravel(observed)) ** 2)))


def mean_and_error(values):
    values = np.asarray(values, float)
    return values.mean(), values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), end="\n\n", flush=True)


def claim_parser(doc):
    options = parser(doc)
    options.add_argument("--large", action="store_true", help="the scale for an accelerator")
    return options


def at_scale(args, quick, default, large):
    return quick if args.quick else large if args.large else default


def slope(sizes, errors):
    """The log-log slope of `errors` (sizes, seeds): the mean over seeds, and its 95% t interval's half-width."""
    slopes = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    mean, error = mean_and_error(slopes)
    return {"slope": mean, "+-": error * stats.t.ppf(0.975, len(slopes) - 1)}


@contextmanager
def figure(args, name, columns=1, rows=1):
    """Axes, saved beside the results as NAME.png."""
    canvas = Figure(figsize=(4.2 * columns + 0.8, 3.6 * rows), layout="constrained")
    yield canvas.subplots(rows, columns, squeeze=False).ravel()
    canvas.savefig(args.out / f"{name}.png", dpi=90)


def curve(axes, sizes, errors, label):
    """The geometric mean of `errors` (sizes, seeds), with their range shaded."""
    (line,) = axes.loglog(sizes, np.exp(np.mean(np.log(errors), axis=1)), "o-", markersize=4, label=label)
    axes.fill_between(sizes, np.min(errors, axis=1), np.max(errors, axis=1), color=line.get_color(), alpha=0.15)
