"""A network at other widths, with the same weights where both have them."""

from collections.abc import Sequence

import numpy as np

from dkjax.network.layers import Layer, Network, layer_shapes
from dkjax.runtime.annotations import AnyArray


def resized(network: Network, hidden: Sequence[int]) -> Network:
    """Append units without weights, which training never wakes, or cut off each layer's last units."""

    def fitted(block: AnyArray, shape: tuple[int, ...]) -> np.ndarray:
        block = np.asarray(block)[tuple(map(slice, shape))]
        return np.pad(block, [(0, new - old) for new, old in zip(shape, block.shape, strict=True)])

    shapes = layer_shapes((network.sizes[0], *hidden, network.sizes[-1]))
    return network.with_layers(
        [
            Layer(fitted(weight, shape), fitted(bias, shape[1:]))
            for (weight, bias), shape in zip(network.layers, shapes, strict=True)
        ]
    )
