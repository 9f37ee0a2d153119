"""Posterior draws with their verdict, and predictions from them in bounded memory."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Real

from dkjax.network.ball import Radii
from dkjax.network.layers import Layer, Network, activations
from dkjax.network.rescaling import canonical
from dkjax.posterior import predictive
from dkjax.posterior.density import Position, Problem
from dkjax.posterior.predictive import Draw, Inputs
from dkjax.posterior.samplers import Samples
from dkjax.posterior.verdict import Verdict, judge
from dkjax.runtime.annotations import AnyArray, Numbers
from dkjax.runtime.batching import map_rows
from dkjax.runtime.checks import regression_rows
from dkjax.runtime.tabular import Tabular
from dkjax.spectra.gram import degrees_of_freedom, gram_eigenvalues

JUDGED_ROWS = 256
Outputs = Float[np.ndarray, "rows outputs"]


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Tabular):
    """Draws with leading (chain, draw) axes. Predictions use only the chains that the verdict keeps."""

    networks: Network
    sigma: Float[np.ndarray, "chains draws outputs"]
    radii: Radii
    """As (chain, draw, layer)."""
    noise_layers: Layer | None
    noise_floor: Float[np.ndarray, " outputs"]
    diverged: Bool[np.ndarray, "chains draws"]
    sampler: str
    verdict: Verdict

    def predict(self, x: Numbers) -> Outputs:
        """The posterior mean of `f(x)`."""
        return self._map_rows(predictive.mean, x)

    def std(self, x: Numbers) -> Outputs:
        """The standard deviation of a new observation at each row."""
        return self._map_rows(predictive.std, x)

    def interval(
        self, x: Numbers, level: float = 0.9, of: Literal["observation", "mean"] = "observation"
    ) -> tuple[Outputs, Outputs]:
        """The ends of the central interval for a new observation or, with `of="mean"`, for `f(x)`."""
        kinds = {"observation": predictive.observation_quantiles, "mean": predictive.mean_quantiles}
        if of not in kinds:
            raise ValueError(f"of must be 'observation' or 'mean', not {of!r}")
        levels = np.array([1 - checked_level(level), 1 + level]) / 2
        ends = self._map_rows(lambda draws, rows: kinds[of](draws, rows, levels), x)
        return ends[..., 0], ends[..., 1]

    def log_likelihood(self, x: Numbers, y: Numbers) -> Float[np.ndarray, " rows"]:
        """The log predictive density of each row."""
        return self._map_rows(predictive.log_density, x, y)

    def cdf(self, x: Numbers, y: Numbers) -> Outputs:
        """The predictive probability of an observation below `y`. It is uniform when the model is calibrated."""
        return self._map_rows(predictive.cdf, x, y)

    def coverage(self, x: Numbers, y: Numbers, level: float = 0.9) -> float:
        """The share of these observations inside their intervals. Pass held-out rows."""
        return float(np.mean(np.abs(self.cdf(x, y) - 0.5) <= checked_level(level) / 2))

    def dof(self, x: Numbers, lam: float = 1e-3) -> Float[np.ndarray, "draws hidden_layers"]:
        """Each used draw's plug-in `N` on `x`, at `lam` times the canonical trace."""
        return np.asarray(_dofs(self._draws.network, self._rows(x)[0], lam))

    def to_arviz(self, x: Numbers | None = None, y: Numbers | None = None) -> Any:
        """The used chains for ArviZ, with `f(x)` as "prediction" and, given `y`, the log-likelihood."""
        import arviz  # pyright: ignore[reportMissingImports]

        drawn = {"sigma": self.sigma, "weight_radius": self.radii.weight, "bias_radius": self.radii.bias}
        for index, layer in enumerate(self.networks.layers):
            drawn |= {f"weight{index}": layer.weight, f"bias{index}": layer.bias}
        groups = {"posterior": drawn, "sample_stats": {"diverging": self.diverged}}
        groups = jax.tree.map(lambda values: values[self._used], groups)
        shape = groups["sample_stats"]["diverging"].shape
        if x is not None:
            inputs, *targets = self._rows(x, y)
            mixture = predictive.mixture(self._draws, inputs)
            groups["posterior"]["prediction"] = np.reshape(mixture.means, (*shape, len(inputs), -1))
            if targets:
                groups["log_likelihood"] = {"y": np.reshape(mixture.log_densities(*targets), (*shape, -1))}
        return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def columns(self) -> dict[str, Numbers]:
        return {
            "chain": np.arange(len(self.sigma)),
            "draws": self.sigma.shape[1],
            "noise": self.sigma.mean(axis=(1, 2)),
            "divergences": self.diverged.sum(axis=1),
            "used": self._used,
        }

    def remarks(self) -> list[str]:
        approximate = ["MCLMC's draws are approximate."] if self.sampler == "mclmc" else []
        return [str(self.verdict), *approximate]

    @property
    def _used(self) -> Bool[np.ndarray, " chains"]:
        return np.array([reason is None for reason in self.verdict.left_out])

    @cached_property
    def _draws(self) -> Draw:
        if self.verdict.status == "failed":
            raise ValueError(f"this posterior cannot predict. {self.verdict}")
        floors = np.broadcast_to(self.noise_floor, self.sigma.shape)
        draws = Draw(self.networks, self.sigma, self.noise_layers, floors)
        return jax.device_put(jax.tree.map(lambda values: np.concatenate(values[self._used]), draws))

    def _rows(self, x: Numbers, y: Numbers | None = None) -> list[np.ndarray]:
        inputs, targets = map(np.asarray, regression_rows(x, np.zeros(np.shape(x)[:1]) if y is None else y))
        if y is not None and targets.shape[1] != self.sigma.shape[-1]:
            raise ValueError(f"y has {targets.shape[1]} outputs, but the posterior has {self.sigma.shape[-1]}")
        return [inputs] if y is None else [inputs, targets]

    def _map_rows(self, function: Callable[..., Array], x: Numbers, y: Numbers | None = None) -> np.ndarray:
        return map_rows(lambda *rows: function(self._draws, *rows), *self._rows(x, y), size=256)


