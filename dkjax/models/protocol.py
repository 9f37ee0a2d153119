"""What dkjax needs of any model: to read its layers' inputs, and to write narrower layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

Params = dict[str, Any]
READS_INPUT = "it reads the model's input"


class Trace(NamedTuple):
    """One forward pass, by layer name."""

    output: Array
    inputs: dict[str, Array]
    features: dict[str, Array]
    """What multiplies the layer's weight once that is flattened to a matrix: a dense layer's input."""
    outputs: dict[str, Array]
    skips: dict[str, Array]
    """The residual stream that a layer's output is added to, where there is one."""


Runner = Callable[[Params, Any, Mapping[str, Array]], Trace]
"""Runs a batch at whatever widths the parameters have, adding the given nudges to the layers' outputs.

Runners of models with the same structure compare equal, so that they share compiled programs.
"""


class Block(NamedTuple):
    """The units that one layer reads, where nothing else reads them, so that any can be removed."""

    name: str
    width: int
    weight: str
    """The reading layer's weight, whose second-last axis runs over the units once or several times."""
    bias: str | None
    producers: tuple[str, ...]
    """The parameters whose last axis runs over the units once or several times."""


@dataclass(frozen=True)
class Model:
    """A model as flat parameters and pure functions."""

    params: Params
    run: Runner
    build: Callable[[Params], Any]
    """Makes the user's kind of model from parameters of any widths."""
    layers: tuple[str, ...]
    """The layers whose inputs are analysed, in forward order."""
    blocks: tuple[Block, ...]
    left_whole: dict[str, str] = field(default_factory=dict)
    """Why each other layer's input cannot shrink."""
    trained: frozenset[str] | None = None
    """The parameters proper, where others are statistics or random-number state."""
    outputs: int = 1
    """How many arrays the model returns; `run` gives the first."""
    failing: Callable[[tuple[Block, ...]], dict[str, str]] = lambda blocks: {}
    """Tries removing units from these blocks, and gives a reason for each where that goes wrong."""
    balance: Callable[[Params], Params] = dict
    """Rescales units for training without changing the function, where the model is known to allow it."""

    def count(self, params: Params) -> int:
        return sum(params[name].size for name in self.trained or params)


def is_key(array: Any) -> bool:
    return jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)


def by_example(array: Array, examples: int) -> Array:
    """Undo a model's merging of the batch axis with the next one."""
    merged = array.ndim > 1 and len(array) != examples and len(array) % examples == 0
    return array.reshape(examples, -1, *array.shape[1:]) if merged else array


def narrow(params: Params, blocks: tuple[Block, ...], kept: Mapping[str, np.ndarray]) -> Params:
    """The parameters with only the kept units of each block, as host arrays."""
    params = dict(params)
    for block in blocks:
        for name, axis in [(block.weight, -2), *((producer, -1) for producer in block.producers)]:
            starts = np.arange(0, params[name].shape[axis], block.width)
            params[name] = np.take(np.asarray(params[name]), (starts[:, None] + kept[block.name]).ravel(), axis)
    return params
