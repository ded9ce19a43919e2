"""`evaluate`: a fitted model's scores on a cohort, and what kind of data they come from."""

from dataclasses import replace
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.core.estimator import Estimator
from phenocourse.core.input_validation import describe_severe_shifts, skip_input_checks
from phenocourse.core.reference import FEWEST_PEOPLE, Reference
from phenocourse.errors import InputError
from phenocourse.evaluation import guards, wording
from phenocourse.evaluation.families import FamilyScores, scores_of
from phenocourse.evaluation.layout import LaidOut, laid_out
from phenocourse.evaluation.overlap import TRAINING, Standing, standing
from phenocourse.evaluation.persistence import find_persistent_outcomes, select_headline_tasks
from phenocourse.evaluation.predictions import Predictions, check_labelled
from phenocourse.evaluation.result import Evaluation, frame_of, source_of
from phenocourse.evaluation.settings import Scoring
from phenocourse.evaluation.subgroups import Parts, subgroups
from phenocourse.evaluation.tables import Tables
from phenocourse.evaluation.usability import find_unusable_outcomes
from phenocourse.sequence.base import SequenceModel

NEEDS_TRAIN = "Skipped: it needs the training data, as train (--train)."


def evaluate(model: Any, cohort: Cohort, train: Cohort | None = None, **options: Any) -> Evaluation:
    """Scores with intervals, and checks for leaks and shifts. `options` are those of `Scoring`.

    With `train`, the cohort that the model was fitted to, the split is checked and baselines are
    fitted.
    """
    scoring = Scoring.of(options)
    check_model(model)
    model.require_fit()
    return evaluated(model, cohort, train, scoring)


@skip_input_checks()
def evaluated(
    model: Estimator,
    cohort: Cohort,
    train: Cohort | None,
    scoring: Scoring,
    horizons: np.ndarray | None = None,
) -> Evaluation:
    data = laid_out(model, cohort)
    check_cohort(model, cohort, data, scoring)
    found = standing(model, cohort, train)
    data = data if found.cohort is cohort else laid_out(model, found.cohort)
    skipped = {}
    if found.data == TRAINING:
        train = None
        skipped["baselines"] = "Skipped: on the training data, a comparison would mean nothing."
    elif train is None:
        skipped["baselines"] = NEEDS_TRAIN
    known = None if train is None or not model.tasks_ else laid_out(model, train)
    persistent = find_persistent_outcomes(model.tasks_, data.outline)
    predictions = Predictions.of(model, found.cohort, data, known, scoring, persistent, horizons)
    reference = model.reference_ or (train and Reference.of(train)) or None
    if not reference:
        skipped["shifts"] = (
            f"Skipped: it needs {FEWEST_PEOPLE} people in training and, for a model saved before "
            "version 0.4, train (--train)."
        )
    shifts = guards.shifts(reference, model.schema_, found.cohort) if reference else ()
    family = scores_of(model, found.cohort, train if scoring.baselines else None, scoring)
    evaluation = assembled(
        predictions,
        data,
        found,
        family,
        scoring,
        source_of(model, cohort),
        list(shifts),
        skipped,
        train=known,
    )
    flags = [*describe_severe_shifts(model, found.cohort), *evaluation.flags]
    evaluation = replace(evaluation, flags=flags)
    if model.result_.status in ("interrupted", "stalled"):
        return replace(evaluation, flags=[*evaluation.flags, model.result_.message])
    return evaluation


def check_model(model: Any) -> None:
    if not isinstance(model, Estimator):
        raise InputError(
            f"Expected a fitted model, not a {type(model).__name__}. Open a file with "
            "phenocourse.load."
        )


def check_cohort(model: Estimator, cohort: Cohort, data: LaidOut, scoring: Scoring) -> None:
    """Before any long work."""
    if not len(cohort):
        raise InputError("The cohort has no records.")
    check_labelled(model, data.outline)
    list(subgroups(cohort, scoring.subgroups or []))
    if scoring.ahead and not isinstance(model, SequenceModel):
        raise InputError("ahead is for the forecasts of a sequence model. Drop it.")
    if scoring.label_lead is not None and not any(
        t.dynamic and t.kind == "binary" for t in model.tasks_
    ):
        raise InputError("label_lead is for a dynamic event, and this model has none. Drop it.")


def assembled(
    predictions: Predictions,
    data: LaidOut,
    found: Standing,
    family: FamilyScores,
    scoring: Scoring,
    source: dict[str, Any],
    shifts: list[dict[str, Any]],
    skipped: dict[str, str],
    folds: Parts | None = None,
    sites: np.ndarray | None = None,
    train: LaidOut | None = None,
) -> Evaluation:
    cohort, schema = found.cohort, predictions.schema
    tasks = select_headline_tasks(predictions.tasks)
    tables = Tables(predictions, cohort, data.outline, scoring, folds or [], sites)
    telling = list(guards.single_inputs(schema, tasks, data))
    if train is not None:
        # A leak is no less of one for having few events here.
        unscored = [task for task in tasks if set(task.outputs) & set(tables.too_few)]
        in_training = guards.single_inputs(schema, unscored, train)
        telling += [
            line | {"data": TRAINING} for line in in_training if line["outcome"] in tables.too_few
        ]
    lines = tables.lines | {"single_inputs": telling, "shifts": shifts} | family.tables(scoring)
    scored = {about["task"] for about in tables.about.values()}
    concurrent = list(dict.fromkeys(a["task"] for a in tables.about.values() if a["concurrent"]))
    flags = wording.flags(telling, shifts)
    is_retrospective = (
        any(task.name in scored and not task.dynamic for task in tasks)
        and not schema.design.is_timed
        and (schema.design.retrospective or cohort.reads_whole_records)
    )
    if static := [task for task in tasks if task.name in scored and not task.dynamic]:
        flags += guards.other_design(schema, cohort.schema, any(not t.intervals for t in static))
        if is_retrospective:
            flags.append(schema.design.whole_record_warning)
    if concurrent:
        has_dynamic = any(task.dynamic and task.name in concurrent for task in tasks)
        flags.append(wording.describe_concurrent(concurrent, has_dynamic))
    flags += wording.sampled_baselines(predictions.sampled)
    if not scoring.baselines:
        skipped = skipped | {"baselines": "Skipped, as asked."}
    return Evaluation(
        data=found.data,
        split=found.split,
        records=len(cohort),
        people=len(set(cohort.persons)),
        outcomes=tables.outcomes,
        about=tables.about,
        too_few=tables.too_few,
        unlabelled=[task.name for task in tasks if not set(task.outputs) & set(tables.about)],
        other_classes=tables.other_classes,
        concurrent=concurrent,
        hidden_entry_fit=family.hidden_entry_fit,
        findings=family.findings(lines),
        do_not_use=find_unusable_outcomes(
            tables.about, lines.get("scores", []), lines.get("baselines", [])
        )
        | family.find_unusable(lines),
        flags=flags,
        skipped={what: why for what, why in skipped.items() if tasks or what != "baselines"},
        left_out={reason: count for reason, count in found.left_out.items() if count},
        time_unit=schema.time_unit,
        options=vars(scoring).copy(),
        digest=cohort.digest(),
        source=source,
        tables={
            name: frame_of(own, found.data, is_retrospective) for name, own in lines.items() if own
        },
        retrospective=is_retrospective,
    )
