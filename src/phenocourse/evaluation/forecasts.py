"""A sequence model's likelihood, and its forecasts from every row beside the last value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard, carried_forward, dense, record_adder
from phenocourse.core.features import sampled_records
from phenocourse.evaluation.bootstrap import Draws, Resamples, Scorer, with_intervals
from phenocourse.evaluation.families import FamilyScores, family_scores
from phenocourse.evaluation.settings import FEWEST_EVENTS, Scoring
from phenocourse.evaluation.usability import (
    NOT_BETTER_THAN_LAST_VALUE,
    NOT_BETTER_THAN_MEAN,
    get_bound,
)
from phenocourse.evaluation.wording import ALL_FEATURES, estimate, score
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.engine import taken
from phenocourse.sequence.mixtures import crps_of_atoms
from phenocourse.sequence.preparation import gaps_of

Line = dict[str, Any]

_MOST_CELLS, _MOST_ROWS, _MOST_FEATURES = 200_000, 30_000, 40
_LEVELS = (np.arange(32) + 0.5) / 32
_SUMS = (
    "values",
    "time",
    "crps",
    "squared",
    "covered",
    "last",
    "last_squared",
    "spread",
    "actual",
    "actual_squared",
)
_RATIOS = ("crps_ratio", "spread_ratio", "rmse_ratio", "mean_ratio")


@dataclass(frozen=True)
class SequenceScores(FamilyScores):
    """Sums for each `person`, so that folds can be pooled before the bootstrap."""

    likelihoods: pl.DataFrame = field(default_factory=pl.DataFrame)
    errors: pl.DataFrame = field(default_factory=pl.DataFrame)

    @classmethod
    def pooled(cls, folds: list[Any]) -> SequenceScores:
        errors = [fold.errors for fold in folds if len(fold.errors)] or [pl.DataFrame()]
        return cls(
            likelihoods=pl.concat(fold.likelihoods for fold in folds), errors=pl.concat(errors)
        )

    def tables(self, scoring: Scoring) -> dict[str, list[Line]]:
        return {
            "likelihood": [self._likelihood(scoring)],
            "forecasts": list(self._forecasts(scoring)),
        }

    def findings(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        found = {}
        for line in tables["likelihood"]:
            plain = line["independent"]
            beside = "" if plain is None else f"; with no model of time, {score(plain)}"
            found["Log-likelihood of a value"] = estimate(line, "log_likelihood") + beside
        for line in tables["forecasts"]:
            if line["feature"] == ALL_FEATURES:
                words = (
                    f"RMSE {estimate(line, 'rmse_ratio', lambda x: score(x, 2))} times the last "
                    f"value's; CRPS {score(line['crps_ratio'], 2)} times"
                )
                if line["spread_ratio"] is not None:
                    words += (
                        f", and {score(line['spread_ratio'], 2)} times that of the last value "
                        "with a spread"
                    )
                if line["coverage"] is not None:
                    words += f"; 90% intervals cover {line['coverage']:.0%}"
                found[f"Forecasts {line['ahead']} ahead"] = words
        return found

    def find_unusable(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        steps: dict[str, list[str]] = {}
        for line in (line for line in tables["forecasts"] if line["feature"] == ALL_FEATURES):
            if (get_bound(line, "mean_ratio_upper", "mean_ratio") or 0) >= 1:
                steps.setdefault(NOT_BETTER_THAN_MEAN, []).append(str(line["ahead"]))
            elif (line["rmse_ratio"] or 0) >= 1:
                steps.setdefault(NOT_BETTER_THAN_LAST_VALUE, []).append(str(line["ahead"]))
        return {f"forecasts {', '.join(ahead)} ahead": reason for reason, ahead in steps.items()}

    def _likelihood(self, scoring: Scoring) -> Line:
        by_person = self.likelihoods.group_by("person").sum().sort("person").drop("person")
        matrix = by_person.to_numpy().T

        def scorer(counts: np.ndarray) -> Draws:
            values, model, plain = matrix @ counts
            return {
                "log_likelihood": model / values,
                "independent": plain / values,
                "gain": (model - plain) / values,
            }

        draws = Resamples(len(by_person), scoring.replicates, scoring.random_state).draws(scorer)
        sizes = {
            "people": len(by_person),
            "values": int(matrix[0].sum()),
            "total": float(matrix[1].sum()),
        }
        return sizes | with_intervals(draws)

    def _forecasts(self, scoring: Scoring) -> Iterator[Line]:
        if self.errors.is_empty():
            return
        errors = self.errors.with_columns(pl.col("person").rank("dense") - 1)
        people = errors["person"].n_unique()
        resamples = Resamples(people, scoring.replicates, scoring.random_state)
        for (ahead,), step in errors.sort("ahead", maintain_order=True).group_by(
            "ahead", maintain_order=True
        ):
            lines, each, scorers = [], [], []
            for (feature,), own in step.group_by("feature", maintain_order=True):
                if (count := own["person"].n_unique()) >= FEWEST_EVENTS:
                    matrix = np.array(
                        [np.bincount(own["person"], own[name], people) for name in _SUMS]
                    )
                    scorers.append(partial(_scores, matrix))
                    each.append(resamples.draws(scorers[-1]))
                    keys = {
                        "feature": feature,
                        "ahead": ahead,
                        "time_ahead": matrix[1].sum() / matrix[0].sum(),
                    }
                    lines.append(
                        keys
                        | {"people": count, "values": int(matrix[0].sum())}
                        | with_intervals(each[-1])
                    )
            if lines:
                means = {
                    name: _average_features(resamples, scorers, each, name)
                    for name in (*_RATIOS, "coverage")
                }
                sizes = {
                    "time_ahead": float(step["time"].sum()) / float(step["values"].sum()),
                    "people": step["person"].n_unique(),
                    "values": int(step["values"].sum()),
                }
                yield (
                    dict.fromkeys(lines[0])
                    | {"feature": ALL_FEATURES, "ahead": ahead}
                    | sizes
                    | with_intervals(means)
                )
                yield from lines


def _scores(matrix: np.ndarray, counts: np.ndarray) -> Draws:
    sums = matrix @ counts
    _, crps, squared, covered, last, last_squared, spread, actual, actual_squared = (
        sums[1:] / sums[0]
    )
    variance = actual_squared - actual**2
    return {
        "crps": crps,
        "last_value_crps": last,
        "crps_ratio": crps / last,
        "spread_ratio": crps / spread,
        "rmse": np.sqrt(squared),
        "last_value_rmse": np.sqrt(last_squared),
        "rmse_ratio": np.sqrt(squared / last_squared),
        # Relative to the best constant. A variance this small is the rounding of a constant's.
        "mean_ratio": np.sqrt(squared / np.where(variance > 1e-12 * actual**2, variance, np.nan)),
        "coverage": covered,
    }


def _average_features(
    resamples: Resamples, scorers: Sequence[Scorer], draws: list[Draws], name: str
) -> np.ndarray:
    """Return the mean of `name` over the features that have it. That of a ratio is geometric."""
    defined = [index for index, own in enumerate(draws) if np.isfinite(own[name][0])] or [0]
    values = np.array([draws[index][name] for index in defined])
    if name not in _RATIOS:
        return values.mean(0)

    def average(ratios: np.ndarray) -> np.ndarray:
        return np.exp(np.log(ratios.clip(1e-9)).mean(0))

    return resamples.refine(
        average(values),
        lambda counts: average(np.array([scorers[index](counts)[name] for index in defined])),
        1,
    )


@family_scores.register
def _(
    model: SequenceModel, cohort: Cohort, train: Cohort | None, scoring: Scoring
) -> SequenceScores:
    scales, cohort = model.preparation_.columns, model._select_modelled_rows(cohort)
    values, plain = np.vstack(
        [
            record_adder(s.offsets) @ np.c_[_measured(model, s), scales.independent(s.features)]
            for s in model._parts(cohort)
        ]
    ).T
    likelihoods = pl.DataFrame({"person": cohort.persons}).with_columns(
        values=values,
        model=model.log_likelihood(cohort),
        plain=plain + (0 if model._engine.is_plain else np.nan),
    )
    sample = [(s, model.preparation_.encoded(s)) for s in model._parts(_sample(model, cohort))]
    known = sum((~np.isnan(visits.features)).sum(0) for _, visits in sample)
    known = known * model._engine.is_forecast(len(scales.kinds))
    columns = np.sort(
        np.argsort(-known, kind="stable")[: min(np.count_nonzero(known), _MOST_FEATURES)]
    )
    changes = (
        _usual_changes(model, _sample(model, train), columns, scoring.rows_ahead()) if train else {}
    )
    frames = [
        frame
        for shard, visits in sample
        for frame in _errors(model, shard, visits, columns, scoring.rows_ahead(), changes)
    ]
    return SequenceScores(
        likelihoods=likelihoods, errors=pl.concat(frames) if frames else pl.DataFrame()
    )


def _measured(model: SequenceModel, shard: Shard) -> np.ndarray:
    scales = model.preparation_.columns
    return (
        ~np.isnan(dense(shard.features))[:, np.unique(scales.indicators.owners[scales.is_modelled])]
    ).sum(1)


def _sample(model: SequenceModel, cohort: Cohort) -> Cohort:
    rows = min(_MOST_ROWS, _MOST_CELLS * 4 // len(model.preparation_.columns.kinds))
    most = max(int(rows / max(cohort.lengths.mean(), 1)), 100)
    return sampled_records(cohort, 1, most, np.random.default_rng(0))


def _origins(shard: Shard, ahead: int) -> np.ndarray:
    """The rows that have a row so far after them."""
    return np.flatnonzero(
        np.arange(len(shard.times)) + ahead < shard.offsets[shard.record_of_row + 1]
    )


def _usual_changes(
    model: SequenceModel, train: Cohort, columns: np.ndarray, steps: list[int]
) -> dict[int, np.ndarray]:
    """For each step and column: quantiles of the change from the last value, in training."""
    visits = Shard.stack([model.preparation_.encoded(shard) for shard in model._parts(train)])
    values = visits.features[:, columns]
    last, found = carried_forward(values, visits.offsets), {}
    for ahead in steps:
        rows = _origins(visits, ahead)
        changes = (own[own == own] for own in (values[rows + ahead] - last[rows]).T)
        found[ahead] = np.array(
            [np.quantile(own, _LEVELS) if len(own) else 0 * _LEVELS for own in changes]
        )
    return found


def _errors(
    model: SequenceModel,
    shard: Shard,
    visits: Shard,
    columns: np.ndarray,
    steps: list[int],
    changes: dict[int, np.ndarray],
) -> Iterator[pl.DataFrame]:
    """A forecast knows when the later row is. It takes the origin's treatments to go on."""
    preparation, engine, scales = model.preparation_, model._engine, model.preparation_.columns
    beliefs, record = engine.beliefs(visits, False), shard.record_of_row
    # A wild value is no last value, but a forecast that misses one has still missed.
    truth = scales.indicators.expand(dense(shard.features))[:, columns]
    last_scaled = carried_forward(visits.features[:, columns], shard.offsets)
    last = carried_forward(truth + 0 * visits.features[:, columns], shard.offsets)
    is_flag = scales.of_kind("binary", "categorical")[columns]
    elapsed = np.cumsum(preparation.steps(gaps_of(shard)))
    for ahead in steps:
        if not (len(rows := _origins(shard, ahead)) and len(columns)):
            return
        doses, later = visits.treatments[rows], truth[rows + ahead] + 0 * last[rows]
        belief = engine.advanced(
            taken(beliefs, rows),
            elapsed[rows + ahead] - elapsed[rows],
            doses,
            visits.covariates[record[rows]],
        )
        own = model._expected(belief, doses)
        for at, j in enumerate(columns):
            cells = np.flatnonzero(later[:, at] == later[:, at])
            if not len(cells):
                continue
            one, actual, origin = own.of(cells, j), later[cells, at], rows[cells]
            spread = np.full(len(cells), np.nan)
            if changes and not is_flag[at]:
                atoms = scales.decoded(
                    (last_scaled[origin, at, None] + changes[ahead][at])[..., None], [j]
                )[..., 0]
                spread = crps_of_atoms(atoms, np.full(atoms.shape, 1 / len(_LEVELS)), actual)
            sums = (
                np.ones(len(cells)),
                shard.times[origin + ahead] - shard.times[origin],
                one.crps(actual),
                np.square(one.mean() - actual),
                np.full(len(cells), np.nan) if is_flag[at] else one.covers(actual, 0.9) * 1.0,
                np.abs(last[origin, at] - actual),
                np.square(last[origin, at] - actual),
                spread,
                actual,
                np.square(actual, dtype=float),
            )
            seen, place = np.unique(record[origin], return_inverse=True)
            frame = pl.DataFrame(
                {
                    name: np.bincount(place, own_sums)
                    for name, own_sums in zip(_SUMS, sums, strict=True)
                }
            )
            yield frame.with_columns(
                person=pl.Series(shard.persons[seen].tolist()),
                feature=pl.lit(scales.indicators.names[j]),
                ahead=ahead,
            )
