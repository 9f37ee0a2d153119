"""Sampling the posterior: checking the request, and starting each chain from a fit of its own."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float

from dkjax.network.ball import Radii, project
from dkjax.network.layers import Network, Sizes, count_parameters, layer_shapes
from dkjax.posterior.chains import Checkpoint, Plan, digest, run_chains, sharded, threaded
from dkjax.posterior.density import Architecture, Problem
from dkjax.posterior.posterior import Posterior, judged
from dkjax.posterior.prior import block_radii, sample_prior
from dkjax.posterior.samplers import SAMPLERS, ChainState, Settings, advance, chain_key, start
from dkjax.runtime.annotations import Numbers, RandomKey
from dkjax.runtime.checks import regression_rows
from dkjax.runtime.devices import Device, default_devices, has_accelerator
from dkjax.runtime.progress import Progress, silent
from dkjax.runtime.threads import in_threads, unless_stopped, unstacked
from dkjax.training.erm import fit_erm

MAX_PARAMETERS = 100_000
MAX_STORED_VALUES = 2**29
DEFAULT_EFFORT = {"nuts": 256, "mclmc": 128}


def sample_posterior(
    key: RandomKey,
    x: Numbers,
    y: Numbers,
    *,
    hidden: Sizes = (50,),
    radii: Radii | None = None,
    sigma: Numbers | None = None,
    noise: Literal["constant", "varying"] = "constant",
    noise_floor: Numbers | None = None,
    activation: str = "relu",
    sampler: Literal["nuts", "mclmc"] = "nuts",
    chains: int = 4,
    warmup: int = 100,
    draws: int = 100,
    effort: int | None = None,
    init: Network | None = None,
    mask: Numbers | None = None,
    devices: Sequence[Device] | None = None,
    checkpoint: Checkpoint | None = None,
    progress: Progress = silent,
) -> Posterior:
    """Sample networks given `y = f(x) + N(0, sigma^2)`, with each weight and bias uniform on its ball.

    With `radii` and `sigma` given, the target is the posterior of section 4.3. The result's verdict says
    whether the chains agree on it. Standardise `x` and `y` first.

    Args:
        radii: None learns every ball's radius, under a log-normal prior.
        sigma: the noise's standard deviation, for all outputs or for each. None learns it.
        noise: "constant", or "varying" to depend on `x` through one more output of the last hidden layer.
        noise_floor: added to the noise in quadrature. By default 0.001 of `y`'s standard deviation if the
            noise is learned, and otherwise 0.
        sampler: "nuts", or "mclmc", whose draws have a bias because it has no Metropolis test.
        effort: the most gradients for one draw; by default 256 for NUTS and 128 for MCLMC.
        init: where every chain starts. By default each starts from an ERM fit of its own.
        mask: which rows to use, so that folds of one table share a compiled program. A fraction
            counts a row in part.
        devices: the chains run as one vmapped program, shared out over these. By default they take this
            host's accelerators or, without any, a thread each.
        checkpoint: a `dk.Checkpoints`; the same call then resumes after a kill, to the same draws.
    """
    inputs, targets, init = jax.device_get((*regression_rows(x, y), init))  # every chain needs them whole
    sizes = (inputs.shape[1], *hidden, targets.shape[1])
    _check(sizes, sampler, noise, chains, warmup, draws, effort)
    if init is not None and (init.sizes, init.activation) != (sizes, activation):
        raise ValueError(f"init must be a {activation} network of sizes {sizes}, not {init.sizes}")
    architecture = Architecture(tuple(map(int, sizes)), activation, varying_noise=noise == "varying")
    problem = _problem(inputs, targets, mask, architecture, radii, sigma, noise_floor)
    settings = Settings(np.int32(warmup), np.int32(effort or DEFAULT_EFFORT[sampler]))
    plan, key = Plan(problem, settings, sampler, draws), chain_key(key)
    keys = jax.random.split(key, chains)
    progress("starting chains", 0)
    start_chain = partial(_start_chain, problem=problem, radii=radii, init=init)
    if devices is None and not has_accelerator():
        jobs = [partial(_compile, key, plan), *(partial(start_chain, own) for own in keys)]
        states = jax.device_get(in_threads(operator.call, jobs)[1:])
        one_round = threaded(plan)
    else:
        states = unstacked(jax.vmap(start_chain)(keys), chains)
        one_round = sharded(plan, devices or default_devices()[:chains])
    name = digest(jax.random.key_data(key), problem, settings, init, sampler, chains, draws) if checkpoint else ""
    samples = run_chains(plan, states, one_round, name, checkpoint, progress)
    progress("judging the chains", 1)
    return judged(problem, samples, sampler)


def _check(
    sizes: Sizes, sampler: str, noise: str, chains: int, warmup: int, draws: int, effort: int | None
) -> None:
    layer_shapes(sizes)
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler must be one of {list(SAMPLERS)}, not {sampler!r}")
    if noise not in ("constant", "varying"):
        raise ValueError(f"noise must be 'constant' or 'varying', not {noise!r}")
    if chains < 1 or draws < 4 or warmup < 0 or (effort is not None and effort < 2):
        raise ValueError("sampling needs chains >= 1, draws >= 4, warmup >= 0 and effort >= 2")
    require_few_parameters(sizes)
    if count_parameters(sizes) * chains * draws > MAX_STORED_VALUES:
        raise ValueError("the draws would take over 2 GB; ask for fewer, with more effort for each")


def require_few_parameters(sizes: Sizes) -> None:
    if (parameters := count_parameters(sizes)) > MAX_PARAMETERS:
        raise ValueError(
            f"{parameters:,} parameters is past the limit of {MAX_PARAMETERS:,} for sampling; "
            "use narrower layers, fewer inputs, or least squares (fit_erm, or the method 'erm')"
        )


def _problem(
    x: Float[np.ndarray, "rows inputs"],
    y: Float[np.ndarray, "rows outputs"],
    mask: Numbers | None,
    architecture: Architecture,
    radii: Radii | None,
    sigma: Numbers | None,
    noise_floor: Numbers | None,
) -> Problem:
    def for_each_output(name: str, given: Numbers, least: float) -> Float[np.ndarray, " outputs"]:
        values = np.asarray(given, float)
        if values.shape not in {(), (y.shape[1],)} or not np.all((values >= least) & np.isfinite(values)):
            raise ValueError(f"{name} must be positive: one value, or one for each output, not {values}")
        return np.broadcast_to(values, y.shape[1]).astype(y.dtype)

    used = np.ones(len(x)) if mask is None else np.clip(np.asarray(mask, float), 0, 1)
    if used.shape != (len(x),):
        raise ValueError(f"mask must have one entry for each of the {len(x)} rows, not {used.shape}")
    y_std = y[used > 0].std(axis=0) if used.any() else np.ones(y.shape[1])
    y_std = np.where(y_std > 0, y_std, 1).astype(y.dtype)
    limits = None
    if radii is not None:
        radii.check()
        limits = np.asarray(block_radii(radii, len(architecture.sizes) - 1))
        if not np.isfinite(limits).all():
            raise ValueError("a uniform prior needs finite radii; pass radii=None to learn them")
        if architecture.varying_noise:
            limits = np.append(limits, limits[-2:])
    if noise_floor is None:
        noise_floor = 1e-3 * y_std if sigma is None else 0
    noise_floor = for_each_output("noise_floor", noise_floor, least=0.0)
    sigma = None if sigma is None else for_each_output("sigma", sigma, least=1e-30)
    return jax.device_put(Problem(x, y, used.astype(y.dtype), limits, sigma, y_std, noise_floor, architecture))


def _compile(key: RandomKey, plan: Plan) -> ChainState:
    """A few idle steps, so that the chain compiles on one core while the starting fits do on another."""
    chain = jax.device_get(start(key, np.zeros(plan.problem.dimension, plan.problem.y.dtype)))
    idle = Settings(warmup=np.int32(0), effort=np.int32(2))
    return advance(chain, plan.problem, idle, plan.sampler, plan.draws_in_round)[0]


def _start_chain(key: RandomKey, problem: Problem, radii: Radii | None, init: Network | None) -> ChainState:
    """At `init`, or else at a short fit. Radii that are to be learned are generous for that fit."""
    sizes = problem.architecture.sizes
    generous = max(4.0, 64 ** (1 / (len(sizes) - 1)))
    radii = radii or Radii(generous, generous)
    if init is None and np.any(problem.used):
        init = fit_erm(
            key,
            problem.x,
            problem.y,
            hidden=sizes[1:-1],
            radii=radii,
            activation=problem.architecture.activation,
            steps=2000,
            batch_size=128,
            optimizer="blockwise",
            mask=problem.used,
            progress=unless_stopped,
        ).network
    return _chain_at(key, problem, radii, init)


@jax.jit
def _chain_at(key: RandomKey, problem: Problem, radii: Radii, network: Network | None) -> ChainState:
    prior_key, noise_key, own_key = jax.random.split(jax.random.fold_in(key, 2), 3)
    model = problem.architecture
    first: Network = network or sample_prior(prior_key, model.sizes, radii, activation=model.activation)
    if problem.radii is not None:
        first = project(first, radii)
    return start(own_key, problem.pack(noise_key, first))
