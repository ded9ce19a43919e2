"""Pseudotime beside what is known of each record, and how well samples lie on the curve."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.core.features import sampled_records
from phenocourse.evaluation.bootstrap import Draws, Resamples, Scorer, Sums, with_intervals
from phenocourse.evaluation.correlation import rank_correlation
from phenocourse.evaluation.families import FamilyScores, family_scores
from phenocourse.evaluation.settings import FEWEST_EVENTS, Scoring
from phenocourse.evaluation.usability import NOT_BETTER_THAN_MEAN, get_bound
from phenocourse.evaluation.wording import estimate
from phenocourse.files.names import fold
from phenocourse.staging.pseudotime.estimator import Pseudotime
from phenocourse.staging.pseudotime.sampling import is_placed

Line = dict[str, Any]

CORRELATION, HIDDEN_FEATURES = "rank correlation", "R² of hidden features"
_MOST_RECORDS, _MOST_VARIABLES = 5000, 12
_SCORE_COLUMNS = [
    name + suffix
    for name in ("value", "first_component", "difference")
    for suffix in ("", "_lower", "_upper")
]


@dataclass(frozen=True)
class PathScores(FamilyScores):
    """`known` has `person`, `variable`, `value`, `place` and `first_component`.

    The last two are comparable between folds. `errors` has the sums of squares of each `person`.
    """

    known: pl.DataFrame = field(default_factory=pl.DataFrame)
    errors: pl.DataFrame = field(default_factory=pl.DataFrame)
    has_root: bool = True

    @classmethod
    def pooled(cls, folds: list[Any]) -> PathScores:
        return cls(
            known=pl.concat(own.known for own in folds),
            errors=pl.concat(own.errors for own in folds),
            has_root=folds[0].has_root,
        )

    def tables(self, scoring: Scoring) -> dict[str, list[Line]]:
        return {"pseudotime": list(self._lines(scoring))}

    def find_unusable(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        for line in tables["pseudotime"]:
            bound = get_bound(line, "value_lower", "value")
            if line["measure"] == HIDDEN_FEATURES and bound is not None and bound <= 0:
                return {"ordering samples": NOT_BETTER_THAN_MEAN}
        return {}

    def findings(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        found = {}
        for line in tables["pseudotime"]:
            if line["measure"] == CORRELATION:
                doubt = "" if self.has_root else "; with no root, the sign is arbitrary"
                found[f"Pseudotime and {line['variable']}"] = (
                    f"rank correlation {estimate(line, 'value')}, where the first principal "
                    f"component alone has {estimate(line, 'first_component')}{doubt}"
                )
            else:
                found["Features hidden from the placing"] = (
                    f"R² {estimate(line, 'value')}, where the training means score 0"
                )
        return found

    def _lines(self, scoring: Scoring) -> Iterator[Line]:
        parts = [
            (CORRELATION, name, own, _correlation)
            for (name,), own in self.known.group_by("variable", maintain_order=True)
            if own["value"].n_unique() > 1
        ]
        for measure, name, own, scorer in [*parts, (HIDDEN_FEATURES, "", self.errors, _r_squared)]:
            person = own["person"].rank("dense").to_numpy().astype(int) - 1
            if (people := own["person"].n_unique()) >= FEWEST_EVENTS:
                resamples = Resamples(people, scoring.replicates, scoring.random_state)
                draws = resamples.draws(scorer(own, Sums(person, people)))
                line: Line = {"measure": measure, "variable": name, "people": people}
                yield line | dict.fromkeys(_SCORE_COLUMNS) | with_intervals(draws)


def _correlation(known: pl.DataFrame, sums: Sums) -> Scorer:
    """Return a scorer of pseudotime, the first principal component and their paired difference."""
    model, baseline = (
        rank_correlation(known[column].to_numpy(), known["value"].to_numpy(), sums, name)
        for column, name in (("place", "value"), ("first_component", "first_component"))
    )

    def score(counts: np.ndarray) -> Draws:
        draws = model(counts) | baseline(counts)
        return draws | {"difference": draws["value"] - draws["first_component"]}

    return score


def _r_squared(errors: pl.DataFrame, sums: Sums) -> Scorer:
    missed, total = sums.of(errors["missed"].to_numpy(), errors["total"].to_numpy())
    return lambda counts: {"value": 1 - missed @ counts / (total @ counts)}


@family_scores.register
def _(model: Pseudotime, cohort: Cohort, train: Cohort | None, scoring: Scoring) -> PathScores:
    sample = sampled_records(cohort, 1, _MOST_RECORDS, np.random.default_rng(0))
    return PathScores(
        known=_known(model, sample),
        errors=_hidden_errors(model, sample),
        has_root=bool(model.params_["root"]),
    )


def _known(model: Pseudotime, sample: Cohort) -> pl.DataFrame:
    """The numeric groups, outcomes and covariates, beside the place of each record's first row.

    The last row could know the outcome. A time to event is left out, as it is censored.
    """
    (shard,) = sample.shards
    rows = model.predict_over_time(sample).with_columns(_compute_first_component(model, sample))
    rows = rows.drop_nulls().unique("id", keep="first")
    firsts = pl.DataFrame({"id": sample.ids}).join(rows, "id", "left", maintain_order="left")
    place = model.share_earlier(firsts["pseudotime"].to_numpy())
    base = pl.DataFrame({"person": sample.persons, "place": place})
    base = base.with_columns(firsts["first_component"])
    numbers = [
        (variable.name, values.astype(float))
        for role in ("groups", "static_outcomes", "covariates")
        for variable, values in zip(sample.schema.of(role), shard.of(role).T, strict=True)
        if not (variable.categories or variable.censored or variable.followed)
    ]
    frames = [base.with_columns(variable=pl.lit(""), value=0.0).clear()]
    for name, values in numbers[:_MOST_VARIABLES]:
        frames.append(own := base.with_columns(variable=pl.lit(name), value=values))
        # Telling the root from the rest can be all that the whole correlation shows.
        if starts := _root_values(model, name):
            later = own.filter(~pl.col("value").is_in(starts))
            frames.append(later.with_columns(variable=pl.lit(f"{name}, without the root")))
    return pl.concat(frames).drop_nans()


def _compute_first_component(model: Pseudotime, sample: Cohort) -> pl.Series:
    """Return each row's score on the first principal component of the training data."""
    (shard,) = model._features.shards(sample)
    scores = map(model.ordering_.compute_first_component, model._features.scaled_rows(shard))
    return pl.Series("first_component", np.concatenate([np.empty(0), *scores]))


