"""Teachers of infinite width on the unit sphere, whose every layer has the arc-cosine kernel's spectrum."""

import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import gammaln

from dkjax.network.ball import Radii
from dkjax.network.layers import Layer, Network
from dkjax.runtime.annotations import AnyArray, RandomKey
from dkjax.spectra.gram import gram
from dkjax.theory.arguments import PerLayer, Scalar, Values, at_least, positive
from dkjax.theory.numerics import ratio
from dkjax.theory.teachers import Teacher, on_sphere, require_count

_TOP_DEGREE = 4096  # beyond it, `mu / (mu + lam)` is taken as `mu / lam`


def sphere_kernel(x: AnyArray, y: AnyArray) -> Array:
    """The mean of `relu(w.x) relu(w.y)` over unit `w`, for rows of unit vectors at an angle `th`:

    k = (sin th + (pi - th) cos th) / (2 pi d)
    """
    angle = jnp.arccos(jnp.clip(gram(x, y), -1, 1))
    return (jnp.sin(angle) + (jnp.pi - angle) * jnp.cos(angle)) / (2 * jnp.pi * jnp.shape(x)[1])


class _Harmonics(NamedTuple):
    degrees: Int[np.ndarray, " degrees"]
    log_eigenvalues: Float[np.ndarray, " degrees"]
    log_multiplicities: Float[np.ndarray, " degrees"]


