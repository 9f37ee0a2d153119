"""Fully connected networks and their one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from dkjax.runtime.annotations import AnyArray, RandomKey

Sizes = Sequence[int | np.integer]
"""The number of inputs, each hidden layer's width, and the number of outputs."""

# Assumption 2: 1-Lipschitz and positively homogeneous.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "identity": lambda z: z,
}


class Layer(NamedTuple):
    """The affine map `a @ weight + bias`. The weight is (in, out), as in Flax."""

    weight: Float[AnyArray, "*stack inputs outputs"]
    bias: Float[AnyArray, "*stack outputs"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """Affine layers with an activation between them: a pytree whose activation is static."""

    layers: tuple[Layer, ...]
    activation: str = field(default="relu", metadata={"static": True})

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {self.activation!r}")

    @property
    def sizes(self) -> tuple[int, ...]:
        """Inputs, each hidden width, outputs."""
        return (self.layers[0].weight.shape[-2], *(layer.weight.shape[-1] for layer in self.layers))

    @property
    def hidden(self) -> tuple[int, ...]:
        """The width of each hidden layer."""
        return self.sizes[1:-1]

    @property
    def parameters(self) -> int:
        """The number of weights and biases."""
        return count_parameters(self.sizes)

    def with_layers(self, layers: Sequence[Layer]) -> "Network":
        """A network with these layers and the same activation."""
        return replace(self, layers=tuple(layers))


def count_parameters(sizes: Sizes) -> int:
    """The number of weights and biases in a network of these sizes."""
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(map(int, sizes)))


def layer_shapes(sizes: Sequence[Any]) -> list[tuple[int, int]]:
    """The (in, out) shape of each weight, given inputs, hidden widths and outputs. Anything else is refused."""
    if len(sizes) < 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ValueError(f"layer sizes must be positive integers (inputs, ..., outputs), not {tuple(sizes)}")
    return list(pairwise(map(int, sizes)))


def init_network(key: RandomKey, sizes: Sizes, *, activation: str = "relu") -> Network:
    """A random network: weights N(0, 2 / fan_in), and biases N(0, 0.01) so that the kinks spread out.

    >>> init_network(jax.random.key(0), (8, 256, 256, 1)).hidden
    (256, 256)
    """
    shapes = layer_shapes(sizes)
    # One draw for the whole network, because every separate draw is slow to compile.
    normal = jax.random.normal(key, (count_parameters(sizes),))
    blocks = jnp.split(normal, np.cumsum([(fan_in + 1) * fan_out for fan_in, fan_out in shapes])[:-1])
    layers = [
        Layer(block[fan_out:].reshape(fan_in, fan_out) * (2 / fan_in) ** 0.5, 0.1 * block[:fan_out])
        for block, (fan_in, fan_out) in zip(blocks, shapes, strict=True)
    ]
    return Network(tuple(layers), activation)


class Pass(NamedTuple):
    """What every layer read and wrote: `outputs[l] = inputs[l] @ weight + bias`, before the activation."""

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]


def run(network: Network, x: Real[ArrayLike, "..."]) -> Pass:
    """The forward pass."""
    a = jnp.asarray(x)
    if a.ndim == 0 or a.shape[-1] != network.sizes[0]:
        raise ValueError(f"the network takes rows of {network.sizes[0]} inputs, but x has shape {a.shape}")
    inputs, outputs = [], []
    for weight, bias in network.layers:
        # With the weight first, a `vmap` over single rows keeps those along the last axis.
        left, right = (weight.T, a) if a.ndim == 1 else (a, weight)
        z = jnp.matmul(left, right, precision="highest")
        z = z + jnp.broadcast_to(bias, z.shape)
        inputs.append(a)
        outputs.append(z)
        a = ACTIVATIONS[network.activation](z)
    return Pass(tuple(inputs), tuple(outputs))


@jax.jit
def forward(network: Network, x: Real[ArrayLike, "..."]) -> Float[Array, "*rows outputs"]:
    """The network's output for each row of `x`."""
    return run(network, x).outputs[-1]


@jax.jit
def activations(network: Network, x: Real[ArrayLike, "..."]) -> tuple[Float[Array, "*rows _"], ...]:
    """One (rows, width) array for each hidden layer, after the nonlinearity."""
    return run(network, x).inputs[1:]
