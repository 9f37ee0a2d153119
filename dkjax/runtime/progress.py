"""How long loops report, and how often.

Training and sampling run in rounds. Between two rounds they report, and Ctrl-C can stop them. A round is counted
in multiply-adds and not in seconds, so that all hosts agree on it, however fast each one is.
"""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with the stage under way and the share of it that is done. It may raise, to stop the work."""

ROUND_WORK = 2**33  # multiply-adds: enough to hide the cost of starting a compiled program
MAX_STEPS_IN_ROUND = 1024  # of training
MAX_DRAWS_IN_ROUND = 10  # of sampling, where the last round always runs to its end


def silent(stage: str, done: int | float) -> None:
    """The default progress callback."""


def round_length(step_work: int | float, longest: int) -> int:
    """How many steps of `step_work` multiply-adds make a round."""
    return int(max(1, min(ROUND_WORK // max(step_work, 1), longest)))
