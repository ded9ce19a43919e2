"""From a cohort's features to the numbers that the solvers see, and back."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phenocourse.cohort.shard import Matrix, Shard
from phenocourse.core.features import Features
from phenocourse.errors import InputError
from phenocourse.tensor.parafac2.slices import Slices


@dataclass(frozen=True)
class Scaling:
    """The solvers see (prepared value + `lift`) / `unit`, well inside single precision's range."""

    features: Features
    lift: float = 0.0
    unit: float = 1.0

    def values(self, shard: Shard) -> Matrix:
        columns, values = self.features.columns, shard.features
        if not shard.is_sparse:
            values = columns.scale(values)
        elif getattr(columns, "logged", False):
            values = values.log1p()
        values = values + self.lift if self.lift else values
        return values if self.unit == 1 else values / self.unit

    def slices(self, shard: Shard, rank: int) -> Slices:
        with np.errstate(over="ignore", invalid="ignore"):
            slices = Slices.of(self.values(shard), shard.times, shard.lengths, rank)
        if not slices.total < 1e32:
            raise InputError("The data holds values far too large beside the rest. Check them.")
        return slices

    def restored(self, values: np.ndarray) -> np.ndarray:
        """In the user's units, from prepared values that are lifted but not divided by `unit`."""
        return self.features.columns.unscale(values - self.lift if self.lift else values)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"features": self.features.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Scaling:
        return replace(cls(**state), features=Features.from_state(state["features"]))
