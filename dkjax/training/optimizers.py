"""Optax transformations whose fixed points survive projection onto a ball.

Adam followed by a projection does not solve the constrained problem: it stops where the *rescaled* gradient
is normal to the sphere, not where the gradient is. `blockwise` avoids that with one scale for each block, and
`polar` by keeping the preconditioner away from the radial direction.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

WIDEST_ROTATION = 1024  # a longer axis costs more to rotate than the rotation saves
_TINY = 1e-30


def blockwise(momentum: float = 0.9) -> optax.GradientTransformation:
    """Momentum with one adaptive scale for each block; a steady gradient gives a step of norm 1."""

    # Optax's NovoGrad branches on the step count, which stops XLA from fusing it with the rest of the step.
    def init(params: Any) -> Any:
        zeros = optax.tree.zeros_like(params)
        return zeros, jax.tree.map(jnp.sum, zeros), jnp.zeros(())

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        velocity, squares, weight = state
        weight = 0.99 * weight + 1
        velocity = optax.tree.update_moment(updates, velocity, momentum, 1)
        squares = jax.tree.map(lambda old, gradient: 0.99 * old + jnp.vdot(gradient, gradient), squares, updates)
        steps = jax.tree.map(lambda v, square: v * jax.lax.rsqrt(square / weight + _TINY), velocity, squares)
        return steps, (velocity, squares, weight)

    return optax.GradientTransformation(init, update)


class _Basis(NamedTuple):
    """One array's Adam moments, held in the eigenbases of its gradient's row and column covariances."""

    first: Array
    second: Array
    covariances: dict[int, Array]
    vectors: dict[int, Array]
    reached: Array


def soap(b1: float = 0.9, b2: float = 0.99, refresh: int = 60) -> optax.GradientTransformation:
    """Adam in the eigenbases of each matrix's gradient covariances (SOAP; Vyas et al., 2024).

    Units of one layer are strongly correlated, which makes plain Adam crawl; rotating removes that.
    An entry that has never had a gradient stays where it is, so zero padding stays zero.
    """

    def init(params: Any) -> Any:
        def start(block: Array) -> _Basis:
            zeros = jnp.zeros_like(_as_matrix(block))
            axes = [axis for axis in (0, 1) if block.ndim > 1 and 1 < zeros.shape[axis] <= WIDEST_ROTATION]
            vectors = {axis: jnp.eye(zeros.shape[axis], dtype=block.dtype) for axis in axes}
            return _Basis(zeros, zeros, jax.tree.map(jnp.zeros_like, vectors), vectors, zeros != 0)

        return jnp.zeros((), jnp.int32), [start(block) for block in jax.tree.leaves(params)]

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        count, bases = state
        blocks, structure = jax.tree.flatten(updates)
        gradients = [_as_matrix(block) for block in blocks]
        bases = jax.lax.cond(count % 4 == 0, lambda: list(map(_observe, bases, gradients)), lambda: bases)
        bases = jax.lax.cond(count % refresh == 0, lambda: list(map(_realign, bases)), lambda: bases)
        count += 1
        steps, moved = [], []
        for block, gradient, basis in zip(blocks, gradients, bases, strict=True):
            rotated = _rotate(gradient, basis.vectors)
            first = b1 * basis.first + (1 - b1) * rotated
            second = b2 * basis.second + (1 - b2) * rotated**2
            step = first / (1 - b1**count) / (jnp.sqrt(second / (1 - b2**count)) + 1e-9)
            reached = basis.reached | (gradient != 0)
            steps.append((_rotate(step, basis.vectors, back=True) * reached).reshape(block.shape))
            moved.append(basis._replace(first=first, second=second, reached=reached))
        return structure.unflatten(steps), (count, moved)

    return optax.GradientTransformation(init, update)


def _as_matrix(block: Array) -> Array:
    return block.reshape(-1, block.shape[-1] if block.ndim else 1)


def _rotate(matrix: Array, vectors: dict[int, Array], back: bool = False) -> Array:
    if 0 in vectors:
        matrix = (vectors[0] if back else vectors[0].T) @ matrix
    if 1 in vectors:
        matrix = matrix @ (vectors[1].T if back else vectors[1])
    return matrix


def _observe(basis: _Basis, gradient: Array) -> _Basis:
    sides = {0: gradient, 1: gradient.T}
    covariances = {axis: 0.9 * old + sides[axis] @ sides[axis].T for axis, old in basis.covariances.items()}
    return basis._replace(covariances=covariances)


def _eigenvectors(covariance: Array) -> Array:
    return jnp.linalg.eigh(covariance / (jnp.trace(covariance) + _TINY), symmetrize_input=False)[1]


def _realign(basis: _Basis) -> _Basis:
    # jaxlib's batched CPU eigh waits on the thread pool that it runs in, so two at once can deadlock.
    solve = sequential_vmap(_eigenvectors) if jax.default_backend() == "cpu" else _eigenvectors
    vectors = {axis: solve(covariance) for axis, covariance in basis.covariances.items()}
    turn = {axis: basis.vectors[axis].T @ new for axis, new in vectors.items()}
    second = _rotate(basis.second, jax.tree.map(jnp.square, turn))
    return basis._replace(first=_rotate(basis.first, turn), second=second, vectors=vectors)


def polar(inner: optax.GradientTransformation, radial_share: float = 0.3) -> optax.GradientTransformation:
    """Turn each block with `inner`, and change its norm with a scalar Adam. Steps have norm about 1.

    The turn vanishes only with the tangential gradient, and the change of norm has the sign of the radial
    one, so together with a projection the fixed points are those of the constrained problem.
    """
    radial = optax.scale_by_adam(0.9, 0.99)

    def init(params: Any) -> Any:
        return inner.init(params), radial.init(jax.tree.map(jnp.sum, params))

    def join(turn: Array, growth: Array, unit: Array) -> Array:
        turn = turn / turn.size**0.5
        return turn + (radial_share * growth - jnp.sum(turn * unit)) * unit

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        units = jax.tree.map(lambda block: block * jax.lax.rsqrt(jnp.sum(block**2) + _TINY), params)
        slopes = jax.tree.map(lambda gradient, unit: jnp.sum(gradient * unit), updates, units)
        tangents = jax.tree.map(lambda gradient, slope, unit: gradient - slope * unit, updates, slopes, units)
        turns, inner_state = inner.update(tangents, state[0], params)
        growths, radial_state = radial.update(slopes, state[1])
        return jax.tree.map(join, turns, growths, units), (inner_state, radial_state)

    return optax.GradientTransformation(init, update)


def scale_blocks(scales: Any) -> optax.GradientTransformation:
    """Multiply each block's step by its own entry of `scales`, a pytree shaped like the parameters."""
    return optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales))
