"""The callback through which long loops report."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with the stage under way and the share of it that is done. It may raise, to stop the work."""


def silent(stage: str, done: float) -> None:
    """The default progress callback."""
