"""A short training of a shrunk model towards the original's outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from dkjax.training.descent import rise_and_fall
from dkjax.training.optimizers import scale_blocks, soap

Arrays = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Imitation:
    """The task of training some of a model's arrays, for `descend`."""

    compare: Callable[[Arrays, Arrays, Any], Array] = field(metadata={"static": True})
    """Each row's loss, given the original's parameters, the student's and a batch."""
    original: Arrays
    fixed: Arrays
    in_use: Arrays
    """Which rows of each reading layer's weight belong to kept units."""
    longest_steps: Arrays
    typical_loss: float
    """The optimiser's epsilon is absolute, so the loss must not depend on the output's units."""

    def row_losses(self, params: Arrays, batch: Any) -> Array:
        masked = params | {name: jnp.where(used[:, None], params[name], 0) for name, used in self.in_use.items()}
        student = self.fixed | {name: value.astype(self.original[name].dtype) for name, value in masked.items()}
        return self.compare(self.original, student, batch) / self.typical_loss

    def optimizer(self, params: Arrays, steps: int) -> optax.GradientTransformation:
        return optax.chain(
            soap(b1=0.92, b2=0.97, refresh=max(20, widest(params) // 3)),  # eigenvectors of wide layers are dear
            scale_blocks(self.longest_steps),
            optax.scale_by_learning_rate(rise_and_fall(1.0, steps)),
        )

    def project(self, params: Arrays) -> Arrays:
        return params


def widest(params: Arrays) -> int:
    return max(min(block.shape[-2:]) for block in params.values())


def longest_steps(params: Arrays, share: float) -> Arrays:
    """That share of the root mean square of each array's nonzero entries."""
    return {
        name: np.float32(share * np.linalg.norm(block) / max(np.count_nonzero(block), 1) ** 0.5)
        for name, block in params.items()
    }
