"""Training: the ELBO, with its KL term annealed, and early stopping on people who are set aside."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort.shard import offsets_of
from phenocourse.core.descent import Descent, Layout, averaged
from phenocourse.core.folds import held_out
from phenocourse.core.task_weights import TaskWeighting
from phenocourse.core.training import FitResult, Loop
from phenocourse.running.cluster import worker_count
from phenocourse.running.parts import rounds
from phenocourse.sequence.deep.engine import Deep
from phenocourse.sequence.deep.lanes import batches, lanes_of
from phenocourse.sequence.deep.start import first_weights
from phenocourse.sequence.deep.steps import Step, Stepper
from phenocourse.sequence.settings import DeepMarkovSettings
from phenocourse.sequence.visits import Visits, parts_of

_UPDATES_AN_EPOCH = 50, 200
# With several parts, so that no epoch ends with the mark of a single one.
_ROUNDS_AN_EPOCH = 4
_FIRST_KL_WEIGHT = 0.01
_MOST_HELD_OUT_ROWS, _HELD_OUT_DRAWS = 20_000, 4000
_FEWEST_LANES = 4
_NOISE_LINES = 2**14
# Of the step size, after an epoch with no gain.
_SLOWING = 0.7
# With nobody set aside, it falls tenfold after this share of the epochs.
_STEADY = 0.6


class Trainer:
    """It draws every batch itself, so a lost worker's steps are taken again as they were.

    In a round, each of `width` workers takes steps on one part, and their states are averaged.
    """

    def __init__(
        self, engine: Deep, visits: Visits, settings: DeepMarkovSettings, rng: np.random.Generator
    ) -> None:
        self.engine, self.settings, self.rng = engine, settings, rng
        self.updates, self.rate, self.best = 0, settings.learning_rate, np.inf
        self.waiting: list[list[int]] = []
        # By part: the lanes that are yet to be drawn.
        self.queues: dict[int, np.ndarray] = {}
        longest = int(visits.lengths.max())
        length = 8 * -(-longest // 8) if visits.lengths.min() < longest else longest
        self.count = max(settings.batch_rows // length, _FEWEST_LANES)
        share = min(settings.validation, visits.bounded(_MOST_HELD_OUT_ROWS) / visits.rows)
        is_held = held_out(visits.persons.tolist(), np.zeros(len(visits)), share, rng)
        workers = worker_count()
        pieces = visits.only(~is_held).mingled(workers)
        self.lanes = [_lanes(lengths, length) for _, lengths in pieces]
        self.width = min(workers, len(pieces))
        self.start = self._first_weights(visits)
        noise = rng.standard_normal(
            (_NOISE_LINES + length * self.count, engine.shape.latent), np.float32
        )
        capacity = max(int(lengths.sum()) for _, lengths in pieces)
        self.stepper = Stepper(engine, Layout.of(self.start), noise, capacity)
        size = 4 * (capacity * (2 * len(engine.modelled) + engine.shape.controls + 3) + noise.size)
        parts = parts_of([source for source, _ in pieces], [size] * len(pieces))
        self.steppers = parts.shared(self.stepper)
        self.parts = self.steppers.kept(Stepper.placed, parts)
        self.held = _lanes(visits.lengths[is_held], length)
        if len(self.held):
            held = visits.take(np.flatnonzero(is_held))
            self.held_rows = self.stepper._replace(capacity=len(held.times)).placed(held)

    def run(self) -> tuple[Deep, FitResult]:
        loop = Loop(
            ["negative ELBO"],
            TaskWeighting(np.ones(1), 0, 1.0),
            self.settings.max_epochs,
            self.settings.patience,
            self.settings.progress,
            has_random_start=True,
        )
        score = self.score if len(self.held) else None
        start = Descent.start(self.start)
        descent, result = loop.run(
            "Fitting", start, self.epoch, score, self, partial(self._compute_score, start)
        )
        weights = self.stepper.layout.tree(np.asarray(descent.average))
        return replace(self.engine, weights=weights), result

    def epoch(
        self, descent: Descent, _: np.ndarray | None = None, updates: int = 0
    ) -> tuple[Descent, np.ndarray]:
        """Also the negative ELBO of a row."""
        settings, lanes = self.settings, sum(map(len, self.lanes))
        updates = updates or int(np.clip(lanes // self.count // self.width, *_UPDATES_AN_EPOCH))
        at_once = updates if len(self.lanes) == 1 else -(-updates // _ROUNDS_AN_EPOCH)
        end, total, rows = self.updates + updates, 0.0, 0
        while self.updates < end:
            chosen = self._next_round()
            # A small part takes fewer steps, so that its records count as any others do.
            shares = [len(self.lanes[n]) / max(map(len, self.lanes)) for n in chosen]
            counts = [min(int(np.ceil(at_once * own)), end - self.updates) for own in shares]
            plans = [self._steps(*pair, updates) for pair in zip(chosen, counts, strict=True)]
            steppers = self.steppers.take(chosen)
            found = list(
                steppers.results(
                    partial(_descended, descent), self.parts.take(chosen), steppers.each(plans)
                )
            )
            descent = averaged([state for state, _ in found])
            total += sum(float(own) for _, totals in found for own in totals)
            rows += sum(int((step.places >= 0).sum()) for plan in plans for step in plan)
            self.updates += max(counts)
        if not len(self.held) and self.updates > _STEADY * updates * settings.max_epochs:
            self.rate *= 0.1 ** (1 / (1 - _STEADY) / settings.max_epochs)
        return descent, np.array([-total / rows])

    def score(self, descent: Descent, _: np.ndarray) -> float:
        """Return the held-out score, and lower the step size if it did not improve."""
        score = self._compute_score(descent)
        if score > self.best and self.updates > self.settings.annealing:
            self.rate *= _SLOWING
        self.best = min(score, self.best)
        return score

    def _compute_score(self, descent: Descent) -> float:
        """Of the averaged weights, with the same noise each time."""
        smoothed, rows = descent._replace(current=descent.average), (self.held >= 0).sum()
        repeats = -(-_HELD_OUT_DRAWS // rows)
        steps = [
            Step(places, 577 * n % _NOISE_LINES, (0, 1, 1, 0))
            for n, places in enumerate(batches(np.tile(self.held, (int(repeats), 1)), self.count))
        ]
        totals = self.stepper.descended(smoothed, self.held_rows, steps, moves=False)[1]
        return float(-np.sum(totals) / rows / repeats)

    def snapshot(self) -> Any:
        counters = [self.updates, self.rate, self.best, self.width, self.waiting]
        return [self.rng.bit_generator.state, list(self.queues.items()), *counters]

    def restore(self, snapshot: Any) -> None:
        self.rng.bit_generator.state, queues, *counters = snapshot
        self.updates, self.rate, self.best, self.width, self.waiting = counters
        self.queues = dict(queues)

    def _first_weights(self, visits: Visits) -> Any:
        most = visits.sample_cells // visits.width
        records = visits.drawn(most, 1, self.rng) if visits.rows > most else np.arange(len(visits))
        sample = visits.take(records)
        modelled = replace(sample, features=sample.features[:, self.engine.modelled])
        return first_weights(self.engine.shape, modelled, self.rng)

    def _next_round(self) -> list[int]:
        chosen, *self.waiting = self.waiting or rounds(len(self.lanes), self.width, self.rng)
        self.queues = {n: own for n, own in self.queues.items() if n in chosen}
        return chosen

    def _steps(self, part: int, count: int, updates: int) -> list[Step]:
        """Full batches of one part."""
        settings, lanes, steps = self.settings, self.lanes[part], []
        ridge = settings.ridge / sum(own.size for own in self.lanes)
        for number in range(self.updates + 1, self.updates + count + 1):
            if not len(queue := self.queues.get(part, ())):
                queue = np.concatenate(
                    [self.rng.permutation(len(lanes)) for _ in range(self.count)]
                )
            self.queues[part] = np.asarray(queue[self.count :])
            kl_weight = min(_FIRST_KL_WEIGHT + number / max(settings.annealing, 1), 1)
            numbers = self.rate, 2 * updates, kl_weight, ridge
            at = int(self.rng.integers(_NOISE_LINES))
            steps.append(Step(lanes[queue[: self.count], :].T, at, numbers))
        return steps


def _lanes(lengths: np.ndarray, length: int) -> np.ndarray:
    return lanes_of(offsets_of(lengths), length, np.arange(len(lengths))).astype(np.int32)


def _descended(descent: Descent, stepper: Stepper, part: Any, steps: list[Step]) -> Any:
    return stepper.descended(descent, part, steps)
