"""Scoring a model's settings on people that copies of it were not fitted to."""

from collections import Counter
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort import Cohort, splits
from phenocourse.core.estimator import Estimator
from phenocourse.core.progress import progress_bar
from phenocourse.errors import InputError
from phenocourse.evaluation import guards
from phenocourse.evaluation.families import FamilyScores, scores_of
from phenocourse.evaluation.layout import as_timed, laid_out, outline_of
from phenocourse.evaluation.overlap import HELD_OUT, SEEN, Standing, copied
from phenocourse.evaluation.persistence import (
    add_onset_tasks,
    find_persistent_outcomes,
    select_headline_tasks,
)
from phenocourse.evaluation.predictions import Predictions, horizons_of
from phenocourse.evaluation.result import Evaluation, source_of
from phenocourse.evaluation.samples import part_of
from phenocourse.evaluation.scoring import assembled, check_model, evaluated
from phenocourse.evaluation.settings import FEWEST_EVENTS, Scoring
from phenocourse.evaluation.subgroups import Parts, subgroups
from phenocourse.evaluation.targets import Target
from phenocourse.running.spreading import spread

USUAL_TEST, USUAL_FOLDS = 0.2, 5
_MOST_FOLDS = 100
_AMPLE_EVENTS = 50


def hold_out(
    model: Any,
    cohort: Cohort,
    test: Any = USUAL_TEST,
    *,
    by: str | None = None,
    latest: str | None = None,
    **options: Any,
) -> Evaluation:
    """Split as `Cohort.split` does, fit a copy of the model to one part, and score the other."""
    scoring = _checked(model, cohort, options)
    train, tested = cohort.split(test, scoring.random_state, by=by, latest=latest)
    evaluation = evaluated(
        _fitted_copy(model, train), tested, train, scoring, _horizons(model, scoring)
    )
    call = splits.call("hold_out", "model", "train", test=test, by=by, latest=latest)
    hint = "Few events were held out. Cross-validation (--folds 5) would score everyone."
    flags = evaluation.flags + [hint] * bool(evaluation.too_few)
    return replace(evaluation, flags=flags, source=source_of(model, cohort, call))


def cross_validate(
    model: Any, cohort: Cohort, folds: int = USUAL_FOLDS, *, by: str | None = None, **options: Any
) -> Evaluation:
    """Each person is scored by a copy that was fitted to the other folds, and the scores pooled.

    With `by`, whole sites make up the folds. `options` are those of `evaluate`.
    """
    scoring = _checked(model, cohort, options)
    parts = _folds(cohort, folds, by, splits.generator(scoring.random_state))
    tests = [is_test for _, is_test in parts]
    # Each fit to a stored cohort uses the cluster by itself.
    each = partial(spread, workers=not cohort.is_stored)
    with progress_bar("Cross-validating", len(parts), "folds", model.progress) as advance:
        copies = each(partial(_fitted_without, model, cohort), tests, advance=advance)
    horizons = horizons_of(model if model.__sklearn_is_fitted__() else copies[0], scoring)
    # All folds are scored on the same kind of rows.
    dynamic = [task for task in copies[0].tasks_ if task.dynamic]
    persistent = (
        find_persistent_outcomes(dynamic, laid_out(copies[0], cohort).outline) if dynamic else []
    )
    with progress_bar("Scoring", len(parts), "folds", model.progress) as advance:
        found = each(
            partial(_scored, cohort, scoring, persistent, horizons, bool(by)),
            zip(copies, tests, strict=True),
            advance=advance,
        )
    left_out, shifts = Counter[str](), {}
    for fold in found:
        left_out.update(fold.left_out)
        for line in fold.shifts:
            if line["flagged"] or line["input"] not in shifts:
                shifts[line["input"]] = line
    places = np.concatenate([fold.places for fold in found])
    # In the cohort's own order, its records can stay on disk.
    kept = np.sort(places)
    scored = as_timed(copies[0], part_of(cohort, kept))
    how = f"{len(parts)}-fold cross-validation by {cohort.column(by)[0].name if by else 'person'}"
    call = splits.call("cross_validate", "model", "train", folds=folds, by=by)
    return assembled(
        Predictions.pooled([fold.predictions for fold in found], np.argsort(places)),
        laid_out(copies[0], scored),
        Standing(scored, HELD_OUT, how, dict(left_out)),
        found[0].scores.pooled([fold.scores for fold in found]),
        scoring,
        source_of(model, cohort, call),
        list(shifts.values()),
        {} if by else {"shifts": "Skipped: random folds differ only by chance."},
        [(name, is_test[kept]) for name, is_test in parts],
        splits.sites_of(*cohort.column(by))[0][kept] if by else None,
    )


