"""The spectrum of every layer of a model, in one streaming pass."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain

import jax
import numpy as np
from jaxtyping import PyTree

from dkjax.models.adapters.common import Call
from dkjax.models.following import READS_INPUT
from dkjax.models.model import LayerFilter, read_model
from dkjax.models.program import Params
from dkjax.models.structure import Structure
from dkjax.network.layers import Network
from dkjax.network.rescaling import canonical_scales
from dkjax.runtime.progress import Progress, silent
from dkjax.runtime.tabular import Tabular
from dkjax.shrinking.result import left_whole_remarks
from dkjax.shrinking.rows import Mask, Rows, broadcast_mask, masked_batches, stream_rows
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
    left_whole_shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Those layers' shares of the model's parameters and multiply-adds."""

    def dof(self, lam: float | None = None) -> dict[str, DofRange]:
        """Each layer's `N`, at `lam` times its trace."""
        share = self.lam if lam is None else lam
        return {name: layer.dof_range(share * layer.trace) for name, layer in self.layers.items()}

    @cached_property
    def _dofs(self) -> dict[str, DofRange]:
        return self.dof()

    @property
    def full(self) -> list[str]:
        """The layers whose `N` nearly fills their width."""
        hidden = {name: dof for name, dof in self._dofs.items() if self.left_whole.get(name) != READS_INPUT}
        return [name for name, dof in hidden.items() if dof.estimate >= FULL * self.layers[name].width]

    def columns(self) -> dict[str, list]:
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
            *(f"{name}: N nearly fills the layer, so few of its units repeat others." for name in self.full),
            *(f"{name}: {dof.doubt}." for name, dof in self._dofs.items() if dof.doubt),
            *left_whole_remarks(self.left_whole, self.left_whole_shares),
        ]


def analyze(
    model: object,
    data: object,
    *,
    variables: PyTree = None,
    call: Call | None = None,
    layers: LayerFilter = None,
    mask: Mask = None,
    lam: float = 1e-4,
    progress: Progress = silent,
) -> Analysis:
    """Measure the spectrum of each dense and convolutional layer's input, in inference mode.

    A `Network`'s units are first put on the canonical scale, so that rescaling them changes nothing.

    Args:
        model: a `Network`; a Flax NNX or Equinox module; or, with its `variables`, a Linen module or a
            function `apply(variables, batch)`.
        data: one batch or an iterable of them, which is read once. A batch is an array, a tuple of the
            module's positional arguments or a dict of its keyword arguments.
        call: how to call the model on a batch, as in `lambda model, batch: model(batch["x"], train=False)`.
        layers: which layers to take: a pattern such as "*.mlp.*", several, or a function of the name.
        mask: true for the rows (or positions) to use: an array, or a function from a batch to one.
        lam: where the printed table reads `N`, relative to each layer's trace.
    """
    if not lam > 0:
        raise ValueError(f"lam must be positive, not {lam}")
    parts = stream_rows(data, mask)
    first = next(parts)
    read = read_model(model, first.inputs, variables, call, layers)
    size, params = read.batch_size(most=CHUNK_ROWS), jax.device_put(read.host_params)
    # The canonical scale of one layer depends on all the later ones.
    names = tuple(read.structure.layers)[1:] if isinstance(model, Network) else tuple(read.layers)
    streams = {name: SpectrumStream(f"layer {name}", owns_batches=True) for name in names}
    for index, (rows, real) in enumerate(masked_batches(chain([first], parts), size)):
        progress("measuring spectra", min(index * size / first.examples, 1))
        for name, (values, counted) in _layer_inputs(read.structure, names, params, rows).items():
            streams[name].add(values, counted, padding=size - real)
    spectra = {name: streams.pop(name).finish() for name in names}
    if isinstance(model, Network):
        spectra = _canonical(model, spectra)
    return Analysis({name: spectra[name] for name in read.layers}, lam, read.left_whole, read.left_whole_shares)


@partial(jax.jit, static_argnums=(0, 1))
def _layer_inputs(structure: Structure, names: tuple[str, ...], params: Params, rows: Rows) -> dict[str, tuple]:
    inputs = structure.layer_inputs(names, params, rows.inputs)
    return {name: (values, broadcast_mask(rows.mask, values.shape[:-1])) for name, values in inputs.items()}


def _canonical(network: Network, layers: dict[str, Spectrum]) -> dict[str, Spectrum]:
    scales = canonical_scales(network, [np.sqrt(layer.mean_squares) for layer in layers.values()])
    return {
        name: layer.scaled(np.asarray(scale, float))
        for (name, layer), scale in zip(layers.items(), scales, strict=True)
    }
