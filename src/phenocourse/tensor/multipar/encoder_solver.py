"""The default solver: V, Φ and the heads learn together, and labels reach nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from phenocourse.core.descent import Descent, Layout, averaged
from phenocourse.core.penalties import pruned
from phenocourse.core.training import Draws, FitResult, Loop
from phenocourse.running.checkpoints import is_interrupted
from phenocourse.running.devices import on_device
from phenocourse.running.parts import rounds, total
from phenocourse.tensor.multipar.dealing import Side
from phenocourse.tensor.multipar.network import Parameters, Scales
from phenocourse.tensor.multipar.objective import Noise, Terms, step
from phenocourse.tensor.multipar.problem import (
    BOTH,
    TRAINING,
    VALIDATION,
    Problem,
    measured,
    sampled_rows,
)
from phenocourse.tensor.multipar.settings import MultiParSettings

_EPOCHS_AVERAGED = 2
_MOST_HASTE = 3
_STEPS_AHEAD = 3
# The reconstruction's weight beside the penalties, where there is no outcome.
_ALONE = 1.5
# In nats that a constant prediction loses: about 5,000 labels of a one-in-seven event.
_AMPLE_LABELS = 2000


@dataclass
class EncoderSolver:
    """Unless `supervised`, outcomes have no weight and the reconstruction has it all."""

    problem: Problem
    settings: MultiParSettings
    start: Parameters
    rng: np.random.Generator
    supervised: bool

    def fit(self, loop: Loop, label: str, refit: bool) -> tuple[Parameters, FitResult]:
        has_validation = bool(self.problem.batches_in([VALIDATION]))
        scored_sides = [VALIDATION if has_validation else TRAINING]
        state, result = loop.run(
            label,
            Descent.start(self.start),
            lambda state, weights: self.epoch(state, weights, [TRAINING]),
            lambda state, _: self.score(state, scored_sides),
            Draws(self.rng),
            lambda: self.score(Descent.start(self.start), scored_sides),
        )
        if refit and has_validation and result.status not in ("diverged", "interrupted"):
            again, outcome = replace(loop, max_epochs=result.best_epoch, has_model=True).run(
                "Refitting on all",
                Descent.start(self.start),
                lambda state, weights: self.epoch(state, weights, BOTH),
                None,
                Draws(self.rng),
            )
            # The refit runs for a fixed number of epochs, so only a failure discards it.
            state = state if outcome.status in ("diverged", "interrupted") else again
            result = replace(result, status="interrupted") if is_interrupted() else result
        return self.parameters(state), result

    def epoch(
        self, state: Descent, weights: np.ndarray, sides: Sequence[int]
    ) -> tuple[Descent, np.ndarray]:
        """One pass, and each task's mean loss relative to its null loss.

        In each round, every worker takes its own steps through a part, and they meet in the middle.
        """
        problem, parts = self.problem, self.problem.parts(sides)
        job = partial(
            _steps,
            Layout.of(self.start),
            problem.scales,
            self._terms(weights, sides),
            self.settings.dropout,
        )
        losses = np.zeros(len(weights), np.float32)
        for numbers in rounds(len(parts), problem.dealt.width, self.rng):
            chosen = parts.take(numbers)
            draws = chosen.each([self._draws(problem.batches_in(sides, n)) for n in numbers])
            states, sums = zip(*chosen.results(partial(job, state), draws), strict=True)
            state, losses = averaged(states), losses + sum(sums)
        return state, losses / problem.null_losses(sides)

    def score(self, state: Descent, sides: Sequence[int]) -> float:
        """The objective on these batches, with equal task weights and no penalty on parameters."""
        problem = self.problem
        losses, deviation = problem.parts(sides).sum(
            partial(_losses, self.parameters(state), problem.scales)
        )
        terms = self._terms(np.ones(len(losses)), sides)
        return float(losses @ terms.losses + deviation * terms.parafac2) / problem.batches_in(sides)

    def _draws(self, batches: int) -> _Draws:
        # A row at a time, since all the random numbers would take 8 bytes a batch and column.
        is_kept = np.empty((batches, len(self.start.V)), bool)
        for row in is_kept:
            row[:] = self.rng.random(len(row)) >= self.settings.dropout
        return _Draws(is_kept, self.rng.permutation(batches), self.rng.random(batches))

    def parameters(self, state: Descent) -> Parameters:
        mean: Parameters = Layout.of(self.start).tree(np.asarray(state.average))
        if self.problem.is_frozen:
            return self.start._replace(heads=mean.heads)
        return mean._replace(V=pruned(mean.V, self.problem.network.loss.positive))

    def _terms(self, weights: np.ndarray, sides: Sequence[int]) -> Terms:
        problem, settings, batches = self.problem, self.settings, self.problem.batches_in(sides)
        width = min(problem.dealt.width, len(problem.dealt.raw))
        null = problem.null_losses(sides)
        base = np.full(len(null), float(self.supervised))
        base[0] = 0 if problem.is_frozen else settings.reconstruction if self.supervised else _ALONE
        deviation = problem.unit_deviation * problem.records_in(sides) / batches
        prior = 1.0
        if self.supervised:
            # Like any prior, the penalties on V give way as labels mount up. Each outcome pulls
            # its own way, so together they pull as the square root of their number.
            prior = min(_AMPLE_LABELS / np.median(null[1:]), 1) ** (1 / 3) * len(null[1:]) ** 0.5
        terms = Terms(
            losses=weights * base * batches / null,
            parafac2=0 if problem.is_frozen else settings.parafac2 / deviation,
            sparsity=settings.sparsity * prior,
            anchor=settings.anchor * prior * self.supervised,
            start=self.start.V,
            ridge=problem.ridges(settings.ridge, sides),
            # The mean of several workers' steps is less noisy, and there are fewer in turn.
            rate=settings.learning_rate * min(width**0.5, _MOST_HASTE),
            memory=_EPOCHS_AVERAGED * batches / width,
        )
        return Terms(*(np.asarray(term, np.float32) for term in terms))


class _Draws(NamedTuple):
    """A line for each step through a part."""

    is_kept: np.ndarray
    order: np.ndarray
    phases: np.ndarray


def _steps(
    layout: Layout,
    scales: Scales,
    terms: Terms,
    dropout: float,
    state: Descent,
    sides: list[Side],
    draws: _Draws,
) -> tuple[Descent, np.ndarray]:
    places, sums = [(side, index) for side in sides for index in range(len(side.batches))], []
    with on_device(sides[0].common.device):
        scales, terms = jax.device_put((scales, terms))
        for is_kept, at, phase in zip(*draws, strict=True):
            side, index = places[at]
            batch = side.batches[index]
            noise = Noise(is_kept / np.float32(1 - dropout), sampled_rows(batch, phase))
            state, losses = step(
                side.common.network,
                layout,
                state,
                scales,
                terms,
                batch.inputs,
                side.frozen.get(index),
                noise,
            )
            sums.append(losses)
            if len(sums) >= _STEPS_AHEAD:
                # Each step that waits its turn holds an expanded batch.
                sums[-_STEPS_AHEAD].block_until_ready()
        state, sums = jax.device_get((state, sums))
    return state, np.sum([np.zeros_like(terms.losses), *sums], axis=0)


def _losses(parameters: Parameters, scales: Scales, sides: list[Side]) -> tuple[np.ndarray, Any]:
    nothing = np.zeros(1 + len(parameters.heads), np.float32), np.float32(0)
    each = (
        measured(side, parameters, scales, n)[:2]
        for side in sides
        for n in range(len(side.batches))
    )
    return total([nothing, *map(jax.device_get, each)])
