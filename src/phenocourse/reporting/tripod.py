"""The items of TRIPOD+AI (Collins and others, BMJ 2024;385:e078378) that a program can answer."""

from phenocourse.cohort.clock import duration_text
from phenocourse.cohort.schema import names
from phenocourse.evaluation.wording import some_of
from phenocourse.reporting.blocks import Section, Table, Text
from phenocourse.reporting.context import Context
from phenocourse.reporting.families import FamilyPages

_TOPICS = {
    "6b": "Eligibility",
    "7": "Data preparation",
    "8a": "Outcome",
    "9b": "Predictors",
    "10": "Sample size",
    "11": "Missing data",
    "12a": "Use of the data",
    "12b": "Handling of predictors",
    "12c": "Model and validation",
    "12e": "Measures",
    "12f": "Model updating",
    "12g": "Making predictions",
    "13": "Class imbalance",
    "14": "Fairness",
    "15": "Model output",
    "16": "Training and evaluation data",
    "20a": "Flow of participants",
    "20b": "Characteristics",
    "20c": "Comparison with training",
    "21": "Events in each analysis",
    "22": "Model specification",
    "23a": "Performance",
    "23b": "Differences between sites",
}
_FOR_THE_AUTHORS = (
    "the title, abstract, background and objectives (1 to 4); sources, dates, setting and "
    "treatments (5, 6a, 6c); how outcomes and predictors were chosen and assessed (8, 9); why the "
    "sample is enough (10); ethics, open science and patient involvement (17 to 19); and the "
    "discussion (25 to 27)"
)


def tripod(context: Context, family: FamilyPages) -> Section:
    answers = _answers(context, family) | family.tripod
    items = sorted(
        filter(answers.get, answers), key=lambda item: (int(item.rstrip("abcdefg")), item)
    )
    rows = [[item, _TOPICS.get(item, ""), answers[item]] for item in items]
    return Section(
        "TRIPOD+AI",
        [
            Text(
                "A start on the reporting checklist (Collins and others, BMJ 2024;385:e078378). "
                "Check each line against your study."
            ),
            Table("tripod", "", ["Item", "Topic", "From this analysis"], rows, labels=3),
            Text(f"Only the authors can give {_FOR_THE_AUTHORS}.", "note"),
        ],
    )


def _answers(context: Context, family: FamilyPages) -> dict[str, str]:
    evaluation, schema, count = context.evaluation, context.model.schema_, context.privacy.text
    design, unit = context.cohort.schema.design, context.cohort.schema.time_unit
    step = (
        f"Rows are bins of {duration_text(schema.step, schema.time_unit)}."
        if schema.step
        else "A row is a distinct time."
    )
    covariates = f"; and the covariates {some_of(names(schema.covariates), 20)}" * bool(
        schema.covariates
    )
    variables = list(dict.fromkeys(line["variable"] for line in evaluation.lines("subgroups")))
    baselines = list(dict.fromkeys(line["baseline"] for line in evaluation.lines("baselines")))
    has_both = context.train is not None and context.train is not context.cohort
    trained = (
        f"{count(len(set(context.train.persons)))} people in training, and "
        if context.train is not None
        else ""
    )
    # Beside a hidden class, the exact counts of the others would show it.
    rare = {
        evaluation.about[name]["task"]
        for name, counts in evaluation.outcomes.items()
        if context.privacy.is_small(counts.get("people_with_event"))
    }
    events = [
        f"{context.title(name)}: {count(counts['people_with_event'])} of "
        f"{count(counts['people'])} people"
        for name in context.outcomes
        if "events" in (counts := evaluation.outcomes[name])
        and not context.privacy.is_small(counts["people_without"])
        and evaluation.about[name]["task"] not in rare
    ]
    moved = [line["input"] for line in evaluation.lines("shifts") if line["flagged"]]
    return {
        "6b": "Records still at risk at the prediction time, plus any gap. " * design.is_timed
        + "The cohort flow counts the exclusions made in reading; add any made before.",
        "7": f"{step} Participants has what was left out or merged.",
        "8a": "; ".join(
            f"{context.title(name)} "
            f"({evaluation.about[name]['kind']}{', by row' * evaluation.about[name]['dynamic']})"
            for name in context.outcomes
        )
        + f". Design: {design.describe(unit)}.",
        "9b": (
            f"{len(schema.features):,} features over time "
            f"({some_of(names(schema.features))}){covariates}."
        ),
        "10": f"{trained}{count(evaluation.people)} people scored.",
        "12a": f"Scores are labelled '{evaluation.data}'"
        + f": {evaluation.split}" * bool(evaluation.split)
        + "."
        + " The final model was fitted to everyone." * context.is_of_copies,
        "12c": (
            f"{family.description}. Its settings are under Provenance. Say how they were chosen: "
            "any choice made after seeing these scores flatters them."
        ),
        "12e": "Discrimination, calibration and, for risks, net benefit, with bootstrap "
        "intervals over people."
        + f" Paired comparisons with {', '.join(baselines)}."
        * bool(baselines),
        "12f": "None: the model was not recalibrated on the scored data.",
        "12g": "By phenocourse, with the frozen model applied to each record by itself.",
        "14": f"Scores by {', '.join(variables)}. Nothing was done to equalise them."
        if variables
        else "",
        "15": (
            "A probability for each event or class, and a value for a continuous outcome. "
            "Say how any threshold was chosen: one picked for its results here flatters them."
        ),
        "16": (f"Shifted inputs: {some_of(moved)}." if moved else "No input shifted much.")
        if "shifts" in evaluation.tables and context.data != "training"
        else "",
        "20a": "Participants: cohort flow.",
        "20b": "Participants: Table 1.",
        "20c": "Participants: Table 1." * has_both,
        "21": "Scored: "
        + "; ".join(events)
        + "."
        + " Table 1 has those in training." * (context.train is not None)
        if events
        else "Participants: Table 1.",
        "22": (
            "The model file that phenocourse saves holds all the weights, and no patient's record."
        ),
        "23a": "Performance." * ("scores" in evaluation.tables),
        "23b": "Performance: by fold."
        * ("folds" in evaluation.tables and not evaluation.split.endswith("by person")),
    }
