"""Sustain's checks: fit, repeat visits, and how the stage follows what else is known."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.core.selection import can_tell, chosen_if_any
from phenocourse.evaluation.bootstrap import Draws, Resamples, Scorer, Sums, with_intervals
from phenocourse.evaluation.correlation import rank_correlation
from phenocourse.evaluation.families import FamilyScores, family_scores
from phenocourse.evaluation.settings import FEWEST_EVENTS, Scoring
from phenocourse.evaluation.wording import estimate, score
from phenocourse.options import checked
from phenocourse.staging.sustain.estimator import Sustain

Line = dict[str, Any]

ALL_LEVELS = "rank correlation"
_CONFIDENT, _MOST_LEVELS, _FEWEST_IN_A_LEVEL = 0.9, 12, 3
# Residuals this wide make the model's probabilities too sure.
_WIDE = 1.2


@dataclass(frozen=True)
class StagingScores(FamilyScores):
    """Of the patients: `records`, consecutive `pairs` of visits, and the `known` groups and
    outcomes.
    """

    records: pl.DataFrame = field(default_factory=pl.DataFrame)
    pairs: pl.DataFrame = field(default_factory=pl.DataFrame)
    known: pl.DataFrame = field(default_factory=pl.DataFrame)
    controls: int | None = 0
    subtypes: list[int] = field(default_factory=list)

    @classmethod
    def pooled(cls, folds: list[Any]) -> StagingScores:
        frames: dict[str, Any] = {
            name: pl.concat([getattr(fold, name) for fold in folds], how="diagonal_relaxed")
            for name in ("records", "pairs", "known")
        }
        return cls(
            **frames,
            controls=sum(fold.controls or 0 for fold in folds),
            subtypes=[n for fold in folds for n in fold.subtypes],
        )

    def tables(self, scoring: Scoring) -> dict[str, list[Line]]:
        if not len(self.records):
            return {}
        return {
            "staging": [
                _line(self.records, _fit, scoring)
                | {
                    "controls": self.controls,
                    "fewest_subtypes": min(self.subtypes),
                    "most_subtypes": max(self.subtypes),
                }
            ],
            "repeat_visits": [_line(self.pairs, _changes, scoring, "pairs")]
            if len(self.pairs)
            else [],
            "stage_associations": list(self._associations(scoring)),
        }

    def findings(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        return findings(tables)

    def _associations(self, scoring: Scoring) -> Iterator[Line]:
        for column in self.known:
            frame = self.records.select("person", "stage", "events", value=column).drop_nulls()
            levels = frame["value"].unique().sort().to_list()
            is_few = 1 < len(levels) <= _MOST_LEVELS
            numbers = frame["value"]
            if column.dtype == pl.String:
                # Labels such as 1=mild and 2=severe have an order.
                leading = [re.match(r"\d+", level) for level in levels]
                is_ordered = all(leading) or len(levels) == 2
                places = {
                    level: int(own[0]) if own and all(leading) else n
                    for n, (level, own) in enumerate(zip(levels, leading, strict=True))
                }
                numbers = (
                    numbers.replace_strict(places, return_dtype=pl.Float64)
                    if is_ordered and levels
                    else numbers.clear()
                )
            if numbers.n_unique() > 1 and frame["person"].n_unique() >= FEWEST_EVENTS:
                is_pair = column.dtype == pl.String and len(levels) == 2
                higher = f"={frame['value'][int(numbers.arg_max() or 0)]}" if is_pair else ""
                yield {"variable": column.name + higher, "level": ALL_LEVELS} | _line(
                    frame.with_columns(value=numbers), _correlation, scoring
                )
            for level in levels if is_few else ():
                if (own := frame.filter(pl.col("value") == level))[
                    "person"
                ].n_unique() >= _FEWEST_IN_A_LEVEL:
                    name = level if isinstance(level, str) else f"{level:g}"
                    yield {"variable": column.name, "level": name} | _line(
                        own, _mean_stage, scoring
                    )


def _line(frame: pl.DataFrame, scorer: Any, scoring: Scoring, count: str = "") -> Line:
    person = np.unique(frame["person"].to_numpy().astype(str), return_inverse=True)[1]
    sums = Sums(person, int(person.max()) + 1)
    columns = {column.name: column.to_numpy() for column in frame}
    draws = Resamples(sums.people, scoring.replicates, scoring.random_state).draws(
        scorer(columns, sums)
    )
    return {"people": sums.people} | ({count: len(frame)} if count else {}) | with_intervals(draws)


def _ratios(sums: Sums, **pairs: tuple[Any, Any]) -> Scorer:
    matrices = {name: sums.of(*pair) for name, pair in pairs.items()}
    return lambda counts: {name: np.divide(*(matrix @ counts)) for name, matrix in matrices.items()}


def _fit(of: dict[str, np.ndarray], sums: Sums) -> Scorer:
    ratios = _ratios(
        sums,
        log_likelihood=(of["model"], None),
        gain=(of["model"] - of["single"], None),
        residual_spread=(of["squares"], of["z_scores"]),
        confident=((of["subtype_probability"] >= _CONFIDENT) & ~of["before_onset"], None),
        before_onset=(of["before_onset"], None),
    )

    def scorer(counts: np.ndarray) -> Draws:
        found = ratios(counts)
        return found | {"residual_spread": np.sqrt(found["residual_spread"])}

    return scorer


def _changes(of: dict[str, np.ndarray], sums: Sums) -> Scorer:
    change, is_typed = of["change"], of["is_typed"]
    return _ratios(
        sums,
        advances=(change > 0, None),
        stays=(change == 0, None),
        falls=(change < 0, None),
        subtype_holds=(is_typed & of["holds"], is_typed),
        by_chance=(is_typed * of["chance"], is_typed),
    )


def _correlation(of: dict[str, np.ndarray], sums: Sums) -> Scorer:
    # Copies of a model may differ in their numbers of events.
    return rank_correlation(of["stage"] / of["events"], of["value"], sums, "value")


def _mean_stage(of: dict[str, np.ndarray], sums: Sums) -> Scorer:
    return _ratios(sums, value=(of["stage"], None))


def findings(tables: dict[str, list[Line]]) -> dict[str, str]:
    def share(value: float) -> str:
        return f"{value:.0%}"

    found = {}
    for line in tables.get("staging", []):
        if line["log_likelihood"] is None:
            continue
        counts = " to ".join(map(str, sorted({line["fewest_subtypes"], line["most_subtypes"]})))
        controls = "; controls are left out" * bool(line["controls"])
        if line["controls"] is None:
            controls = (
                "; the controls' ids or column are not at hand, so any that are here count as "
                "patients"
            )
        found["Scored below"] = (
            f"{line['people']:,} patients, with {counts} subtype{'s' * (counts != '1')}{controls}"
        )
        words = estimate(line, "log_likelihood")
        if line["gain_lower"] is not None:
            words += f"; the subtypes add {estimate(line, 'gain')} to that of one ordering for all"
            found["Subtyped with 90% or more"] = (
                f"{estimate(line, 'confident', share)} of the patients"
            )
        found["Log-likelihood of a patient"] = words
        if (spread := line["residual_spread"]) is not None:
            found["Spread of the residuals"] = (
                f"{estimate(line, 'residual_spread', lambda x: score(x, 2))} times what the model "
                "assumes"
                + (", so its probabilities are too sure: try noise='fitted'" * (spread > _WIDE))
            )
    for line in tables.get("repeat_visits", []):
        if line["advances"] is not None:
            words = (
                f"the stage advances in {estimate(line, 'advances', share)}, stays in "
                f"{share(line['stays'])} and falls in {estimate(line, 'falls', share)}"
            )
            if line["subtype_holds"] is not None:
                words += (
                    "; past stage 0, the subtype holds in "
                    f"{estimate(line, 'subtype_holds', share)}, against "
                    f"{share(line['by_chance'])} by chance"
                )
            found["From one visit to the next"] = words
    for line in tables.get("stage_associations", []):
        if line["level"] == ALL_LEVELS and line["value"] is not None:
            found[f"Stage and {line['variable']}"] = (
                f"rank correlation {estimate(line, 'value', lambda x: score(x, 2))}"
            )
    return found


def patients_of(model: Sustain, cohort: Cohort) -> Cohort:
    """Controls are easy to tell from patients, and would flatter any association."""
    return cohort[~chosen_if_any(cohort, checked(model)["controls"] or [])]


@family_scores.register
def _(model: Sustain, cohort: Cohort, train: Cohort | None, scoring: Scoring) -> StagingScores:
    patients = patients_of(model, cohort)
    if not len(patients):
        return StagingScores(controls=len(cohort))
    people = pl.DataFrame({"id": patients.ids, "person": patients.persons})
    visits = model.predict_over_time(patients).filter(pl.col("markers_measured") > 0)
    records = people.with_columns(
        **model._checks(patients), events=len(model.preparation_.events)
    ).join(visits.unique("id", keep="first", maintain_order=True), "id", maintain_order="left")
    pairs = (
        visits.with_columns(
            change=pl.col("stage").diff().over("id"),
            holds=pl.col("subtype").diff().over("id") == 0,
            is_typed=~(pl.col("before_onset") | pl.col("before_onset").shift().over("id"))
            & (model.subtypes_ > 1),
        )
        .drop_nulls("change")
        .with_columns(chance=pl.len().over("subtype", "is_typed") / pl.len().over("is_typed"))
        .join(people, "id", maintain_order="left")
    )
    # A time to event is no label: those who left early would count as free of it.
    event = patients.schema.event
    known = patients.groups.join(
        patients.outcomes.drop([event.name] if event else []), "id", maintain_order="left"
    )
    return StagingScores(
        records=records.select(
            "person",
            "stage",
            "events",
            "subtype_probability",
            "before_onset",
            "model",
            "single",
            "squares",
            "z_scores",
        ),
        pairs=pairs.select("person", "change", "holds", "is_typed", "chance"),
        known=records.select("id").join(known, "id", maintain_order="left").drop("id"),
        subtypes=[model.subtypes_],
        controls=len(cohort) - len(patients)
        if can_tell(cohort, checked(model)["controls"] or [])
        else None,
    )
