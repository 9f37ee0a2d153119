"""A `Network` as a model. Its hidden layers are named hidden1, hidden2, ..."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from dkjax.models.protocol import Block, Model, Params, Trace
from dkjax.network.layers import Layer, Network, layer_shapes, run
from dkjax.network.rescaling import balanced


@dataclass(frozen=True)
class _Runner:
    names: tuple[str, ...]
    activation: str

    def network(self, params: Params) -> Network:
        layers = (Layer(params[f"weight{i}"], params[f"bias{i}"]) for i in range(len(self.names) + 1))
        return Network(tuple(layers), self.activation)

    def __call__(self, params: Params, batch: Any, nudges: Mapping[str, Array]) -> Trace:
        if not hasattr(batch, "shape"):
            raise ValueError("a Network takes one array of inputs, not a tuple or a dict")
        inputs, outputs = run(self.network(params), batch, [nudges.get(name) for name in ("", *self.names)])
        read = dict(zip(self.names, inputs[1:], strict=True))
        return Trace(outputs[-1], read, read, dict(zip(self.names, outputs[1:], strict=True)), {})


def from_network(network: Network) -> Model:
    if network.layers[0].weight.ndim != 2:
        raise ValueError("this is a stack of networks; pick one with jax.tree.map")
    runner = _Runner(tuple(f"hidden{i + 1}" for i in range(len(network.hidden))), network.activation)
    blocks = tuple(
        Block(name, width, f"weight{i + 1}", f"bias{i + 1}", (f"weight{i}", f"bias{i}"))
        for i, (name, width) in enumerate(zip(runner.names, network.hidden, strict=True))
    )
    return Model(
        _flattened(network),
        runner,
        build=lambda params: runner.network(jax.device_put(params)),
        layers=runner.names,
        blocks=blocks,
        balance=lambda params: _flattened(balanced(runner.network(params))),
    )


def _flattened(network: Network) -> Params:
    layers = enumerate(network.layers)
    return {f"{kind}{i}": array for i, layer in layers for kind, array in layer._asdict().items()}


def resized(network: Network, hidden: Sequence[int]) -> Network:
    """Append units without weights, which training never wakes, or cut off each layer's last units."""

    def fitted(block: Any, shape: tuple[int, ...]) -> np.ndarray:
        block = np.asarray(block)[tuple(map(slice, shape))]
        return np.pad(block, [(0, new - old) for new, old in zip(shape, block.shape, strict=True)])

    shapes = layer_shapes((network.sizes[0], *hidden, network.sizes[-1]))
    return network.with_layers(
        [
            Layer(fitted(weight, shape), fitted(bias, shape[1:]))
            for (weight, bias), shape in zip(network.layers, shapes, strict=True)
        ]
    )
