"""Rows that live on devices: sharded over several, or too many to take in one step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh
from jaxtyping import Array

T = TypeVar("T")
Split = NamedSharding | None
"""How rows are shared out between devices, if they are."""


def default_devices() -> list[jax.Device]:
    """This host's devices, or those that the caller chose with `jax.default_device`."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def has_accelerator() -> bool:
    return default_devices()[0].platform != "cpu"


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(array: Any) -> bool:
    """Whether NumPy can read `array` without a transfer."""
    return not isinstance(array, jax.Array) or [device.platform for device in array.devices()] == ["cpu"]


def split_of(rows: Any, *others: Any) -> Split:
    """Rows that are not sharded still join the explicit mesh that they or the `others` are on, if any."""

    def on_meshes(tree: Any) -> list[NamedSharding]:
        arrays = (jax.typeof(leaf) if is_traced(leaf) else leaf for leaf in jax.tree.leaves(tree))
        shardings = (getattr(array, "sharding", None) for array in arrays)
        return [sharding for sharding in shardings if isinstance(sharding, NamedSharding)]

    for sharding in on_meshes(rows):
        if rows.ndim > 1 and len(sharding.spec) and sharding.spec[0]:
            return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    meshes = [sharding.mesh for sharding in on_meshes((rows, others)) if sharding.mesh.explicit_axes]
    return NamedSharding(meshes[0], PartitionSpec(None)) if meshes else None


def row_parallel(static: Sequence[str] = (), donate: Sequence[int] = ()) -> Callable[..., Callable[..., Any]]:
    """`jit` for a `function(split, *arrays, **static)` whose results every device gets whole.

    The compiler lays out what lies between, also on a mesh with explicit axes, which `jax.make_mesh` makes.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def laid_out(split: Split, *arrays: Any, **settings: Any) -> Any:
            if split is None:
                return function(split, *arrays, **settings)

            def whole(*arrays: Any) -> Any:
                # A donated array has to be laid out like the result that takes its place.
                arrays = tuple(_everywhere(a) if place in donate else a for place, a in enumerate(arrays, 1))
                return _everywhere(function(split, *arrays, **settings))

            with use_abstract_mesh(split.mesh.abstract_mesh):
                return auto_axes(whole, out_sharding=PartitionSpec())(*arrays)

        # An unused array may be the only one that names the mesh's devices.
        return jax.jit(laid_out, static_argnums=0, static_argnames=static, donate_argnums=donate, keep_unused=True)

    return decorate


def _everywhere(tree: T) -> T:
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def on_shards(split: Split, local: Callable[..., T], shared: Any, rows: Any) -> T:
    """Inside `row_parallel`: each device runs `local(total, shared, its rows)`, where `total` sums over devices."""
    if split is None or not split.spec[0]:
        return local(lambda values: values, shared, rows)
    local = partial(local, partial(jax.lax.psum, axis_name=split.spec[0]))
    specs = (PartitionSpec(), split.spec)
    return jax.shard_map(local, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)(shared, rows)


def fold_rows(add: Callable[[T, Any, Array], T], total: T, rows: Any, weights: Array, size: int) -> T:
    """`total = add(total, chunk, its weights)` for chunks of at most `size` rows, without copying them all."""
    if len(weights) <= size:
        return add(total, rows, weights)
    chunks = -(-len(weights) // size)
    size = -(-len(weights) // chunks)

    def step(index: Array, total: T) -> T:
        start = jnp.minimum(index * size, len(weights) - size)  # the last chunk overlaps the one before
        chunk, own = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), (rows, weights))
        return add(total, chunk, jnp.where(start + jnp.arange(size) >= index * size, own, 0))

    # Inside a caller's `shard_map`, the total has to vary between devices from the start, as the rows do.
    varying = sum(array.ravel()[0] == 0 for array in jax.tree.leaves((rows, weights))) > 0
    return jax.lax.fori_loop(0, chunks, step, jax.tree.map(lambda leaf: jnp.where(varying, leaf, leaf), total))


def paced(results: Iterable[T]) -> Iterator[T]:
    """Keep the device one result ahead: it never idles, and neither memory nor a Ctrl-C waits on a long queue."""
    previous = None
    for result in results:
        jax.block_until_ready(previous)
        yield (previous := result)
