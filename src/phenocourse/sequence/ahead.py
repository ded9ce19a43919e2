"""Looking ahead from each record's origin, a part of the cohort at a time and where it is."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.frames import record_keys
from phenocourse.cohort.shard import Shard
from phenocourse.errors import InputError, notice, quietly
from phenocourse.running.cluster import active_client
from phenocourse.sequence.engine import Engine
from phenocourse.sequence.forecasting import Origins, note_stale, origin_time, planned
from phenocourse.sequence.heads import chunks
from phenocourse.sequence.mixtures import Predictive
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.visits import parts_of

# It takes the ids of those at risk, their origins, and the plans of all the run's records.
type Job[Result] = Callable[[pl.DataFrame, Origins, np.ndarray], Result]

_MOST_LINES = 100_000_000
_ENDED, _STALE = "ended", "stale"


@dataclass(frozen=True)
class Ahead:
    """`times` count from the origin."""

    engine: Engine
    preparation: SequencePreparation
    times: np.ndarray

    def results[Result](
        self, cohort: Cohort, origin: Any, plan: Any, job: Job[Result], lines: int
    ) -> Iterator[Result]:
        """For each run of records with any at risk. `job` gives so many `lines` a step for each."""
        start = origin_time(origin, self.preparation.schema.time_unit)
        layout = self.preparation.layout_with_ends(cohort)
        if len(cohort) * len(self.times) * lines > _MOST_LINES:
            raise InputError(
                f"That would be over {_MOST_LINES:,} lines. Ask for fewer steps or records."
            )
        plans = planned(self.preparation, plan, len(cohort), len(self.times))
        sources = cohort.sources(lazy.SHARD_CELLS if active_client() else None)
        parts, counts, is_empty = parts_of(sources), Counter[str](), True
        for found, own in parts.results(
            _called,
            parts.each(np.split(plans, np.cumsum([s.records for s in sources])[:-1])),
            parts.shared(partial(self._of_part, layout, start, job)),
        ):
            counts, is_empty = counts + own, is_empty and not found
            yield from found
        self.preparation.log_differences(cohort, counts)
        note_stale(counts[_STALE])
        if counts[_ENDED] and origin is None and self.engine.has_death:
            notice(
                f"{counts[_ENDED]:,} records had their event after their last row. They are "
                "forecast from that row, as if that were not known."
            )
        if is_empty:
            raise InputError(
                "No record has a row by the origin, and is still at risk then. Choose another "
                "origin."
            )

    def keys(self, ids: pl.DataFrame, origins: Origins) -> pl.DataFrame:
        steps = pl.DataFrame({"step": np.arange(1, len(self.times) + 1)})
        keys = ids.join(steps, how="cross", maintain_order="left_right")
        return keys.with_columns(time=(origins.times[:, None] + self.times).ravel())

    def forecast(
        self,
        columns: np.ndarray,
        level: float,
        ids: pl.DataFrame,
        origins: Origins,
        plan: np.ndarray,
    ) -> tuple[pl.DataFrame, int]:
        """Also how many records' forecasts are cut off."""
        scales, found = self.preparation.columns, []
        for belief, doses in origins.rolled(self.engine, self.preparation, self.times, plan):
            expected = Predictive(self.engine.expected(belief, doses), scales)
            each = (expected.of(slice(None), j) for j in columns)
            found.append(
                [
                    [one.mean(), one.quantile(0.5 - level / 2), one.quantile(0.5 + level / 2)]
                    for one in each
                ]
            )
        if not np.isfinite(values := np.array(found).transpose(2, 3, 0, 1)).all():
            raise InputError(
                "The model's drift grows without bound so far ahead. Choose nearer horizons."
            )
        capped = int((values[2] >= scales.most[columns]).any((1, 2)).sum())
        mean, lower, upper = values.reshape(3, -1)
        shown = pl.DataFrame({"feature": scales.indicators.names})[columns]
        keys = self.keys(ids, origins).join(shown, how="cross", maintain_order="left_right")
        return keys.with_columns(mean=mean, lower=lower, upper=upper), capped

    def _of_part[Result](
        self,
        layout: Callable[..., Shard],
        start: float | None,
        job: Job[Result],
        part: Shard,
        plans: np.ndarray,
    ) -> tuple[list[Result], Counter[str]]:
        """What there is to say is counted, as a worker's log is not the user's."""
        found, counts, done = [], Counter[str](), 0
        for shard in filter(len, chunks(self.preparation, layout(part, notes=counts))):
            with quietly():
                origins = Origins.of(self.engine, self.preparation, shard, start)
            if origins:
                ids = record_keys(shard)[origins.records]
                found.append(job(ids, origins, plans[done : done + len(shard)]))
                counts[_ENDED] += int((shard.event_kinds[origins.records] > 0).sum())
                counts[_STALE] += origins.stale
            done += len(shard)
        return found, counts


def _called[Result](
    part: Shard, plans: np.ndarray, job: Callable[[Shard, np.ndarray], Result]
) -> Result:
    return job(part, plans)
