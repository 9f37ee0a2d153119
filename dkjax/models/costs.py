"""A model's parameters and multiply-adds, as functions of its widths."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dkjax.models.groups import Stacks
from dkjax.models.links import Axis, Indices
from dkjax.models.program import PRODUCTS, Parameter, Program, Step

Widths = Int[np.ndarray, " stacks"]


class Term(NamedTuple):
    """A part of a cost, which is proportional to the length of each of its axes."""

    size: float
    axes: Sequence[Axis]


class Cost(NamedTuple):
    """A sum of terms. Each is a product of factors, one for each axis, that fall linearly with the widths."""

    sizes: Float[np.ndarray, " terms"]
    term_of: Indices
    """For each factor."""
    factor_of: Indices
    stack_of: Indices
    shares: Float[np.ndarray, " entries"]
    """Each entry says what share of a factor one unit of a stack is."""
    full: Widths

    @staticmethod
    def of(terms: Iterable[Term], stacks: Stacks) -> "Cost":
        owners = defaultdict(list)
        for number, stack in enumerate(stacks.values()):
            for group in stack:
                for axis, units in group.axes.items():
                    owners[axis].append((number, np.mean(units >= 0) / group.width))
        sizes, term_of, entries = [], [], []
        for size, axes in terms:
            for axis in filter(owners.__contains__, axes):
                entries += [(len(term_of), *owner) for owner in owners[axis]]
                term_of.append(len(sizes))
            sizes.append(size)
        factor_of, stack_of, shares = np.reshape(entries, (-1, 3)).T
        indices = np.array(term_of, int), factor_of.astype(int), stack_of.astype(int)
        return Cost(np.array(sizes, float), *indices, shares, full_widths(stacks))

    @staticmethod
    def units(stacks: Stacks) -> "Cost":
        """The number of units that can shrink."""
        full, each = full_widths(stacks), np.arange(len(stacks))
        return Cost(1.0 * full * [len(stack) for stack in stacks.values()], each, each, each, 1 / full, full)

    @property
    def total(self) -> int:
        """At the full widths."""
        return round(self.sizes.sum())

    def __call__(self, widths: Widths) -> int:
        return round(self._terms(self._factors(widths)).sum())

    def marginal(self, widths: Widths) -> Float[np.ndarray, " stacks"]:
        """What one more unit in each stack costs."""
        factors = self._factors(widths)
        others = self._terms(factors)[self.term_of] / factors
        return np.bincount(self.stack_of, others[self.factor_of] * self.shares, len(widths))

    def _factors(self, widths: Widths) -> np.ndarray:
        return 1 - np.bincount(self.factor_of, self.shares * (self.full - widths)[self.stack_of], len(self.term_of))

    def _terms(self, factors: np.ndarray) -> np.ndarray:
        return self.sizes * np.exp(np.bincount(self.term_of, np.log(factors), len(self.sizes)))


def full_widths(stacks: Stacks) -> Widths:
    return np.array([stack[0].width for stack in stacks.values()], int)


def parameter_terms(program: Program, counted: frozenset[str]) -> list[Term]:
    """A stacked parameter is counted slice by slice."""
    leaves = {value.parameter: value for value in program.inputs if value.parameter}
    sliced = {Parameter(one.name, one.index[:-1], one.axes[:-1]) for one in leaves if one.index}
    return [
        Term(value.size, [Axis(value, number) for number in range(len(value.shape))])
        for parameter, value in leaves.items()
        if parameter.name in counted and parameter not in sliced
    ]


def flop_terms(program: Program, examples: int) -> dict[Step, Term]:
    """The multiply-adds of each product and convolution, for one example."""
    return {
        step: Term(repeats * term.size / examples, term.axes)
        for step, repeats in program.pruned().all_steps()
        if step.name in PRODUCTS and (term := _product_term(step))
    }


def _product_term(step: Step) -> Term:
    (x, kernel), (y,), numbers = step.inputs, step.outputs, step.settings["dimension_numbers"]
    if step.name == "dot_general":
        summed, zeros = [Axis(x, number) for number in numbers[0][0]], 1
    else:  # a transposed convolution need not multiply the zeros between its inputs
        summed, zeros = [Axis(kernel, n) for n in numbers.rhs_spec[1:]], math.prod(step.settings["lhs_dilation"])
    axes = summed + [Axis(y, number) for number in range(len(y.shape))]
    return Term(math.prod(axis.size for axis in axes) / zeros, axes)
