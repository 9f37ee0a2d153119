"""Which devices to use, and programs whose rows are sharded over several of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, wraps
from typing import TypeAlias, TypeVar

import jax
import jax.core
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh
from jaxtyping import PyTree

T = TypeVar("T")
Device: TypeAlias = jax.Device  # pyright: ignore[reportInvalidTypeForm]
RowSharding = NamedSharding | None
"""How rows are divided among devices, or None on a single device."""


def default_devices() -> list[Device]:
    """This host's devices, or those that the caller chose with `jax.default_device`."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, Device) else jax.local_devices(backend=chosen)


def has_accelerator() -> bool:
    return default_devices()[0].platform != "cpu"


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(array: object) -> bool:
    """Whether NumPy can read `array` without a transfer."""
    return not isinstance(array, jax.Array) or [device.platform for device in array.devices()] == ["cpu"]


def row_sharding(rows: PyTree, *others: PyTree) -> RowSharding:
    """How `rows` are sharded. Unsharded rows still join any explicit mesh that they or the `others` are on."""

    def on_meshes(tree: PyTree) -> list[NamedSharding]:
        arrays = (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf for leaf in jax.tree.leaves(tree))
        shardings = (getattr(array, "sharding", None) for array in arrays)
        return [sharding for sharding in shardings if isinstance(sharding, NamedSharding)]

    for sharding in on_meshes(rows):
        if rows.ndim > 1 and len(sharding.spec) and sharding.spec[0]:
            return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    meshes = [sharding.mesh for sharding in on_meshes((rows, others)) if sharding.mesh.explicit_axes]
    return NamedSharding(meshes[0], PartitionSpec(None)) if meshes else None


def row_parallel(static: Sequence[str] = (), donate: Sequence[int] = ()) -> Callable[[Callable], Callable]:
    """`jit` for a `function(sharding, *arrays, **static)` whose results every device gets whole.

    The compiler lays out what lies between, also on a mesh with explicit axes, which `jax.make_mesh` makes.
    """

    def decorate(function: Callable) -> Callable:
        @wraps(function)
        def laid_out(sharding: RowSharding, *arrays: PyTree, **settings: object) -> PyTree:
            if sharding is None:
                return function(sharding, *arrays, **settings)

            def whole(*arrays: PyTree) -> PyTree:
                # A donated array has to be laid out like the result that takes its place.
                arrays = tuple(_replicated(a) if place in donate else a for place, a in enumerate(arrays, 1))
                return _replicated(function(sharding, *arrays, **settings))

            with use_abstract_mesh(sharding.mesh.abstract_mesh):
                return auto_axes(whole, out_sharding=PartitionSpec())(*arrays)

        # An unused array may be the only one that names the mesh's devices.
        return jax.jit(laid_out, static_argnums=0, static_argnames=static, donate_argnums=donate, keep_unused=True)

    return decorate


def _replicated(tree: T) -> T:
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def on_shards(sharding: RowSharding, local: Callable[..., T], shared: PyTree, rows: PyTree) -> T:
    """Inside `row_parallel`: each device runs `local(total, shared, its rows)`, where `total` sums over devices."""
    if sharding is None or not sharding.spec[0]:
        return local(lambda values: values, shared, rows)
    local = partial(local, partial(jax.lax.psum, axis_name=sharding.spec[0]))
    specs = (PartitionSpec(), sharding.spec)
    return jax.shard_map(local, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)(shared, rows)


def paced(results: Iterable[T]) -> Iterator[T]:
    """Keep the device one result ahead: it never idles, and neither memory nor a Ctrl-C waits on a long queue."""
    previous = None
    for result in results:
        jax.block_until_ready(previous)
        yield result
        previous = result
