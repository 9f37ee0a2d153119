"""How wide each layer of a network needs to be, from the degree of freedom of its kernel.

The names listed in `__init__.pyi` load on first use, so importing dkjax is instant, changes no JAX setting
and starts no backend.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
