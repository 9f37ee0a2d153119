"""How much work `shrink` spends. It counts multiply-adds and never seconds, so results do not depend on speed."""

import math

import numpy as np

from dkjax.models.model import Model

BUDGET = 8e12  # multiply-adds in forward passes of the original, for tuning at an effort of 1
LEAST_REFIT_ROWS, MOST_REFIT_ROWS = 8192, 32_768
TUNING_POSITIONS = 512  # in a batch


class Effort:
    """The length of each stage, for one model."""

    def __init__(self, effort: float, model: Model) -> None:
        self.effort, self.model = effort, model
        self._affordable = BUDGET / max(model.flops.total, 1)  # forward passes of one example

    @property
    def refit_rows(self) -> int:
        """Twice as many would gain about 1% of the error."""
        widest = max(layer.features + layer.outputs for layer in self.model.readers.values())
        return int(np.clip(32 * widest, LEAST_REFIT_ROWS, MOST_REFIT_ROWS))

    def survey_rows(self, rows: int) -> int:
        """How many of the refit's rows rank the units."""
        return int(np.clip(0.15 * self.effort * self._affordable, math.ceil(rows / 3), rows))

    def correction_rounds(self, rows: int) -> int:
        return min(int(0.25 * self.effort * self._affordable / rows), 4)

    @property
    def tuning_batch_size(self) -> int:
        return self.model.batch_size(most=int(np.clip(TUNING_POSITIONS // self.model.structure.positions, 1, 128)))

    @property
    def tuning_steps(self) -> int:
        return math.ceil(self.effort * np.clip(self._affordable / self.tuning_batch_size, 100, 3000))
