"""How wide each layer of a network needs to be, from the degree of freedom of its kernel.

The names listed in `__init__.pyi` load on first use, so importing dkjax is instant, changes no JAX setting
and starts no backend.

Each folder has one job, and imports only from those on earlier lines:

    runtime      batches, held-out rows, threads and devices
    network      fully connected networks
    spectra      a layer's eigenvalues and its degree of freedom
    models       reading any model; a new kind needs one file in `models/adapters`
    training     projected gradient descent
    theory       the paper's formulas
    shrinking    `analyze` and `shrink`; `shrinking/selection.py` chooses the units
    posterior    Bayesian sampling
    regression   `Regressor`; `regression/conformal.py` calibrates its intervals
    files        reading tables, and saving results
    display      plots and reports
    commands     the command line
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