@cache
def _harmonics(d: int) -> _Harmonics:
    """The degrees `k` with a nonzero eigenvalue, `log gamma_k^2`, and the logarithm of its multiplicity.

    gamma_k = Gamma(d/2) / (4 Gamma((3-k)/2) Gamma((k+d+1)/2)),    multiplicity = (2k+d-2)/k C(k+d-3, k-1)
    """
    k = np.r_[0, 1, 2 : _TOP_DEGREE + 1 : 2]
    log_gamma = gammaln(d / 2) - np.log(4) - gammaln((3 - k) / 2) - gammaln((k + d + 1) / 2)
    log_count = np.log(2 * k[1:] + d - 2) + gammaln(k[1:] + d - 2) - gammaln(k[1:] + 1) - gammaln(d - 1)
    return _Harmonics(k, 2 * log_gamma, np.r_[0, log_count])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SphereTeacher(Teacher):
    """Units `relu(w.x)`, with `x` and `w` uniform on the unit sphere, and the output weights

        h(w) = sum_k sign(gamma_k) b_k Y_k(w),    which give    f(x) = sum_k |gamma_k| b_k Y_k(x)

    `Y_k` is a zonal harmonic of degree `k` and norm 1 about a pole of its own, so `|h| = |b|`.
    """

    poles: Array
    coefficients: Array
    """`b`, for the degrees 0, 1, 2, 4, 6, ..."""
    hidden_layers: int = field(default=1, metadata={"static": True})
    doubling: bool = field(default=False, metadata={"static": True})

    @property
    def inputs(self) -> int:
        return self.poles.shape[-1]

    @property
    def s(self) -> PerLayer:
        """`(d - 1) / (d + 2)`. The spectrum reaches this slope only far out."""
        return jnp.full(self.hidden_layers, (self.inputs - 1) / (self.inputs + 2))

    @property
    def radii(self) -> Radii:
        first = math.sqrt(self.inputs)
        middle = [3 * math.pi / math.sqrt(2) if self.doubling else 2 * first] * (self.hidden_layers - 1)
        weight = jnp.array([first, *middle, jnp.linalg.norm(self.coefficients)])
        return Radii(weight, jnp.zeros_like(weight))

    def eigenvalues(self, count: int) -> Float[Array, "layers count"]:
        _, log_mu, log_count = _harmonics(self.inputs)
        ends = np.cumsum(np.rint(np.exp(np.minimum(log_count, np.log(count + 1)))))
        if count > ends[-1]:
            raise ValueError(f"count can be at most {ends[-1]:.0f} here, not {count}")
        mu = np.exp(log_mu[np.searchsorted(ends, np.arange(count), side="right")])
        return jnp.broadcast_to(jnp.asarray(mu, float), (self.hidden_layers, count))

    def dof(self, lam: Values) -> Float[Array, "layers ..."]:
        """The infinite sum, accurate for `lam` down to 1e-12."""
        lam, (_, log_mu, log_count) = at_least("lam", lam), _harmonics(self.inputs)
        traces = np.exp(log_mu + log_count)
        # What is left of the trace, 1 / (2 d), joins the sum as one more degree whose eigenvalue is 0.
        traces, mu = np.r_[traces, 1 / (2 * self.inputs) - traces.sum()], np.r_[np.exp(log_mu), 0]
        terms = jnp.asarray(traces, float)[:, None] / (jnp.asarray(mu, float)[:, None] + lam.reshape(1, -1))
        return jnp.broadcast_to(terms.sum(axis=0).reshape(lam.shape), (self.hidden_layers, *lam.shape))

    def discretize(self, key: RandomKey, width: int) -> Network:
        """A network that replaces each integral by a mean over `width` units.

        The units are random, so the error falls like `width^(-1/2)`; on the circle they are evenly spaced,
        and it falls much faster. The sum kernels approach the teacher's.
        """
        require_count("width", width, 1)
        keys, zeros = jax.random.split(key, self.hidden_layers), jnp.zeros(width)
        before = self._units(keys[0], width)
        layers = [Layer(before.T / math.sqrt(width), zeros)]
        for doublings, layer_key in enumerate(keys[1:], start=1):
            after = self._units(layer_key, width)
            cosines = gram(self._wound(before, doublings), self._wound(after, doublings))
            layers.append(Layer((3 * math.pi if self.doubling else 2 * self.inputs) * cosines / width, zeros))
            before = after
        degrees = self._own_harmonics.degrees
        h = self._series(before, np.where((degrees > 0) & (degrees % 4 == 0), -1, 1))
        return Network((*layers, Layer(h / math.sqrt(width), jnp.zeros(1))))

    def _evaluate(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows 1"]:
        # Without biases the function is positively homogeneous, which extends it off the sphere.
        length = jnp.linalg.norm(x, axis=1, keepdims=True)
        return length * self._series(ratio(x, length), np.exp(self._own_harmonics.log_eigenvalues / 2))

    @property
    def _own_harmonics(self) -> _Harmonics:
        return _Harmonics(*(part[: len(self.poles)] for part in _harmonics(self.inputs)))

    def _units(self, key: RandomKey, width: int) -> Array:
        if self.inputs > 2:
            return on_sphere(key, width, self.inputs)
        angles = (jnp.arange(width) + jax.random.uniform(key)) * (2 * math.pi / width)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def _wound(self, points: Array, doublings: int) -> Array:
        if not self.doubling:
            return points
        angles = jnp.arctan2(points[:, 1], points[:, 0]) * 2.0**doublings
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def _series(self, points: Array, factors: np.ndarray) -> Array:
        """`sum_k factors_k b_k Y_k`, by the recurrence of the Legendre polynomials in `d` dimensions."""
        d = self.inputs
        degrees, _, log_count = self._own_harmonics
        t = jnp.clip(gram(self.poles, self._wound(points, self.hidden_layers - 1)), -1, 1)

        def legendre(term: tuple[Array, Array]) -> Array:
            degree, t = term

            def step(k: int | Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
                return pair[1], ((2 * k + d) * t * pair[1] - (k + 1) * pair[0]) / (k + d - 1)

            return jax.lax.fori_loop(0, degree, step, (jnp.ones_like(t), t))[0]

        weights = self.coefficients * jnp.asarray(factors * np.exp(log_count / 2), float)
        return jnp.sum(weights[:, None] * jax.lax.map(legendre, (jnp.asarray(degrees), t)), axis=0)[:, None]


def sphere_teacher(
    key: RandomKey,
    d: int,
    *,
    hidden_layers: int = 1,
    norm: Scalar = 1.0,
    margin: Scalar = 0.05,
    degree: int = 64,
) -> SphereTeacher:
    """A teacher on the sphere of `R^d`, with `s = (d - 1) / (d + 2)`, near the edge of its RKHS.

    Its coefficients are proportional to `(1 + k)^(-1/2 - margin)` up to `k = degree`; as the degree grows,
    their norm stays finite only for a positive margin. Further hidden layers pass the input through,
    with `h(t, w) = 2 d t.w`: they have the same spectrum and leave the function as it is.

    Args:
        key: chooses the poles. They differ by degree, so the function depends on every direction.
        norm: the output's RKHS norm, which is the last layer's `R`.

    >>> teacher = sphere_teacher(jax.random.key(0), 2)
    >>> teacher.s.tolist(), round(float(teacher.dof(1e-4)[0]), 3)
    ([0.25], 8.359)
    """
    require_count("d", d, 2)
    require_count("hidden_layers", hidden_layers, 1)
    require_count("degree", degree, 0)
    if degree > _TOP_DEGREE:
        raise ValueError(f"degree can be at most {_TOP_DEGREE}, not {degree}")
    degrees = _harmonics(d).degrees
    b = jnp.asarray(1 + degrees[degrees <= degree], float) ** (-0.5 - at_least("margin", margin))
    return SphereTeacher(on_sphere(key, len(b), d), positive("norm", norm) * b / jnp.linalg.norm(b), hidden_layers)


def doubling_teacher(
    key: RandomKey, hidden_layers: int, *, norm: Scalar = 1.0, margin: Scalar = 0.05, degree: int = 64
) -> SphereTeacher:
    """A teacher on the circle in which each hidden layer after the first doubles the frequency.

    `h_l(t, w) = 3 pi cos(2^(l-1) (t - w))` gives `F_l = cos(2^(l-1) (angle - t))`, so every layer keeps the
    circle's spectrum. The other arguments are `sphere_teacher`'s.
    """
    teacher = sphere_teacher(key, 2, hidden_layers=hidden_layers, norm=norm, margin=margin, degree=degree)
    return replace(teacher, doubling=True)
