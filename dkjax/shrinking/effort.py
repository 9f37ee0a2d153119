"""How much work `shrink` spends. It counts multiply-adds and never seconds, so results do not depend on speed."""

from typing import NamedTuple

import numpy as np

BUDGET = 8e12  # multiply-adds in forward passes of the original, for tuning at an effort of 1


class Effort(NamedTuple):
    """Each stage's length, for a model whose forward pass costs `example_flops` multiply-adds an example."""

    effort: float
    example_flops: int

    def survey_rows(self, rows: int) -> int:
        """How many of the fitting rows measure the layers' sensitivities."""
        return int(np.clip(0.15 * self._examples, -(-rows // 3), rows))

    def correction_rounds(self, rows: int) -> int:
        return min(int(0.25 * self._examples / rows), 4)

    def tuning_steps(self, batch_size: int) -> int:
        return int(np.ceil(self.effort * np.clip(BUDGET / self.example_flops / batch_size, 100, 3000)))

    @property
    def _examples(self) -> float:
        return self.effort * BUDGET / self.example_flops
