"""Refusing to predict a static outcome from records whose ends can reveal it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import duration_text
from phenocourse.cohort.design import ASSUMED_AT_RISK, propose_prediction_time
from phenocourse.cohort.schema import Variable, names
from phenocourse.cohort.shard import per_record
from phenocourse.errors import InputError, listing

# Records share a window if, in each class of each outcome, at most `_MAX_OUTLIER_SHARE` of them
# end further than `_WINDOW_TOLERANCE` of the window's length from its end.
_WINDOW_TOLERANCE = 0.1
_MAX_OUTLIER_SHARE = 0.1
_NEAR_LIMIT_SHARE = 0.75
_MAX_RANK_SHORTFALL = 0.15


def check_prediction_time(cohort: Cohort) -> None:
    """Raise InputError if static outcomes would see records up to ends that differ.

    That is so with no prediction time, or with one that the records do not reach. Arrays are
    exempt: their author has already chosen each record's rows.
    """
    schema, limit = cohort.schema, cohort.schema.design.prediction_time
    is_read = cohort.reading.get("format", "arrays") != "arrays"
    is_unverified = limit is not None and ASSUMED_AT_RISK in cohort.notes
    if schema.design.retrospective or not (
        is_read and schema.static_outcomes and (cohort.reads_whole_records or is_unverified)
    ):
        return
    starts, ends, labels = _collect_extents(cohort)
    if not len(ends):
        return
    strata = _list_strata(schema.static_outcomes, labels)
    # On an age scale, windows of one length end at different times.
    if _has_common_end(ends - starts, strata) or (
        _has_common_end(ends - np.median(starts), strata) and np.median(ends) > starts.max()
    ):
        return
    if limit is not None:
        # Sparse measurements end at different times too, but near the limit, and for everyone.
        is_near_limit = np.quantile(ends, 0.9) >= _NEAR_LIMIT_SHARE * limit
        if is_near_limit and not any(_ends_earlier(ends, stratum) for stratum in strata):
            return
        raise InputError(
            f"Records end at different times before prediction_time={limit:g}, and some may no "
            "longer be at risk then. Choose an earlier prediction_time, or set follow_up "
            f"(--follow-up): a column, or {limit:g} if all the records reached that time."
        )
    time, share = propose_prediction_time(starts, ends)
    span = f" ({duration_text(time, schema.time_unit)})" if schema.time_unit else ""
    raise InputError(
        f"The records end at different times, so whole records can reveal "
        f"{listing(names(schema.static_outcomes))} and flatter the scores. Read the data with "
        f"prediction_time (--prediction-time): at {time:g}{span}, {share:.0%} of the records are "
        "still observed. To use whole records on purpose, set prediction_time='end'; the results "
        "are then labelled retrospective. To predict nothing, fit with outcomes=[]."
    )


def waive_prediction_time_check(cohort: Cohort) -> Cohort:
    """Return a part of a fitted model's data, in a form that `check_prediction_time` accepts."""
    if cohort.reads_whole_records:
        return cohort.as_retrospective()
    notes = {reason: count for reason, count in cohort.notes.items() if reason != ASSUMED_AT_RISK}
    return replace(cohort, notes=notes)


def _collect_extents(cohort: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first time, last time and labels of each labelled record that has rows."""
    shards = cohort.outline().shards
    table = np.concatenate(
        [
            np.column_stack(
                [
                    per_record(np.fmin, shard.times, shard.offsets, np.nan),
                    per_record(np.fmax, shard.times, shard.offsets, np.nan),
                    shard.static_outcomes,
                ]
            )
            for shard in shards
        ]
    )
    table = table[~np.isnan(table[:, 0]) & ~np.isnan(table[:, 2:]).all(1)]
    return table[:, 0], table[:, 1], table[:, 2:]


def _list_strata(outcomes: Sequence[Variable], labels: np.ndarray) -> list[np.ndarray]:
    """Return a mask for each class of each outcome, or for each quartile of a continuous one."""
    strata = []
    for variable, values in zip(outcomes, labels.T, strict=True):
        is_known = ~np.isnan(values)
        if variable.kind == "continuous" and is_known.any():
            values = np.searchsorted(np.quantile(values[is_known], [0.25, 0.5, 0.75]), values)
        strata += [is_known & (values == value) for value in np.unique(values[is_known])]
    return strata


def _has_common_end(lengths: np.ndarray, strata: Sequence[np.ndarray]) -> bool:
    window = np.median(lengths)
    is_outlier = np.abs(lengths - window) > _WINDOW_TOLERANCE * window
    return all(is_outlier[stratum].mean() <= _MAX_OUTLIER_SHARE for stratum in strata)


def _ends_earlier(ends: np.ndarray, stratum: np.ndarray) -> bool:
    """Return whether the records of `stratum` end far earlier than the rest (Mann-Whitney)."""
    stratum_ends, other_ends = ends[stratum], np.sort(ends[~stratum])
    if not len(other_ends):
        return False
    ranks = sum(np.searchsorted(other_ends, stratum_ends, side) for side in ("left", "right"))
    shortfall = 0.5 - np.mean(ranks) / (2 * len(other_ends))
    standard_error = np.sqrt((1 / len(stratum_ends) + 1 / len(other_ends)) / 12)
    return bool(shortfall > max(_MAX_RANK_SHORTFALL, 3 * standard_error))
