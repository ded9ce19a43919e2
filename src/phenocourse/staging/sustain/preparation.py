"""From a cohort's visits to the markers' z-scores, and their likelihood."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.schema import Schema, Variable
from phenocourse.cohort.shard import Shard, dense, per_record
from phenocourse.core.columns import AmountColumns
from phenocourse.core.features import Features, common_categories
from phenocourse.core.scores import Indicators
from phenocourse.errors import InputError, listing
from phenocourse.staging.sustain.likelihood import Events, Likelihood
from phenocourse.staging.sustain.markers import REACH, Marker

_FAR = f"values over {REACH:g} standard deviations past their marker's range, taken as that far"


@dataclass(frozen=True)
class Preparation(Features):
    """`centre` has the controls' mean covariates; `left_out` says why a feature is no marker."""

    markers: Sequence[Marker]
    centre: np.ndarray
    left_out: dict[str, str]

    @classmethod
    def of(
        cls, schema: Schema, markers: Sequence[Marker], centre: np.ndarray, left_out: dict[str, str]
    ) -> Preparation:
        indicators = Indicators(schema.features)
        return cls(
            schema,
            AmountColumns(indicators, False, np.zeros(len(indicators.owners))),
            markers,
            centre,
            left_out,
        )

    @cached_property
    def events(self) -> Events:
        return Events(
            [marker.thresholds for marker in self.markers],
            [
                marker.maximum or np.nan if marker.kind == "zscore" else np.nan
                for marker in self.markers
            ],
            [marker.noise for marker in self.markers],
        )

    @property
    def names(self) -> list[str]:
        return [self.schema.features[marker.column].name for marker in self.markers]

    def z_scores(self, shard: Shard, bounded: bool = True) -> np.ndarray:
        """Rows by markers. A score stays as it is, but for its direction."""
        values = numbers(self.schema.features, shard)
        covariates = centred(self.schema, shard, self.centre)[shard.record_of_row]
        columns = [m.standard.z_scores(values[:, m.column], covariates) for m in self.markers]
        return np.column_stack(
            [
                m.bounded(z) if bounded else z.clip(-1e100, 1e100)
                for m, z in zip(self.markers, columns, strict=True)
            ]
        )

    def likelihood(self, z: np.ndarray) -> Likelihood:
        return Likelihood.of(
            self.events, [m.evidence(own) for m, own in zip(self.markers, z.T, strict=True)]
        )

    def summary(self, cohort: Cohort) -> dict[str, int]:
        far = blank = 0
        for shard in self.shards(cohort):
            z = self.z_scores(shard, bounded=False)
            limits = [REACH * m.spread + m.maximum if m.maximum else np.inf for m in self.markers]
            far += int((((z > limits) | (z < -REACH)) & np.isfinite(limits)).sum())
            blank += int(np.isnan(first_visits(z, shard)).all(1).sum())
        own = {
            _FAR: far,
            "records with no marker, which get the prior": blank,
            "covariates, not used (only controls can adjust for them)": len(
                cohort.schema.covariates
            )
            * (not self.schema.covariates),
        }
        return super().summary(cohort) | {reason: count for reason, count in own.items() if count}

    def state(self) -> dict[str, Any]:
        markers = [asdict(marker) for marker in self.markers]
        return {
            "schema": self.schema.state(),
            "markers": markers,
            "centre": self.centre,
            "left_out": self.left_out,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Preparation:
        markers = [Marker.from_state(marker) for marker in state["markers"]]
        return cls.of(
            Schema.from_state(state["schema"]), markers, state["centre"], state["left_out"]
        )


def first_visits(rows: np.ndarray, shard: Shard) -> np.ndarray:
    """Each record's first row with any value; blank if it has none."""
    places = np.where(np.isnan(rows).all(1), len(rows), np.arange(len(rows)))
    return np.vstack([rows, np.full(rows.shape[1], np.nan)])[
        per_record(np.minimum, places, shard.offsets, len(rows))
    ]


def numbers(features: Sequence[Variable], shard: Shard) -> np.ndarray:
    """A category is its label's number or, of two words, its place."""
    values = dense(shard.features).astype(float)
    for column, feature in zip(values.T, features, strict=True):
        if has_words(feature):
            if len(feature.categories) > 2:
                raise InputError(
                    f"{feature.name!r} holds words ({listing(feature.categories, 3)}), whose "
                    "order is unknown. "
                    "Number them by severity, or read it as a group or a covariate."
                )
        elif len(labels := np.array(feature.categories, float)):
            column[column == column] = labels[column[column == column].astype(int)]
    return values


def blank_rare_words(cohort: Cohort) -> Cohort:
    """Return `cohort` without the text categories of its features that under 3 people have."""
    features = cohort.schema.features
    if not any(map(has_words, features)):
        return cohort
    whole = cohort.stacked()
    common = common_categories(features, whole.features, whole.person_of_row)
    features = tuple(
        new if has_words(old) else old for old, new in zip(features, common, strict=True)
    )
    return cohort._laid_out(replace(cohort.schema, features=features))


def has_words(feature: Variable) -> bool:
    return pl.Series(feature.categories, dtype=pl.String).cast(pl.Float64, strict=False).has_nulls()


def centred(schema: Schema, shard: Shard, centre: np.ndarray) -> np.ndarray:
    """Ones, then the covariates. A blank one counts as the controls' average."""
    covariates = Indicators(schema.covariates).expand(shard.covariates)
    return np.c_[np.ones(len(shard)), np.nan_to_num(covariates - centre)]
