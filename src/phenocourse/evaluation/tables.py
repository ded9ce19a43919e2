"""From predictions to the tables of an evaluation."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import OTHER_CLASS
from phenocourse.cohort.shard import Shard
from phenocourse.core.tasks import Task
from phenocourse.evaluation import curves, metrics
from phenocourse.evaluation.alarms import Onsets
from phenocourse.evaluation.bootstrap import (
    Draws,
    Resamples,
    Scorer,
    Sums,
    interval,
    select_metric,
    subtract_metric,
    together,
    units,
    with_intervals,
)
from phenocourse.evaluation.curves import Line
from phenocourse.evaluation.persistence import (
    PERSISTENCE,
    OnsetTask,
    get_label_lead,
    select_headline_tasks,
)
from phenocourse.evaluation.predictions import Predictions
from phenocourse.evaluation.settings import FEWEST_EVENTS, Scoring
from phenocourse.evaluation.subgroups import Parts, subgroups, windows
from phenocourse.evaluation.targets import MODEL, Target
from phenocourse.evaluation.usability import CHANCE_SCORES

_COMPARED = (
    "auroc_within_sites",
    "auroc",
    "auprc",
    "brier",
    "concordance",
    "utility",
    "r2",
    "rmse",
    "mae",
    "accuracy",
    "log_loss",
)
# Persistence gives a class and no probability, so these would understate it.
_NEED_PROBABILITIES = ("brier", "log_loss", "utility")
# The values with which the findings compare an interval.
_NULLS = CHANCE_SCORES | {"observed_over_expected": 1.0, "calibration_slope": 1.0}
_OF_A_PART = {
    True: ("prevalence", "auroc", "auprc", "brier", "observed_over_expected"),
    False: ("rmse", "mae", "r2", "calibration_intercept"),
}
_OF_A_WHOLE = {
    True: ("calibration_slope", "calibration_intercept"),
    False: ("correlation", "calibration_slope"),
}


class _Scored(NamedTuple):
    """One predictor's scorer, and its draws."""

    scorer: Scorer
    draws: Draws


