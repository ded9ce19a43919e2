"""From a cohort to the scaled rows that a fit reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.schema import Schema
from phenocourse.cohort.shard import Matrix, Shard, carried_forward, numbered
from phenocourse.core.features import Features, common_categories, sampled_records
from phenocourse.core.scores import Indicators
from phenocourse.core.selection import chosen_records
from phenocourse.errors import InputError, notice
from phenocourse.staging.pseudotime.ordering import Samples
from phenocourse.staging.pseudotime.scaling import FARTHEST, ScaledColumns, argsort_rows, blocks
from phenocourse.staging.pseudotime.settings import PseudotimeSettings

MOST_ROWS = 3000
FEWEST_PEOPLE = 10
_FEWEST_TO_TELL_A_COPY = 5


@dataclass(frozen=True)
class ScaledFeatures(Features):
    columns: ScaledColumns  # type: ignore[assignment]

    def scaled_rows(self, shard: Shard) -> Iterator[np.ndarray]:
        """In blocks. A gap takes its record's latest earlier value, if it has one."""
        values = carried(shard)
        return (self.columns.scale(values[rows]) for rows in blocks(*values.shape))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> ScaledFeatures:
        schema = Schema.from_state(state["schema"])
        return cls(schema, ScaledColumns(Indicators(schema.features), **state["columns"]))


def carried(shard: Shard) -> Matrix:
    if shard.is_sparse or shard.lengths.max(initial=0) < 2:
        return shard.features
    return carried_forward(shard.features, shard.offsets)


def is_placed(scaled: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isnan(scaled).all(1))


def prepared(cohort: Cohort, settings: PseudotimeSettings) -> tuple[ScaledFeatures, Samples]:
    """It raises every error that the input can cause, so that no long work comes first."""
    if len(set(cohort.persons)) < FEWEST_PEOPLE:
        raise InputError(f"A path needs at least {FEWEST_PEOPLE} people. Give more records.")
    is_root = None if settings.root is None else chosen_records(cohort, settings.root, "root")
    # A fixed seed, so that random_state cannot change which rows of a large cohort are read.
    width, rng = len(cohort.features), np.random.default_rng(0)
    (raw,) = sampled_records(cohort, width, MOST_ROWS, rng).shards
    schema = replace(cohort.schema.without_outcomes(), covariates=(), treatments=(), groups=())
    schema = replace(
        schema, features=common_categories(schema.features, raw.features, raw.person_of_row)
    )
    sample = aligned(raw, cohort.schema, schema)
    is_usual_monocle = settings.method == "monocle" and settings.standardise is None
    standardise = is_usual_monocle or settings.standardise
    columns = ScaledColumns.fit(Indicators(schema.features), sample, settings.log, standardise)
    if not len(columns.used):
        raise InputError(
            "No feature varies between more than two people, so there is no path. Check for "
            "duplicate samples, and which columns were read as features."
        )
    features = ScaledFeatures(schema, columns)
    values = np.vstack(list(features.scaled_rows(sample)))
    rows = np.flatnonzero(is_placed(values))
    # In order of their values, so that neither the records' order nor their ids steer the fit.
    rows = rows[argsort_rows(values[rows])]
    if len(rows) > MOST_ROWS:
        rows = rows[np.sort(rng.permutation(len(rows))[:MOST_ROWS])]
    roots = values[:0]
    if is_root is not None:
        (chosen,) = features.shards(sampled_records(cohort[is_root], width, MOST_ROWS, rng))
        roots = _first_rows(features, chosen)
    # Copies of a sample under other ids are no new evidence, so they count as one person.
    _, first, copy = np.unique(
        np.nan_to_num(values[rows], nan=np.inf), axis=0, return_index=True, return_inverse=True
    )
    person = sample.person_of_row[rows]
    is_telling = values.shape[1] >= _FEWEST_TO_TELL_A_COPY
    return features, Samples(
        values[rows], numbered((person[first][copy] if is_telling else person).tolist()), roots
    )


def _first_rows(features: ScaledFeatures, shard: Shard) -> np.ndarray:
    none = np.empty((0, len(features.columns.used)), np.float32)
    values = np.vstack([none, *features.scaled_rows(shard)])
    if not len(rows := np.flatnonzero(is_placed(values))):
        raise InputError("The root has no measured feature that varies. Choose other records.")
    firsts = values[rows[np.unique(shard.record_of_row[rows], return_index=True)[1]]]
    squares = np.nan_to_num(np.square(firsts))
    is_wild = squares >= np.square(0.999 * FARTHEST * features.columns.importance)
    if 2 * squares[is_wild].sum() > squares.sum():
        notice(
            f"The root stands out mainly by values over {FARTHEST:g} standard deviations out. If "
            "they are errors, the path may start in the wrong place: choose other records."
        )
    return np.asarray(firsts[np.argsort(np.nansum(np.square(firsts), 1))])