def _root_values(model: Pseudotime, column: str) -> list[float]:
    """The numbers in the root's entries such as 'hours=0'."""
    entries = (entry.partition("=") for entry in model.params_["root"] or ())
    texts = [value.strip() for name, _, value in entries if fold(name.strip()) == fold(column)]
    return pl.Series(texts, dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls().to_list()


def _hidden_errors(model: Pseudotime, sample: Cohort) -> pl.DataFrame:
    """Half of the features place a row, and the curve there guesses the other half.

    A sample's own nearest point would flatter the curve, even in pure noise. Each feature counts
    alike, whatever its weight in the model.
    """
    features, ordering = model._features, model.ordering_
    (shard,) = features.shards(sample)
    half = np.unique(features.columns.owners, return_inverse=True)[1] % 2 == 0
    sums = [np.empty((0, 2))]
    for scaled in features.scaled_rows(shard):
        sums.append(np.zeros((len(scaled), 2)))
        for is_hidden in (half, ~half):
            seen = np.where(is_hidden, np.nan, scaled)
            guess = ordering.space.values(ordering.place(seen).nearest)[:, is_hidden]
            truth = scaled[:, is_hidden]
            misses = np.array([truth - guess, truth]) / features.columns.importance[is_hidden]
            squares = np.nansum(np.square(misses), 2).T
            sums[-1] += squares * is_placed(seen)[:, None]
    person = pl.Series("person", shard.persons[shard.record_of_row].tolist(), pl.String)
    errors = pl.DataFrame(np.vstack(sums), ["missed", "total"], orient="row")
    return errors.with_columns(person).filter(pl.col("total") > 0)
