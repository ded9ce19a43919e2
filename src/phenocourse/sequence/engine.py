"""The mathematics that each sequence model supplies. The rest is written once, against this."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.sequence.mixtures import Mixture

# What is known of the state: arrays with a line for each row, or one line for all.
Belief = tuple[np.ndarray, ...]


def taken(belief: Belief, lines: np.ndarray | slice) -> Belief:
    return tuple(part[lines] if len(part) == len(belief[0]) else part for part in belief)


def latent_columns(means: np.ndarray, deviations: np.ndarray) -> dict[str, np.ndarray]:
    parts = {"": means, "_sd": deviations}
    return {
        f"latent_{n}{end}": own for end, part in parts.items() for n, own in enumerate(part.T, 1)
    }


class Engine(ABC):
    """It takes encoded records, and gaps in usual ones."""

    @abstractmethod
    def log_likelihoods(self, visits: Shard) -> np.ndarray:
        """Of each record, on the model's scale."""

    @abstractmethod
    def beliefs(self, visits: Shard, smooth: bool) -> Belief:
        """At each row, from the rows so far or, if `smooth`, from all."""

    @abstractmethod
    def advanced(
        self, belief: Belief, gaps: np.ndarray, doses: np.ndarray, covariates: np.ndarray
    ) -> Belief: ...

    @abstractmethod
    def expected(self, belief: Belief, doses: np.ndarray) -> Mixture: ...

    @abstractmethod
    def first(self, covariates: np.ndarray) -> Belief:
        """Before a record's first row is seen."""

    @property
    @abstractmethod
    def noise_size(self) -> int: ...

    @abstractmethod
    def drawn(self, belief: Belief, noise: np.ndarray) -> Belief:
        """A sure belief for each line, from `noise_size` standard normal values."""

    def paths(
        self, doses: np.ndarray, covariates: np.ndarray, rng: np.random.Generator
    ) -> tuple[Belief, np.ndarray]:
        """Sure beliefs for records by steps, and the step at which each record died, or inf."""
        records, steps = doses.shape[:2]
        found, belief = [], self.first(covariates)
        for step in range(steps):
            found.append(self.drawn(belief, rng.normal(size=(records, self.noise_size))))
            belief = self.advanced(found[-1], np.ones(records), doses[:, step], covariates)
        parts = (
            np.stack([np.broadcast_to(p, (records, *p.shape[1:])) for p in own], 1)
            for own in zip(*found, strict=True)
        )
        return tuple(part.reshape(-1, *part.shape[2:]) for part in parts), np.full(records, np.inf)

    @abstractmethod
    def columns(self, belief: Belief) -> dict[str, np.ndarray]:
        """The state in a few numbers. Names that end in _sd are their uncertainty."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @property
    def is_plain(self) -> bool:
        """Whether the likelihood is of all the measurements, and of nothing else."""
        return True

    @property
    def has_death(self) -> bool:
        return False

    @property
    def discrete_state_count(self) -> int:
        """The number of states if a belief is only their probabilities, and otherwise 0."""
        return 0

    def is_forecast(self, columns: int) -> np.ndarray:
        """Which columns the times of later rows do not give away."""
        return np.ones(columns, bool)

    def survivors(self, belief: Belief) -> tuple[Belief, np.ndarray]:
        """Given that each is alive, and the chance of that."""
        return belief, np.ones(len(belief[0]))
