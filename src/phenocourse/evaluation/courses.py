"""The mean course of features in groups of records, as measured and as forecast."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard, dense
from phenocourse.core.features import sampled_records
from phenocourse.core.input_validation import validate_inputs
from phenocourse.core.scores import Indicators
from phenocourse.errors import InputError
from phenocourse.evaluation.samples import part_of
from phenocourse.sequence.base import SequenceModel, first_rows
from phenocourse.sequence.preparation import Clock

_TIME_BINS, _POINTS = 8, 24
_SHOWN, _CONSIDERED, MOST_FORECAST = 6, 300, 1000
# The reach of a model whose file does not hold the span of its training records.
_DEFAULT_GAPS = 10
THIRDS = ("lowest third", "middle third", "highest third")


def means_by(values: np.ndarray, place: np.ndarray, places: int) -> np.ndarray:
    is_known = values == values
    counts = np.bincount(place[is_known], minlength=places)
    return np.bincount(place[is_known], values[is_known], places) / np.where(counts, counts, np.nan)


def without_slips(values: np.ndarray) -> np.ndarray:
    """With the extremes pulled in: one slip, such as a pH of 735, would move a mean."""
    if len(given := np.sort(values[values == values])) < 10:
        return values
    tail = max(len(given) // 200, 1)
    return values.clip(given[tail], given[-1 - tail])


def time_bins(times: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Each row's bin, and the bins' middles. The latest rows, which few records have, get none."""
    if not len(times):
        return np.zeros(0, int), []
    start, end = np.quantile(times, [0.01, 0.98])
    if end == start:
        return np.zeros(len(times), int), []
    width = (end - start) / _TIME_BINS
    place = np.where(
        times > end, _TIME_BINS, ((times - start) / width).clip(0, _TIME_BINS - 1)
    ).astype(int)
    return place, [float(f"{start + (k + 0.5) * width:.4g}") for k in range(_TIME_BINS)]


def subtype_curves(model: Any, cohort: Cohort, subtypes: np.ndarray) -> pl.DataFrame:
    """Of the features whose courses differ most between the subtypes."""
    shard = Shard.stack(list(model.preparation_.shards(cohort)))
    indicators, frames = Indicators(model.schema_.features), []
    common = np.argsort(-np.asarray(shard.has(indicators.variables).sum(0)), kind="stable")
    for j in np.sort(common[:_CONSIDERED]):
        variable = indicators.variables[j]
        columns = Indicators((variable,)).expand(dense(shard.features[:, [j]]).astype(float))
        for name, values in zip(variable.column_names, columns.T, strict=True):
            if lines := list(
                _measured(shard, shard.times, values, subtypes, variable.kind != "continuous")
            ):
                frame = pl.DataFrame(lines).select(
                    subtype="group",
                    feature=pl.lit(name),
                    time="time",
                    people="people",
                    fewest_people="fewest_people",
                    mean="mean",
                )
                apart = frame.select(
                    ((pl.col("mean") - pl.mean("mean").over("time")) ** 2 * pl.col("people")).sum()
                ).item()
                frames.append((apart / (np.nanvar(values) + 1e-300), frame))
    frames.sort(key=lambda pair: -pair[0])
    return pl.concat(frame for _, frame in frames[:_SHOWN]) if frames else pl.DataFrame()


def usual_reach(model: SequenceModel, cohort: Cohort) -> dict[str, Any]:
    """Arguments of `forecast` that go as far as the longer records do."""
    clock, shard = (
        model.preparation_.clock,
        Shard.stack([s.outline() for s in model._parts(cohort)]),
    )
    shard = shard.take(np.flatnonzero(shard.lengths))
    if not (clock.is_continuous or clock.is_even):
        return {"steps": int(np.clip(np.quantile(shard.lengths, 0.9) - 1, 1, 100))}
    spans = shard.times[shard.offsets[1:] - 1] - shard.times[shard.offsets[:-1]]
    return _span_horizons(clock, np.quantile(spans, 0.9))


def get_training_reach(model: SequenceModel) -> dict[str, Any]:
    """Return arguments of `forecast` that go as far as the longer training records did."""
    clock = model.preparation_.clock
    span = np.nan_to_num(model.contract_.windows[-1]) or _DEFAULT_GAPS * clock.usual
    if not (clock.is_continuous or clock.is_even):
        return {"steps": int(np.clip(span / clock.usual, 1, 100))}
    return _span_horizons(clock, span)


