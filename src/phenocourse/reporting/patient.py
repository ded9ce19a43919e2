"""`patient_report`: the page of one record."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import duration_text
from phenocourse.core.input_validation import validate_inputs
from phenocourse.evaluation.families import register_family
from phenocourse.evaluation.patient import Patient, describe_patient
from phenocourse.evaluation.scoring import check_model
from phenocourse.files.disk import PathLike
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Block, Group, Plot, Section, Table, Text, Tiles
from phenocourse.reporting.context import in_a_row, number, percent
from phenocourse.reporting.document import Names, Report, check_places
from phenocourse.reporting.families import patient_page
from phenocourse.tensor.base import FactorModel

_REASONS = 3
# In logits: less changes the odds by under a tenth.
_NOTABLE = 0.1


def patient_report(
    model: Any,
    cohort: Cohort,
    id: Any,
    path: PathLike | None = None,
    *,
    show_id: bool = False,
    export: PathLike | None = None,
    allow_shift: bool = False,
) -> Report:
    """One record's phenotypes and risks over time, with the reasons. The page is patient data."""
    check_places(path, export, getattr(cohort, "input_paths", ()))
    title = f"Record {id}" if show_id else "One patient's record"
    register_family(model, "reporting")
    check_model(model)
    model.require_fit()
    model.preparation_.shards(cohort)
    uses_window = model.summarises_window and (bool(model.tasks_) or isinstance(model, FactorModel))
    with validate_inputs(model, cohort.record(id), allow_shift, uses_window):
        return patient_page(model, cohort, id, title).written(path, export)


@patient_page.register
def _(model: FactorModel, cohort: Cohort, id: Any, title: str) -> Report:
    patient = describe_patient(model, cohort, id)
    titles = _titles(model, patient)
    sections = [Section("Summary", list(_summary(patient, titles, model.is_fitted_to(cohort))))]
    if titles:
        sections.append(Section("Predictions", list(_predictions(model, patient, titles))))
    sections.append(_phenotypes(patient))
    subtitle = (
        f"By {type(model).__name__} with {model.rank_} phenotypes. Handle this page as a medical "
        "record."
    )
    return Report(title, subtitle, "patient data", sections)


def _titles(model: Any, patient: Patient) -> dict[str, str]:
    shown = patient.predictions["outcome"].to_list() if model.tasks_ else []
    titles: dict[str, str] = {}
    for task in model.tasks_:
        span = duration_text(task.horizon, patient.time_unit)
        ending = (
            "" if not task.horizon else f", {span} ahead" if task.dynamic else f" within {span}"
        )
        titles |= {name: name + ending for name in task.outputs if name in shown}
    return titles


def _summary(patient: Patient, titles: dict[str, str], is_trained_on: bool) -> Iterator[Block]:
    if is_trained_on and titles:
        yield Text(
            "The model has seen its outcome, and may lean towards it.",
            "warning",
            "This record is in the training data.",
        )
    latest = patient.predictions.to_dicts()
    if latest:
        yield Tiles(
            [
                (
                    (number if line["outcome"] in patient.continuous else percent)(
                        line["prediction"]
                    ),
                    titles[line["outcome"]],
                    f"from the rows up to {duration_text(line['time'], patient.time_unit)}",
                )
                for line in latest
            ]
        )
    for outcome, title in titles.items():
        reasons = patient.reasons.filter(pl.col("outcome") == outcome)
        least = 0 if outcome in patient.continuous else _NOTABLE
        parts = []
        for verb, sign in (("Raised", 1), ("Lowered", -1)):
            lines = reasons.filter(sign * pl.col("contribution") > least).head(_REASONS).to_dicts()
            terms = [_term(patient, line) for line in lines]
            parts += [f"{verb} most by {in_a_row(terms)}."] if terms else []
        yield Text(
            " ".join(parts) or "Nothing moves it far from that of an average record.",
            lead=f"{title}.",
        )
    top = patient.phenotypes.row(0, named=True)
    above = (
        ""
        if top["percentile"] is None
        else f", stronger than in {percent(top['percentile'])} of the training records"
    )
    yield Text(f"Phenotype {top['phenotype']} ({top['name']}){above}.", lead="Stands out most.")


