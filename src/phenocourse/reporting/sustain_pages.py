"""The sections of a report on subtypes and stages, and one patient's page."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.evaluation import staging, wording
from phenocourse.evaluation.wording import estimate, score
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Block, Group, Plot, Section, Table, Text, Tiles
from phenocourse.reporting.context import Context, data_words, in_a_row, number, percent
from phenocourse.reporting.document import Report
from phenocourse.reporting.families import FamilyPages, family_pages, patient_page
from phenocourse.staging.sustain.estimator import Sustain

_BANDS = 4


@family_pages.register
def _(model: Sustain, context: Context) -> FamilyPages:
    events, kinds = (
        model.preparation_.events,
        {marker.kind for marker in model.preparation_.markers},
    )
    words = {"zscore": "z-scores", "event": "events", "ordinal": "scores"}
    description = (
        f"SuStaIn on {in_a_row([words[kind] for kind in words if kind in kinds])}: "
        f"{model.subtypes_} "
        f"subtype{'s' * (model.subtypes_ > 1)}, with {len(events)} events of "
        f"{len(events.thresholds)} markers."
    )
    return FamilyPages(
        description,
        list(_findings(model, context)),
        [
            Section(
                "Subtypes and stages",
                [*_diagrams(model), *_stages(model, context), *_associations(context)],
                {"events": model.events()},
            )
        ],
        [Section("Markers and sampling", list(_methods(model)))],
    )


def _findings(model: Sustain, context: Context) -> Iterator[Block]:
    yield Text("Subtypes and stages", "heading")
    yield Text(
        f"The model was fitted to {wording.people(model.patients_, context.privacy.least)} with "
        "the disease."
    )
    surely_early = model.events().filter(
        pl.col("latest") <= max(len(model.preparation_.events) / 3, 1)
    )
    for line in model.fractions().to_dicts():
        first = (
            surely_early.filter(subtype=line["subtype"])["marker"]
            .unique(maintain_order=True)[:3]
            .to_list()
        )
        share = (
            f"{percent(line['fraction'])} of the patients ({percent(line['lower'])} to "
            f"{percent(line['upper'])}). "
        )
        early = (
            f"First to change: {in_a_row(first)}."
            if first
            else "No marker is surely among the first to change."
        )
        yield Text(share * (model.subtypes_ > 1) + early, lead=f"Subtype {line['subtype']}.")
    for line in context.evaluation.lines("staging"):
        if line["fewest_subtypes"] is not None and {
            line["fewest_subtypes"],
            line["most_subtypes"],
        } != {model.subtypes_}:
            yield Text(
                "Copies that were fitted to part of the people found another number of subtypes. "
                "The scores below are theirs, and don't vouch for these subtypes.",
                "warning",
                "Check this.",
            )
    tables = {name: context.evaluation.lines(name) for name in context.evaluation.tables}
    for subject, words in staging.findings(tables).items():
        yield Text(f"{words[0].upper()}{words[1:]}.", lead=f"{subject}.")
    yield Text(
        "An ordering is inferred from different people at one visit each. A stage counts events, "
        "not time, and only repeat visits can show that people move through the stages.",
        "note",
    )


def _diagrams(model: Sustain) -> Iterator[Block]:
    events = model.preparation_.events
    size = float(np.clip(2.6 + 0.1 * len(events), 4.6, 9)), 1.1 + 0.2 * len(events.thresholds)
    frames = [
        pl.DataFrame(
            shares, [f"position_{p + 1}" for p in range(len(events))], orient="row"
        ).select(pl.int_range(len(events)).alias("event"), pl.all())
        for shares in model.positional_variance()
    ]
    yield Text(
        "Each diagram shows where the posterior puts each event. A strong cell is a sure "
        "position; a "
        "smear is a doubtful one. Colours are a marker's thresholds.",
        "note",
    )
    yield Group(
        "row",
        [
            Plot(
                f"positional-variance-{c}",
                "",
                partial(plots.positional_variance, model, c),
                frame,
                size,
            )
            for c, frame in enumerate(frames, 1)
        ],
    )


def _stages(model: Sustain, context: Context) -> Iterator[Block]:
    patients = staging.patients_of(model, context.cohort)
    if not len(patients):
        return
    found = (
        model.predict(patients)
        .with_columns(person=pl.Series(patients.persons))
        .filter(pl.col("markers_measured") > 0)
    )
    size = len(model.preparation_.events)
    bands = np.array_split(np.arange(1, size + 1), min(_BANDS, size))
    cells = [found.filter(stage=0)] + [
        found.filter(pl.col("stage").is_in(band.tolist()), subtype=c + 1)
        for c in range(model.subtypes_)
        for band in bands
    ]
    counts, is_rounded = context.privacy.parts(
        [len(own) for own in cells], [own["person"].n_unique() for own in cells]
    )
    before, *texts = (context.privacy.text(count, is_rounded) for count in counts)
    yield Table(
        "stages",
        f"Patients in {data_words(context.data)}, by subtype and stage",
        [
            "Subtype",
            *(
                f"Stage {own[0]}" if len(own) == 1 else f"Stages {own[0]} to {own[-1]}"
                for own in bands
            ),
        ],
        [
            [str(c + 1), *texts[c * len(bands) : (c + 1) * len(bands)]]
            for c in range(model.subtypes_)
        ],
        note=f"At stage 0, where a subtype can hardly be told: {before}.",
    )


def _associations(context: Context) -> Iterator[Block]:
    lines = [
        line for line in context.evaluation.lines("stage_associations") if line["value"] is not None
    ]
    rows = [
        [line["variable"], line["level"], estimate(line, "value", lambda value: score(value, 2))]
        for line in lines
    ]
    if rows:
        yield Table(
            "stage-associations",
            "The stage beside groups and outcomes, which the model did not see",
            ["Variable", "Level", "Mean stage, or correlation (95% interval)"],
            rows,
            labels=2,
        )


def _methods(model: Sustain) -> Iterator[Block]:
    markers = model.markers()
    rows = [
        [
            line["marker"],
            line["scale"],
            line["direction"],
            line["thresholds"],
            number(line["maximum"]),
            number(line["noise"]),
            line["values"],
        ]
        for line in markers.drop_nulls("likelihood").to_dicts()
    ]
    left_out = "".join(
        f" {name} is left out: {why}." for name, why in model.preparation_.left_out.items()
    )
    note = (
        "The values are the thresholds in the marker's own units"
        + ", at the controls' average covariates" * bool(model.schema_.covariates)
    )
    yield Table(
        "markers",
        "Markers",
        ["Marker", "Scale", "With disease", "Thresholds", "Maximum", "Noise", "Values"],
        rows,
        markers,
        3,
        f"{note}.{left_out}",
    )
    if model.search_ is not None:
        rows = [
            [
                f"{line['subtypes']}{' (chosen)' * line['chosen']}",
                *(score(line[name], 1) for name in ("cvic", "gain", "standard_error")),
            ]
            for line in model.search_.to_dicts()
        ]
        note = (
            "Ten folds. A subtype is added while it lowers CVIC by more than 6, and than two "
            "standard errors."
        )
        yield Table(
            "subtype-search",
            "Numbers of subtypes",
            ["Subtypes", "CVIC", "Gain", "Standard error"],
            rows,
            model.search_,
            note=note,
        )
    found = model.diagnostics()
    rows = [[name, f"{rhat:.3f}", f"{size:,.0f}"] for name, rhat, size in found.rows()]
    yield Table(
        "mixing",
        "Mixing of the chains",
        ["Quantity", "R-hat", "Effective sample size"],
        rows,
        found,
        note=model.result_.message,
    )


@patient_page.register
def _(model: Sustain, cohort: Cohort, id: Any, title: str) -> Report:
    record = cohort.record(id)
    (line,), size = model.predict(record).to_dicts(), len(model.preparation_.events)
    blocks: list[Block] = [
        Tiles(
            [
                (
                    str(line["subtype"]),
                    "Subtype",
                    f"probability {percent(line['subtype_probability'])}",
                ),
                (
                    f"{line['stage']} of {size}",
                    "Stage",
                    f"probability {percent(line['stage_probability'])}",
                ),
            ]
        ),
        *[Text("At stage 0 nothing has happened yet, so the subtype means little.", "warning")]
        * line["before_onset"],
        Plot(
            "stage",
            "At the first visit.",
            partial(plots.stage_probabilities, model, record),
            None,
            (5.4, 3.3),
        ),
    ]
    visits, z = model.predict_over_time(record), model.z_scores(record).drop("id", "time")
    rows = [[name, *map(str, visits[name])] for name in ("subtype", "stage")] + [
        [own.name, *map(number, own)] for own in z
    ]
    blocks.append(
        Table(
            "visits",
            "Each visit, with its z-scores",
            ["Time", *(f"{time:g}" for time in visits["time"])],
            rows,
        )
    )
    return Report(
        title,
        "By SuStaIn. Handle this page as a medical record.",
        "patient data",
        [Section("Summary", blocks)],
    )
