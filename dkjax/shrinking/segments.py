"""A model's program in stretches. Blocks that compute the same function share one compilation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dkjax.models.program import Params, Program, Step, Value, evaluate
from dkjax.models.structure import arguments
from dkjax.runtime.annotations import AnyArray


@dataclass(frozen=True)
class Segment:
    """A stretch of a program, whose inputs are some activations and then the weights that it needs."""

    program: Program = field(compare=False)
    activations: int
    signature: Hashable

    def weights(self, params: Params) -> list[Array]:
        return arguments(self.program.inputs[self.activations :], params, [])


class Segmenter:
    """Cuts one program at frontiers. A frontier is the activations that cross from one step to the next."""

    def __init__(self, program: Program) -> None:
        self.program = program.pruned()
        self.data = [value for value in program.inputs if value.from_data]
        steps = self.program.steps
        self._place = {step: place for place, step in enumerate(steps)}
        made = {value: place + 1 for place, step in enumerate(steps) for value in step.outputs}
        last_use = {value: place for place, step in enumerate(steps) for value in step.inputs}
        last_use |= dict.fromkeys(program.outputs, len(steps))
        self._spans = {value: (made.get(value, 0), last) for value, last in last_use.items() if value.from_data}
        self._crossing = np.zeros(len(steps) + 1, int)  # how many values cross into each step
        for value, (first, last) in self._spans.items():
            self._crossing[first : last + 1] += value.size

    def frontier(self, after: Step | None, before: Step) -> list[Value]:
        """The smallest one between two steps; of several, the last."""
        first, last = 0 if after is None else self._place[after] + 1, self._place[before]
        place = last - int(np.argmin(self._crossing[first : last + 1][::-1]))
        return [value for value, (made, used) in self._spans.items() if made <= place <= used]

    def segment(self, frontier: Sequence[Value], outputs: Sequence[Value]) -> Segment:
        program = self.program.computing(outputs, frontier)
        return Segment(program, len(frontier), program.signature())


def as_inputs(segment: Segment, activations: Sequence[AnyArray], weights: Sequence[Array]) -> list[Array]:
    pairs = zip([*activations, *weights], segment.program.inputs, strict=True)
    return [jnp.asarray(array, value.dtype) for array, value in pairs]


@partial(jax.jit, static_argnums=0)
def run_segment(segment: Segment, activations: Sequence[Array], weights: Sequence[Array]) -> list[Array]:
    return list(map(jnp.asarray, evaluate(segment.program, as_inputs(segment, activations, weights))))
