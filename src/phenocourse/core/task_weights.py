"""Task weights: the loss that falls slowest gets the most weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax


@dataclass(frozen=True)
class TaskWeighting:
    """SDW averages the last `window` ratios of successive losses; DWA is a window of one."""

    base: np.ndarray
    window: int
    temperature: float

    @classmethod
    def named(
        cls,
        rule: str | dict[str, float],
        tasks: Sequence[str],
        window: int,
        temperature: float | None,
    ) -> TaskWeighting:
        ones = np.ones(len(tasks))
        if rule == "sdw":
            return cls(ones, window, temperature or len(tasks) ** -0.5)
        if rule == "dwa":
            return cls(ones, 1, temperature or 2.0)
        fixed = rule if isinstance(rule, dict) else {}
        return cls(np.array([fixed.get(task, 1.0) for task in tasks]), 0, 1.0)

    def after(self, losses: Sequence[np.ndarray]) -> np.ndarray:
        """The next epoch's weights, given every task's loss in each epoch so far."""
        if len(losses) < 2 or not self.window:
            return self.base
        recent = np.maximum(losses[-self.window - 1 :], 1e-12)
        ratios = (recent[1:] / recent[:-1]).mean(axis=0)
        return len(self.base) * softmax(ratios / self.temperature)
