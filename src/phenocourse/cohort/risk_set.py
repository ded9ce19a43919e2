"""Who is at risk when: from a record's entry until its event or censoring, as given.

These functions take shards whose `follow_up` counts from time zero. An unknown entry or
follow-up sets no limit.
"""

from collections.abc import Iterable

import numpy as np

from phenocourse.cohort.cohort import Cohort
from phenocourse.cohort.design import COMPETING_KIND
from phenocourse.cohort.shard import ROUNDING, Shard, per_record


def is_at_risk(shard: Shard, times: np.ndarray | float) -> np.ndarray:
    """Return whether each record has entered by its time, and has not yet left or had its event."""
    has_event = shard.event_kinds > 0
    has_left = shard.follow_up < times + np.where(has_event, ROUNDING, -ROUNDING)
    return ~(has_left | (shard.entry_times > times + ROUNDING))


def is_row_followed(shard: Shard) -> np.ndarray:
    """Return whether each row lies between its record's entry and its end of follow-up."""
    record = shard.record_of_row
    is_early = shard.times < shard.entry_times[record] - ROUNDING
    return ~(is_early | (shard.times > shard.follow_up[record] + ROUNDING))


def select_followed_rows(shard: Shard) -> Shard:
    """Return the same records with only the rows from their entry to their end of follow-up."""
    is_followed = is_row_followed(shard)
    return shard if is_followed.all() else shard.keep_rows(is_followed)


def select_baseline_rows(shard: Shard) -> Shard:
    """Return the same records with only their first row at or after their entry."""
    shard = shard.keep_rows(~(shard.times < shard.entry_times[shard.record_of_row] - ROUNDING))
    return shard.keep_rows(shard.is_first)


def select_at_risk_at_last_row(shard: Shard) -> Shard:
    """Return the records that are at risk at the time of their last row."""
    last_times = per_record(np.maximum, shard.times, shard.offsets, np.nan)
    return shard.take(np.flatnonzero(is_at_risk(shard, last_times)))


def list_exposure_intervals(shard: Shard) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Split the time at risk at each row.

    Returns
    -------
    rows, starts, ends, is_event : ndarray
        For each interval: the latest row by its start, its two times, and whether the event
        ends it. Time before a record's first row is not at risk, as the record had to reach it.
    """
    record = shard.record_of_row
    follow_up = shard.follow_up[record]
    next_times = np.where(np.diff(record, append=-1) != 0, np.inf, np.roll(shard.times, -1))
    starts = np.fmax(shard.times, shard.entry_times[record])
    is_final = next_times >= follow_up - ROUNDING
    ends = np.where(is_final, follow_up, next_times)
    is_event = is_final & (shard.event_kinds[record] > 0)
    is_event_at_first_row = is_event & shard.is_first & (np.abs(ends - starts) <= ROUNDING)
    rows = np.flatnonzero((ends > starts + ROUNDING) | is_event_at_first_row)
    return rows, starts[rows], np.maximum(ends, starts)[rows], is_event[rows]


def has_competing_event(cohort: Cohort) -> bool:
    """Return whether a second kind of event, such as discharge, competes with a binary one."""
    event = cohort.schema.event
    return bool(event and event.is_single_event) and any(
        (shard.event_kinds == COMPETING_KIND).any() for shard in cohort.outline().shards
    )


def count_observed_events(shards: Iterable[Shard], excludes_competing: bool) -> int:
    """Return the number of events that happened while their record was at risk."""
    count = 0
    for shard in shards:
        rows, *_, is_event = list_exposure_intervals(shard)
        kinds = shard.event_kinds[shard.record_of_row[rows[is_event]]]
        count += int(np.sum(kinds != COMPETING_KIND)) if excludes_competing else len(kinds)
    return count
