"""True functions whose layers have known spectra: the interface, and the teachers of finite rank."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dkjax.network.ball import Radii
from dkjax.network.layers import Layer, Network, activations, forward
from dkjax.runtime.annotations import AnyArray, RandomKey
from dkjax.spectra.gram import degrees_of_freedom, gram_eigenvalues
from dkjax.theory.approximation import teacher_radii
from dkjax.theory.arguments import PerLayer, Scalar, Values, at_least, fraction, per_hidden_layer, positive


class Teacher(ABC):
    """A function in the integral form of Eqs. 2 and 3, with its input law. Every teacher is a pytree."""

    @property
    @abstractmethod
    def inputs(self) -> int:
        """The number of inputs, `d_x`."""

    @property
    @abstractmethod
    def s(self) -> PerLayer:
        """Each hidden layer's decay in Eq. 12. Its length is the number of hidden layers."""

    @property
    @abstractmethod
    def radii(self) -> Radii:
        """Assumption 1's `R` and `R_b` for each layer."""

    @property
    def input_norm(self) -> float:
        """The largest Euclidean norm of an input."""
        return 1.0

    @abstractmethod
    def eigenvalues(self, count: int) -> Float[Array, "layers count"]:
        """The `count` largest eigenvalues of each hidden layer's kernel, as (layers, count)."""

    @abstractmethod
    def dof(self, lam: Values) -> Float[Array, "layers ..."]:
        """Each hidden layer's `N(lam)`, as (layers, *lam.shape)."""

    @abstractmethod
    def _evaluate(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows 1"]: ...

    def __call__(self, x: AnyArray) -> Float[Array, "rows 1"]:
        """The noiseless output for each row, as (rows, 1) like `forward`."""
        x = jnp.asarray(x, float)
        if x.ndim != 2 or x.shape[1] != self.inputs:
            raise ValueError(f"x must be (rows, {self.inputs}), not of shape {x.shape}")
        return _evaluate(self, x)

    def sample_inputs(self, key: RandomKey, n: int) -> Float[Array, "n d"]:
        """`n` independent inputs, uniform on the unit sphere."""
        return on_sphere(key, n, self.inputs)

    def sample(self, key: RandomKey, n: int, sigma: Scalar) -> tuple[Array, Array]:
        """`x` as (n, inputs) and `y = teacher(x) + sigma * noise` as (n, 1). `n` is static under `jit`."""
        input_key, noise_key = jax.random.split(key)
        x = self.sample_inputs(input_key, n)
        return x, self(x) + at_least("sigma", sigma) * jax.random.normal(noise_key, (n, 1))


@jax.jit
def _evaluate(teacher: Teacher, x: Float[Array, "rows inputs"]) -> Float[Array, "rows 1"]:
    return teacher._evaluate(x)


def on_sphere(key: RandomKey, n: int, d: int) -> Float[Array, "n d"]:
    normal = jax.random.normal(key, (n, d))
    return normal / jnp.linalg.norm(normal, axis=1, keepdims=True)


def require_count(name: str, value: object, floor: int) -> None:
    if not isinstance(value, int | np.integer) or value < floor:
        raise ValueError(f"{name} must be a whole number, at least {floor}, not {value}")


@dataclass(frozen=True)
class _FiniteRank(Teacher):
    spectra: Array
    """Each hidden layer's eigenvalues, padded with zeros."""

    def eigenvalues(self, count: int) -> Float[Array, "layers count"]:
        return _resized(self.spectra, count)

    def dof(self, lam: Values) -> Float[Array, "layers ..."]:
        return jax.vmap(degrees_of_freedom, (0, None))(self.spectra, at_least("lam", lam))


def _resized(values: Array, count: int) -> Float[Array, "layers count"]:
    return jnp.pad(values, ((0, 0), (0, count)))[:, :count]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FiniteTeacher(_FiniteRank):
    """A finite network (section 4.4.1), with inputs uniform on the cube [-1, 1]^d."""

    network: Network

    @property
    def inputs(self) -> int:
        return self.network.sizes[0]

    @property
    def s(self) -> PerLayer:
        """Zero: a finite spectrum meets Eq. 12 for every `s`."""
        return jnp.zeros(len(self.network.hidden))

    @property
    def radii(self) -> Radii:
        return teacher_radii(self.network)

    @property
    def input_norm(self) -> float:
        return math.sqrt(self.inputs)

    def sample_inputs(self, key: RandomKey, n: int) -> Float[Array, "n d"]:
        return _in_cube(key, n, self.inputs)

    def _evaluate(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows 1"]:
        return forward(self.network, x)


def _in_cube(key: RandomKey, n: int, d: int) -> Float[Array, "n d"]:
    return jax.random.uniform(key, (n, d), minval=-1, maxval=1)


def finite_teacher(key: RandomKey, network: Network, *, rows: int = 32_768) -> FiniteTeacher:
    """`network` as a teacher. Its spectra have no closed form, and are estimates from `rows` inputs."""
    if network.sizes[-1] != 1 or not network.hidden:
        raise ValueError(f"a teacher has hidden layers and one output, not the sizes {network.sizes}")
    require_count("rows", rows, 1)
    hidden = activations(network, _in_cube(key, rows, network.sizes[0]))
    spectra = [_resized(gram_eigenvalues(a)[None, :], max(network.hidden)) for a in hidden]
    return FiniteTeacher(jnp.concatenate(spectra), network)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DecayTeacher(_FiniteRank):
    """Bumps with disjoint supports on the unit circle, scaled to give each layer a chosen spectrum.

    With `p = pi / rank`, bump `j` is `relu(cos(angle - 2 p j) - cos p)`. Later layers only rescale the bumps,
    so the function is shallow however many there are.
    """

    decays: Array
    output: Array
    """The last layer's weights."""

    @property
    def inputs(self) -> int:
        return 2

    @property
    def s(self) -> PerLayer:
        return self.decays

    @property
    def radii(self) -> Radii:
        return teacher_radii(self.network)

    @property
    def network(self) -> Network:
        """The teacher as a network. In float32 its bumps have a relative error near `1e-8 rank^2`."""
        rank, heights = len(self.output), self._heights
        angles = 2 * np.pi * np.arange(rank) / rank
        directions = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)]), float)
        first = Layer(directions * heights[:1], -math.cos(math.pi / rank) * heights[0])
        middle = [Layer(jnp.diag(gain), jnp.zeros(rank)) for gain in heights[1:] / heights[:-1]]
        return Network((first, *middle, Layer(self.output[:, None], jnp.zeros(1))))

    @property
    def _heights(self) -> Array:
        """Each bump's factor in each layer, `sqrt(mu_j / nu)`, where `nu` is a bump's mean square."""
        p = math.pi / len(self.output)
        # The closed form of `nu` cancels badly for narrow bumps; Gauss's rule is exact to rounding.
        nodes, weights = np.polynomial.legendre.leggauss(16)
        nu = float(weights @ _bump(p * nodes, p, np) ** 2) * p / (2 * math.pi)
        return jnp.sqrt(self.spectra) / math.sqrt(nu)

    def _evaluate(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows 1"]:
        rank, p = len(self.output), math.pi / len(self.output)
        angle = jnp.arctan2(x[:, 1], x[:, 0])
        nearest = jnp.round(angle / (2 * p))
        heights = (self.output * self._heights[-1])[nearest.astype(int) % rank]
        return (heights * _bump(angle - 2 * p * nearest, p, jnp))[:, None]


def _bump(offset: AnyArray, p: float, xp: ModuleType) -> AnyArray:
    """`cos(offset) - cos(p)`, without the cancellation."""
    return 2 * xp.sin((p + offset) / 2) * xp.sin((p - offset) / 2)


def decay_teacher(s: Values, *, a: Values = 1.0, rank: int = 128) -> DecayTeacher:
    """A teacher whose hidden layer `l` has exactly the eigenvalues `a_l j^(-1/s_l)`, for `j` up to `rank`.

    The output weights are proportional to `(-1)^j / sqrt(j)` and have norm 1, so every scale takes part.

    >>> decay_teacher([0.5, 0.25], rank=4).eigenvalues(2).tolist()
    [[1.0, 0.25], [1.0, 0.0625]]
    """
    require_count("rank", rank, 2)
    s = jnp.atleast_1d(fraction("s", s))
    if s.ndim != 1 or len(s) == 0:
        raise ValueError(f"s must have one value for each hidden layer, not the shape {s.shape}")
    a, j = per_hidden_layer("a", positive("a", a), len(s)), jnp.arange(1.0, rank + 1)
    spectra = a[:, None] * j[None, :] ** (-1 / s[:, None])
    positive("the smallest eigenvalue (use a lower rank, a larger s or float64)", jnp.min(spectra))
    output = (1 - 2 * (j % 2)) / jnp.sqrt(j * jnp.sum(1 / j))
    return DecayTeacher(spectra, s, output)
