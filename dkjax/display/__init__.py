"""Showing results and progress."""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, ["plots"])  # for `dk.plots`
