"""The last pass over the training records: intercepts, and what each phenotype's records
are like.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import polars as pl

from phenocourse.cohort.shard import Shard, record_runs
from phenocourse.running.parts import total
from phenocourse.tensor.multipar.batches import in_order
from phenocourse.tensor.multipar.dealing import Common, Side
from phenocourse.tensor.multipar.network import Parameters, Scales
from phenocourse.tensor.multipar.problem import BOTH, Problem, measured
from phenocourse.tensor.multipar.profiles import Profiles, Sums
from phenocourse.tensor.strength_scale import StrengthScale

_CELLS_AT_ONCE = 2**21


class _Seen(NamedTuple):
    """A part's strengths, and for each outcome its logits beside their targets."""

    strengths: np.ndarray
    pairs: list[tuple[np.ndarray, np.ndarray]]


def finished(
    problem: Problem, parameters: Parameters, persons: list[str]
) -> tuple[Scales, Profiles]:
    """The intercepts are those at which the training predictions add up to the outcomes."""
    dealt = problem.dealt
    seen = problem.parts(BOTH).state(partial(_seen, parameters, problem.scales, dealt.stride))
    strengths, pairs = zip(*seen.results(_summary), strict=True)
    intercepts = tuple(
        (intercept + task.intercept_shift(*map(np.concatenate, zip(*own, strict=True)))).astype(
            np.float32
        )
        for task, intercept, *own in zip(
            problem.preparation.tasks, problem.scales.intercepts, *pairs, strict=True
        )
    )
    scale = StrengthScale.from_strengths(np.concatenate(strengths))
    is_first = pl.Series(persons).is_first_distinct().to_numpy()
    firsts = dealt.raw.each([is_first[own] for own in dealt.positions])
    sums = dealt.raw.sum(partial(_sums, scale), dealt.common, seen, firsts)
    return problem.scales._replace(intercepts=intercepts), Profiles.of(sums, scale)


def _seen(parameters: Parameters, scales: Scales, stride: int, sides: list[Side]) -> _Seen:
    strengths, pairs = [], []
    for side in sides:
        for index, batch in enumerate(side.batches):
            found = measured(side, parameters, scales, index)
            summaries, logits, targets = jax.device_get(
                (found.reading.summaries, found.logits, batch.held.targets)
            )
            strengths.append((batch.records, batch.by_record(summaries)[:, 0].copy()))
            pairs.append([(own[t == t], t[t == t]) for own, t in zip(logits, targets, strict=True)])
    by_task = (zip(*own, strict=True) for own in zip(*pairs, strict=True))
    return _Seen(
        in_order(strengths),
        [
            (np.concatenate(logits)[::stride].copy(), np.concatenate(targets)[::stride].copy())
            for logits, targets in by_task
        ],
    )


def _summary(seen: _Seen) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    return seen.strengths, seen.pairs


def _sums(
    scale: StrengthScale,
    raw: Shard,
    common: Common,
    seen: _Seen,
    is_first: np.ndarray,
) -> Sums:
    dominant, rank = scale.find_dominant(seen.strengths), seen.strengths.shape[1]
    return total(
        Sums.of(
            common.preparation.columns,
            common.layout(raw.take(run)),
            dominant[run],
            is_first[run],
            rank,
        )
        for run in record_runs(raw.offsets, raw.features.shape[1], _CELLS_AT_ONCE)
    )
