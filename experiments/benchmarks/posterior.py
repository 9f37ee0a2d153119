"""Sampling against stock NumPyro: time to its test log-likelihood, and the Bayesian Regressor's scores.

Times include compilation. Caches are cleared before each table, as for a user who brings one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from numpyro.distributions import HalfNormal, Normal
from scipy import stats
from scipy.special import logsumexp

import dkjax as dk
from experiments.harness import Results, load_split, mean_and_error, parser, rmse, show, standardised, timed

TABLES = ("concrete", "energy", "yacht")
SPLITS = {"concrete": 20, "energy": 20, "yacht": 20, "kin8nm": 2, "wine": 3}
LENGTHS = {"stock": (75, 150, 300, 500), "nuts": (30, 60, 120, 240), "mclmc": (30, 60, 120, 240, 480)}


def stock_model(x, y=None):
    def normal(name, *shape):
        return numpyro.sample(name, Normal().expand(shape).to_event())

    hidden = jax.nn.relu(x @ normal("w1", x.shape[1], 50) + normal("b1", 1, 50))
    mean = hidden @ normal("w2", 50) + normal("b2", 1)
    numpyro.sample("y", Normal(mean, numpyro.sample("sigma", HalfNormal())), obs=y)


def stock(key, x, y, x_test, y_test, length):
    options = {"num_warmup": length, "num_samples": length, "num_chains": 2, "progress_bar": False}
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(stock_model), **options)
    draws, seconds = timed(lambda: mcmc.run(key, jnp.asarray(x), jnp.asarray(y)) or mcmc.get_samples())
    w1, b1, w2, b2, sigma = (np.asarray(draws[name]) for name in ("w1", "b1", "w2", "b2", "sigma"))
    means = np.einsum("dru,du->dr", np.maximum(x_test @ w1 + b1, 0), w2) + b2
    densities = logsumexp(stats.norm.logpdf(y_test, means, sigma[:, None]), axis=0, b=1 / len(means))
    return means.mean(axis=0), densities, seconds


def ours(sampler, key, x, y, x_test, y_test, length):
    posterior, seconds = timed(lambda: dk.sample_posterior(key, x, y, sampler=sampler, warmup=length, draws=length))
    return posterior.predict(x_test), posterior.log_likelihood(x_test, y_test), seconds


def one_run(sampler, data, seed, length):
    x, y, x_test, y_test = data
    (x, x_test), scale, (y, y_test) = standardised(x, x_test), y.std(), standardised(y, y_test)
    job = jax.random.key(seed), x, y, x_test, y_test, length
    predicted, densities, seconds = stock(*job) if sampler == "stock" else ours(sampler, *job)
    return {
        "log-likelihood": densities.mean() - np.log(scale),
        "rmse": scale * rmse(predicted, y_test),
        "seconds": seconds,
    }


def regressor(data, seed, quick):
    x, y, x_test, y_test = data
    settings = {"hidden": (4,), "steps": 20, "effort": 8} if quick else {}
    model, seconds = timed(dk.Regressor("bayes", random_state=seed, **settings).fit, x, y)
    low, high = model.predict_interval(x_test, 0.9)
    inputs = model.encoding_.encode(pd.DataFrame(x_test))
    below, above = (
        model.posterior_.cdf(inputs, model.target_.standardise(y_test[:, None] + d)) for d in (-0.5, 0.5)
    )
    return {
        "log-likelihood": model.log_likelihood(x_test, y_test).mean(),
        "rmse": rmse(model.predict(x_test), y_test),
        "coverage": np.mean((low <= y_test) & (y_test <= high)),
        "seconds": seconds,
        "unit interval": np.log(np.maximum(above - below, 1e-7)).mean(),
        "model": f"{model.sizing_.chosen}, {model.calibration_.chosen}, {model.posterior_.verdict.status}",
    }


def over_splits(results, args, name, label, splits, measure):
    jax.clear_caches()
    return pd.DataFrame(
        results.get(f"{name}/{split}/{label}", measure, load_split(args.data, name, split), args.seed + split)
        for split in range(splits)
    )


def mean_of_runs(results, args, name, sampler, length):
    def measure(data, seed):
        return one_run(sampler, data, seed, length // 7 if args.quick else length)

    return over_splits(results, args, name, f"{sampler}/{length}", 1 if args.quick else 3, measure).mean()


def race(results, args, name):
    """Each sampler's shortest run that comes within 0.05 nats of stock NumPyro's longest."""
    goal = mean_of_runs(results, args, name, "stock", 500)["log-likelihood"] - 0.05
    for sampler, lengths in LENGTHS.items():
        for length in lengths[:1] if args.quick else lengths:
            found = mean_of_runs(results, args, name, sampler, length)
            if found["log-likelihood"] >= goal:
                break
        yield {"table": name, "goal": goal, "sampler": sampler, "length": length, **found}


def scores(results, args, name, splits):
    runs = over_splits(results, args, name, "regressor", splits, lambda *job: regressor(*job, args.quick))
    row = {"table": name, "splits": splits}
    for column in ["log-likelihood", "rmse", "coverage", *["unit interval"] * (name == "wine")]:
        row[column] = "{:.3f} +- {:.3f}".format(*mean_and_error(runs[column]))
    return row | {"seconds": runs["seconds"].mean()}


def main(argv=None):
    options = parser(__doc__, data=True)
    options.add_argument("part", choices=["race", "regressor"])
    args = options.parse_args(argv)
    part = vars(args).pop("part")  # both parts share one file of results
    jax.config.update("jax_num_cpu_devices", 2)  # stock NumPyro runs its two chains on two host devices
    results, tables = Results("posterior", args), TABLES[-1:] if args.quick else TABLES
    if part == "race":
        show([row for name in tables for row in race(results, args, name)])
        return
    show([scores(results, args, name, 1 if args.quick else 3) for name in tables])
    show([{"table": name, **mean_of_runs(results, args, name, "stock", 500)} for name in tables])
    if not args.quick:
        show([scores(results, args, name, splits) for name, splits in SPLITS.items()])


if __name__ == "__main__":
    main()
