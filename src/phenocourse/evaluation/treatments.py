"""`compare_treatments`: what a sequence model expects under each of several plans."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from phenocourse.cohort import Cohort, splits
from phenocourse.cohort.clock import duration_text
from phenocourse.cohort.lazy import ROW_CELLS
from phenocourse.cohort.risk_set import (
    count_observed_events,
    select_at_risk_at_last_row,
    select_baseline_rows,
)
from phenocourse.cohort.shard import Shard
from phenocourse.core.input_validation import report_shifts
from phenocourse.errors import InputError, quietly
from phenocourse.evaluation import caveats
from phenocourse.evaluation.identified_effects import NOT_IDENTIFIED, find_unidentified_contrasts
from phenocourse.evaluation.refits import Rolled, get_default_refit_count, refitted, rolled
from phenocourse.evaluation.samples import bounded, part_of
from phenocourse.evaluation.support import Support
from phenocourse.evaluation.wording import estimate
from phenocourse.notebooks import fact_sheet
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.forecasting import Origins, origin_time, times_ahead, whole_number
from phenocourse.sequence.hazard import FEWEST_EVENTS
from phenocourse.sequence.plans import Plan
from phenocourse.sequence.rollout import Rollout

SURVIVAL = "survival"
_MOST_VALUES = 20_000_000


@dataclass(frozen=True, repr=False)
class TreatmentEffects:
    """`average` and `individual` have each plan's `mean`, and its `effect` against the first plan.

    `measured` has what the records did have, by `horizon` since the origin. `support` says how much
    data speaks to each plan, and `flags` are warnings. An effect that is not identified is null.
    """

    average: pl.DataFrame
    individual: pl.DataFrame
    measured: pl.DataFrame
    support: pl.DataFrame
    assumptions: list[str]
    flags: list[str]
    people: int
    time_unit: str | None

    @staticmethod
    def effect_text(line: dict[str, Any]) -> str:
        if line["effect"] is None:
            return NOT_IDENTIFIED
        return estimate(
            line | {"estimate": line["effect"]},
            show=lambda x: f"{x:+z,.0f}" if abs(x) >= 100 else f"{x:+z.3g}",
        )

    def facts(self) -> dict[str, str]:
        last = self.average.filter(pl.col("step") == pl.max("step"))
        reference, span = last["plan"][0], duration_text(last["horizon"][0], self.time_unit)
        found = {
            f"{line['feature']} at {span}, {line['plan']} less {reference}": self.effect_text(line)
            for line in last.filter(pl.col("plan") != reference).head(20).to_dicts()
        }
        return (
            found
            | {f"Check {n}": flag for n, flag in enumerate(self.flags, 1)}
            | {"Assumes": " ".join(self.assumptions)}
        )

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Average effects in {self.people:,} people (95% interval)",
                *(f"{k}: {v}" for k, v in self.facts().items()),
            ]
        )

    def _repr_html_(self) -> str:
        return fact_sheet(f"Average effects in {self.people:,} people (95% interval)", self.facts())


def compare_treatments(
    model: Any,
    cohort: Cohort,
    plans: Mapping[str, Mapping[str, Any]],
    horizons: Sequence[float | str] | float | str | None = None,
    *,
    steps: int | None = None,
    origin: float | str = "first",
    features: Sequence[str] | None = None,
    train: Cohort | None = None,
    refits: int | None = None,
    paths: int = 32,
    random_state: int | None = 0,
    allow_shift: bool = False,
) -> TreatmentEffects:
    """Each record is rolled forward from `origin`: its "first" or "last" row, or a time.

    Intervals come from `refits` of the model to balanced half-samples of `train`, or of the cohort:
    by default 104, or 32 of a DeepMarkov. `random_state` seeds only the `paths`.
    """
    if not isinstance(model, SequenceModel):
        raise InputError(f"Expected a fitted sequence model, not a {type(model).__name__}.")
    model.require_fit()
    preparation, rng = model.preparation_, splits.generator(random_state)
    if not (isinstance(plans, Mapping) and len(plans) >= 2):
        raise InputError(
            "plans must name at least two plans, such as {'none': {'dose': 0}, 'full': {'dose': "
            "1}}."
        )
    ahead, columns = times_ahead(preparation, steps, horizons), model._columns(features)
    parsed = {str(name): Plan.of(plan, preparation, len(ahead)) for name, plan in plans.items()}
    if refits is None:
        refits = get_default_refit_count(model._engine)
    paths, refits = (
        2 * -(-whole_number(paths, "paths", 4096) // 2),
        0 if refits == 0 else whole_number(refits, "refits", 1000),
    )
    if 0 < refits < 5:
        raise InputError("refits must be at least 5, or 0 for no intervals.")
    source = cohort if train is None else train
    _check_source(model, source, train is not None)
    report_shifts(model, cohort, allow_shift)
    if len(cohort) * len(plans) * len(ahead) * len(columns) > _MOST_VALUES:
        raise InputError(
            "That would be too many results. Ask for fewer records, horizons or features."
        )
    start = (
        None if origin in ("first", "last") else origin_time(origin, preparation.schema.time_unit)
    )
    # Support holds several copies of its rows, dense.
    width = 2 * (len(preparation.columns.kinds) + ROW_CELLS)
    modelled = model._select_modelled_rows(source)
    with_rows = part_of(modelled, np.flatnonzero(modelled.lengths))
    learnt, some = (part_of(own, bounded(own, width)) for own in (with_rows, cohort))
    known = Shard.stack(list(model._parts(learnt)))
    known = known.take(np.argsort(known.ids))
    sampling = caveats.sampling(len(learnt), len(with_rows), len(some), len(cohort))

    has_survival = model._engine.has_death or bool(model._hazard)

    def parts(of: Cohort) -> Iterator[Shard]:
        for shard in model._parts(of):
            shard = select_baseline_rows(shard) if origin == "first" else shard
            yield select_at_risk_at_last_row(shard) if has_survival and start is None else shard

    try:
        lines = _support(model, known, Shard.stack(list(parts(some))), start, parsed, ahead[-1])
    except InputError as error:
        raise InputError(" ".join([str(error), *sampling])) from None
    has_competitor = bool(model._hazard and model._hazard.has_competing_event)
    if model._hazard and refits and count_observed_events([known], has_competitor) < FEWEST_EVENTS:
        raise InputError(
            "Intervals need data with its follow-up and events. Give the training data as train "
            "(--train)."
        )
    changes = np.unique(np.concatenate([plan.changes for plan in parsed.values()]))
    rollout = Rollout(
        model._engine,
        preparation,
        model._hazard,
        ahead,
        changes,
        columns,
        paths,
        int(rng.integers(2**31)),
    )
    with threadpool_limits(1, "blas"):
        fits = refitted(model, preparation.encoded(known), refits)
        found = rolled(rollout, fits, parts(cohort), start, list(parsed.values()))
    outcome_names = [preparation.columns.indicators.names[j] for j in columns] + [SURVIVAL] * (
        has_survival
    )
    is_unidentified = find_unidentified_contrasts(rollout, list(parsed.values()))
    average, individual = _tables(
        found, list(parsed), ahead, outcome_names, is_unidentified, len(learnt) / len(with_rows)
    )
    flags = caveats.flags(lines, has_survival, refits) + sampling
    if excluded_count := len(cohort) - len(found.records):
        flags.append(caveats.describe_exclusions(excluded_count))
    flags += caveats.flag_unidentified_effects(average)
    flags += caveats.flag_unreliable_intervals(average, fits)
    flags += caveats.against_what_happened(found, ahead, origin, has_survival, has_competitor)
    if not model.is_fitted_to(source):
        flags.append(
            "Support and intervals are from this cohort, which is not the model's training data. "
            "Give that as train (--train)."
        )
    return TreatmentEffects(
        average,
        individual,
        _measured(model, some, found.records.ids, found.origins, ahead[-1], outcome_names),
        pl.DataFrame(lines),
        caveats.assumptions(model, has_survival),
        flags,
        len(set(found.records.persons)),
        preparation.schema.time_unit,
    )


def _check_source(model: SequenceModel, source: Cohort, is_named: bool) -> None:
    model.preparation_.shards(source)
    if is_named and not model.is_fitted_to(source):
        raise InputError("train is not the cohort that the model was fitted to. Give that cohort.")
    if len(set(source.persons)) < caveats.FEWEST_PEOPLE or source.lengths.max() < 2:
        raise InputError(
            "Support and intervals need the model's training data. Give it as train (--train)."
        )
    if source.schema.event and source.schema.event.censored:
        raise InputError(
            "With a prediction time, the data has only those who lived until then. Read it "
            "without one."
        )


def _support(
    model: SequenceModel,
    known: Shard,
    shard: Shard,
    start: float | None,
    plans: dict[str, Plan],
    reach: float,
) -> list[dict[str, Any]]:
    with quietly():
        origins = Origins.of(model._engine, model.preparation_, shard, start)
    if not origins:
        raise InputError(
            "No record has a row by the origin, and is still at risk then. Choose another origin."
        )
    support = Support(model.preparation_, known)
    return [support.of(name, plan, reach, shard, origins) for name, plan in plans.items()]


def _measured(
    model: SequenceModel,
    cohort: Cohort,
    ids: np.ndarray,
    origins: np.ndarray,
    reach: float,
    features: list[str],
) -> pl.DataFrame:
    values = Cohort(
        model.schema_.without_outcomes(), tuple(model.preparation_.shards(cohort))
    ).to_long()
    timed = values.join(
        pl.DataFrame({"id": ids.tolist(), "origin": origins}), "id", maintain_order="left"
    )
    timed = timed.select(
        "id", (pl.col("time") - pl.col("origin")).alias("horizon"), "feature", "value"
    )
    return timed.filter(pl.col("horizon") <= reach, pl.col("feature").is_in(features))


def _tables(
    found: Rolled,
    plans: list[str],
    ahead: np.ndarray,
    outcomes: list[str],
    is_unidentified: np.ndarray,
    refitted_share: float,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The refits saw `refitted_share` of the training records, which inflates their variance."""

    def table(means: np.ndarray, margins: np.ndarray, *keys: pl.DataFrame) -> pl.DataFrame:
        frame, effects = pl.DataFrame({"plan": plans}), means - means[0]
        is_hidden = np.expand_dims(is_unidentified, tuple(range(1, means.ndim - 1)))
        effects = np.where(is_hidden, np.nan, effects)
        # Either side of such a contrast may be the one that the data lacks.
        is_hidden = np.concatenate([is_hidden.any(0, keepdims=True), is_hidden[1:]])
        means = np.where(is_hidden, np.nan, means)
        for own in (
            *keys,
            pl.DataFrame({"step": np.arange(1, len(ahead) + 1), "horizon": ahead}),
            pl.DataFrame({"feature": outcomes}),
        ):
            frame = frame.join(own, how="cross", maintain_order="left_right")
        values = {
            "mean": means,
            "effect": effects,
            "lower": effects - margins,
            "upper": effects + margins,
        }
        return frame.with_columns(
            pl.Series(name, own[..., : len(outcomes)].ravel(), nan_to_null=True)
            for name, own in values.items()
        )

    # Other people would have had other effects.
    between_people = (found.means - found.means[0]).var(1) / len(set(found.records.persons))
    ids = pl.DataFrame({"id": found.records.ids.tolist()})
    individual = table(found.means, found.margins(refitted_share * found.variances), ids)
    variance = refitted_share * found.average_variance + between_people
    average = table(found.average, found.margins(variance))
    return average, individual.select("id", pl.exclude("id"))
