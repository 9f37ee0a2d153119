"""How wide each layer of a network needs to be, from the degree of freedom of its kernel.

Names load on first use, so importing dkjax is instant, changes no JAX setting and starts no backend.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "network.layers": ["Layer", "Network", "activations", "forward", "init_network"],
    "network.ball": ["Radii", "project"],
    "network.rescaling": ["canonical"],
    "spectra.gram": ["degrees_of_freedom", "gram", "gram_eigenvalues", "gram_eigh", "leverage_scores"],
    "spectra.moments": ["Moments"],
    "spectra.spectrum": ["Spectrum", "UnresolvedWarning"],
    "training.erm": ["fit_erm"],
    "posterior.prior": ["ball_prior", "sample_prior"],
    "posterior.sampling": ["sample_posterior"],
    "files.checkpoints": ["Checkpoints"],
    "spectra.stream": ["spectrum"],
    "shrinking.analyze": ["analyze"],
    "theory.report": ["estimate_bounds"],
    "shrinking.layer": ["shrink_layer"],
    "shrinking.shrink": ["shrink"],
    "regression.regressor": ["Regressor"],
    "files.store": ["load", "save"],
    "display.progress_bar": ["progress_bar"],
}
_SUBMODULES = {"plots": "display.plots", "theory": "theory"}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from dkjax import theory
    from dkjax.display import plots
    from dkjax.display.progress_bar import progress_bar
    from dkjax.files.checkpoints import Checkpoints
    from dkjax.files.store import load, save
    from dkjax.network.ball import Radii, project
    from dkjax.network.layers import Layer, Network, activations, forward, init_network
    from dkjax.network.rescaling import canonical
    from dkjax.posterior.prior import ball_prior, sample_prior
    from dkjax.posterior.sampling import sample_posterior
    from dkjax.regression.regressor import Regressor
    from dkjax.shrinking.analyze import analyze
    from dkjax.shrinking.layer import shrink_layer
    from dkjax.shrinking.shrink import shrink
    from dkjax.spectra.gram import degrees_of_freedom, gram, gram_eigenvalues, gram_eigh, leverage_scores
    from dkjax.spectra.moments import Moments
    from dkjax.spectra.spectrum import Spectrum, UnresolvedWarning
    from dkjax.spectra.stream import spectrum
    from dkjax.theory.report import estimate_bounds
    from dkjax.training.erm import fit_erm
else:
    __all__ = sorted([*_MODULE_OF, *_SUBMODULES])

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"dkjax.{_SUBMODULES[name]}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'dkjax' has no attribute {name!r}")
        return getattr(import_module(f"dkjax.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