def checked_level(level: int | float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"an interval's level lies between 0 and 1, such as 0.9, not {level}")
    return level


def judged(problem: Problem, samples: Samples, sampler: str) -> Posterior:
    """Unpack the chains' positions, and judge them at training rows spread over the table."""
    rows = np.flatnonzero(problem.used)
    if len(rows):
        rows = rows[np.linspace(0, len(rows) - 1, JUDGED_ROWS).astype(int)]
        x, y = np.asarray(problem.x)[rows], np.asarray(problem.y)[rows]
    else:
        inputs = problem.x.shape[1]
        x, y = np.eye(min(inputs, JUDGED_ROWS), inputs), None
    draws, radii, means = jax.device_get(_unpacked(problem, samples.position, x))
    errors = np.ones(means.shape[:2]) if y is None else np.mean((means - y) ** 2, axis=(2, 3))
    verdict = judge(means, errors, np.asarray(samples.position), np.asarray(samples.diverged))
    if verdict.status == "failed":
        warnings.warn(str(verdict), RuntimeWarning, stacklevel=3)
    depth = len(draws.network.layers)
    return Posterior(
        networks=draws.network,
        sigma=draws.sigma,
        radii=Radii(radii[..., 0 : 2 * depth : 2], radii[..., 1 : 2 * depth : 2]),
        noise_layers=draws.noise_layer,
        noise_floor=np.asarray(problem.noise_floor),
        diverged=np.asarray(samples.diverged),
        sampler=sampler,
        verdict=verdict,
    )


@jax.jit
def _unpacked(
    problem: Problem, positions: Float[Array, "chains draws dimension"], x: Inputs
) -> tuple[Draw, Array, Array]:
    """Each position's draw, radii and predictions at `x`."""

    def one(position: Position) -> tuple[Draw, AnyArray, Array]:
        draw, radii = problem.unpack(position)
        return draw, radii, predictive.mean_and_noise(draw, x)[0].T

    flat = jax.lax.map(one, jnp.concatenate(positions))
    return jax.tree.map(lambda values: values.reshape(*positions.shape[:2], *values.shape[1:]), flat)


@jax.jit
def _dofs(networks: Network, x: Inputs, lam: Real[Array, ""]) -> Float[Array, "draws hidden_layers"]:
    def one(network: Network) -> Array:
        layers = activations(canonical(network, x), x)
        return jnp.stack([degrees_of_freedom(gram_eigenvalues(a), lam) for a in layers])

    return jax.lax.map(one, networks)