def _span_horizons(clock: Clock, span: float) -> dict[str, Any]:
    steps = np.linspace(0, max(float(f"{span:.2g}") / clock.usual, 1), _POINTS + 1)[1:]
    return {
        "horizons": clock.usual
        * (steps if clock.is_continuous else np.unique(np.ceil(steps - 1e-9)))
    }


def forecast_fans(model: Any, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
    """From the first row, by `third` of each marker there: means of what is forecast and seen.

    Lines of the `kind` "forecast" have a `mean`, `lower` and `upper`; "measured" ones a `mean`.
    """
    if not isinstance(model, SequenceModel):
        raise InputError(f"Expected a sequence model, not a {type(model).__name__}.")
    with validate_inputs(model, cohort, allow_shift):
        return _compute_fans(model, cohort)


def _compute_fans(model: SequenceModel, cohort: Cohort) -> pl.DataFrame:
    with_rows = part_of(cohort, np.flatnonzero(cohort.lengths))
    cohort = sampled_records(with_rows, 1, MOST_FORECAST, np.random.default_rng(0))
    shard, scales = Shard.stack(list(model._parts(cohort))), model.preparation_.columns
    values = scales.tame(shard.features)
    starts, since = (
        shard.offsets[:-1],
        shard.times - shard.times[shard.offsets[shard.record_of_row]],
    )
    known = (
        (values == values).sum(0)
        * scales.of_kind("continuous", "count")
        * (values[starts] == values[starts]).any(0)
    )
    shown = np.sort(np.argsort(-known, kind="stable")[: min(np.count_nonzero(known), _SHOWN)])
    if not len(shown):
        return pl.DataFrame()
    names = [scales.indicators.names[j] for j in shown]
    forecasts = model.forecast(
        first_rows(model, cohort), features=names, **usual_reach(model, cohort)
    )
    records = pl.DataFrame(
        {"id": cohort.ids, "person": cohort.persons, "start": shard.times[starts]}
    )
    frames = []
    for j, name in zip(shown, names, strict=True):
        first = values[starts, j]
        third = np.where(
            first == first, np.searchsorted(np.nanquantile(first, [1 / 3, 2 / 3]), first), -1
        )
        ahead = (
            forecasts.filter(pl.col("feature") == name)
            .join(records.with_columns(group=third).filter(third >= 0), "id", maintain_order="left")
            .group_by("group", "step", maintain_order=True)
            .agg(
                pl.mean("mean", "lower", "upper"),
                time=(pl.col("time") - pl.col("start")).first(),
                people=pl.n_unique("person").cast(int),
            )
        )
        seen = pl.DataFrame(
            list(_measured(shard, np.where(since > 0, since, np.nan), values[:, j], third, False))
        )
        both = pl.concat(
            [
                own.with_columns(kind=pl.lit(kind))
                for kind, own in (("forecast", ahead), ("measured", seen))
                if len(own)
            ],
            how="diagonal",
        )
        frames.append(
            both.sort("group", maintain_order=True).select(
                pl.lit(name).alias("feature"),
                pl.col("group").replace_strict(dict(enumerate(THIRDS))).alias("third"),
                "kind",
                "time",
                "people",
                "mean",
                "lower",
                "upper",
            )
        )
    return pl.concat(frames)


def _measured(
    shard: Shard, times: np.ndarray, values: np.ndarray, groups: np.ndarray, is_rate: bool
) -> Iterator[dict[str, Any]]:
    """Means of records' means, in bins of time. A group under 0 is left out."""
    rows = np.flatnonzero((times == times) & (values == values))
    place, middles = time_bins(times[rows])
    values = values[rows] if is_rate else without_slips(values[rows])
    person = shard.person_of_record
    for at, middle in enumerate(middles):
        means = means_by(values[place == at], shard.record_of_row[rows][place == at], len(shard))
        time = float(f"{times[rows][place == at].mean():.3g}") if (place == at).any() else middle
        for group in np.unique(groups[(means == means) & (groups >= 0)]).tolist():
            is_in = (means == means) & (groups == group)
            sides = [is_in, *([is_in & (means > 0), is_in & (means != 1)] if is_rate else [])]
            people = [len(np.unique(person[side])) for side in sides]
            yield {
                "group": group,
                "time": time,
                "people": people[0],
                "fewest_people": min(filter(None, people)),
                "mean": float(means[is_in].mean()),
            }
