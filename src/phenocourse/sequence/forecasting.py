"""Rolling records forward from an origin, under a plan of treatments."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort.clock import duration
from phenocourse.cohort.risk_set import is_at_risk
from phenocourse.cohort.schema import Schema, Variable, names
from phenocourse.cohort.shard import ROUNDING, Shard, per_record
from phenocourse.errors import InputError, notice, suggestion
from phenocourse.files.cells import as_text
from phenocourse.files.names import positions
from phenocourse.sequence.engine import Belief, Engine, taken
from phenocourse.sequence.preparation import SequencePreparation

MOST_STEPS = 1000
_STALE = 3


def times_ahead(preparation: SequencePreparation, steps: Any, horizons: Any) -> np.ndarray:
    clock, unit = preparation.clock, preparation.schema.time_unit
    if (steps is None) == (horizons is None):
        raise InputError("Give one of steps and horizons.")
    if steps is not None:
        if clock.is_continuous and not clock.is_even:
            raise InputError(
                "The rows are not evenly spaced, so a step has no length. Give horizons."
            )
        return clock.usual * np.arange(1, whole_number(steps, "steps", MOST_STEPS) + 1)
    if not (clock.is_continuous or clock.is_even):
        raise InputError("This model counts rows, and not time. Give steps.")
    listed: list[Any] = [horizons] if np.isscalar(horizons) else list(horizons)
    times = np.array([duration(time, unit) for time in listed])
    if not (
        0 < len(times) <= MOST_STEPS
        and (np.diff(times, prepend=0) > 0).all()
        and times[-1] < 1e6 * clock.usual
    ):
        raise InputError(
            f"horizons must be 1 to {MOST_STEPS:,} rising times above 0, and under a million "
            "usual gaps."
        )
    return times


def origin_time(origin: Any, unit: str | None) -> float | None:
    if isinstance(origin, date) or re.search(r"\d[-/.]\d+[-/.]\d", str(origin)):
        raise InputError(
            "origin is a time since each record's start, such as '2y'. To count from a date, "
            "read the data with that date as its origin."
        )
    return None if origin is None else duration(origin, unit)


def whole_number(value: Any, name: str, most: int) -> int:
    if not (isinstance(value, Integral) and 1 <= int(value) <= most):
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
    return int(value)


def planned(preparation: SequencePreparation, plan: Any, records: int, steps: int) -> np.ndarray:
    """Stored treatments as records by steps by treatments; NaN where the plan is silent."""
    found = _planned(preparation.schema, plan, records, steps)
    preparation.treatments.check_plan(
        found[:1] if plan is None or isinstance(plan, Mapping) else found
    )
    return found


def _planned(schema: Schema, plan: Any, records: int, steps: int) -> np.ndarray:
    variables, shape = schema.treatments, (records, steps, len(schema.treatments))
    if plan is None:
        return np.broadcast_to(np.nan, shape)
    if not variables:
        raise InputError("The model has no treatments. Fit it to data read with some.")
    if not isinstance(plan, Mapping):
        given = np.asarray(plan)
        if given.shape != shape:
            raise InputError(
                f"treatments must be records by steps by treatments, {shape}, or a plan such as "
                f"{{{variables[0].name!r}: value}}."
            )
        return np.stack([stored(v, given[..., j]) for j, v in enumerate(variables)], axis=2)
    one = np.full(shape[1:], np.nan)
    for (name, values), j in zip(
        plan.items(), positions(list(map(str, plan)), names(variables)), strict=True
    ):
        if j < 0:
            raise InputError(
                f"The model has no treatment {name!r}. {suggestion(str(name), names(variables))}"
            )
        if np.ndim(values) > 1 or np.size(values) not in (1, steps):
            raise InputError(f"Give {name!r} one value, or one for each of the {steps} steps.")
        one[:, j] = stored(variables[j], np.asarray(values))
    return np.broadcast_to(one, shape)


def stored(variable: Variable, values: np.ndarray) -> np.ndarray:
    if values.dtype == object and any(value is None for value in values.flat):
        raise InputError(f"The plan leaves {variable.name!r} blank. Give a value, or drop it.")
    if variable.categories:
        seen, place = np.unique(values, return_inverse=True)
        labels = as_text(pl.Series(seen.tolist()), blanks=[]).to_list()
        codes = np.array(positions(labels, variable.categories))
        if (codes < 0).any():
            label = labels[(codes < 0).argmax()]
            raise InputError(
                f"{variable.name!r} has no {label!r}. {suggestion(label, variable.categories)}"
            )
        return codes[place].reshape(values.shape).astype(float)
    bad = InputError(f"The treatment {variable.name!r} takes numbers, with no blanks.")
    try:
        numbers = values.astype(float)
    except ValueError as error:
        raise bad from error
    if not np.isfinite(numbers).all():
        raise bad
    return numbers


def note_stale(records: int) -> None:
    if records:
        notice(
            f"{records:,} records were last seen over {_STALE} usual gaps before the origin, and "
            "are taken to be still at risk. To know, read the data with follow_up and event."
        )


@dataclass(frozen=True)
class Origins:
    """The `records` of a shard that are at risk, with what is known of them at their `times`.

    A discrete model's `belief` is at the last whole step, which is `lag` earlier.
    """

    records: np.ndarray
    times: np.ndarray
    lag: np.ndarray
    belief: Belief
    treatments: np.ndarray
    covariates: np.ndarray
    # Each record's last row by then, in the shard.
    rows: np.ndarray
    # How many were last seen long before.
    stale: int

    @classmethod
    def of(
        cls, engine: Engine, preparation: SequencePreparation, shard: Shard, origin: float | None
    ) -> Origins | None:
        """No row after the origin is read."""
        is_included, starts = np.ones(len(shard), bool), shard.offsets[:-1]
        if origin is not None:
            shard = shard.keep_rows(shard.times <= origin + ROUNDING)
            is_included = is_at_risk(shard, origin)
        elif engine.has_death:
            last_times = per_record(np.maximum, shard.times, shard.offsets, np.nan)
            is_included = ~((shard.event_kinds > 0) & (shard.follow_up < last_times - ROUNDING))
        if not len(records := np.flatnonzero(is_included & (shard.lengths > 0))):
            return None
        shard = shard.take(records)
        visits, last = preparation.encoded(shard), shard.offsets[1:] - 1
        belief, alive = engine.survivors(taken(engine.beliefs(visits, False), last))
        times = shard.times[last] if origin is None else np.full(len(last), origin)
        clock = preparation.clock
        lead = ((times - shard.times[last]) / clock.usual).clip(0) * (
            clock.is_continuous or clock.is_even
        )
        steps = lead if clock.is_continuous else np.floor(lead + 1e-6)
        stale = int(((lead > _STALE) & np.isnan(shard.follow_up) & (alive > 0)).sum())
        note_stale(stale)
        if steps.any():
            belief = engine.survivors(
                engine.advanced(belief, steps, visits.treatments[last], visits.covariates)
            )[0]
        if not len(at := np.flatnonzero(alive > 0)):
            return None
        lag = (lead - steps) * clock.usual
        return cls(
            records[at],
            times[at],
            lag[at],
            taken(belief, at),
            shard.treatments[last[at]],
            visits.covariates[at],
            (starts[records] + shard.lengths - 1)[at],
            stale,
        )

    def rolled(
        self, engine: Engine, preparation: SequencePreparation, ahead: np.ndarray, plan: np.ndarray
    ) -> Iterator[tuple[Belief, np.ndarray]]:
        """The belief at each time ahead, and the doses on the way there."""
        belief = self.belief
        for step, gap in enumerate(np.diff(ahead, prepend=0)):
            own = plan[self.records, step]
            doses = preparation.treatments(np.where(own == own, own, self.treatments))
            gaps = preparation.steps(gap + self.lag * (step == 0))
            belief = engine.advanced(belief, gaps, doses, self.covariates)
            yield belief, doses
