"""Recognising an Optax optimiser that has been compiled before.

Each call of `optax.adam(0.1)` makes new closures, which `jit` would take for a new optimiser and compile again.
"""

import hashlib
import re
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree


def fingerprint(optimizer: optax.GradientTransformation, params: PyTree) -> Hashable:
    """Equal for two optimisers only if they compute the same on `params`: a digest of the exported program.

    That program holds every setting, schedule and constant array, bit for bit.
    """

    def start_and_step(params: PyTree, gradient: PyTree, state: PyTree) -> list[Array]:
        return jax.tree.leaves((optimizer.init(params), optimizer.update(gradient, state, params)))

    shapes = jax.tree.map(lambda block: jax.ShapeDtypeStruct(block.shape, jnp.result_type(float)), params)
    state = jax.eval_shape(optimizer.init, shapes)
    try:
        program = jax.export.export(jax.jit(start_and_step))(shapes, shapes, state).mlir_module()
    except (NotImplementedError, ValueError):
        return optimizer  # It reads something outside its program, such as a traced value or a Python callback.
    without_source_lines = re.sub(r"^#loc.*\n|#loc\d*", "", program, flags=re.MULTILINE)
    return hashlib.sha256(without_source_lines.encode()).digest()
