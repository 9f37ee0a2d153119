"""Following a layer's inputs through a program, to every axis that holds them."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from dkjax.models.layers import Layer, without_steps
from dkjax.models.links import REDUCTIONS, Axis, End, Indices, Link, links_by_axis
from dkjax.models.program import PRODUCTS, Program, Step

READS_INPUT = "it reads the model's input"
POSITIONS = "its inputs are positions that a convolution slides over"
MAX_READINGS = 32


class Graph:
    """What is needed to follow units through one program."""

    def __init__(self, program: Program, layers: dict[str, Layer]) -> None:
        live = program.pruned()
        self.links, self.uses, self.outputs = links_by_axis(live), live.uses(), set(program.outputs)
        self.layers = {layer.step: layer for layer in layers.values()}


class Flow:
    """Where the positions of one axis go. Positions that cannot be removed one without the other become one unit.

    Attributes:
        labels: for each axis that was reached, which of the first axis's positions lies at each of its own, or -1.
        unit_of: for each of the first axis's positions, the least position of its unit.
        reading: the axes of weights along which layers sum over the units.
    """

    def __init__(self, graph: Graph, start: Axis, positions: np.ndarray, factors: tuple[int, ...]) -> None:
        self.graph, self.unit_of = graph, np.arange(start.size)
        self.labels = {start: np.where(positions, self.unit_of, -1)}
        self.reading: set[Axis] = set()
        self.reason: str | None = None
        self.options: list[int] = []
        self._factors, self._chosen, self._blocked = factors, {}, ~positions
        self._waiting = deque([start])
        while self._waiting and self.free.any():
            self._visit(self._waiting.popleft())

    @property
    def free(self) -> np.ndarray:
        """Which positions can be removed, along with the rest of their unit."""
        return np.bincount(self.unit_of, self._blocked, len(self.unit_of))[self.unit_of] == 0

    def _visit(self, axis: Axis) -> None:
        value, labels = axis.value, self.labels[axis]
        if value.from_data and value.step is None:
            self._block(labels, READS_INPUT)
        if value in self.graph.outputs:
            self._block(labels, "its units are a part of the model's output")
        steps = {step: list(links) for step, links in groupby(self.graph.links[axis], lambda pair: pair[0].step)}
        for step in (*self.graph.uses[value], *([value.step] if value.step else [])):
            if step not in steps:
                self._block(labels, _mixing(step))
        for step, links in steps.items():
            for link, end in [self._factor(axis, links)] if step.name == "reshape" else links:
                self._cross(link, end)

    def _cross(self, link: Link, source: End) -> None:
        labels, layer = self.labels[source.axis], self.graph.layers.get(link.step)
        if link.contracts and (layer is None or layer.obstacle):
            self._block(labels, _unreadable(layer, source.axis))
            return
        items = source.items(link.size)
        label_of = np.full(link.size + 1, -1)  # the last entry answers for positions that hold no item
        label_of[items[labels >= 0]] = labels[labels >= 0]
        label_of[-1] = -1
        for end in link.ends:
            arriving = label_of[end.items(link.size)]
            present = self.labels.get(end.axis, np.full(end.axis.size, -1))
            both = (arriving >= 0) & (present >= 0)
            self._join(arriving[both], present[both])
            if np.any((arriving >= 0) & (present < 0)):
                self.labels[end.axis] = np.where(present < 0, arriving, present)
                self._waiting.append(end.axis)
            if (link.contracts or source.axis in self.reading) and not end.axis.value.from_data:
                self.reading.add(end.axis)

    def _factor(self, axis: Axis, links: list[tuple[Link, End]]) -> tuple[Link, End]:
        """Where a reshape splits the axis, the factor that carries the units. It may be a matter of choice."""
        key = axis, links[0][0].step
        if key not in self._chosen:
            units = np.where(self.labels[axis] >= 0, self.unit_of[self.labels[axis]], -1)
            fitting = [(link, end) for link, end in links if _is_function(end.items(link.size), units)]
            if len(links) > 1 and not fitting:
                choice = self._factors[len(self.options) :][:1] or (0,)
                self.options.append(len(links))
                fitting = [links[choice[0]]]
            self._chosen[key] = (fitting or links)[0]
        return self._chosen[key]

    def _join(self, labels: Indices, others: Indices) -> None:
        while np.any(apart := self.unit_of[labels] != self.unit_of[others]):
            pairs = np.sort([self.unit_of[labels[apart]], self.unit_of[others[apart]]], axis=0)
            np.minimum.at(self.unit_of, pairs[1], pairs[0])
            while np.any(self.unit_of != self.unit_of[self.unit_of]):
                self.unit_of = self.unit_of[self.unit_of]

    def _block(self, labels: Indices, reason: str) -> None:
        self._blocked[labels[labels >= 0]] = True
        self.reason = self.reason or reason


def flows(graph: Graph, start: Axis, positions: np.ndarray) -> Iterator[Flow]:
    """Each way to read the reshapes on the way: heads before the features of a head, rows before channels."""
    waiting: list[tuple[int, ...]] = [()]
    for _ in range(MAX_READINGS):
        if not waiting:
            return
        factors = waiting.pop()
        yield (flow := Flow(graph, start, positions, factors))
        for place in range(len(factors), len(flow.options)):
            taken = (*factors, *[0] * (place - len(factors)))
            waiting += [(*taken, choice) for choice in range(flow.options[place] - 1, 0, -1)]


def _is_function(items: Indices, units: Indices) -> bool:
    """Whether all the positions of an item belong to one unit."""
    unit_of = np.zeros(items.max() + 1, int)
    unit_of[items] = units
    return bool(np.all(unit_of[items] == units))


def _mixing(step: Step) -> str:
    if step.name in REDUCTIONS:
        return "its units are summed or normalised together, as by LayerNorm or softmax"
    if step.name in PRODUCTS:
        return POSITIONS
    return f"its units pass through `{step.name}`, which dkjax cannot run on fewer of them"


def _unreadable(layer: Layer | None, axis: Axis) -> str:
    if layer and layer.obstacle:
        return f"{without_steps(layer.name)} reads its units too, and {layer.obstacle}"
    if axis.value.from_data:
        return "its units are multiplied with other activations or with a constant, and summed"
    return "its units are read inside a loop or a branch, or by a product of parameters alone"
