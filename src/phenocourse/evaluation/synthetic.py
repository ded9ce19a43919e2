"""`compare_cohorts`: how like the real records some simulated ones are."""

import numpy as np
import polars as pl
from scipy.stats import ks_2samp

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.schema import Schema
from phenocourse.cohort.shard import dense
from phenocourse.core.features import sampled_records
from phenocourse.core.scores import Indicators
from phenocourse.errors import InputError

_MOST_RECORDS, _MOST_FEATURES, _FEWEST_VALUES = 5000, 500, 20
_MOST_CELLS = 2**23


def compare_cohorts(real: Cohort, synthetic: Cohort) -> pl.DataFrame:
    """For each feature, in both: the median or share, the spread, and the persistence.

    `distance` is the largest gap between its distributions, and `correlation_gap` the largest
    between its correlations with another feature. Correlations are of ranks. It reads a random
    sample of up to 5,000 records of each, or fewer if they are large.
    """
    if not all(isinstance(own, Cohort) and own.lengths.sum() for own in (real, synthetic)):
        raise InputError(
            "Give two cohorts with some rows: the real one, and then the synthetic one."
        )
    if not (
        shared := [name for name in real.features if name in synthetic.features][:_MOST_FEATURES]
    ):
        raise InputError("The cohorts have no feature in common. Name them alike.")
    schema = Schema(real.with_features(shared).schema.features, time_unit=real.schema.time_unit)
    indicators = Indicators(schema.features)
    (ours, our_pairs, our_links), (theirs, their_pairs, their_links) = (
        _described(own, schema) for own in (real, synthetic)
    )
    gaps, lines = np.abs(our_links - their_links), []
    np.fill_diagonal(gaps, np.nan)
    for j, name in enumerate(indicators.names):
        one, other = (own[own[:, j] == own[:, j], j] for own in (ours, theirs))
        if min(len(one), len(other)) < _FEWEST_VALUES:
            continue
        middle = (
            np.median if schema.features[indicators.owners[j]].kind == "continuous" else np.mean
        )
        line = {"feature": name}
        for ending, values, pairs in (("real", one, our_pairs), ("synthetic", other, their_pairs)):
            low, high = np.quantile(values, [0.05, 0.95])
            line |= {
                f"middle_{ending}": middle(values),
                f"spread_{ending}": high - low,
                f"persistence_{ending}": pairs[j],
            }
        lines.append(
            line
            | {
                "distance": ks_2samp(one, other, method="asymp").statistic,
                "correlation_gap": np.fmax.reduce(gaps[j]),
            }
        )
    if not lines:
        raise InputError(
            f"No feature has {_FEWEST_VALUES} values in both cohorts. Draw more records."
        )
    return pl.DataFrame(lines).fill_nan(None)


def _described(cohort: Cohort, schema: Schema) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its values, each column's correlation with the row before, and those between columns."""
    cells_a_record = max(cohort.lengths.mean(), 1) * len(cohort.features)
    most = int(np.clip(_MOST_CELLS / cells_a_record, 100, _MOST_RECORDS))
    shard = sampled_records(cohort, 1, most, np.random.default_rng(0)).stacked()
    values = (
        Indicators(schema.features)
        .expand(dense(aligned(shard, cohort.schema, schema).features))
        .astype(float)
    )
    ranks = (
        pl.DataFrame(values, orient="row", nan_to_null=True)
        .select(pl.all().rank().cast(float))
        .to_numpy()
    )
    later = np.flatnonzero(np.diff(shard.record_of_row) == 0) + 1
    return (
        values,
        _correlations(ranks[later], ranks[later - 1]).diagonal(),
        _correlations(ranks, ranks),
    )


def _correlations(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Over the rows in which both are measured."""
    (x, has_x), (y, has_y) = ((np.nan_to_num(own), (own == own) * 1.0) for own in (one, other))
    counts = has_x.T @ has_y
    counts[counts < _FEWEST_VALUES] = np.nan
    mean_x, mean_y = x.T @ has_y / counts, has_x.T @ y / counts
    spreads = ((x**2).T @ has_y / counts - mean_x**2) * (has_x.T @ y**2 / counts - mean_y**2)
    return (x.T @ y / counts - mean_x * mean_y) / np.sqrt(np.where(spreads > 1e-6, spreads, np.nan))
