"""Phenotypes in words and in the user's units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from phenocourse.cohort.shard import Shard, dense, record_adder
from phenocourse.core.columns import Columns
from phenocourse.tensor.naming import leading_rows, phenotype_name
from phenocourse.tensor.strength_scale import StrengthScale

_FEWEST_FOR_A_MEAN = 5


@dataclass(frozen=True)
class Profiles:
    """Each phenotype's share of the records, and their features' means; a last row covers all."""

    shares: np.ndarray
    means: np.ndarray
    scale: StrengthScale

    @classmethod
    def of(cls, sums: Sums, scale: StrengthScale) -> Profiles:
        means = np.where(
            sums.people >= _FEWEST_FOR_A_MEAN, sums.totals / np.maximum(sums.records, 1), np.nan
        )
        return cls(sums.dominated / sums.dominated.sum(), means, scale)

    def table(self, V: np.ndarray, columns: Columns, top: int) -> pl.DataFrame:
        labels, features = columns.labels(), columns.indicators.names
        lines = []
        for r, name in enumerate(phenotype_names(V, columns)):
            for row in leading_rows(V[:, r], top):
                j, direction = labels[row]
                lines.append(
                    (
                        r + 1,
                        name,
                        self.shares[r],
                        features[j],
                        direction,
                        float(V[row, r]),
                        self.means[r, j],
                        self.means[-1, j],
                    )
                )
        header = [
            "phenotype",
            "name",
            "share",
            "feature",
            "direction",
            "weight",
            "mean",
            "overall_mean",
        ]
        return pl.DataFrame(lines, header, orient="row").fill_nan(None)


class Sums(NamedTuple):
    """Over records, by dominant phenotype and feature."""

    totals: np.ndarray
    records: np.ndarray
    people: np.ndarray
    dominated: np.ndarray

    @classmethod
    def of(
        cls, columns: Columns, shard: Shard, dominant: np.ndarray, is_first: np.ndarray, rank: int
    ) -> Sums:
        """Each person is counted by their first record, which errs towards hiding a mean."""
        members = np.c_[dominant[:, None] == np.arange(rank), np.ones(len(shard))].T
        sums, counts = _record_sums(columns, shard)
        return cls(
            members @ (sums / np.maximum(counts, 1)),
            members @ (counts > 0),
            (members * is_first) @ (counts > 0),
            np.bincount(dominant, minlength=rank),
        )


def column_names(columns: Columns) -> list[str]:
    features = columns.indicators.names
    return [f"{features[j]} {direction}" for j, direction in columns.labels()]


def phenotype_names(V: np.ndarray, columns: Columns) -> list[str]:
    terms = column_names(columns)
    return [phenotype_name(weights, lambda row, _: terms[row]) for weights in V.T]


def _record_sums(columns: Columns, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    values, adder = columns.bounded(shard.features), record_adder(shard.offsets).astype(float)
    if shard.is_sparse:
        return dense(adder @ values), shard.lengths[:, None]
    measured = values == values
    return adder @ np.where(measured, values, 0), adder @ measured
