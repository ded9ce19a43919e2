"""The training data's distributions, in a few numbers, by which a shift can be noticed later."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.schema import Schema, Variable
from phenocourse.cohort.shard import Shard, cells_of, record_adder
from phenocourse.core.scores import Indicators
from phenocourse.core.shards import get_min_sample_size

_LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
# So that the lowest level lies past the three most extreme people.
FEWEST_PEOPLE = 30
_MOST_PEOPLE = 2000
_MOST_CELLS = 2**22
_SHIFT, _CHANCE = 0.15, 0.01


@dataclass(frozen=True)
class Reference:
    """For each column, of one record a person: the share in which it is `present`, and `knots`
    of the record's mean, with the share `below` or at each. Too few people leave these NaN.
    """

    names: list[str]
    people: int
    present: np.ndarray
    knots: np.ndarray
    below: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort) -> Reference | None:
        return cls.from_sample(cohort.schema, sampled_people(cohort))

    @classmethod
    def from_sample(cls, schema: Schema, sample: Shard) -> Reference | None:
        """Summarise `sample`, which has one record a person; None if they are too few."""
        if len(sample) < FEWEST_PEOPLE:
            return None
        names, means = record_means(sample, schema.features, schema.covariates)
        counts = (means == means).sum(0)
        is_kept = counts >= FEWEST_PEOPLE
        means, counts = means[:, is_kept], counts[is_kept]
        places = (_LEVELS[:, None] * counts).astype(int).clip(None, counts - 4)
        knots = np.take_along_axis(np.sort(means, axis=0), places, axis=0)
        # Rounded, so that none is a person's own value.
        spread = np.where(knots[-1] > knots[0], knots[-1] - knots[0], np.abs(knots[0])).astype(
            float
        )
        place = 10 ** np.floor(np.log10(np.where(spread, spread, 1) / 20))
        knots = np.round(knots / place) * place
        kept = [name for name, keep in zip(names, is_kept, strict=True) if keep]
        return cls(kept, len(sample), counts / len(sample), knots, shares_below(means, knots))


def sampled_people(cohort: Cohort) -> Shard:
    """One record of each, drawn so that the records' order can't matter."""
    rows = 1 if cohort.is_sparse else cohort.lengths.sum() // max(len(cohort), 1) + 1
    record_cells = rows * len(cohort.features)
    most = np.clip(
        _MOST_CELLS // record_cells, get_min_sample_size(300, record_cells), _MOST_PEOPLE
    )
    order = np.random.default_rng(0).permutation(np.argsort(cohort.ids))
    firsts = np.unique(np.array(cohort.persons, str)[order], return_index=True)[1]
    return cohort[order[np.sort(firsts)[:most]]].stacked()


def record_means(
    shard: Shard, features: tuple[Variable, ...], covariates: tuple[Variable, ...]
) -> tuple[list[str], np.ndarray]:
    """Up to the prediction time. A code's total is NaN where it is 0, as if never measured."""
    shard = shard if shard.is_in_time.all() else shard.keep_rows(shard.is_in_time)
    adder = record_adder(shard.offsets)
    by_row, by_record = Indicators(features), Indicators(covariates)
    if shard.is_sparse:
        row, column, total = cells_of(adder @ shard.features)
        means = np.full((len(shard), len(features)), np.nan, np.float32)
        means[row, column] = np.where(total, total, np.nan)
    else:
        values = by_row.expand(shard.features)
        is_known = values == values
        counts = adder @ is_known.astype(np.float32)
        means = adder @ np.where(is_known, values, 0) / np.where(counts, counts, np.nan)
    means = np.hstack([means, by_record.expand(shard.covariates).astype(means.dtype)])
    # A category that few people have may be a name.
    variables = features + covariates
    is_category = np.array([bool(v.categories) for v in variables])[Indicators(variables).owners]
    means[:, is_category & ((means > 0).sum(0) < FEWEST_PEOPLE // 3)] = np.nan
    return by_row.names + by_record.names, means


def shares_below(means: np.ndarray, knots: np.ndarray) -> np.ndarray:
    margin = 1e-6 * np.abs(knots)
    counts = np.array([(means <= level).sum(0) for level in knots + margin])
    return counts / np.maximum((means == means).sum(0), 1)


def compare_with_reference(
    reference: Reference, schema: Schema, sample: Shard, measured_share: float = 1.0
) -> Iterator[dict[str, Any]]:
    """The largest gap between two distributions of records' means, or in who is measured at all.

    A gap is flagged if it is large, and beyond chance for so many inputs. `sample` has one record
    a person, and is laid out as `schema`. If it leaves out the records with no measurement,
    `measured_share` is the share of those that remain.
    """
    if len(sample) < FEWEST_PEOPLE:
        return
    names, means = record_means(sample, schema.features, schema.covariates)
    place = {name: j for j, name in enumerate(names)}
    shared = [j for j, name in enumerate(reference.names) if name in place]
    means = means[:, [place[reference.names[j]] for j in shared]]
    below, counts = shares_below(means, reference.knots[:, shared]), (means == means).sum(0)

    def beyond_chance(one: float, other: float) -> float:
        return max(_SHIFT, np.sqrt(np.log(2 * len(shared) / _CHANCE) / 2 * (1 / one + 1 / other)))

    for at, j in enumerate(shared):
        then, now, is_ample = (
            float(reference.present[j]),
            counts[at] / len(sample) * measured_share,
            counts[at] >= FEWEST_PEOPLE,
        )
        gap = float(np.abs(below[:, at] - reference.below[:, j]).max()) if is_ample else None
        has_moved = gap is not None and gap >= beyond_chance(then * reference.people, counts[at])
        yield {
            "input": reference.names[j],
            "distance": gap,
            "median_in_training": float(reference.knots[2, j]),
            "median": float(np.nanmedian(means[:, at])) if is_ample else None,
            "measured_in_training": then,
            "measured": float(now),
            "people": int(counts[at]),
            "flagged": bool(
                has_moved or abs(now - then) >= beyond_chance(reference.people, len(sample))
            ),
        }
