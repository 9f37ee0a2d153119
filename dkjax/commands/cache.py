"""The commands' cache of compiled programs, which spares a second run most of its start-up time."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

MAX_BYTES = 2**25
_JAX_WARNING = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Turn on JAX's persistent cache; JAX must not be imported yet. Only dkjax's own folder is ever trimmed."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    folder = _own_folder()
    if folder is not None:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"  # JAX's own trimming stops for good after a kill
    show = warnings.showwarning

    def unless_about_the_cache(message: Warning | str, *details: Any) -> None:
        """A cache that fails costs only time. JAX never replaces a damaged entry, so delete the program's."""
        failure = re.match(_JAX_WARNING, str(message))
        if failure is None:
            show(message, *details)
        elif failure[1] == "reading" and folder is not None:
            with suppress(OSError):
                for entry in Path(folder).glob(f"{failure[2]}-*-cache"):
                    entry.unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _JAX_WARNING)
        warnings.showwarning = unless_about_the_cache  # pyright: ignore[reportAttributeAccessIssue]
        try:
            yield
        finally:
            if folder is not None:
                _trim(Path(folder))


def _own_folder() -> str | None:
    """Where dkjax has a cache to itself, or None if it shares the user's."""
    users = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if users is None:
        return platformdirs.user_cache_dir("dkjax")
    # In a cache with a size limit, which JAX marks with access times, each entry of ours would evict the user's.
    limited = os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", "-1") != "-1" or any(Path(users).glob("*-atime"))
    return f"{users}/dkjax" if users and limited else None


def _trim(folder: Path) -> None:
    """Keep the most recently used programs that fit."""
    with suppress(OSError):  # another command may be trimming too
        total = 0
        for entry in sorted(folder.glob("*-cache"), key=lambda entry: entry.stat().st_atime, reverse=True):
            total += entry.stat().st_size
            if total > MAX_BYTES:
                entry.unlink()
