"""Optax transformations whose fixed points survive projection onto a ball.

Adam followed by a projection does not solve the constrained problem: it stops where the *rescaled* gradient
is normal to the sphere, not where the gradient is. `blockwise` avoids that with one scale for each block, and
`polar` by keeping the preconditioner away from the radial direction.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int, PyTree

from dkjax.runtime.devices import has_accelerator

WIDEST_ROTATION = 1024  # a longer axis costs more to rotate than the rotation saves
_TINY = 1e-30

Matrix = Float[Array, "rows columns"]
ByAxis = dict[int, Float[Array, "_ _"]]
"""A square matrix for each axis of a matrix that is rotated: 0 for its rows, and 1 for its columns."""


class BlockwiseState(NamedTuple):
    momentum: PyTree
    squared_norms: PyTree
    """For each block, a decaying sum of its gradient's squared norm."""
    weight: Float[Array, ""]
    """The decaying count of steps, which turns those sums into means."""


def blockwise(b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformation:
    """Momentum with one adaptive scale for each block; a steady gradient gives a step of norm 1."""

    # Optax's NovoGrad branches on the step count, which stops XLA from fusing it with the rest of the step.
    def init(params: PyTree) -> BlockwiseState:
        zeros = optax.tree.zeros_like(params)
        return BlockwiseState(zeros, jax.tree.map(jnp.sum, zeros), jnp.zeros(()))

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, BlockwiseState]:
        weight = b2 * state.weight + 1
        momentum = optax.tree.update_moment(updates, state.momentum, b1, 1)
        squares = jax.tree.map(lambda old, g: b2 * old + jnp.vdot(g, g), state.squared_norms, updates)
        steps = jax.tree.map(lambda m, square: m * jax.lax.rsqrt(square / weight + _TINY), momentum, squares)
        return steps, BlockwiseState(momentum, squares, weight)

    return optax.GradientTransformation(init, update)


class SoapBlock(NamedTuple):
    """One array's Adam moments, held in the eigenbases of its gradient's row and column covariances."""

    first_moment: Matrix
    second_moment: Matrix
    covariances: ByAxis
    eigenvectors: ByAxis
    had_gradient: Bool[Array, "rows columns"]


class SoapState(NamedTuple):
    steps_taken: Int[Array, ""]
    blocks: list[SoapBlock]


def soap(
    b1: float = 0.9, b2: float = 0.99, refresh: int = 60, widest: int = WIDEST_ROTATION
) -> optax.GradientTransformation:
    """Adam in the eigenbases of each matrix's gradient covariances (SOAP; Vyas et al., 2024).

    Units of one layer are strongly correlated, which makes plain Adam crawl; rotating removes that.
    An entry that has never had a gradient stays where it is, so zero padding stays zero. An axis longer
    than `widest` is not rotated.
    """

    def init(params: PyTree) -> SoapState:
        return SoapState(jnp.zeros((), jnp.int32), [_unrotated(array, widest) for array in jax.tree.leaves(params)])

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, SoapState]:
        count, blocks = state
        arrays, structure = jax.tree.flatten(updates)
        gradients = [_as_matrix(array) for array in arrays]
        blocks = jax.lax.cond(
            count % 4 == 0, lambda: list(map(_add_covariances, blocks, gradients)), lambda: blocks
        )
        blocks = jax.lax.cond(count % refresh == 0, lambda: list(map(_refresh_bases, blocks)), lambda: blocks)
        count += 1
        steps, updated = [], []
        for array, gradient, block in zip(arrays, gradients, blocks, strict=True):
            rotated = _rotate(gradient, block.eigenvectors)
            first = b1 * block.first_moment + (1 - b1) * rotated
            second = b2 * block.second_moment + (1 - b2) * rotated**2
            step = first / (1 - b1**count) / (jnp.sqrt(second / (1 - b2**count)) + 1e-9)
            had_gradient = block.had_gradient | (gradient != 0)
            step = _rotate(step, block.eigenvectors, back=True) * had_gradient
            steps.append(step.reshape(array.shape))
            updated.append(block._replace(first_moment=first, second_moment=second, had_gradient=had_gradient))
        return structure.unflatten(steps), SoapState(count, updated)

    return optax.GradientTransformation(init, update)


