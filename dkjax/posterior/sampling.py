"""Sampling the posterior: checking the request, and starting each chain from a fit of its own."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dkjax.network.ball import Radii, project
from dkjax.network.layers import Network, count_parameters, layer_shapes
from dkjax.posterior.chains import Checkpoint, Plan, digest, run, sharded, threaded
from dkjax.posterior.density import Problem
from dkjax.posterior.posterior import Posterior, judged
from dkjax.posterior.prior import block_radii, sample_prior
from dkjax.posterior.samplers import SAMPLERS, Chain, Settings, advance, start
from dkjax.runtime.checks import regression_rows
from dkjax.runtime.devices import default_devices, has_accelerator
from dkjax.runtime.progress import Progress, silent
from dkjax.runtime.threads import in_threads, unless_stopped, unstacked
from dkjax.training.erm import fit_erm

MAX_PARAMETERS = 100_000
MAX_STORED_VALUES = 2**29
DEFAULT_EFFORT = {"nuts": 256, "mclmc": 128}


def sample_posterior(
    key: Array,
    x: Any,
    y: Any,
    *,
    hidden: Sequence[int] = (50,),
    radii: Radii | None = None,
    sigma: Any = None,
    noise: Literal["constant", "varying"] = "constant",
    noise_floor: Any = None,
    activation: str = "relu",
    sampler: Literal["nuts", "mclmc"] = "nuts",
    chains: int = 4,
    warmup: int = 100,
    draws: int = 100,
    effort: int | None = None,
    init: Network | None = None,
    mask: Any = None,
    devices: Sequence[Any] | None = None,
    checkpoint: Checkpoint | None = None,
    progress: Progress = silent,
) -> Posterior:
    """Sample networks given `y = f(x) + N(0, sigma^2)`, with each weight and bias uniform on its ball.

    With `radii` and `sigma` given this is the posterior of section 4.3. Standardise `x` and `y` first.

    Args:
        radii: None learns every ball's radius, under a log-normal prior.
        sigma: the noise's standard deviation, for all outputs or for each. None learns it.
        noise: "varying" lets the noise depend on `x`, through one more output of the last hidden layer.
        noise_floor: added to the noise in quadrature. By default 0.001 of `y`'s standard deviation if the
            noise is learned, and otherwise 0.
        sampler: "nuts" is exact. "mclmc" is faster and approximate: it has no Metropolis test.
        effort: the most gradients for one draw; by default 256 for NUTS and 128 for MCLMC.
        init: where every chain starts. By default each starts from an ERM fit of its own.
        mask: which rows to use, so that folds of one table share a compiled program. A fraction
            counts a row in part.
        devices: the chains run as one vmapped program, shared out over these. By default they take this
            host's accelerators or, without any, a thread each.
        checkpoint: a `dk.Checkpoints`; the same call then resumes after a kill, to the same draws.
    """
    x, y, init = jax.device_get((*regression_rows(x, y), init))  # every chain needs them whole
    sizes = (x.shape[1], *hidden, y.shape[1])
    _check(sizes, sampler, noise, chains, warmup, draws, effort)
    if init is not None and (init.sizes, init.activation) != (sizes, activation):
        raise ValueError(f"init must be a {activation} network of sizes {sizes}, not {init.sizes}")
    problem = _problem(x, y, mask, sizes, activation, radii, sigma, noise, noise_floor)
    settings = Settings(np.int32(warmup), np.int32(effort or DEFAULT_EFFORT[sampler]))
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    plan, keys = Plan(problem, settings, sampler, draws), jax.random.split(key, chains)
    progress("starting chains", 0)
    begin = partial(_begin, problem=problem, radii=radii, init=init)
    if devices is None and not has_accelerator():
        _, *states = in_threads(
            operator.call, [partial(_compile, key, plan), *(partial(begin, key) for key in keys)]
        )
        states, one_round = jax.device_get(states), threaded(plan)
    else:
        states = unstacked(jax.vmap(begin)(keys), chains)
        one_round = sharded(plan, devices or default_devices()[:chains])
    name = digest(jax.random.key_data(key), problem, settings, init, sampler, chains, draws) if checkpoint else ""
    records = run(plan, states, one_round, name, checkpoint, progress)
    progress("judging the chains", 1)
    return judged(problem, records, sampler)


def _check(
    sizes: tuple[int, ...], sampler: str, noise: str, chains: int, warmup: int, draws: int, effort: int | None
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


def require_few_parameters(sizes: tuple[int, ...]) -> None:
    if (parameters := count_parameters(sizes)) > MAX_PARAMETERS:
        raise ValueError(
            f"{parameters:,} parameters is past the limit of {MAX_PARAMETERS:,} for sampling; "
            "use narrower layers, fewer inputs, or least squares (fit_erm, or the method 'erm')"
        )


def _problem(
    x: Array,
    y: Array,
    mask: Any,
    sizes: tuple[int, ...],
    activation: str,
    radii: Radii | None,
    sigma: Any,
    noise: str,
    floor: Any,
) -> Problem:
    def for_each_output(name: str, values: Any, least: float) -> np.ndarray:
        values = np.asarray(values, float)
        if values.shape not in {(), (y.shape[1],)} or not np.all((values >= least) & np.isfinite(values)):
            raise ValueError(f"{name} must be positive: one value, or one for each output, not {values}")
        return np.broadcast_to(values, y.shape[1]).astype(y.dtype)

    used = np.ones(len(x)) if mask is None else np.clip(np.asarray(mask, float), 0, 1)
    if used.shape != (len(x),):
        raise ValueError(f"mask must have one entry for each of the {len(x)} rows, not {used.shape}")
    spread = np.asarray(y)[used > 0].std(axis=0) if used.any() else np.ones(y.shape[1])
    spread = np.where(spread > 0, spread, 1).astype(y.dtype)
    blocks = None
    if radii is not None:
        radii.check()
        blocks = np.asarray(block_radii(radii, len(sizes) - 1))
        if not np.isfinite(blocks).all():
            raise ValueError("a uniform prior needs finite radii; pass radii=None to learn them")
        blocks = np.append(blocks, blocks[-2:]) if noise == "varying" else blocks
    floor = for_each_output("noise_floor", (1e-3 * spread if sigma is None else 0) if floor is None else floor, 0)
    sigma = None if sigma is None else for_each_output("sigma", sigma, 1e-30)
    varying = noise == "varying"
    return jax.device_put(
        Problem(x, y, used.astype(y.dtype), blocks, sigma, spread, floor, sizes, activation, varying)
    )


def _compile(key: Array, plan: Plan) -> Chain:
    """A few idle steps, so that the chain compiles on one core while the starting fits do on another."""
    chain = jax.device_get(start(key, np.zeros(plan.problem.dimension, plan.problem.y.dtype)))
    return advance(chain, plan.problem, Settings(np.int32(0), np.int32(2)), plan.sampler, plan.round)[0]


def _begin(key: Array, problem: Problem, radii: Radii | None, init: Network | None) -> Chain:
    sizes, activation = problem.sizes, problem.activation
    loose = max(4.0, 64 ** (1 / (len(sizes) - 1)))
    within = radii or Radii(loose, loose)
    if init is None and np.any(problem.used):
        options: dict[str, Any] = {
            "steps": 2000,
            "batch_size": 128,
            "optimizer": "blockwise",
            "progress": unless_stopped,
        }
        x, y, used = problem.x, problem.y, problem.used
        fit = fit_erm(key, x, y, hidden=sizes[1:-1], radii=within, activation=activation, mask=used, **options)
        init = fit.network
    return _started(key, problem, within, init)


@jax.jit
def _started(key: Array, problem: Problem, radii: Radii, init: Network | None) -> Chain:
    prior_key, noise_key, chain_key = jax.random.split(jax.random.fold_in(key, 2), 3)
    if init is None:
        init = sample_prior(prior_key, problem.sizes, radii, activation=problem.activation)
    return start(chain_key, problem.pack(noise_key, init if problem.radii is None else project(init, radii)))