def _term(patient: Patient, line: dict[str, Any]) -> str:
    """A phenotype can count by being weak, so its name alone could mislead."""
    if line["kind"] != "phenotype":
        value = patient.covariates.get(line["term"]) if line["kind"] == "covariate" else None
        return line["term"] + (f" ({value})" if value else "")
    r, name = line["term"].split(": ", 1)
    percentile = patient.phenotypes.filter(pl.col("phenotype") == int(r))["percentile"][0]
    if percentile is not None and percentile <= 1 / 3:
        return f"having little of phenotype {r} ({name})"
    level = "" if percentile is None else "a strong " if percentile >= 2 / 3 else "a middling "
    return f"{level}phenotype {r} ({name})"


def _predictions(model: Any, patient: Patient, titles: dict[str, str]) -> Iterator[Block]:
    if model.schema_.design.retrospective:
        yield Text(model.schema_.design.whole_record_warning, "warning")
    names = Names()
    for task in model.tasks_:
        for outcome in (name for name in task.outputs if name in titles):
            own, name = pl.col("outcome") == outcome, names(outcome)
            caption = "The prediction from the rows up to each time."
            caption += (
                " The model learnt from complete records, so trust only the last point; the "
                "others show the drift." * (not task.dynamic)
            )
            why = (
                "Each bar compares this record with an average one. It shows what the model "
                "leans on, not what would change the outcome."
            )
            drawn = [
                Plot(
                    f"risk-{name}",
                    caption,
                    partial(plots.patient_risk, patient, outcome),
                    patient.over_time.filter(own),
                ),
                Plot(
                    f"reasons-{name}",
                    why,
                    partial(plots.reasons, patient, outcome),
                    patient.reasons.filter(own),
                    (5.4, 3.3),
                ),
            ]
            drawn = drawn[len(patient.over_time.filter(own)) == 1 :]
            if task.intervals:
                draw = partial(plots.patient_risk, patient, outcome, by_horizon=True)
                drawn.append(
                    Plot(
                        f"by-horizon-{name}",
                        "The risk by each horizon.",
                        draw,
                        patient.by_horizon.filter(own),
                    )
                )
            yield Text(titles[outcome], "heading")
            yield Group("row", drawn)


def _phenotypes(patient: Patient) -> Section:
    cards: list[Block] = []
    for line in patient.phenotypes.filter(pl.col("phenotype").is_in(patient.leading)).to_dicts():
        rows = [
            [
                own["feature"] + f", {own['unit']}" * bool(own["unit"]),
                *(number(own[key]) for key in ("last", "lowest", "highest")),
                str(own["values"]),
            ]
            for own in patient.measurements.filter(
                pl.col("phenotype") == line["phenotype"]
            ).to_dicts()
        ]
        strength = f"{line['strength']:,.2f}"
        if line["percentile"] is not None:
            strength += (
                f", above {percent(line['percentile'])} of the training records"
                if line["percentile"]
                else ", among the lowest of the training records"
            )
        table = Table("", "", ["Feature", "Last", "Lowest", "Highest", "Values"], rows)
        cards.append(
            Group(
                "card",
                [Text(strength, lead="Strength:"), table],
                f"{line['phenotype']}. {line['name']}",
            )
        )
    plot = Plot(
        "activity",
        "How active the leading phenotypes are in each row.",
        partial(plots.patient_phenotypes, patient),
        patient.activity,
        (6.0, 3.4),
    )
    return Section(
        "Phenotypes",
        [plot, Group("cards", cards)],
        {"strengths": patient.phenotypes, "measurements": patient.measurements},
    )
