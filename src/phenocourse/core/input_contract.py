"""What a model records about its training inputs: ranges, frequencies and the window of time."""

from dataclasses import dataclass, fields

import numpy as np
import polars as pl
import scipy

from phenocourse.cohort.schema import Schema, Variable
from phenocourse.cohort.shard import Shard, cells_of, per_record
from phenocourse.core.scores import FEWEST_RECORDS, round_significant

INPUT_ROLES = ("features", "covariates", "treatments")
# The share of the training values that lies beyond each end of a range.
RANGE_TAIL = 0.01
WINDOW_LEVELS = (0.02, 0.25, 0.5, 0.9)
# With fewer people, the third lowest and third highest do not enclose the median.
_MIN_PEOPLE_FOR_RANGE = 2 * FEWEST_RECORDS + 1


@dataclass(frozen=True)
class InputContract:
    """Arrays with an entry for each of `list_inputs(schema)`. NaN is unknown.

    `frequency` is the share of people who have the input. The share `tail` of its values lies
    below `low`, and as much above `high`. `outer_low` and `outer_high` are the third most extreme
    of the people's non-zero medians, rounded. `windows` has the quantiles, at `WINDOW_LEVELS`, of
    the time from a record's first row to its last row before the prediction time.
    """

    frequency: np.ndarray
    low: np.ndarray
    median: np.ndarray
    high: np.ndarray
    tail: np.ndarray
    outer_low: np.ndarray
    outer_high: np.ndarray
    windows: np.ndarray

    @classmethod
    def from_sample(cls, schema: Schema, sample: Shard) -> InputContract:
        """Summarise `sample`, which has one record a person and is laid out as `schema`."""
        inputs = list_inputs(schema)
        values = collect_values(schema, sample)
        by_record = values.group_by("input", "record").agg(
            lowest=pl.min("value"),
            highest=pl.max("value"),
            median=pl.median("value").replace(0, None),
        )
        extremes = by_record.group_by("input").agg(
            people=pl.len(),
            lowest=pl.col("lowest").bottom_k(FEWEST_RECORDS).max(),
            highest=pl.col("highest").top_k(FEWEST_RECORDS).min(),
            outer_low=pl.col("median").bottom_k(FEWEST_RECORDS).max(),
            outer_high=pl.col("median").top_k(FEWEST_RECORDS).min(),
        )
        levels = {"low": RANGE_TAIL, "median": 0.5, "high": 1 - RANGE_TAIL}
        quantiles = values.group_by("input").agg(
            **{name: pl.quantile("value", level) for name, level in levels.items()}
        )
        summary = (
            pl.DataFrame({"input": np.arange(len(inputs))})
            .join(extremes.join(quantiles, "input"), "input", "left", maintain_order="left")
            .with_columns(pl.col("people").fill_null(0))
        )
        people = summary["people"].to_numpy()
        has_range = (people >= _MIN_PEOPLE_FOR_RANGE) & np.array(
            [variable.kind == "continuous" for _, variable in inputs]
        )
        limits = summary["lowest"].to_numpy(), summary["highest"].to_numpy()
        ranges = np.clip(summary.select(*levels).to_numpy().T, *limits)
        low, median, high = _round_ranges(np.where(has_range, ranges, np.nan))
        tail = np.maximum(
            RANGE_TAIL, FEWEST_RECORDS / (np.maximum(people, _MIN_PEOPLE_FOR_RANGE) + 1)
        )
        outer = summary.select("outer_low", "outer_high").to_numpy().T
        outer_low, outer_high = np.where(has_range, outer, np.nan).clip(*limits)
        outer_low, _, outer_high = _round_ranges(np.array([outer_low, median, outer_high]))
        frequency, windows = people / len(sample), _summarise_windows(sample)
        return cls(frequency, low, median, high, tail, outer_low, outer_high, windows)

    @classmethod
    def create_unknown(cls, schema: Schema) -> InputContract:
        """Return a contract for `schema` in which every entry is NaN."""
        unknown = {field.name: np.full(len(list_inputs(schema)), np.nan) for field in fields(cls)}
        return cls(**unknown | {"windows": np.full(len(WINDOW_LEVELS), np.nan)})

    def estimate_std(self) -> np.ndarray:
        """Return the standard deviation of a normal distribution with each input's range."""
        return (self.high - self.low) / (-2 * scipy.special.ndtri(self.tail))

    def build_table(self, schema: Schema, weights: np.ndarray) -> pl.DataFrame:
        """Return the table of `Estimator.inputs`, with `weights` normalised as the importance."""
        inputs = list_inputs(schema)
        is_binary = np.array([variable.kind == "binary" for _, variable in inputs])
        return pl.DataFrame(
            {
                "input": [variable.name for _, variable in inputs],
                "role": [role.removesuffix("s") for role, _ in inputs],
                "kind": [variable.kind for _, variable in inputs],
                "unit": pl.Series(
                    [variable.unit or None for _, variable in inputs], dtype=pl.String
                ),
                "low": np.where(is_binary, 0, self.low),
                "median": self.median,
                "high": np.where(is_binary, 1, self.high),
                "frequency": self.frequency,
                "importance": weights / (weights.sum() or 1),
            },
            nan_to_null=True,
        )