def _unrotated(array: Float[Array, "..."], widest: int) -> SoapBlock:
    zeros = jnp.zeros_like(_as_matrix(array))
    axes = [axis for axis in (0, 1) if array.ndim > 1 and 1 < zeros.shape[axis] <= min(widest, WIDEST_ROTATION)]
    identities = {axis: jnp.eye(zeros.shape[axis], dtype=array.dtype) for axis in axes}
    return SoapBlock(zeros, zeros, jax.tree.map(jnp.zeros_like, identities), identities, zeros != 0)


def _as_matrix(array: Float[Array, "..."]) -> Matrix:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _rotate(matrix: Matrix, bases: ByAxis, back: bool = False) -> Matrix:
    if 0 in bases:
        matrix = (bases[0] if back else bases[0].T) @ matrix
    if 1 in bases:
        matrix = matrix @ (bases[1].T if back else bases[1])
    return matrix


def _add_covariances(block: SoapBlock, gradient: Matrix) -> SoapBlock:
    sides = {0: gradient, 1: gradient.T}
    covariances = {axis: 0.9 * old + sides[axis] @ sides[axis].T for axis, old in block.covariances.items()}
    return block._replace(covariances=covariances)


def _eigenvectors(covariance: Float[Array, "size size"]) -> Float[Array, "size size"]:
    return jnp.linalg.eigh(covariance / (jnp.trace(covariance) + _TINY), symmetrize_input=False)[1]


def _refresh_bases(block: SoapBlock) -> SoapBlock:
    # jaxlib's batched CPU eigh waits on the thread pool that it runs in, so two at once can deadlock.
    solve = _eigenvectors if has_accelerator() else sequential_vmap(_eigenvectors)
    eigenvectors = {axis: solve(covariance) for axis, covariance in block.covariances.items()}
    change = {axis: block.eigenvectors[axis].T @ new for axis, new in eigenvectors.items()}
    first = _rotate(block.first_moment, change)
    second = _rotate(block.second_moment, jax.tree.map(jnp.square, change))
    return block._replace(first_moment=first, second_moment=second, eigenvectors=eigenvectors)


class PolarState(NamedTuple):
    tangential: optax.OptState
    radial: optax.OptState


def polar(inner: optax.GradientTransformation, radial_share: float = 0.3) -> optax.GradientTransformation:
    """Change each block's direction with `inner`, and its norm with a scalar Adam. Steps have norm about 1.

    The tangential step vanishes only with the tangential gradient, and the radial step has the sign of the radial
    one, so together with a projection the fixed points are those of the constrained problem.
    """
    adam = optax.scale_by_adam(0.9, 0.99)

    def init(params: PyTree) -> PolarState:
        return PolarState(inner.init(params), adam.init(jax.tree.map(jnp.sum, params)))

    def join(tangential: Array, radial: Float[Array, ""], direction: Array) -> Array:
        tangential = tangential / tangential.size**0.5
        return tangential + (radial_share * radial - jnp.sum(tangential * direction)) * direction

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PolarState]:
        directions = jax.tree.map(lambda block: block * jax.lax.rsqrt(jnp.sum(block**2) + _TINY), params)
        radial = jax.tree.map(lambda g, direction: jnp.sum(g * direction), updates, directions)
        tangential = jax.tree.map(lambda g, r, direction: g - r * direction, updates, radial, directions)
        tangential_steps, tangential_state = inner.update(tangential, state.tangential, params)
        radial_steps, radial_state = adam.update(radial, state.radial)
        steps = jax.tree.map(join, tangential_steps, radial_steps, directions)
        return steps, PolarState(tangential_state, radial_state)

    return optax.GradientTransformation(init, update)


def scale_blocks(scales: PyTree) -> optax.GradientTransformation:
    """Multiply each block's step by its own entry of `scales`, a pytree shaped like the parameters."""
    return optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales))