class _Fold(NamedTuple):
    """`places` are those of the scored records in the cohort. No feature is in it."""

    places: np.ndarray
    predictions: Predictions
    scores: FamilyScores
    shifts: list[dict[str, Any]]
    left_out: dict[str, int]


def _fitted_without(model: Estimator, cohort: Cohort, is_test: np.ndarray) -> Estimator:
    return _fitted_copy(model, cohort.parted(is_test, {})[0], progress=False)


def _scored(
    cohort: Cohort,
    scoring: Scoring,
    persistent: list[str],
    horizons: np.ndarray,
    has_sites: bool,
    fold: tuple[Estimator, np.ndarray],
) -> _Fold:
    (copy, is_test), person = fold, splits.people_of(cohort.persons)
    places = np.flatnonzero(~np.isin(person, person[~is_test]))
    train, tested = cohort[~is_test], cohort[places]
    if (is_copy := copied(copy, tested, train)[0]).all():
        raise InputError(
            "All the records of a fold are in other folds too, under other ids. Drop the "
            "duplicates."
        )
    tested = as_timed(copy, part_of(tested, np.flatnonzero(~is_copy)))
    known = laid_out(copy, train) if scoring.baselines and copy.tasks_ else None
    reference = copy.reference_ if has_sites else None
    return _Fold(
        places[~is_copy],
        Predictions.of(copy, tested, laid_out(copy, tested), known, scoring, persistent, horizons),
        scores_of(copy, tested, train, scoring),
        list(guards.shifts(reference, copy.schema_, tested)) if reference else [],
        {splits.SHARED: int(is_test.sum()) - len(places), SEEN: int(is_copy.sum())},
    )


def needs_folds(model: Estimator, cohort: Cohort) -> bool:
    """Whether the usual test set would have few events, where the whole cohort has enough."""
    shard = laid_out(model, cohort).outline
    persistent = find_persistent_outcomes(model.tasks_, shard)
    tasks = select_headline_tasks(
        add_onset_tasks(model.tasks_, persistent, model.schema_.time_unit, None)
    )
    targets = (t for task in tasks for t in Target.all_of(task, shard, shard.person_of_record, {}))
    return any(
        FEWEST_EVENTS <= min(t.counts.values()) < _AMPLE_EVENTS / USUAL_TEST for t in targets
    )


def _checked(model: Any, cohort: Cohort, options: dict[str, Any]) -> Scoring:
    check_model(model)
    if not isinstance(cohort, Cohort):
        raise InputError(f"Expected a Cohort, not a {type(cohort).__name__}.")
    scoring = Scoring.of(options)
    list(subgroups(cohort, scoring.subgroups or []))
    return scoring


def _horizons(model: Estimator, scoring: Scoring) -> np.ndarray | None:
    return horizons_of(model, scoring) if model.__sklearn_is_fitted__() else None


def _fitted_copy(model: Estimator, train: Cohort, **changes: Any) -> Estimator:
    if model.__sklearn_is_fitted__() and not any(task.intervals for task in model.tasks_):
        # A model of plain labels is tested as one, though the data has times to event.
        plain = tuple(replace(v, censored=False) for v in train.schema.static_outcomes)
        train = replace(train, schema=replace(train.schema, static_outcomes=plain))
    copy = model._fitted_to_part(train, **model.only_for_reading | changes)
    if copy.result_.status == "diverged":
        raise InputError(f"Fitting a copy to {len(train):,} of the records: {copy.result_.message}")
    return copy


def _folds(cohort: Cohort, count: int, by: str | None, rng: np.random.Generator) -> Parts:
    if not (isinstance(count, Integral) and 2 <= count <= _MOST_FOLDS):
        raise InputError(f"folds must be a whole number from 2 to {_MOST_FOLDS}, not {count!r}.")
    if by is None:
        person = splits.people_of(cohort.persons)
        if count > person.max() + 1:
            raise InputError(f"{count} folds need as many people. Ask for fewer.")
        fold = splits.folds(person, _strata(cohort), count, rng)
        return [(str(k + 1), fold == k) for k in range(count)]
    site, labels = splits.sites_of(*cohort.column(by))
    fold = splits.folds(site, np.bincount(site)[site], count, rng)
    return [
        (labels[site[fold == k][0]] if len(labels) <= count else str(k + 1), fold == k)
        for k in range(min(count, len(labels)))
    ]


def _strata(cohort: Cohort) -> np.ndarray:
    """The first outcome, or its highest value in the record, so that folds get their share."""
    shard = outline_of(cohort)
    if cohort.schema.static_outcomes:
        return np.nan_to_num(shard.static_outcomes[:, 0] + 1)
    labels = np.nan_to_num(shard.dynamic_outcomes[:, :1]).sum(1)
    return np.bincount(shard.record_of_row, labels > 0, len(shard)) > 0
