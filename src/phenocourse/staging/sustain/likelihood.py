"""One likelihood for z-scores, ordinal scores and events: a product of people with stage means.

A z-scored marker is a column whose mean follows a curve. Any other marker has a column for each
level: its log-likelihood ratio to the level below, whose mean steps from 0 to 1 at that event.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phenocourse.staging.sustain import kernels

# A cell this far under a person's best adds nothing, and smaller numbers are slow to work with.
_FLOOR = {np.dtype("f4"): -70.0, np.dtype("f8"): -600.0}


@dataclass(frozen=True)
class Events:
    """Each marker's `thresholds` and its maximum, which is NaN if it moves in steps.

    All first thresholds are numbered by marker, then all second ones. Curves and z-scores are
    divided by their marker's `noise`.
    """

    thresholds: Sequence[Sequence[float]]
    maxima: Sequence[float]
    noise: Sequence[float] | float = 1.0

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """Each event's rank among its marker's, and that marker."""
        return sorted((r, b) for b, own in enumerate(self.thresholds) for r in range(len(own)))

    @cached_property
    def markers(self) -> np.ndarray:
        return np.array([b for _, b in self.pairs])

    @cached_property
    def links(self) -> np.ndarray:
        number, is_step = {pair: e for e, pair in enumerate(self.pairs)}, np.isnan(self.maxima)
        widths = np.where(is_step, [len(own) for own in self.thresholds], 1)
        first = np.cumsum(widths) - widths
        return np.array(
            [
                (
                    first[b] + r * is_step[b],
                    number.get((r - 1, b), len(self)),
                    number.get((r + 1, b), len(self) + 1),
                    is_step[b],
                )
                for r, b in self.pairs
            ],
            np.int64,
        )

    @cached_property
    def spreads(self) -> np.ndarray:
        return np.ones(len(self.maxima)) * self.noise

    @cached_property
    def levels(self) -> np.ndarray:
        knots = [[0, *self.thresholds[b], self.maxima[b]][r : r + 3] for r, b in self.pairs]
        return np.array(knots) / self.spreads[self.markers, None]

    def places(self, orderings: np.ndarray) -> np.ndarray:
        """Each event's position from 1, then those of the two ends."""
        places = np.zeros((*orderings.shape[:-1], len(self) + 2), np.int64)
        places[..., :-2], places[..., -1] = np.argsort(orderings) + 1, len(self) + 1
        return places

    def in_order_of(self, keys: np.ndarray) -> np.ndarray:
        """The valid ordering in which each marker's events take its keys from the lowest up."""
        ordering = np.empty(len(self), np.int64)
        ordering[np.argsort(self.markers[np.argsort(keys)], kind="stable")] = np.argsort(
            self.markers, kind="stable"
        )
        return ordering


@dataclass(frozen=True)
class Likelihood:
    """`design` has a line a person: the columns, then each distinct mask of measured z-scores.

    Its last column is all ones. `masks` has each column's, and `constant` what no stage changes.
    """

    events: Events
    design: np.ndarray
    masks: np.ndarray
    constant: np.ndarray

    @classmethod
    def of(cls, events: Events, evidence: Sequence[np.ndarray]) -> Likelihood:
        """For each marker: z-scores, or people by levels of log-probabilities. NaN is a gap."""
        people = len(evidence[0])
        columns, constant = [], np.zeros(people)
        masks, distinct = [], {np.ones(people, bool).tobytes(): -1}
        for given, spread in zip(evidence, events.spreads, strict=True):
            filled = np.nan_to_num(given) / spread
            if given.ndim == 1:
                columns.append(filled[:, None])
                constant -= (filled**2 + np.log(2 * np.pi * spread**2) * (given == given)) / 2
                masks.append(distinct.setdefault((given == given).tobytes(), -1 - len(distinct)))
            else:
                columns.append(np.diff(filled))
                constant += filled[:, 0]
                masks += [0] * (given.shape[1] - 1)
        design = np.column_stack([*columns, *(np.frombuffer(m, bool) for m in reversed(distinct))])
        return cls(events, design, np.array(masks, np.int64), constant)

    def __len__(self) -> int:
        return len(self.design)

    def take(self, people: np.ndarray | slice) -> Likelihood:
        return replace(self, design=self.design[people], constant=self.constant[people])

    @cached_property
    def quick(self) -> Likelihood:
        """In single precision, unless steps need the range of double."""
        return self if self.has_steps else replace(self, design=self.design.astype(np.float32))

    @cached_property
    def has_steps(self) -> bool:
        return bool(self.events.links[:, kernels.IS_STEP].any())

    @cached_property
    def by_column(self) -> np.ndarray:
        return np.ascontiguousarray(self.design.T)

    @cached_property
    def ratios(self) -> np.ndarray:
        return np.exp(np.multiply.outer([1, -1], self.by_column.clip(-100, 100)))

    def means(self, places: np.ndarray) -> np.ndarray:
        """Orderings by stages by the design's columns."""
        events = self.events
        means = np.zeros((len(places), len(events) + 1, self.design.shape[1]))
        kernels.fill_means(places, events.links, events.levels, self.masks, means)
        return means

    def logs(self, places: np.ndarray, fractions: np.ndarray | None = None) -> np.ndarray:
        """Orderings by stages by people, short of `constant` and of the stages' prior."""
        events, means = self.events, self.means(places)
        if fractions is not None:
            means[..., -1] += np.log(np.maximum(fractions, 1e-300))[:, None]
        flat = means.reshape(-1, means.shape[2]).astype(self.design.dtype, copy=False)
        return (flat @ self.by_column).reshape(len(places), len(events) + 1, -1)

    def table(
        self, places: np.ndarray, fractions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Subtypes and stages by people, unnormalised; each person's total, and log-likelihood."""
        table = self.logs(places, fractions).reshape(-1, len(self))
        top = exponentiate(table)
        totals = table.sum(0)
        return table, totals, np.log(totals) + self.offset + top

    def by_ordering(self, places: np.ndarray) -> np.ndarray:
        """Orderings by people: the log-likelihood under each alone."""
        table = self.logs(places)
        top = exponentiate(table)
        return np.log(table.sum(1)) + self.offset + top

    @cached_property
    def offset(self) -> np.ndarray:
        return self.constant - np.log(len(self.events) + 1)

    def moments(self, sums: np.ndarray) -> np.ndarray:
        """From the design's sums by subtype and stage, the running sums that score any curve."""
        chosen, powers = self._moment_parts
        moments = np.zeros((len(sums), sums.shape[1] + 1, *chosen.shape))
        np.cumsum(sums[:, :, chosen] * powers, axis=1, out=moments[:, 1:])
        return moments

    @cached_property
    def _moment_parts(self) -> tuple[np.ndarray, np.ndarray]:
        columns, middles = np.arange(len(self.masks)), np.arange(len(self.events) + 1) + 0.5
        return np.array([columns] * 2 + [self.masks] * 3), (middles[:, None] ** [0, 1, 0, 1, 2])[
            ..., None
        ]


def exponentiate(logs: np.ndarray) -> np.ndarray:
    """In place, relative to the highest along the last axis but one, which is returned."""
    top = logs.max(-2)
    logs -= top[..., None, :]
    np.exp(np.maximum(logs, _FLOOR[logs.dtype], out=logs), out=logs)
    return top
