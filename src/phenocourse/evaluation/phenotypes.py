"""Who has each phenotype: their share, their measurements over time, and their outcomes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard, dense, per_record
from phenocourse.core import survival
from phenocourse.core.input_validation import validate_inputs
from phenocourse.core.scores import Indicators
from phenocourse.core.tasks import Task
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.errors import InputError
from phenocourse.evaluation.courses import means_by, time_bins, without_slips
from phenocourse.evaluation.layout import laid_out
from phenocourse.evaluation.overlap import standing
from phenocourse.evaluation.result import frame_of
from phenocourse.evaluation.samples import bounded
from phenocourse.tensor.base import FactorModel

Line = dict[str, Any]

# The number that stands for all the records together.
EVERYONE = 0
_MEASURED = "measured"
_TERMS, FOLLOWED = 5, 3
_CURVE_POINTS = 40


@dataclass(frozen=True)
class Phenotypes:
    """Frames by `phenotype`, of the records that it dominates. Phenotype 0 is everyone.

    A record's dominant phenotype is its highest in standard deviations of the training records.
    `people` stand behind a line, and `fewest_people` is the smallest count that it gives away.
    In a very large cohort, the means in `terms` and `trajectories` are of `sampled` random records.
    """

    data: str
    time_unit: str | None
    sizes: pl.DataFrame
    terms: pl.DataFrame
    outcomes: pl.DataFrame
    trajectories: pl.DataFrame
    survival: pl.DataFrame
    sampled: int | None = field(default=None, kw_only=True)


def describe_phenotypes(
    model: Any, cohort: Cohort, train: Cohort | None = None, *, allow_shift: bool = False
) -> Phenotypes:
    """`train` only serves to check that the cohort is held out."""
    check_factor_model(model, cohort)
    found = standing(model, cohort, train)
    with validate_inputs(model, cohort, allow_shift, uses_window=True):
        return described(model, found.cohort, found.data)


def check_factor_model(model: Any, cohort: Cohort) -> None:
    if not isinstance(model, FactorModel):
        raise InputError(f"Expected a fitted MultiPar or Parafac2, not a {type(model).__name__}.")
    model.require_fit()
    model.preparation_.shards(cohort)


def described(
    model: FactorModel, cohort: Cohort, data: str, horizon: float | None = None
) -> Phenotypes:
    """`horizon` replaces that of a time to event."""
    tasks = [replace(t, horizon=horizon) if horizon and t.intervals else t for t in model.tasks_]
    laid = laid_out(model, cohort)
    dominant = model.strength_scale_.find_dominant(model.transform(cohort)) + 1
    groups = _Groups(laid.outline, dominant, model.rank_)
    sizes = [
        {
            "phenotype": r,
            "name": name,
            "records": int(is_in.sum()),
            "people": groups.people(is_in),
            "share": float(is_in.mean()),
        }
        for (r, is_in), name in zip(
            groups.members.items(), ["everyone", *model.names_], strict=True
        )
    ]
    terms = (
        model.phenotypes(_TERMS).select("phenotype", "feature", "direction", "weight").to_dicts()
    )
    chosen = bounded(cohort)
    sample = Shard.stack(
        [
            shard.keep_rows(shard.is_in_time) if model.schema_.static_outcomes else shard
            for _, shard in laid.pieces(chosen)
        ]
    )
    features = _Features(model, sample, _Groups(sample, dominant[chosen], model.rank_))
    lines = (
        sizes,
        [term | features.means(term) for term in terms],
        [line for task in tasks for line in groups.outcomes(task)],
        list(features.trajectories(terms)),
        [
            line
            for task in model.tasks_
            if isinstance(task, TimeToEvent)
            for line in groups.curves(task)
        ],
    )
    frames, sampled = (
        (frame_of(own, data) for own in lines),
        len(chosen) if len(chosen) < len(cohort) else None,
    )
    return Phenotypes(data, model.schema_.time_unit, *frames, sampled=sampled)


class _Groups:
    def __init__(self, shard: Shard, dominant: np.ndarray, rank: int) -> None:
        self.shard, self.person = shard, shard.person_of_record
        self.members = {EVERYONE: dominant > 0} | {r: dominant == r for r in range(1, rank + 1)}

    def people(self, records: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(self.person[records])))

    def outcomes(self, task: Task) -> Iterator[Line]:
        """A dynamic event counts if it ever occurs; a time to event, by the horizon."""
        labels = task.labels(self.shard)
        for output, name in enumerate(task.outputs):
            label = 1 if task.kind == "binary" else output
            if task.intervals and label == 0:
                continue
            values = self._by_record(task, labels, label)
            for r, is_in in self.members.items():
                if (is_known := is_in & (values == values)).any():
                    line = {"phenotype": r, "outcome": name, "people": self.people(is_known)}
                    line["value"], line["fewest_people"] = (
                        float(values[is_known].mean()),
                        line["people"],
                    )
                    if task.intervals:
                        own, at = labels[is_known], np.array(task.horizon)
                        line["value"] = float(
                            survival.cumulative_incidence(own.real, own.imag, own.imag == label, at)
                        )
                        if not survival.still_followed(own.real, own.imag, at):
                            line["value"] = None
                    if task.kind != "continuous":
                        sides = [self.people(is_known & (values == side)) for side in (1, 0)]
                        line |= {
                            "people_with_event": sides[0],
                            "fewest_people": min(filter(None, sides)),
                        }
                    yield line

    def _by_record(self, task: Task, labels: np.ndarray, label: int) -> np.ndarray:
        values = labels
        if task.kind != "continuous":
            is_event = (
                (labels.imag == label) & survival.is_within(labels.real, task.horizon)
                if task.intervals
                else labels == label
            )
            values = np.where(labels == labels, is_event, np.nan)
        if not task.dynamic:
            return values
        if task.kind == "continuous":
            return means_by(values, self.shard.record_of_row, len(self.shard))
        return per_record(np.fmax, values, self.shard.offsets, np.nan)

    def curves(self, task: TimeToEvent) -> Iterator[Line]:
        """Kaplan-Meier for no event of any kind, and Aalen-Johansen for each kind."""
        labels = task.labels(self.shard)
        at = np.linspace(0, task.edges[-1], _CURVE_POINTS + 1)
        for r, is_in in self.members.items():
            if not (is_known := is_in & (labels == labels)).any():
                continue
            times, kinds = labels[is_known].real, labels[is_known].imag
            at_risk = [self.people(is_known & (labels.real >= time)) for time in at]
            counted = {"no event": kinds != 0}
            if task.variable.categories:
                counted |= {name: kinds == k for k, name in enumerate(task.outputs) if k}
            elif task.has_competing_event:
                counted[task.name] = kinds == 1
            for curve, is_counted in counted.items():
                risks = survival.cumulative_incidence(times, kinds, is_counted, at)
                persons = self.person[is_known]
                so_far = [len(np.unique(persons[is_counted & (times <= time)])) for time in at]
                for time, risk, people, events in zip(
                    at.tolist(), risks.tolist(), at_risk, so_far, strict=True
                ):
                    if people:
                        yield {
                            "phenotype": r,
                            "curve": curve,
                            "time": time,
                            "people": people,
                            "value": 1 - risk if curve == "no event" else risk,
                            "fewest_people": min(people, events or people),
                        }


class _Features:
    """Means are of records' means, so that a long record counts once."""

    def __init__(self, model: FactorModel, shard: Shard, groups: _Groups) -> None:
        self.shard, self.groups, self.record = shard, groups, shard.record_of_row
        self.features = model.schema_.features
        indicators = Indicators(self.features)
        self.owner = dict(zip(indicators.names, indicators.owners, strict=True))
        self.matrix = shard.features.tocsc() if shard.is_sparse else shard.features
        self.bin, self.bin_times = time_bins(shard.times)

    def values(self, name: str) -> np.ndarray:
        variable = self.features[self.owner[name]]
        values = dense(self.matrix[:, [self.owner[name]]]).astype(float)
        values = Indicators((variable,)).expand(values)[:, variable.column_names.index(name)]
        return without_slips(values) if variable.kind == "continuous" else values

    def means(self, term: Line) -> Line:
        """Of being measured, it is the number of times."""
        variable, values = self.features[self.owner[term["feature"]]], self.values(term["feature"])
        line: Line = {"unit": variable.unit, "kind": variable.kind}
        if term["direction"] == _MEASURED:
            means = np.bincount(self.record, values == values, len(self.shard))
            line = {"unit": "times", "kind": "count"}
        else:
            means = means_by(values, self.record, len(self.shard))
        return line | self._compared(term["phenotype"], means, line["kind"])

    def trajectories(self, terms: list[Line]) -> Iterator[Line]:
        """Of each phenotype's leading terms: `mean` in its records, and `overall_mean` in all."""
        if len(self.bin_times) < 2:
            return
        for r in self.groups.members:
            leading = dict.fromkeys(
                (term["feature"], term["direction"] == _MEASURED)
                for term in terms
                if term["phenotype"] == r
            )
            for name, is_measure in list(leading)[:FOLLOWED]:
                variable = self.features[self.owner[name]]
                kind = "binary" if is_measure else variable.kind
                about = {
                    "phenotype": r,
                    "feature": name + " measured" * is_measure,
                    "unit": variable.unit * (not is_measure),
                    "kind": kind,
                }
                for time, means in zip(
                    self.bin_times, self._binned(name, is_measure).T, strict=True
                ):
                    if (means == means)[self.groups.members[r]].any():
                        yield about | {"time": time} | self._compared(r, means, kind)

    def _binned(self, name: str, is_measure: bool) -> np.ndarray:
        """Records by bins: the mean or, if `is_measure`, whether there is a value."""
        values, bins = self.values(name), len(self.bin_times)
        is_binned = self.bin < bins
        values = (values == values) * 1.0 if is_measure else values
        means = means_by(
            values[is_binned], (self.record * bins + self.bin)[is_binned], len(self.shard) * bins
        )
        return (np.ceil(means) if is_measure else means).reshape(-1, bins)

    def _compared(self, r: int, means: np.ndarray, kind: str) -> Line:
        line: Line = {}
        for prefix, is_in in (
            ("", self.groups.members[r]),
            ("overall_", self.groups.members[EVERYONE]),
        ):
            is_known = is_in & (means == means)
            line[f"{prefix}mean"] = float(means[is_known].mean()) if is_known.any() else None
            line[f"{prefix}fewest_people"] = self._fewest(is_known, means, kind)
        return line

    def _fewest(self, is_known: np.ndarray, means: np.ndarray, kind: str) -> int:
        """The mean of a flag or a code tells how many have it."""
        sides = [is_known] if kind == "continuous" else [is_known, is_known & (means > 0)]
        sides += [is_known & (means < 1)] * (kind in ("binary", "categorical"))
        return min(filter(None, map(self.groups.people, sides)), default=0)
