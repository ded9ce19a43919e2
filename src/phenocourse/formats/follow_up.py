"""How follow-up ends in a database: by death, or by censoring."""

from dataclasses import replace

import numpy as np
import polars as pl

from phenocourse.cohort.built import Ledger
from phenocourse.files.dates import DAY
from phenocourse.files.names import is_among
from phenocourse.formats.mapping import time_of
from phenocourse.formats.request import Request

# A hospital's own records hold deaths up to about this long after a person's last event.
_MAX_RECORDING_DELAY = 30 * DAY
# A source is taken to have a link to a death registry if this fraction of its deaths is later.
_MIN_LINKED_FRACTION = 0.1
_REGISTRY_WINDOW_QUANTILE = 0.99


def add_event_to_outcomes(request: Request) -> Request:
    """Return `request` with its `event` option among its `outcomes`, as for a plain table."""
    event, outcomes = request.options.event, request.options.outcomes or []
    if event is None or is_among(event, outcomes):
        return request
    return replace(request, options=replace(request.options, outcomes=[*outcomes, event]))


def infer_follow_up_end(last_seen: pl.Series, died: pl.Series, ledger: Ledger) -> pl.Series:
    """Return until when each person's death would have been recorded, in seconds.

    This serves sources that state no observation period. If they record deaths for some time
    after a person's last event, as MIMIC-IV does for a year, survivors are known to be alive for
    equally long. No follow-up passes the latest time in the source.
    """
    delays = (died - last_seen).drop_nulls().clip(0).to_numpy()
    is_recent = delays <= _MAX_RECORDING_DELAY
    if len(delays) and np.mean(~is_recent) >= _MIN_LINKED_FRACTION:
        window = np.quantile(delays, _REGISTRY_WINDOW_QUANTILE, method="higher")
    else:
        window = delays[is_recent].max(initial=0)
    if window < DAY:
        return last_seen
    ledger.note(
        "survivors followed past their last event, for as long as deaths are recorded",
        (died.is_null() & last_seen.is_not_null()).sum(),
    )
    return (last_seen + window).clip(upper_bound=pl.concat([last_seen, died]).max())


def add_death_outcome(records: pl.DataFrame) -> pl.DataFrame:
    """Add the outcome `death` and its time, from the columns `died` and `followed`.

    A death after the day on which follow-up ends is censored there, as a survivor is. A record
    with no end of follow-up has no label, unless no record has one.
    """
    died, followed = pl.col("died"), pl.col("followed")
    is_observed = died.is_not_null() & (died < followed + DAY).fill_null(True)
    has_label = followed.is_not_null() | (followed.count() == 0)
    return records.with_columns(
        pl.when(is_observed).then(died).otherwise(followed).alias(time_of("death")),
        death=pl.when(has_label).then(is_observed.cast(pl.Float64)),
        is_death_censored=died.is_not_null() & ~is_observed,
    )
