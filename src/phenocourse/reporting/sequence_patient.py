"""One patient's page under a sequence model: their state, risks and forecasts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import duration_text
from phenocourse.errors import InputError
from phenocourse.evaluation.courses import get_training_reach
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Group, Plot, Section, Table, Text, Tiles
from phenocourse.reporting.context import number, percent
from phenocourse.reporting.document import Names, Report
from phenocourse.reporting.families import patient_page
from phenocourse.reporting.state_pages import (
    has_profiles,
    profiles_plot,
)
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.hmm.estimator import HiddenMarkov

_MOST_FANS = 12


@patient_page.register
def _(model: SequenceModel, cohort: Cohort, id: Any, title: str) -> Report:
    record = cohort.record(id)
    if not record.lengths.any():
        raise InputError("That record has no rows.")
    states = Plot(
        "states",
        "From the rows up to each time.",
        partial(plots.patient_states, model, record, id),
        model.filter(record).drop("id"),
        (6.0, 3.2),
    )
    state = Section("State", [states, *([profiles_plot(model)] if has_profiles(model) else [])])
    (shard,), engine = model._parts(record), model._engine
    is_alive = engine.survivors(engine.beliefs(model.preparation_.encoded(shard), False))[1][-1] > 0
    if shard.event_kinds[0] > 0 or not is_alive:
        end = duration_text(
            shard.follow_up[0] if is_alive else shard.times[-1], model.schema_.time_unit
        )
        words = f"This record ended with an event at {end}, so there is no forecast."
        sections = [Section("Summary", [Text(words, "warning")]), state]
    else:
        reach = {
            key: max(own // 2, 1) if key == "steps" else own[: len(own) // 2 + 1]
            for key, own in get_training_reach(model).items()
        }
        sections = [
            *_predictions(model, record),
            state,
            *_risk_of_death(model, record, shard.times[-1], reach),
            *_forecasts(model, record, reach),
        ]
    warning = f"By {type(model).__name__}. Handle this page as a medical record."
    return Report(title, warning, "patient data", sections)


def _predictions(model: SequenceModel, record: Cohort) -> Iterator[Section]:
    if not model.tasks_:
        return
    static, dynamic = ([t for t in model.tasks_ if t.dynamic == side] for side in (False, True))
    latest = (model.predict(record).row(0, named=True) if static else {}) | (
        model.predict_over_time(record).row(-1, named=True) if dynamic else {}
    )
    tiles = [
        (
            (number if task.kind == "continuous" else percent)(latest[name]),
            name,
            f"{'in' if task.dynamic else 'within'} "
            f"{duration_text(task.horizon, model.schema_.time_unit)}"
            if task.horizon
            else "",
        )
        for task in model.tasks_
        for name in task.outputs
    ]
    yield Section("Predictions", [Tiles(tiles)])


def _risk_of_death(
    model: SequenceModel, record: Cohort, now: float, reach: dict[str, Any]
) -> Iterator[Section]:
    if not (isinstance(model, HiddenMarkov) and model._engine.has_death):
        return
    death = model.states_[model._engine.form.structure.death]
    risks = model.risk_of(record, death, **reach)[::4]
    rows = [
        [duration_text(float(f"{time - now:.2g}"), model.schema_.time_unit), percent(risk)]
        for time, risk in risks.select("time", "risk").rows()
    ]
    header = ["Within about", "Risk"]
    table = Table("risk-of-death", "From the last visit", header, rows, risks.drop("id"))
    yield Section("Risk of death", [table])


def _forecasts(model: SequenceModel, record: Cohort, reach: dict[str, Any]) -> Iterator[Section]:
    scales, names = model.preparation_.columns, Names()
    markers = np.array(scales.indicators.names)[scales.of_kind("continuous", "count")]
    fans = [
        Plot(
            f"forecast-{names(name)}",
            "",
            partial(plots.forecast, model, record, record.ids[0], name, **reach),
            size=(4.4, 2.6),
        )
        for name in markers[:_MOST_FANS].tolist()
    ]
    if fans:
        note = Text(
            "Dots are measurements. The bands hold 50% and 90% of what may follow, if the "
            "patient lives and the last treatment goes on.",
            "note",
        )
        frames = {"forecasts": model.forecast(record, **reach).drop("id")}
        yield Section("Forecasts", [note, Group("row", fans)], frames)
