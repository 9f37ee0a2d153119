"""Analysing a model's layers, and making them narrower with a measured error.

`shrink` goes through these files in order:

    rows, holdout     the user's inputs, and which of them fit, choose and report
    fitting           tries widths, which come from `allocation` for a budget and from `search` for a tolerance
    cutting           for given widths: `sensitivities` weigh each layer's errors, `sweep` gathers its moments,
                      `selection` chooses its units, and `least_squares` refits it
    distillation      tunes the result, on rows that `augmentation` may have filled out
    measuring         the error, with its `error_bars`, and the speed

A group is a set of units, heads or channels that layers read (`models.groups.UnitGroup`). A stack is the groups
that have to share a width: usually one, and under `scan` one for each step. Users set the widths of stacks.
"""
