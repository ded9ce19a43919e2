"""`treatment_report`: the page of a comparison of treatments."""

from functools import partial

import polars as pl

from phenocourse.cohort.clock import duration_text
from phenocourse.errors import InputError
from phenocourse.evaluation.settings import SMALLEST_COUNT
from phenocourse.evaluation.support import RARE
from phenocourse.evaluation.treatments import TreatmentEffects
from phenocourse.files.disk import PathLike
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Block, Group, Plot, Section, Table, Text
from phenocourse.reporting.context import number, percent
from phenocourse.reporting.document import Names, Report, check_places
from phenocourse.reporting.privacy import Privacy

_MOST_DRAWN = 8


def treatment_report(
    effects: TreatmentEffects, path: PathLike | None = None, *, export: PathLike | None = None
) -> Report:
    """Average effects, their support and their assumptions. It has no record's own."""
    check_places(path, export)
    if not isinstance(effects, TreatmentEffects):
        raise InputError("Give what compare_treatments returns.")
    if effects.people < SMALLEST_COUNT:
        raise InputError(
            f"A page of averages needs {SMALLEST_COUNT} people. For fewer, use plots.plans."
        )
    average, names, count = effects.average, Names(), Privacy(SMALLEST_COUNT).text
    blocks: list[Block] = [Text(flag, "warning", "Check this.") for flag in effects.flags]
    features = average["feature"].unique(maintain_order=True).to_list()
    for feature in features[:-1][: _MOST_DRAWN - 1] + features[-1:]:
        own, name = average.filter(pl.col("feature") == feature), names(feature)
        rows = [
            [
                line["plan"],
                duration_text(line["horizon"], effects.time_unit),
                number(line["mean"]),
                "" if line["plan"] == own["plan"][0] else effects.effect_text(line),
            ]
            for line in own.sort("step", maintain_order=True).to_dicts()
        ]
        drawn = [
            Plot(
                f"plans-{name}",
                "What the model expects under each plan.",
                partial(plots.plans, effects, feature),
            ),
            Plot(
                f"effects-{name}",
                "Bars are 95% intervals.",
                partial(plots.treatment_effects, effects, feature),
            ),
        ]
        blocks += [
            Text(feature, "heading"),
            Group("row", drawn),
            Table("", "", ["Plan", "After", "Mean", f"Less {own['plan'][0]}"], rows, labels=2),
        ]
    rows = [
        [plan, count(people), "-" if followers is None else count(followers), percent(rare)]
        for plan, people, followers, rare in effects.support.rows()
    ]
    note = (
        f"A decision is rare if people with that history got that treatment under {RARE:.0%} of "
        "the time."
    )
    support = Table(
        "support",
        "",
        ["Plan", "People who had its rarest part", "Kept to it throughout", "Rare decisions"],
        rows,
        note=note,
    )
    sections = [
        Section("Effects", blocks, {"effects": average}),
        Section("Support in the data", [support]),
        Section(
            "Assumptions",
            [
                Text("These differences are causal only if all of the following hold."),
                *map(Text, effects.assumptions),
            ],
        ),
    ]
    return Report(
        "Comparing treatments",
        f"Averages over {effects.people:,} people, by g-computation",
        "",
        sections,
    ).written(path, export)
