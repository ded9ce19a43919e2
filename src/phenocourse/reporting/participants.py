"""Who was studied: the flow of records, and Table 1."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import plain_unit
from phenocourse.cohort.schema import YEAR, Variable
from phenocourse.cohort.shard import per_record
from phenocourse.cohort.splits import SHARED
from phenocourse.core.rare_features import find_rare_features
from phenocourse.core.reference import record_means
from phenocourse.core.shards import chunks, map_sum
from phenocourse.evaluation import wording
from phenocourse.evaluation.layout import outline_of
from phenocourse.files.cells import as_text
from phenocourse.reporting.blocks import Group, Section, Table, Text
from phenocourse.reporting.context import Context, number, percent
from phenocourse.reporting.privacy import Privacy

_FEATURES, _CATEGORIES = 12, 12
_ROUNDING_IS_SLIGHT = 1000
_NO_PEOPLE = ("columns", "features", "tables")
_OTHERS, _BLANK = "other", "not recorded"
# A row's name and level, and its cell.
Cells = Iterator[tuple[tuple[str, str], str]]


def participants(context: Context) -> Section:
    cohort, train = context.cohort, context.train
    cohorts = {"Training": train} if train is not None and train is not cohort else {}
    cohorts[{"training": "Training", "held out": "Held out"}.get(context.data, "Evaluated")] = (
        cohort
    )
    is_one_source = train is not None and context.model.digest_ in cohort.details.get(
        "apart from", {}
    )
    sources = [cohorts] if is_one_source else [{name: own} for name, own in cohorts.items()]
    flows = [_flow(context, source) for source in sources]
    steps = [
        (flow.title, step.lead, step.words)
        for flow in flows
        for step in flow.blocks
        if isinstance(step, Text)
    ]
    exported = Table("flow", "", ["data", "count", "step"], steps).to_frame()
    return Section(
        "Participants",
        [
            Text("Cohort flow", "heading"),
            Group("row", flows),
            _table_one(context, cohorts),
            _reading(context, sources),
        ],
        {"flow": exported},
    )


def _flow(context: Context, parts: dict[str, Cohort]) -> Group:
    """The parts are of one reading. Its total leaves out small counts, which it would give away."""
    privacy, first = context.privacy, next(iter(parts.values()))
    notes = {reason: count for reason, count in first.notes.items() if reason != SHARED}
    excluded = {reason: count for reason, count in notes.items() if reason.endswith("excluded")}
    left_out = context.evaluation.left_out if context.cohort in parts.values() else {}
    later = {} if context.is_of_copies else left_out
    analysed = sum(map(len, parts.values()))
    eligible = first.details.get("records", analysed)
    excluded |= later | {
        "records in other parts of the data, not used here": eligible
        - analysed
        - sum(later.values())
    }
    excluded = {reason: count for reason, count in excluded.items() if count > 0}
    found = analysed + sum(count for count in excluded.values() if not privacy.is_small(count))
    is_short = any(map(privacy.is_small, excluded.values())) and not privacy.is_small(found)
    steps = [Text("records in the source", lead="Over " * is_short + privacy.text(found))]
    steps += [Text(reason, "note", privacy.text(count)) for reason, count in excluded.items()] or [
        Text("none excluded", "note")
    ]
    for name, cohort in parts.items():
        people = len(set(cohort.persons))
        records = privacy.text(people if privacy.is_small(people) else len(cohort))
        whose = wording.people(people, privacy.least)
        steps.append(Text(f"records of {whose}: {name.lower()}", lead=records))
    if context.is_of_copies:
        steps += [Text(reason, "note", privacy.text(count)) for reason, count in left_out.items()]
        scored = context.evaluation.records
        is_rounded = privacy.is_small(analysed - scored)
        lead = privacy.text(privacy.rounded(scored) if is_rounded else scored, is_rounded)
        steps.append(
            Text(f"records held out from a copy, and scored: {context.evaluation.split}", lead=lead)
        )
    return Group("flow", steps, " and ".join(parts).capitalize() + " data")


def _reading(context: Context, sources: list[dict[str, Cohort]]) -> Table:
    rows = [
        [
            " and ".join(parts).capitalize(),
            reason,
            f"{count:,}" if reason.startswith(_NO_PEOPLE) else context.privacy.text(count),
        ]
        for parts in sources
        for reason, count in next(iter(parts.values())).notes.items()
        if not reason.endswith("excluded")
    ]
    return Table(
        "reading", "What reading left out or merged", ["Data", "What", "Count"], rows, labels=2
    )


def _table_one(context: Context, cohorts: dict[str, Cohort]) -> Table:
    classes = {v.name for v in context.model.schema_.features if v.categories}
    features = [name for name in _commonest(context.cohort) if name not in classes]
    columns = [
        dict(_Column(cohort, context.privacy).cells(features)) for cohort in cohorts.values()
    ]
    rows = []
    for name in dict.fromkeys(name for column in columns for name, _ in column):
        levels = dict.fromkeys(level for column in columns for own, level in column if own == name)
        shown = sorted(
            levels.keys() - {_BLANK},
            key=lambda level: (level == _OTHERS, list(levels).index(level)),
        )
        for n, level in enumerate(shown or [""]):
            cells = [
                (column.get((name, level), "-"), "" if n else column.get((name, _BLANK), ""))
                for column in columns
            ]
            rows.append(
                [f"{name}: {level}" if level else name, *(cell for pair in cells for cell in pair)]
            )
    return Table(
        "table-1",
        "Table 1. Characteristics",
        ["Characteristic", *(title for name in cohorts for title in (name, f"{name}: missing"))],
        rows,
        note="Median (quartiles), or number of records (share)."
        + " A feature is each record's mean, up to any prediction time." * bool(features)
        + f" The {_FEATURES} most often recorded are shown." * (len(features) == _FEATURES),
    )


def _commonest(cohort: Cohort) -> list[str]:
    counts = map_sum(
        lambda chunk: np.asarray(chunk.has(cohort.schema.features).sum(0)), chunks(cohort.shards)
    )
    counts = counts * ~find_rare_features(cohort)
    order = np.argsort(-counts, kind="stable")
    return [
        cohort.features[j] for j in order if counts[j] and not cohort.schema.features[j].categories
    ][:_FEATURES]


def _words(labels: pl.Series) -> np.ndarray:
    return labels.fill_null(_BLANK).to_numpy().astype(str)


class _Column:
    def __init__(self, cohort: Cohort, privacy: Privacy) -> None:
        self.cohort, self.privacy, self.shard = cohort, privacy, outline_of(cohort)
        self.person = self.shard.person_of_record

    def cells(self, features: list[str]) -> Cells:
        shard, schema, people = self.shard, self.cohort.schema, self.person.max() + 1
        yield ("People", ""), self.privacy.text(people)
        if self.privacy.is_small(people):
            return
        yield ("Records", ""), self.privacy.text(len(shard))
        yield from self._numbers("Time points a record", shard.lengths.astype(float))
        seen = set()
        for role in ("covariates", "groups", "static_outcomes"):
            for variable, values in zip(schema.of(role), shard.of(role).T, strict=True):
                if variable.censored:
                    unit, size = plain_unit(
                        float(np.nanmedian(np.r_[shard.follow_up, 0])), schema.time_unit
                    )
                    yield from self._numbers(
                        "Follow-up" + f", {unit}" * bool(unit), shard.follow_up / size
                    )
                    kinds = as_text(Variable("").labels(shard.event_kinds)).replace("0", "censored")
                    yield from self._counts(
                        f"{variable.name}, at the end of follow-up", _words(kinds)
                    )
                elif variable.name not in seen:
                    given = values[values == values]
                    is_site = (
                        role == "groups"
                        and variable.kind == "continuous"
                        and not ((given % 1).any() or given.min(initial=1900) >= 1900)
                    )
                    variable = replace(variable, kind="count") if is_site else variable
                    yield from self._variable(variable, values)
                seen.add(variable.name)
        for variable, values in zip(schema.dynamic_outcomes, shard.dynamic_outcomes.T, strict=True):
            if variable.kind == "binary":
                ever = per_record(np.fmax, values, shard.offsets, np.nan)
                yield from self._variable(Variable(f"{variable.name}, ever", "binary"), ever)
        if shared := [name for name in features if name in self.cohort.features]:
            chosen = self.cohort.with_features(shared)
            roles = chosen.schema.features, chosen.schema.covariates
            means = np.vstack([record_means(own, *roles)[1] for own in chosen.shards])
            for variable, values in zip(chosen.schema.features, means.T, strict=False):
                if variable.kind == "continuous":
                    yield from self._variable(variable, values)
                else:
                    labels = np.where(values > 0, "yes", "no")
                    yield from self._counts(
                        f"{variable.name}, ever",
                        np.where((values == values) | (variable.kind == "count"), labels, _BLANK),
                        "no",
                    )

    def _variable(self, variable: Variable, values: np.ndarray) -> Cells:
        name = variable.name + f", {variable.unit}" * bool(variable.unit)
        if variable.kind == "continuous":
            return self._numbers(name, values, variable.unit == YEAR)
        labels = _words(self.cohort.labels(variable, values))
        if variable.kind == "binary" and set(labels) <= {"0", "1", _BLANK}:
            return self._counts(name, labels, "0")
        return self._counts(name, labels)

    def _numbers(self, name: str, values: np.ndarray, are_years: bool = False) -> Cells:
        is_given = values == values
        if (people := self._people(is_given)) and not self.privacy.is_small(people):
            quartiles = np.quantile(values[is_given], [0.5, 0.25, 0.75])
            are_years |= bool(
                1900 < quartiles[1] <= quartiles[2] < 2300 and np.ptp(values[is_given]) < 150
            )
            middle, low, high = (
                f"{value:.5g}" if are_years else number(value) for value in quartiles
            )
            yield (name, ""), f"{middle} ({low} to {high})"
        elif people:
            yield (name, ""), "too few"
        if not is_given.all():
            yield from self._counts(name, np.where(is_given, "", _BLANK), "")

    def _counts(self, name: str, labels: np.ndarray, unsaid: str | None = None) -> Cells:
        """Rare categories are pooled, as their names alone could point to a person."""
        seen, place, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        common = np.sort(np.argsort(-sizes, kind="stable")[:_CATEGORIES])
        parts = {str(seen[at]): place == at for at in common}
        is_coded = all(
            label in (_BLANK, "", "yes", "no", "censored") or (label.isdecimal() and len(label) < 3)
            for label in parts
        )
        parts = {
            label: is_in
            for label, is_in in parts.items()
            if is_coded or label == _BLANK or not self.privacy.is_small(self._people(is_in))
        }
        rest = ~np.any([np.zeros(len(labels), bool), *parts.values()], axis=0)
        if rest.any():
            parts[_OTHERS] = rest | parts.get(_OTHERS, False)
        counts, is_rounded = self.privacy.parts(
            [int(is_in.sum()) for is_in in parts.values()], list(map(self._people, parts.values()))
        )
        for label, count in zip(parts, counts, strict=True):
            if label != unsaid:
                share = f" ({percent(min(count / len(labels), 1))})" if count else ""
                # Rounding would move the share of a small total by whole points.
                is_exact = not is_rounded or len(labels) >= _ROUNDING_IS_SLIGHT
                yield (name, label), self.privacy.text(count, is_rounded) + share * is_exact

    def _people(self, records: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(self.person[records])))
