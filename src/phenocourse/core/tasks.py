"""Outcomes as prediction tasks: their labels, likelihoods and predictions."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy.special import expit, logit, softmax

from phenocourse.cohort.schema import Kind, Variable
from phenocourse.cohort.shard import Shard
from phenocourse.errors import InputError, listing

MAX_CLASSES = 100


@dataclass(frozen=True)
class Task:
    """`column` is the outcome's place in its role; continuous labels are standardised."""

    variable: Variable
    dynamic: bool
    column: int
    horizon: float = 0.0
    mean: float = 0.0
    spread: float = 1.0
    # Of the ridge on its head.
    ridge_share: ClassVar[float] = 1.0

    def fitted(self, shards: Sequence[Shard]) -> Task:
        labels = np.concatenate([self.labels(shard) for shard in shards])
        labels = labels[~np.isnan(labels)]
        seen = np.unique(labels)
        if len(seen) < 2:
            found = (
                f"only one class, {listing(self.variable.labels(seen))}"
                if len(seen)
                else "no labels"
            )
            raise InputError(
                f"The outcome {self.name!r} has "
                f"{found}{' at this horizon' if self.horizon else ''}. "
                "Add records with other values, or leave it out of outcomes."
            )
        if len(self.variable.categories) > MAX_CLASSES:
            raise InputError(
                f"The outcome {self.name!r} has over {MAX_CLASSES} classes. Merge some."
            )
        if self.kind != "continuous":
            return self
        return replace(self, mean=float(labels.mean()), spread=float(labels.std()))

    @property
    def name(self) -> str:
        return self.variable.name

    @property
    def kind(self) -> Kind:
        return self.variable.kind

    @property
    def outputs(self) -> list[str]:
        """A name for each column of `expected`."""
        return self.variable.column_names

    @property
    def head_outputs(self) -> int:
        return len(self.outputs)

    @property
    def intervals(self) -> int:
        """Of time, if its logits are hazards."""
        return 0

    def labels(self, shard: Shard) -> np.ndarray:
        """A label for each record or row, NaN where missing, in the user's units."""
        labels = (shard.dynamic_outcomes if self.dynamic else shard.static_outcomes)[:, self.column]
        if self.kind == "binary" and (labels * (1 - labels) != 0)[~np.isnan(labels)].any():
            raise InputError(
                f"The outcome {self.name!r} was 0 or 1 in training. Code it the same way here."
            )
        if not self.horizon:
            return labels
        # Complex numbers sort by record, then time: one search finds each row at the horizon.
        record = shard.record_of_row
        later = np.searchsorted(
            record + 1j * shard.times, record + 1j * (shard.times + self.horizon * (1 - 1e-9))
        )
        return np.where(later < shard.offsets[record + 1], labels.take(later, mode="clip"), np.nan)

    def targets(self, shard: Shard) -> np.ndarray:
        return ((self.labels(shard) - self.mean) / self.spread).astype(np.float32)

    def strata(self, shard: Shard) -> np.ndarray:
        """Which records ever have the event, if it is one."""
        happened = (self.labels(shard) == 1) & (self.kind == "binary")
        return (
            np.bincount(shard.record_of_row, happened, len(shard)) > 0 if self.dynamic else happened
        )

    def signals(self, targets: np.ndarray) -> list[np.ndarray]:
        """Numbers that rise with each class, or with the outcome."""
        classes = range(len(self.variable.categories))
        return [targets == c for c in classes] or [np.nan_to_num(targets)]

    def explainable(self, logits: np.ndarray) -> np.ndarray:
        """For each output, what the terms of an explanation add up to."""
        return self.mean + self.spread * logits

    def baseline(self, targets: np.ndarray) -> tuple[np.ndarray, float]:
        """The best constant logits for known targets, and their mean loss."""
        if self.kind == "continuous":
            return np.zeros(1), 0.5
        counts = np.bincount(targets.astype(int), minlength=max(len(self.outputs), 2)) + 0.5
        shares = counts / counts.sum()
        logits = logit(shares[1:]) if self.kind == "binary" else np.log(shares)
        return logits, float(-shares @ np.log(shares))

    def intercept_shift(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """What to add to the logits so that predictions total what was observed."""
        if self.kind == "continuous":
            return np.array([np.mean(targets - logits[:, 0])])
        classes = [1] if self.kind == "binary" else np.arange(logits.shape[1])
        observed, shift = (targets[:, None] == classes).sum(0), np.zeros(logits.shape[1])
        for _ in range(30):
            risks = self.expected(logits + shift)
            step = (observed - risks.sum(0)) / ((risks * (1 - risks)).sum(0) + 1)
            # Classes trade probability, so together their full Newton steps would overshoot.
            shift += np.clip(step, -1, 1) / min(len(classes), 2)
            if np.abs(step).max() < 1e-4:
                break
        return shift

    def expected(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities, or values in the user's units."""
        logits = logits.astype(float)
        if self.kind == "continuous":
            return self.mean + self.spread * logits
        return expit(logits) if self.kind == "binary" else softmax(logits, axis=-1)

    def explained(self, labels: np.ndarray, expected: np.ndarray) -> float | None:
        """1 - loss / the best constant's loss, on the known labels; None if they are all alike."""
        known = ~np.isnan(labels) if self.kind == "continuous" else labels >= 0
        labels, expected = labels[known], expected[known]
        if len(np.unique(labels)) < 2:
            return None
        if self.kind == "continuous":
            return float(1 - np.mean((labels - expected[:, 0]) ** 2) / labels.var())
        classes = labels.astype(int)
        risks = np.c_[1 - expected, expected] if self.kind == "binary" else expected
        loss = np.log(risks[np.arange(len(classes)), classes].clip(1e-12)).sum()
        return float(1 - loss / np.log(np.bincount(classes)[classes] / len(classes)).sum())

    def predictions(self, logits: np.ndarray) -> list[pl.Series]:
        """A column named for the outcome; for classes, also a probability for each."""
        expected = self.expected(logits)
        columns = [
            pl.Series(name, values) for name, values in zip(self.outputs, expected.T, strict=True)
        ]
        likeliest = [self.variable.labels(expected.argmax(1))] if self.variable.categories else []
        return likeliest + columns

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Task:
        return replace(cls(**state), variable=Variable.from_state(state["variable"]))
