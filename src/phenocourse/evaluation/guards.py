"""Checks against fooling oneself: inputs that give the outcome away, and data that has shifted."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.schema import Schema
from phenocourse.core.reference import Reference, compare_with_reference, sampled_people
from phenocourse.core.tasks import Task
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.summaries import COUNT, LENGTH, Summariser
from phenocourse.evaluation.targets import Target

# An AUROC, or a rank correlation. How long a record is should say little, so less is allowed it.
_TOO_TELLING, _TOO_TELLING_A_LENGTH = 0.95, 0.9
# A sign that is all but certain need not be in every record with the event.
_SURE, _SURE_SHARE = 0.98, 1 / 3
_SHOWN = 3
_MOST_LINES = 20_000


def single_inputs(schema: Schema, tasks: Sequence[Task], data: LaidOut) -> Iterator[dict[str, Any]]:
    """For each outcome, the inputs that tell most by themselves, and the length of the record."""
    rng, shard = np.random.default_rng(0), data.outline
    for dynamic in sorted({task.dynamic for task in tasks}):
        own = [task for task in tasks if task.dynamic == dynamic]
        lines = len(shard.times) if dynamic else len(shard)
        has_event = np.any([task.strata(shard) for task in own], axis=0)
        # Ranks don't depend on how common an event is, so its records are kept first.
        room = max(_MOST_LINES * len(shard) // max(lines, 1) // 2, 100)
        order = rng.permutation(np.argsort(shard.ids))
        is_cut = lines > _MOST_LINES
        sample = (
            data.take(np.r_[order[has_event[order]][:room], order[~has_event[order]][:room]])
            if is_cut
            else data
        )
        summariser = Summariser.of(schema, sample, dynamic, own)
        outline = sample.outline
        summaries = summariser.at(sample, np.arange(len(outline.times if dynamic else outline)))
        for task in own:
            ranks = None
            for target in Target.all_of(task, outline, outline.person_of_record, {}):
                if target.is_scorable and not target.is_event_free:
                    is_known = target.weights > 0
                    x = summaries[target.lines[is_known]]
                    ranks = _ranks(x) if ranks is None else ranks
                    yield from _telling(target, summariser, x, ranks, is_known)


def _ranks(x: np.ndarray) -> np.ndarray:
    """From -1/2 to 1/2. A blank is in the middle, where it says nothing."""
    ranks = np.zeros(x.shape[::-1], np.float32)
    for column, ranked in zip(np.ascontiguousarray(x.T), ranks, strict=True):
        if len(given := np.flatnonzero(column == column)):
            filled = np.nan_to_num(column, nan=np.median(column[given]))
            _, place, ties = np.unique(filled, return_inverse=True, return_counts=True)
            ranked[:] = (np.cumsum(ties) - ties / 2)[place] / len(column) - 0.5
    return ranks.T


def _telling(
    target: Target, summariser: Summariser, x: np.ndarray, ranks: np.ndarray, is_known: np.ndarray
) -> Iterator[dict[str, Any]]:
    truth, columns = target.truth[is_known], summariser.columns
    is_sure = np.zeros(len(columns), bool)
    if target.is_risk:
        scores = 0.5 + np.abs(ranks[truth].mean(0) - ranks[~truth].mean(0))
        is_count = np.isin(np.arange(len(columns)), summariser.of_kind(COUNT))
        low, high = np.fmin.reduce(x), np.fmax.reduce(x)
        is_flag = ~((x > low) & (x < high)).any(0)
        for sign in (is_count & (x > 0), is_flag & (x == high), is_flag & (x == low)):
            has, lacks = sign[truth].sum(0), sign[~truth].sum(0)
            is_sure |= (has >= _SURE_SHARE * truth.sum()) & (
                lacks <= (1 - _SURE) * np.minimum(has, (~truth).sum())
            )
    else:
        order = _ranks(truth[:, None])[:, 0]
        scores = np.abs(order @ ranks) / (
            np.linalg.norm(order) * np.linalg.norm(ranks, axis=0) + 1e-12
        )
    seen: set[str] = set()
    for j in np.lexsort((-scores, ~is_sure)):
        name, kind = columns[j]
        is_length = kind == LENGTH
        name, kind = (kind, name) if is_length else (name, kind)
        is_flagged = is_sure[j] or scores[j] >= (
            _TOO_TELLING_A_LENGTH if is_length else _TOO_TELLING
        )
        if name not in seen and (len(seen) < _SHOWN or is_flagged or is_length):
            seen.add(name)
            yield {
                "outcome": target.name,
                "input": name,
                "summary": "presence" if is_sure[j] else kind,
                "metric": "auroc" if target.is_risk else "rank_correlation",
                "score": min(float(scores[j]), 1.0),
                "flagged": bool(is_flagged),
            }


def other_design(model: Schema, data: Schema, has_plain_labels: bool) -> Iterator[str]:
    """A later prediction, or a shorter gap, makes the task easier."""
    ours, theirs = model.design, data.design
    scale = (
        SECONDS_IN[data.time_unit] / SECONDS_IN[model.time_unit]
        if data.time_unit and model.time_unit
        else 1
    )
    parts = ("prediction_time", "gap", "horizon")[: 2 + has_plain_labels]
    one, other = (np.array([getattr(d, part) for part in parts], float) for d in (ours, theirs))
    if ours.per_record != theirs.per_record or not np.allclose(one, other * scale, equal_nan=True):
        yield (
            f"The model was fitted with {ours.describe(model.time_unit)}, but is scored with "
            f"{theirs.describe(data.time_unit)}. These are the scores of another task."
        )


def shifts(reference: Reference, schema: Schema, cohort: Cohort) -> Iterator[dict[str, Any]]:
    """Compare a sample of the people in `cohort` with `reference`, input by input."""
    sample = aligned(sampled_people(cohort), cohort.schema, schema.without_outcomes())
    return compare_with_reference(reference, schema, sample)
