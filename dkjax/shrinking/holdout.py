"""Which rows fit a narrower model, which choose between such models, and which report its error."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from dkjax.runtime.batching import join_rows
from dkjax.runtime.splitting import Families, find_families
from dkjax.shrinking.rows import Rows, broadcast_mask

MIN_FAMILIES = 16  # to fit on, and under an error bar: with fewer, the bar does not hold its level
MAX_HELD_OUT = 8192


class HeldOut(NamedTuple):
    """Rows to measure an error on. The copies and relatives in one family are one piece of evidence."""

    rows: Rows
    family: Int[np.ndarray, " examples"]


class Parts(NamedTuple):
    fit: Rows
    choose: HeldOut
    report: HeldOut


def split_rows(
    random: np.random.Generator, data: Rows, validation: Rows | None, groups: np.ndarray | None, searching: bool
) -> Parts:
    """The error is reported on `validation` if there is any. A search for a tolerance needs more rows to choose."""
    if groups is not None and np.shape(groups) != (data.examples,):
        raise ValueError(f"groups needs one label for each of the {data.examples} rows, not {np.shape(groups)}")
    usable = _counted(data) if validation is None else _counted(data) & ~_also_in(validation, data)
    data, groups = data.take(usable), None if groups is None else groups[usable]
    families = _families(data, groups)
    count = len(families.sizes)
    needed = MIN_FAMILIES * sum([True, searching, validation is None])  # to fit, to choose and to report
    if count < needed:
        unit = "distinct rows (or sequences)" if groups is None else "groups"
        outside = "" if validation is None else " that are not also in validation"
        raise ValueError(f"shrink needs at least {needed} {unit}{outside} for an honest error, not {count}")
    eighth = min(count // 8, MAX_HELD_OUT)
    for_error_bar = max(eighth, min(count // 4, 256), MIN_FAMILIES)  # small data gives up a quarter
    sizes = [for_error_bar if searching else eighth, for_error_bar if validation is None else 0]
    choose, report, fit = families.split(random, sizes)

    def held_out(part: np.ndarray) -> HeldOut:
        return HeldOut(data.take(part), families.of_row[part])

    reporting = held_out(report) if validation is None else _reporting(validation)
    return Parts(_without_needless_copies(random, data.take(fit)), held_out(choose), reporting)


def _reporting(validation: Rows) -> HeldOut:
    rows = validation.take(_counted(validation))
    families = _families(rows)
    if len(families.sizes) < MIN_FAMILIES:
        raise ValueError(
            f"validation needs at least {MIN_FAMILIES} distinct rows (or sequences), not {len(families.sizes)}"
        )
    return HeldOut(rows, families.of_row)


def _counted(rows: Rows) -> np.ndarray:
    return np.asarray(broadcast_mask(rows.mask, (rows.examples,)))


def _families(rows: Rows, groups: np.ndarray | None = None) -> Families:
    """Sequences that differ only in their padding are copies."""
    if rows.examples == 0:
        return Families(np.zeros(0, int), np.zeros(0, int))

    def unpadded(array: np.ndarray) -> np.ndarray:
        padded = rows.mask.ndim > 1 and array.shape[: rows.mask.ndim] == rows.mask.shape
        return np.where(broadcast_mask(rows.mask, array.shape), array, 0) if padded else array

    return find_families(*map(unpadded, jax.tree.leaves(rows)), groups=groups)


def _also_in(validation: Rows, data: Rows) -> np.ndarray:
    """Which rows of `data` have a copy in `validation`, and so must not fit or choose."""
    shapes = [jax.tree.map(lambda array: array.shape[1:], rows) for rows in (validation, data)]
    if shapes[0] != shapes[1]:
        return np.zeros(data.examples, bool)
    family = _families(join_rows([data, validation])).of_row
    return np.isin(family[: data.examples], family[data.examples :])


def _without_needless_copies(random: np.random.Generator, rows: Rows) -> Rows:
    """The distinct rows in random order, each repeated as much more often than usual as it was before."""
    copies = _families(rows)
    repeats = np.maximum(np.round(copies.sizes / np.median(copies.sizes)), 1).astype(int)
    return rows.take(random.permutation(np.repeat(copies.first_rows, repeats)))
