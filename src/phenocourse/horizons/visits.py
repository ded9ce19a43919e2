"""From a record's visits: what was known at baseline, and the marker at each horizon."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phenocourse.cohort.clock import duration, duration_text
from phenocourse.cohort.shard import ROUNDING, Shard, carried_forward, per_record
from phenocourse.errors import InputError, listing


@dataclass(frozen=True)
class Schedule:
    """`times` after baseline, in the cohort's unit. A visit counts within `windows` of each."""

    times: list[float]
    windows: list[float]
    labels: list[str]

    @classmethod
    def of(cls, times: Sequence[str], window: Sequence[str] | None, unit: str | None) -> Schedule:
        after = np.array([duration(time, unit) for time in times])
        gaps = np.diff(after, prepend=0)
        if not (np.isfinite(after).all() and (gaps > 0).all()):
            raise InputError(
                f"times must be above 0, and each later than the last, not {listing(times)}."
            )
        widths = np.minimum(gaps, np.r_[gaps[1:], np.inf]) / 2
        if window:
            given = np.array([duration(width, unit) for width in window])
            if len(given) not in (1, len(after)) or not (given >= 0).all():
                raise InputError(
                    "window must be a duration of 0 or more, or one for each of the "
                    f"{len(after)} times."
                )
            widths = np.broadcast_to(given, after.shape)
        labels = [
            duration_text(time, unit) if unit and text[-1].isdigit() else text
            for text, time in zip(times, after, strict=True)
        ]
        return cls(after.tolist(), widths.tolist(), labels)

    def targets(self, shard: Shard, marker: np.ndarray) -> np.ndarray:
        """Records by horizons. A visit serves its nearest horizon alone; ties go to the earlier."""
        rows = np.flatnonzero(~np.isnan(marker) & ~shard.is_in_time)
        record = shard.record_of_row[rows]
        since = shard.times[rows] - shard.prediction_times[record]
        # Rounded, so that a tie is one in any unit of time.
        away = (np.abs(since[:, None] - self.times) / self.times[-1]).round(9)
        away[away > np.array(self.windows) / self.times[-1] + ROUNDING] = np.inf
        horizon, distance = away.argmin(1), away.min(1)
        order = np.argsort(distance, kind="stable")[: np.isfinite(distance).sum()]
        cells, first = np.unique((record * len(self.times) + horizon)[order], return_index=True)
        found = np.full((len(shard), len(self.times)), np.nan)
        found.flat[cells] = marker[rows[order[first]]]
        return found


def first_times(shard: Shard) -> np.ndarray:
    return per_record(np.minimum, shard.times.astype(float), shard.offsets, 0.0)


def latest(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each record's last known value in each column."""
    is_filled = np.diff(offsets) > 0
    found = np.full((len(is_filled), values.shape[1]), np.nan)
    values = carried_forward(values, offsets) if len(values) > is_filled.sum() else values
    found[is_filled] = values[offsets[1:][is_filled] - 1]
    return found
