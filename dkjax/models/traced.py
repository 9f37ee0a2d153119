"""Any function of parameters and a batch as a model: its layers, and the blocks that really can shrink."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dkjax.models.groups import find_blocks
from dkjax.models.protocol import Block, Model, Params, Runner, narrow
from dkjax.models.tracing import Program, TracedRunner, has_product, layer_name, trace

Call = Callable[[Callable[..., Any], Any], Any]
"""Calls a model on a batch."""


def call_with_batch(model: Callable[..., Any], batch: Any) -> Any:
    """A tuple gives positional arguments, and a dict keyword arguments."""
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def from_function(
    apply: Callable[..., Any],
    params: Params,
    batch: Any,
    build: Callable[[Params], Any],
    trained: frozenset[str],
) -> Model:
    def examples(count: int) -> Any:
        return jax.tree.map(lambda array: array[np.arange(count) % len(array)], batch)

    program = trace(apply, params, examples(2), inline_all=True)
    if any(step.name == "random_bits" for step in program.steps):
        raise ValueError(
            "the model draws random numbers; switch that off, as in call=lambda f, x: f(x, train=False)"
        )
    blocks, reasons = find_blocks(program)
    run = TracedRunner(apply, tuple((block.name, block.bias) for block in blocks if block.bias))
    # Two batch sizes tell whether a layer's first axis is the batch's, which masks rely on.
    two, three = (jax.eval_shape(run, params, examples(count), {}).inputs for count in (2, 3))
    layers = tuple(
        name
        for name in program.layers
        if (two[name].shape, three[name].shape[0]) == ((2, *three[name].shape[1:]), 3)
    )
    missed = {
        name: "not captured: its rows do not start with the batch axis"
        for name in program.layers
        if name not in layers
    }
    blocks = [block for block in blocks if block.name in layers]
    reasons |= missed | _uncaptured(program)
    verify = partial(_failing_blocks, run, params, examples(2))
    return Model(params, run, build, layers, tuple(blocks), reasons, trained, len(program.outputs), verify)


def _uncaptured(program: Program) -> dict[str, str]:
    used = {layer.inputs[1].param for layer in program.layers.values()}
    kernels = [value.param for value in program.inputs if value.param and value.param.endswith(".kernel")]
    kernels += [
        value.param
        for step in program.steps
        if has_product(step.equation)
        for value in step.inputs
        if value.param and len(value.shape) > 1
    ]
    reason = "not captured: it is unused, runs inside a scan, loop or branch, or is not of the form x @ kernel"
    return {layer_name(kernel): reason for kernel in kernels if kernel not in used}


def _failing_blocks(run: Runner, params: Params, batch: Any, blocks: tuple[Block, ...]) -> dict[str, str]:
    """The walk cannot see a width that was used as a number, as in `h / sqrt(h.shape[-1])`. Trying it can."""
    if _removal_is_silencing(run, params, batch, blocks):
        return {}
    failing = [
        block for block in blocks if len(blocks) == 1 or not _removal_is_silencing(run, params, batch, (block,))
    ]
    return {block.name: "the model's code depends on its width" for block in failing or blocks}


def _removal_is_silencing(run: Runner, params: Params, batch: Any, blocks: tuple[Block, ...]) -> bool:
    """Whether dropping every other unit gives what zeroing their outgoing weights gives."""
    kept, silenced = {block.name: np.arange(0, block.width, 2) for block in blocks}, dict(params)
    for block in blocks:
        weight = np.asarray(params[block.weight])
        silenced[block.weight] = weight * np.resize(np.arange(block.width) % 2 == 0, weight.shape[-2])[:, None]
    try:
        removed = _output(run, narrow(params, blocks, kept), batch)
    except Exception:  # whatever the model raises at another width means that it has that width built in
        return False
    expected = _output(run, silenced, batch)
    precision = min(float(jnp.finfo(params[block.weight].dtype).eps) ** -0.5 for block in blocks)
    return removed.shape == expected.shape and bool(
        np.linalg.norm(removed - expected) <= np.linalg.norm(expected) / precision
    )


def _output(run: Runner, params: Params, batch: Any) -> np.ndarray:
    return np.nan_to_num(np.asarray(_jitted_output(run, params, batch), float), posinf=0, neginf=0)


@partial(jax.jit, static_argnums=0)
def _jitted_output(run: Runner, params: Params, batch: Any) -> jax.Array:
    return run(params, batch, {}).output
