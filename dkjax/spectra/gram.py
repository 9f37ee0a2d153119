"""A layer's kernel on a sample, as pure functions of its activations."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real


def _matrix(a: Real[ArrayLike, "..."]) -> Float[Array, "rows width"]:
    a = jnp.asarray(a)
    if a.ndim != 2 or 0 in a.shape:
        raise ValueError(f"activations must be a (rows, width) matrix, not of shape {a.shape}")
    return a.astype(jnp.promote_types(a.dtype, jnp.float32))


@jax.jit
def gram(a: Real[ArrayLike, "..."], b: Real[ArrayLike, "..."] | None = None) -> Float[Array, "n m"]:
    """The sum kernel `k(x, x') = sum_j a_j(x) b_j(x')`, that is `a @ b.T`; `b` defaults to `a`."""
    return jnp.matmul(_matrix(a), _matrix(a if b is None else b).T, precision="highest")


@jax.jit
def gram_eigenvalues(a: Real[ArrayLike, "..."]) -> Float[Array, " rank"]:
    """The leading `min(rows, width)` eigenvalues of `gram(a) / rows`, descending; the rest are zero.

    They are squared singular values of `a`: forming the product would square the condition number.

    >>> gram_eigenvalues(jnp.array([[2.0, 0.0], [0.0, 4.0]]))
    Array([8., 2.], dtype=float32)
    """
    a = _matrix(a)
    return jnp.linalg.svd(a, compute_uv=False) ** 2 / len(a)


@jax.jit
def gram_eigh(a: Real[ArrayLike, "..."]) -> tuple[Float[Array, " rank"], Float[Array, "rows rank"]]:
    """`gram_eigenvalues(a)`, and their orthonormal eigenvectors as columns."""
    a = _matrix(a)
    vectors, singular, _ = jnp.linalg.svd(a, full_matrices=False)
    return singular**2 / len(a), vectors


@jax.jit
def degrees_of_freedom(mu: Real[ArrayLike, "..."], lam: Real[ArrayLike, "..."]) -> Float[Array, "..."]:
    """Eq. 5: `N(lam) = sum_j mu_j / (mu_j + lam)`, for each `lam`.

    At `lam = 0` it counts the positive eigenvalues. A negative `lam` gives NaN.

    >>> degrees_of_freedom(jnp.array([3.0, 1.0, 0.0]), 1.0)
    Array(1.25, dtype=float32)
    """
    mu, lam = jnp.asarray(mu), jnp.asarray(lam)
    if mu.ndim != 1:
        raise ValueError(f"mu must be a vector of eigenvalues, not of shape {mu.shape}")
    mu = jnp.broadcast_to(jnp.maximum(mu, 0), (*lam.shape, len(mu)))
    shares = mu / jnp.where(mu == 0, 1, mu + lam[..., None])
    return jnp.where(lam < 0, jnp.nan, jnp.sum(shares, axis=-1))


@jax.jit
def leverage_scores(a: Real[ArrayLike, "..."], lam: Real[ArrayLike, ""]) -> Float[Array, " width"]:
    """Each unit's share of `N(lam)`: the diagonal of `S (S + lam)^-1`, where `S = a.T @ a / rows`."""
    a = _matrix(a)
    mu, vectors = gram_eigh(a.T)
    mu = mu * a.shape[1] / len(a)
    return jnp.matmul(vectors**2, mu / jnp.where(mu == 0, 1, mu + lam), precision="highest")
