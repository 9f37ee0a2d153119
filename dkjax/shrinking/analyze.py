"""The spectrum of every layer of a model, in one streaming pass."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from dkjax.models.adapt import LayerFilter, adapt
from dkjax.models.plain import from_network
from dkjax.models.protocol import READS_INPUT, Params, Runner
from dkjax.models.traced import Call
from dkjax.network.layers import Network
from dkjax.network.rescaling import canonical_scales
from dkjax.runtime.progress import Progress, silent
from dkjax.runtime.tabular import Tabular, by_reason
from dkjax.shrinking.passes import footprint
from dkjax.shrinking.rows import Mask, masked_batches, spread, stream_rows
from dkjax.spectra.moments import CHUNK_ROWS
from dkjax.spectra.spectrum import DofRange, Spectrum
from dkjax.spectra.stream import SpectrumStream

FULL = 0.8  # of a layer's width


@dataclass(frozen=True, repr=False)
class Analysis(Tabular):
    """Each layer's spectrum, in forward order."""

    layers: dict[str, Spectrum]
    lam: float
    """Where the table reads `N`, relative to each layer's trace."""
    left_whole: dict[str, str] = field(default_factory=dict)
    """The layers that `shrink` cannot narrow, each with its reason."""

    def dof(self, lam: float | None = None) -> dict[str, DofRange]:
        """Each layer's `N`, at `lam` times its trace."""
        share = self.lam if lam is None else lam
        return {name: layer.dof_range(share * layer.trace) for name, layer in self.layers.items()}

    @cached_property
    def _dofs(self) -> dict[str, DofRange]:
        return self.dof()

    @property
    def full(self) -> list[str]:
        """The layers whose `N` nearly fills their width. The paper's advice is to train those wider."""
        hidden = {name: dof for name, dof in self._dofs.items() if self.left_whole.get(name) != READS_INPUT}
        return [name for name, dof in hidden.items() if dof.estimate >= FULL * self.layers[name].width]

    def columns(self) -> dict[str, Any]:
        dofs = self._dofs.values()
        return {
            "layer": list(self.layers),
            "width": [layer.width for layer in self.layers.values()],
            "dead": [layer.dead for layer in self.layers.values()],
            "N": [round(dof.estimate, 1) for dof in dofs],
            "N range": [f"{dof.low:.1f}-{dof.high:.1f}" for dof in dofs],
        }

    def remarks(self) -> list[str]:
        return [
            f"N is an estimate at lam = {self.lam:g} x trace. It is not a width: shrink measures that.",
            *(f"{name}: N nearly fills the layer, so a wider one may fit better." for name in self.full),
            *(f"{name}: {dof.doubt}." for name, dof in self._dofs.items() if dof.doubt),
            *by_reason(self.left_whole),
        ]


def analyze(
    model: Any,
    data: Any,
    *,
    variables: Any = None,
    call: Call | None = None,
    layers: LayerFilter = None,
    mask: Mask = None,
    lam: float = 1e-4,
    progress: Progress = silent,
) -> Analysis:
    """Measure the spectrum of each dense and convolutional layer's input, in inference mode.

    A `Network`'s units are first put on the canonical scale, so that rescaling them changes nothing.

    Args:
        model: a `Network`, a Flax NNX module, or a Linen module with its `variables`.
        data: one batch or an iterable of them, which is read once. A batch is an array, a tuple of the
            model's positional arguments or a dict of its keyword arguments.
        call: how to call the model on a batch, as in `lambda model, batch: model(batch["x"], train=False)`.
        layers: which layers to take: a pattern such as "*.mlp.*", several, or a function of the name.
        mask: true for the rows (or positions) to use: an array, or a function from a batch to one.
        lam: where the printed table reads `N`, relative to each layer's trace.
    """
    if not lam > 0:
        raise ValueError(f"lam must be positive, not {lam}")
    parts = stream_rows(data, mask)
    first = next(parts)
    adapted = adapt(model, first.first(2).inputs, variables, call, layers)
    size = footprint(adapted, first).batch_size(most=CHUNK_ROWS)
    params = jax.device_put(adapted.params)
    # The canonical scale of one layer depends on all the later ones.
    names = from_network(model).layers if isinstance(model, Network) else adapted.layers
    streams = {name: SpectrumStream(f"layer {name}") for name in names}
    for index, (rows, real) in enumerate(masked_batches(chain([first], parts), size)):
        progress("measuring spectra", min(index * size / first.examples, 1))
        for name, (values, counted) in _read(adapted.run, names, params, *rows).items():
            streams[name].add(values, counted, padding=size - real)
    spectra = {name: streams.pop(name).finish() for name in names}
    if isinstance(model, Network):
        spectra = _canonical(model, spectra)
    return Analysis({name: spectra[name] for name in adapted.layers}, lam, adapted.left_whole)


@partial(jax.jit, static_argnums=(0, 1))
def _read(run: Runner, names: tuple[str, ...], params: Params, batch: Any, mask: Array) -> dict[str, Any]:
    inputs = run(params, batch, {}).inputs
    return {name: (inputs[name], spread(mask, inputs[name].shape[:-1])) for name in names}


def _canonical(network: Network, layers: dict[str, Spectrum]) -> dict[str, Spectrum]:
    scales = canonical_scales(network, [np.sqrt(layer.mean_squares) for layer in layers.values()])
    return {
        name: layer.scaled(np.asarray(scale, float))
        for (name, layer), scale in zip(layers.items(), scales, strict=True)
    }
