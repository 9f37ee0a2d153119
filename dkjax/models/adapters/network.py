"""A `Network`. A layer is named after the units that it reads: input, hidden1, hidden2, ..."""

from dataclasses import dataclass

from jaxtyping import Array, PyTree

from dkjax.models.adapters.common import Adapted, Call
from dkjax.models.program import Params
from dkjax.network.layers import Layer, Network, run

INPUT = "input"


def from_network(network: Network, call: Call | None = None) -> Adapted:
    if call is not None:
        raise ValueError("call= is for other models; a Network takes an array of inputs")
    if network.layers[0].weight.ndim != 2:
        raise ValueError("this is a stack of networks; pick one with jax.tree.map")
    apply = _Apply((INPUT, *(f"hidden{depth}" for depth in range(1, len(network.layers)))), network.activation)
    params = {
        f"{name}.{part}": array
        for name, layer in zip(apply.names, network.layers, strict=True)
        for part, array in layer._asdict().items()
    }
    return Adapted(apply, params, frozenset(params), lambda params, masks: apply.network(params))


@dataclass(frozen=True)
class _Apply:
    names: tuple[str, ...]
    activation: str

    def network(self, params: Params) -> Network:
        layers = (Layer(params[f"{name}.weight"], params[f"{name}.bias"]) for name in self.names)
        return Network(tuple(layers), self.activation)

    def __call__(self, params: Params, batch: PyTree) -> Array:
        if not hasattr(batch, "shape"):
            raise ValueError("a Network takes one array, not a tuple or a dict; pass the inputs without any labels")
        return run(self.network(params), batch).outputs[-1]
