"""A cohort's contents as tables."""

from collections.abc import Callable

import numpy as np
import polars as pl

from phenocourse.cohort.holding import Holding
from phenocourse.cohort.schema import (
    ROW_ROLES,
)
from phenocourse.cohort.shard import Matrix, Shard, dense, given_cells, offsets_of


class Framed(Holding):
    @property
    def outcomes(self) -> pl.DataFrame:
        """`id` and the static outcomes."""
        return self._frame("static_outcomes", record_keys)

    @property
    def covariates(self) -> pl.DataFrame:
        """`id` and the covariates."""
        return self._frame("covariates", record_keys)

    @property
    def groups(self) -> pl.DataFrame:
        """`id` and the groups."""
        return self._frame("groups", record_keys)

    @property
    def follow_up(self) -> pl.DataFrame:
        """`id`, the `time` from the prediction (or origin) to the end, and the `event` then."""
        return pl.concat(
            record_keys(s).with_columns(time=s.follow_up, event=s.event_kinds).fill_nan(None)
            for s in self.outline().shards
        ).cast({"event": pl.Int64})

    @property
    def entry_times(self) -> pl.DataFrame:
        """`id` and `entry`, the time since the origin. It is null where none was given."""
        return pl.concat(
            record_keys(s).with_columns(entry=s.entry_times).fill_nan(None)
            for s in self.outline().shards
        )

    @property
    def prediction_times(self) -> pl.DataFrame:
        """`id` and `prediction_time`, which is null if the cohort has none."""
        return pl.concat(
            record_keys(s).with_columns(
                pl.Series("prediction_time", s.prediction_times).replace(np.inf, None)
            )
            for s in self.outline().shards
        )

    @property
    def dynamic_outcomes(self) -> pl.DataFrame:
        """`id`, `time` and the dynamic outcomes."""
        return self._frame("dynamic_outcomes", row_keys)

    @property
    def treatments(self) -> pl.DataFrame:
        """`id`, `time` and the treatments."""
        return self._frame("treatments", row_keys)

    def to_arrays(self) -> list[Matrix]:
        """A rows-by-features matrix for each record."""
        return [rows for shard in self.shards for rows in shard.split_rows(shard.features.copy())]

    def to_long(self) -> pl.DataFrame:
        """`id`, `time`, `feature`, `value` of the measured cells; a category is `name=label`, 1."""
        features = self.schema.features
        groups = [feature.column_names for feature in features]
        labels = pl.Series("feature", [label for group in groups for label in group])
        first_label = offsets_of(np.array([len(group) for group in groups]))
        has_categories = np.array([bool(feature.categories) for feature in features])
        frames = []
        for shard in self.shards:
            row, column, value = given_cells(shard.features, features)
            is_category = has_categories[column]
            label = first_label[column] + np.where(is_category, value, 0).astype(int)
            frames.append(
                row_keys(shard)[row].with_columns(
                    labels[label], value=np.where(is_category, 1.0, value)
                )
            )
        return pl.concat(frames)

    def to_wide(self) -> pl.DataFrame:
        """A line a row: `id`, `time`, every column, and any `follow_up` since time zero."""
        rows = [self._frame(role, row_keys).drop("id", "time") for role in ROW_ROLES]
        each = [
            self._frame(role, record_keys).drop("id") for role in ("covariates", "static_outcomes")
        ]
        if self.schema.event:
            each.append(
                pl.DataFrame(
                    {
                        "follow_up": self.follow_up["time"]
                        + self.prediction_times["prediction_time"].fill_null(0)
                    }
                )
            )
        record = np.repeat(np.arange(len(self)), self.lengths)
        columns = [column for frame in rows for column in frame] + [
            column[record] for frame in each for column in frame
        ]
        return pl.concat(map(row_keys, self.outline().shards)).hstack(columns)

    def _frame(self, role: str, keys: Callable[[Shard], pl.DataFrame]) -> pl.DataFrame:
        variables = self.schema.of(role)
        return pl.concat(
            keys(shard).with_columns(
                v.labels(own) for v, own in zip(variables, dense(shard.of(role)).T, strict=True)
            )
            for shard in (self if role == "features" else self.outline()).shards
        )


def record_keys(shard: Shard) -> pl.DataFrame:
    """The column that starts a table with a line a record."""
    return pl.Series("id", shard.ids.tolist(), pl.String).to_frame()


def row_keys(shard: Shard) -> pl.DataFrame:
    """The columns that start a table with a line a row."""
    return record_keys(shard)[shard.record_of_row].with_columns(time=shard.times)
