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
    "kernel.gram": ["degrees_of_freedom", "gram", "gram_eigenvalues", "gram_eigh", "leverage_scores"],
    "kernel.moments": ["Moments"],
    "kernel.spectrum": ["Spectrum", "UnresolvedWarning"],
    "estimators.erm": ["fit_erm"],
    "estimators.prior": ["ball_prior", "sample_prior"],
    "workflows.sampling": ["sample_posterior"],
    "files.checkpoints": ["Checkpoints"],
    "workflows.spectrum": ["spectrum"],
    "workflows.analyze": ["analyze"],
    "workflows.estimates": ["estimate_bounds"],
    "workflows.layer": ["shrink_layer"],
    "workflows.shrink": ["shrink"],
    "workflows.regressor": ["Regressor"],
    "files.store": ["load", "save"],
    "display.progress": ["progress_bar"],
}
_SUBMODULES = {"plots": "display.plots", "theory": "theory"}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from dkjax import theory
    from dkjax.display import plots
    from dkjax.display.progress import progress_bar
    from dkjax.estimators.erm import fit_erm
    from dkjax.estimators.prior import ball_prior, sample_prior
    from dkjax.files.checkpoints import Checkpoints
    from dkjax.files.store import load, save
    from dkjax.kernel.gram import degrees_of_freedom, gram, gram_eigenvalues, gram_eigh, leverage_scores
    from dkjax.kernel.moments import Moments
    from dkjax.kernel.spectrum import Spectrum, UnresolvedWarning
    from dkjax.network.ball import Radii, project
    from dkjax.network.layers import Layer, Network, activations, forward, init_network
    from dkjax.network.rescaling import canonical
    from dkjax.workflows.analyze import analyze
    from dkjax.workflows.estimates import estimate_bounds
    from dkjax.workflows.layer import shrink_layer
    from dkjax.workflows.regressor import Regressor
    from dkjax.workflows.sampling import sample_posterior
    from dkjax.workflows.shrink import shrink
    from dkjax.workflows.spectrum import spectrum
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
