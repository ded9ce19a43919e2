"""From the settings and a training cohort to its layout. What can't be fitted is refused here."""

from dataclasses import replace

import numpy as np

from phenocourse.cohort import Cohort, splits
from phenocourse.cohort.clock import duration, duration_text
from phenocourse.cohort.schema import Schema, Variable, names
from phenocourse.cohort.shard import ROUNDING, Shard
from phenocourse.core.columns import AmountColumns
from phenocourse.core.features import common_categories
from phenocourse.core.scores import FEWEST_RECORDS, Indicators
from phenocourse.core.tasks import Task
from phenocourse.errors import InputError, listing, notice, suggestion
from phenocourse.files.names import positions
from phenocourse.horizons.layout import Layout
from phenocourse.horizons.settings import FusedSparseGroupLassoSettings as Settings
from phenocourse.horizons.visits import Schedule, first_times

_MOST_HORIZONS = 100
_FAR = 0.15
_LARGEST_TARGET = 1e100


def planned(cohort: Cohort, settings: Settings) -> Layout:
    if not len(cohort):
        raise InputError("The cohort has no records.")
    schema, whole = cohort.schema, cohort.stacked()
    marker = _marker(schema, settings)
    schedule = _schedule(schema, settings)
    if schedule and marker:
        outcomes = tuple(
            Variable(f"{marker.name} at {label}", unit=marker.unit) for label in schedule.labels
        )
    else:
        outcomes = _outcomes(cohort, settings.outcomes)
    if len(outcomes) > _MOST_HORIZONS:
        raise InputError(f"There are over {_MOST_HORIZONS} horizons. Choose fewer.")
    source = replace(
        schema,
        features=common_categories(schema.features, whole.features, whole.person_of_row),
        covariates=common_categories(schema.covariates, whole.covariates, whole.person_of_record),
        treatments=common_categories(schema.treatments, whole.treatments, whole.person_of_row),
        static_outcomes=() if schedule else outcomes,
        dynamic_outcomes=tuple(v for v in schema.dynamic_outcomes if v == marker),
        groups=(),
    )
    indicators = Indicators(source.features)
    layout = Layout(
        source,
        AmountColumns(indicators, False, np.zeros(len(indicators.owners))),
        source,
        *_baseline(schema, whole, settings),
        marker.name if marker else None,
        schedule,
    )
    source = replace(source, design=layout.timed(cohort).schema.design)
    laid_out = replace(
        source,
        covariates=source.covariates + source.treatments,
        treatments=(),
        static_outcomes=outcomes,
        dynamic_outcomes=(),
    )
    layout = replace(layout, schema=laid_out, source=source)
    if schedule:
        _check_times(
            schedule, layout.times_of_targets(cohort), schema.time_unit, bool(settings.window)
        )
    return layout


def _check_times(
    schedule: Schedule, measured: np.ndarray, unit: str | None, is_asked: bool
) -> None:
    """Where follow-up runs out, the nearest visits are all early, and easier to predict."""
    for label, time, own in zip(schedule.labels, schedule.times, measured.T, strict=True):
        own = own[own == own]
        if (
            len(own) >= FEWEST_RECORDS
            and abs((usual := float(np.median(own))) - time) > _FAR * time
        ):
            words = (
                f"The visits nearest to {label} are typically at "
                f"{duration_text(float(f'{usual:.2g}'), unit)}."
            )
            if not is_asked:
                raise InputError(f"{words} Choose times at which people were seen, or set window.")
            notice(words)


def with_tasks(layout: Layout, shard: Shard) -> Layout:
    """`shard` is the training cohort, laid out."""
    outcomes, person = layout.schema.static_outcomes, splits.people_of(shard.persons.tolist())
    for t, (outcome, labels) in enumerate(zip(outcomes, shard.static_outcomes.T, strict=True)):
        if (people := len(np.unique(person[~np.isnan(labels)]))) < FEWEST_RECORDS:
            whom = f"targets for under {FEWEST_RECORDS} people" if people else "no targets"
            raise InputError(f"The horizon {outcome.name!r} has {whom}. {_fix(layout, t)}")
        if np.nanmax(np.abs(labels)) > _LARGEST_TARGET:
            raise InputError(f"{outcome.name!r} has values too large to square. Correct them.")
        if np.nanmin(labels) == np.nanmax(labels):
            raise InputError(f"{outcome.name!r} is the same for everyone. Leave that horizon out.")
    return replace(
        layout, tasks=[Task(v, False, t).fitted([shard]) for t, v in enumerate(outcomes)]
    )


def _fix(layout: Layout, horizon: int) -> str:
    if not layout.schedule:
        return "Leave it out of outcomes."
    window = duration_text(layout.schedule.windows[horizon], layout.schema.time_unit)
    cut = " Reading with prediction_time drops the later visits: use baseline instead."
    return (
        f"A visit must be within {window} of it. Leave it out of times, widen window, or check "
        f"time_unit.{cut * (layout.start == 'given')}"
    )


def _schedule(schema: Schema, settings: Settings) -> Schedule | None:
    if not settings.times:
        if settings.window:
            raise InputError("window is for the visits near times (--times). Drop it.")
        return None
    if settings.outcomes or not settings.marker:
        raise InputError(
            "times builds the targets from one feature. Name that as marker (--marker), and give "
            "no outcomes."
        )
    return Schedule.of(settings.times, settings.window, schema.time_unit)


def _marker(schema: Schema, settings: Settings) -> Variable | None:
    if settings.marker is None:
        return None
    known = (
        schema.features + schema.dynamic_outcomes + (() if settings.times else schema.covariates)
    )
    return _score(settings.marker, known, "feature")


def _outcomes(cohort: Cohort, wanted: list[str] | None) -> tuple[Variable, ...]:
    schema = cohort.schema
    cohort.with_outcomes(wanted)
    if wanted is None:
        wanted = [v.name for v in schema.static_outcomes if v != schema.event]
    if not wanted or max(positions(wanted, names(schema.dynamic_outcomes))) >= 0:
        raise InputError(
            "The lasso needs a score at each horizon. Give outcomes (--outcome) with one value a "
            "record, earliest first; or, for a feature that is measured at visits, marker and "
            "times (--marker, --times)."
        )
    found = [_score(name, schema.static_outcomes, "outcome") for name in wanted]
    if len(set(found)) < len(found):
        raise InputError(f"outcomes names a horizon twice: {listing(wanted)}. Give each once.")
    return tuple(replace(variable, kind="continuous", followed=False) for variable in found)


def _score(name: str, known: tuple[Variable, ...], role: str) -> Variable:
    (at,) = positions([name], names(known))
    if at < 0:
        raise InputError(f"The cohort has no {role} {name!r}. {suggestion(name, names(known))}")
    if known[at].kind in ("binary", "categorical") or known[at].censored:
        raise InputError(
            f"{name!r} is an event or a class, and the lasso predicts a numeric score. Choose "
            "another, or use MultiPar for risks."
        )
    return known[at]


def _baseline(schema: Schema, whole: Shard, settings: Settings) -> tuple[str, float]:
    """Where most records have begun by time zero, a late first visit is no baseline."""
    if schema.design.is_timed:
        if settings.baseline is not None:
            raise InputError("The cohort's prediction_time is its baseline. Drop one of the two.")
        return "given", 0.0
    delay = duration(settings.baseline or 0, schema.time_unit)
    if not 0 <= delay < np.inf:
        raise InputError(f"baseline must be a duration of 0 or more, not {settings.baseline!r}.")
    return "zero" if (first_times(whole) <= ROUNDING).mean() > 0.5 else "first row", delay