class Tables:
    """`lines` are by table. `outcomes` has each outcome's counts and estimates."""

    def __init__(
        self,
        predictions: Predictions,
        cohort: Cohort,
        outline: Shard,
        options: Scoring,
        folds: Parts,
        sites: np.ndarray | None,
    ) -> None:
        self.predictions, self.options, self.sites = predictions, options, sites
        self.outline = outline
        self.lines: dict[str, list[Line]] = defaultdict(list)
        self.outcomes: dict[str, dict[str, Any]] = {}
        self.too_few: list[str] = []
        self.other_classes: dict[str, int] = {}
        self.about: dict[str, dict[str, Any]] = {}
        if not predictions.tasks:
            return
        # Numbered by name, so that the order of the records changes no interval.
        self.person = np.unique(np.array(cohort.persons, str), return_inverse=True)[1]
        drawn = units(int(self.person.max()) + 1).max() + 1
        self.resamples = Resamples(drawn, options.replicates, options.random_state)
        self.subgroups = list(subgroups(cohort, options.subgroups))
        self.folds = folds
        for task in predictions.tasks:
            self._task(task)

    def _task(self, task: Task) -> None:
        predicted = {
            predictor: values
            for predictor, values in self.predictions.by_task.get(task.name, {}).items()
            if self.options.baselines or predictor == MODEL
        }
        targets = list(Target.all_of(task, self.outline, self.person, predicted))
        is_headline = task in select_headline_tasks(self.predictions.tasks)
        draws = [self._target(target) if is_headline else {} for target in targets]
        if isinstance(task, OnsetTask):
            self._add_all_rows(task, targets)
        if is_headline and len(targets) == 2 and not task.intervals:
            commoner = max(targets, key=lambda target: target.counts["events"])
            self.about[commoner.name]["repeats_others"] = True
        if targets and task.variable.categories:
            labels = targets[0].labels
            is_other = labels.imag >= len(task.outputs) if task.intervals else labels == OTHER_CLASS
            if is_other.any():
                self.other_classes[task.name] = int(is_other.sum())
            if not task.intervals and sum(target.is_scorable for target in targets) >= 2:
                self._classes(targets[0], draws)

    def _add_all_rows(self, task: OnsetTask, before_onset: list[Target]) -> None:
        """Score the model and persistence on the rows after the onset too."""
        predicted = self.predictions.by_task.get(task.name, {})
        for target in Target.all_of(task.source, self.outline, self.person, {}):
            if target.output != task.output:
                continue
            # The predictions of `task` have its one output alone.
            labels = target.truth.astype(float)
            target = replace(target, task=task, output=0, labels=labels, predicted=predicted)
            if not before_onset:
                self._target(target.take(np.zeros(len(labels), bool)))
            excluded = len(labels) - self.outcomes[task.name]["labels"]
            self.about[task.name]["rows_after_onset"] = excluded
            if not target.is_scorable:
                return
            model, persistence = (
                self.resamples.draws(target.scorer(predictor, ("calibration",)))
                for predictor in (MODEL, PERSISTENCE)
            )
            for metric in _OF_A_PART[True]:
                rival = persistence[metric] * (1 if metric in ("auroc", "auprc") else np.nan)
                comparison = {"persistence": rival, "difference": model[metric] - rival}
                line = {"metric": metric} | _compute_bounds(model[metric])
                self._add("all_rows", task.name, [line | with_intervals(comparison)])

    def _describe(self, target: Target) -> Line:
        task, schema = target.task, self.predictions.schema
        source = task.source if isinstance(task, OnsetTask) else task
        lead = get_label_lead(source, schema.time_unit, self.options.label_lead)
        is_current = task.dynamic and not (task.horizon or lead)
        return {
            "task": source.name,
            "kind": "time to event" if task.intervals else source.kind,
            "dynamic": task.dynamic,
            "horizon": task.horizon or None,
            "concurrent": is_current or source.name in schema.design.concurrent,
            "before_onset": task is not source,
            "rows_after_onset": 0,
            "event_free": target.is_event_free,
            "censored": int((target.weights == 0).sum()) if task.intervals else None,
            "repeats_others": target.is_event_free,
        }

    def _target(self, target: Target) -> dict[str, _Scored]:
        """Returns the draws of each predictor, if there are enough events for any."""
        task, name, resamples = target.task, target.name, self.resamples
        self.outcomes[name] = _unscored(
            target, _OF_A_PART[target.is_risk] + _OF_A_WHOLE[target.is_risk]
        )
        self.about[name] = self._describe(target)
        if not target.is_scorable:
            self.too_few.append(name)
            return {}
        onsets = self._onsets(task)
        draws = {}
        for predictor, values in target.predicted.items():
            scorer = target.scorer(predictor, () if predictor == MODEL else ("calibration",))
            if onsets and onsets.has_utility:
                scorer = together(scorer, onsets.utility(values[:, 0, 0]))
            if self.sites is not None and target.is_risk:
                given = target.truth, target.values(predictor), target.weights, target.sums
                scorer = together(scorer, metrics.ranking_within(*given, self.sites[target.record]))
            draws[predictor] = _Scored(scorer, resamples.draws(scorer))
        self.outcomes[name] |= {m: interval(own)[0] for m, own in draws[MODEL].draws.items()}
        self._scores(name, draws)
        self._add("calibration", name, curves.calibration_curve(target, resamples))
        if target.is_risk:
            thresholds = self.options.risk_thresholds()
            self._add("thresholds", name, curves.threshold_table(target, resamples, thresholds))
            self._add("roc", name, curves.roc_curves(target, resamples))
            self._add("net_benefit", name, curves.decision_curves(target, resamples))
            if onsets and min(map(onsets.people, (onsets.is_new, onsets.is_free))) >= FEWEST_EVENTS:
                self._add(
                    "alarms",
                    name,
                    onsets.table(target.predicted[MODEL][:, 0, 0], resamples, thresholds),
                )
        self._parts(target)
        return draws

    def _parts(self, target: Target) -> None:
        def add(table: str, keys: Line, part: Target) -> None:
            if len(part.lines):
                self._add(table, target.name, [keys | self._part(part)])

        for variable, parts in self.subgroups:
            for level, is_in in parts:
                add(
                    "subgroups",
                    {"variable": variable, "level": level},
                    target.take(is_in[target.record]),
                )
        for level, is_in in self.folds:
            add("folds", {"fold": level}, target.take(is_in[target.record]))
        if target.task.dynamic:
            times = self.outline.times[target.lines]
            for after, until in windows(times):
                is_in = (times > after) & (times <= until)
                ends = {"after": after, "until": until}
                keys = {end: time if np.isfinite(time) else None for end, time in ends.items()}
                if is_in.any():
                    add(
                        "over_time",
                        keys | {"median_time": float(np.median(times[is_in]))},
                        target.take(is_in),
                    )
        if target.task.intervals:
            for at in np.argsort(self.predictions.horizons):
                horizon = float(self.predictions.horizons[at])
                add("horizons", {"horizon": horizon}, replace(target, horizon=horizon, at=at))

    def _part(self, part: Target) -> Line:
        wanted = _OF_A_PART[part.is_risk]
        if not part.is_scorable:
            return _unscored(
                part, [name + end for name in wanted for end in ("", "_lower", "_upper")]
            )
        is_drawn = np.bincount(part.sums.person) > 0
        people, person = np.flatnonzero(is_drawn), (np.cumsum(is_drawn) - 1)[part.sums.person]
        own = replace(part, sums=Sums(person, len(people)))
        draws = self.resamples.among(people).draws(
            own.scorer(without=("calibration", "concordance"))
        )
        return part.counts | with_intervals({name: draws[name] for name in wanted})

    def _classes(self, target: Target, by_class: list[dict[str, _Scored]]) -> None:
        """The means of AUROC and AUPRC need every class to have its own."""
        draws = {}
        for predictor, values in target.predicted.items():
            scorer = metrics.classes(target.labels, values[target.lines, 0], target.sums)
            scored = _Scored(scorer, self.resamples.draws(scorer))
            if all(by_class):
                scored = _add_class_means(scored, [own[predictor] for own in by_class])
            draws[predictor] = scored
        self._scores(target.task.name, draws)

    def _scores(self, outcome: str, draws: dict[str, _Scored]) -> None:
        (scorer, own), refine = draws[MODEL], self.resamples.refine
        for metric, values in own.items():
            if metric in _NULLS:
                values = refine(values, select_metric(scorer, metric), _NULLS[metric])
            self._add("scores", outcome, [{"metric": metric} | _compute_bounds(values)])
        for baseline, (rival, theirs) in list(draws.items())[1:]:
            for metric in _COMPARED:
                if metric not in theirs or (
                    baseline == PERSISTENCE and metric in _NEED_PROBABILITIES
                ):
                    continue
                difference = refine(
                    own[metric] - theirs[metric], subtract_metric(scorer, rival, metric), 0
                )
                line = {"baseline": baseline, "metric": metric, "model": interval(own[metric])[0]}
                comparison = with_intervals({"score": theirs[metric], "difference": difference})
                self._add("baselines", outcome, [line | comparison])

    def _onsets(self, task: Task) -> Onsets | None:
        task = task.source if isinstance(task, OnsetTask) else task
        if not (task.dynamic and task.kind == "binary"):
            return None
        unit = self.predictions.schema.time_unit
        return Onsets(task, self.outline, self.person, unit, self.options.label_lead)

    def _add(self, table: str, outcome: str, lines: Iterable[Line]) -> None:
        self.lines[table] += [{"outcome": outcome} | line for line in lines]


def _compute_bounds(draws: np.ndarray) -> Line:
    return dict(zip(("estimate", "lower", "upper"), interval(draws), strict=True))


def _add_class_means(scored: _Scored, by_class: list[_Scored]) -> _Scored:
    """Return `scored` with the means of AUROC and AUPRC over the classes."""

    def average(draws: list[Draws]) -> Draws:
        return {name: np.mean([each[name] for each in draws], 0) for name in ("auroc", "auprc")}

    return _Scored(
        together(scored.scorer, lambda counts: average([c.scorer(counts) for c in by_class])),
        scored.draws | average([c.draws for c in by_class]),
    )


def _unscored(target: Target, scores: Iterable[str]) -> Line:
    """With no censoring, the prevalence is only another way to give the counts."""
    line: Line = {**target.counts, **dict.fromkeys(scores)}
    if target.is_risk and not target.task.intervals and line["labels"]:
        line["prevalence"] = line["events"] / line["labels"]
    return line