def list_inputs(schema: Schema) -> list[tuple[str, Variable]]:
    """Return the role and variable of each feature, covariate and treatment, in that order."""
    return [(role, variable) for role in INPUT_ROLES for variable in schema.of(role)]


def collect_values(schema: Schema, shard: Shard) -> pl.DataFrame:
    """Return the `input` index, `record` index and `value` of each measurement in `shard`."""
    is_count = np.array([variable.kind == "count" for _, variable in list_inputs(schema)])
    parts, first_input = [], 0
    for role in INPUT_ROLES:
        row, column, value = cells_of(shard.of(role))
        record = row if role == "covariates" else shard.record_of_row[row]
        is_given = (value != 0) | ~is_count[first_input + column]
        parts.append(((first_input + column)[is_given], record[is_given], value[is_given]))
        first_input += len(schema.of(role))
    return pl.DataFrame(
        [np.concatenate(arrays) for arrays in zip(*parts, strict=True)],
        {"input": pl.Int64, "record": pl.Int64, "value": pl.Float64},
        orient="col",
    )


def measure_windows(shard: Shard) -> np.ndarray:
    """Return the time from first to last measured row in time, for each record that has one."""
    times = np.where(shard.is_in_time & (shard.cells_by_row > 0), shard.times, np.nan)
    first, last = (per_record(end, times, shard.offsets, np.nan) for end in (np.fmin, np.fmax))
    return (last - first)[~np.isnan(first)]


def _summarise_windows(sample: Shard) -> np.ndarray:
    windows = measure_windows(sample)
    if len(windows) < _MIN_PEOPLE_FOR_RANGE:
        return np.full(len(WINDOW_LEVELS), np.nan)
    tail = FEWEST_RECORDS / len(windows)
    return round_significant(np.quantile(windows, np.clip(WINDOW_LEVELS, tail, 1 - tail)), 2)


def _round_ranges(ranges: np.ndarray) -> np.ndarray:
    """Round the rows low, median and high. The ends move inwards, away from any extreme value.

    The step is at most a twentieth of the range, and keeps two digits of a value near zero.
    """
    width = (ranges[2] - ranges[0]) / 2
    sizes = np.minimum(np.abs(ranges), np.where(width > 0, width, np.inf))
    decimals = 1 - np.floor(np.log10(np.where(sizes > 0, sizes, 1)))
    low, median, high = (ranges * 10**decimals).round(3)
    low, median, high = np.array([np.ceil(low), median.round(), np.floor(high)]) / 10**decimals
    high = np.maximum(low, high)
    return np.array([low, median.clip(low, high), high])
