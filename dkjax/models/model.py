"""A user's model, as `analyze` and `shrink` see it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from dkjax.models.adapters import adapt
from dkjax.models.adapters.common import Adapted, Call
from dkjax.models.adapters.network import INPUT, from_network
from dkjax.models.costs import Cost, full_widths, parameter_terms
from dkjax.models.groups import Stacks, UnitGroup
from dkjax.models.layers import Layer, without_steps
from dkjax.models.program import Params
from dkjax.models.removal import all_groups
from dkjax.models.structure import Structure, read_structure
from dkjax.network.layers import Network
from dkjax.network.rescaling import balanced
from dkjax.runtime.checks import require_finite

LayerFilter = str | Sequence[str] | Callable[[str], bool] | None
Item = TypeVar("Item")
BATCH_VALUES = 2**26  # activations held at once


@dataclass(frozen=True)
class Model:
    original: object
    call: Call | None
    adapted: Adapted
    structure: Structure
    layers: dict[str, Layer]
    """The layers whose inputs are analysed, in the order in which they run."""
    stacks: Stacks
    left_whole: dict[str, str]
    """Why each other layer's input cannot shrink."""

    @property
    def params(self) -> Params:
        return self.adapted.params

    @cached_property
    def host_params(self) -> Params:
        """Without any sharding, which fitting does not use."""
        return jax.device_get(self.params)

    @property
    def groups(self) -> list[UnitGroup]:
        return all_groups(self.stacks)

    @property
    def widths(self) -> dict[str, int]:
        return dict(zip(self.stacks, full_widths(self.stacks).tolist(), strict=True))

    @cached_property
    def readers(self) -> dict[str, Layer]:
        """The layers that read units which can shrink, in the order in which they run."""
        names = {name for group in self.groups for name in group.layers}
        return {name: layer for name, layer in self.structure.layers.items() if name in names}

    @cached_property
    def parameters(self) -> Cost:
        return Cost.of(parameter_terms(self.structure.program, self.adapted.trained), self.stacks)

    @cached_property
    def flops(self) -> Cost:
        return Cost.of(self.structure.flops.values(), self.stacks)

    @property
    def left_whole_shares(self) -> dict[str, tuple[float, float]]:
        """For each layer that is left whole, its weight's share of all the parameters and multiply-adds."""
        flops, layers = self.structure.flops, self.structure.layers
        parameters, total_flops = self.parameters.total, max(self.flops.total, 1)
        shares = {}
        for name in self.left_whole.keys() & layers.keys():
            layer = layers[name]
            own = 0 if "#" in name else layer.weight.size  # a later call of a layer has no weight of its own
            multiply_adds = flops[layer.step].size if layer.step in flops else 0
            shares[name] = float(own / parameters), float(multiply_adds / total_flops)
        return shares

    def batch_size(self, most: int) -> int:
        """A power of two, times the model's devices, of examples whose activations fit in memory together."""
        devices = device_count(self.params)
        examples = np.clip(BATCH_VALUES / self.structure.activations, devices, most)
        return devices * 2 ** int(np.log2(examples / devices))

    def placed(self, params: Params) -> Params:
        """On the devices, and sharded as the original's are."""
        return jax.device_put(params, {name: _sharding(self.params[name]) for name in params})

    def shards(self, stack: str) -> int:
        """What a stack's width must be a multiple of, for its parameters to stay sharded."""
        counts = [1]
        for group in self.stacks[stack]:
            for parameter, axis, _ in (*group.writers, *group.readers):
                array, axis = self.params[parameter.name], parameter.array_axis(axis)
                if sharding := _sharding(array):
                    pieces = array.shape[axis] // sharding.shard_shape(array.shape)[axis]
                    counts.append(math.gcd(pieces, group.width))
        return math.lcm(*counts)

    def balanced(self, params: Params) -> Params:
        """The same function with its units rescaled for training, where the model is known to allow that."""
        if not isinstance(self.original, Network):
            return params
        return from_network(balanced(self.adapted.build(params, {}))).params

    def leaving_whole(self, reasons: dict[str, str]) -> "Model":
        stacks = {name: stack for name, stack in self.stacks.items() if name not in reasons}
        return replace(self, stacks=stacks, left_whole=self.left_whole | reasons)


def read_model(
    original: object, batch: PyTree, variables: object = None, call: Call | None = None, wanted: LayerFilter = None
) -> Model:
    adapted = adapt(original, variables, call)
    structure = read_structure(adapted.apply, adapted.params, batch, device_count(adapted.params))
    stacks, left_whole = structure.groups
    layers = {name: layer for name, layer in structure.layers.items() if layer.layout.example_axis is not None}
    if isinstance(original, Network):
        del layers[INPUT]
        left_whole = {name: reason for name, reason in left_whole.items() if name != INPUT}
    if not layers:
        reasons = "".join(f"; {name}: {reason}" for name, reason in left_whole.items())
        raise ValueError(f"the model has no dense or convolutional layer that dkjax recognises{reasons}")
    for name in sorted(adapted.trained):
        if jnp.issubdtype(adapted.params[name].dtype, jnp.floating):
            require_finite(f"the model's {name}", adapted.params[name])
    matches = _matcher(wanted)
    if not any(map(matches, layers)):
        raise ValueError(f"layers= matches none of {list(dict.fromkeys(map(without_steps, layers)))}")

    def chosen(named: dict[str, Item]) -> dict[str, Item]:
        return {name: item for name, item in named.items() if matches(name)}

    return Model(original, call, adapted, structure, chosen(layers), chosen(stacks), chosen(left_whole))


def device_count(params: Params) -> int:
    return max((sharding.num_devices for sharding in map(_sharding, params.values()) if sharding), default=1)


def _sharding(array: object) -> NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _matcher(wanted: LayerFilter) -> Callable[[str], bool]:
    """All the steps of a scan go by one name."""
    patterns = ["*"] if wanted is None else [wanted] if isinstance(wanted, str) else wanted

    def matches(name: str) -> bool:
        name = without_steps(name).partition(":")[0]
        return patterns(name) if callable(patterns) else any(fnmatchcase(name, pattern) for pattern in patterns)

    return matches
