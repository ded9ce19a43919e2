"""Features' means along each branch."""

import numpy as np
import polars as pl

from phenocourse.core.scores import FEWEST_RECORDS

_BINS, _PEOPLE_A_BIN = 12, 20


def binned_means(places: pl.DataFrame, names: list[str], values: np.ndarray) -> pl.DataFrame:
    """`places` has each row's `person`, `pseudotime` and `branch`. Each person counts once."""
    people = pl.col("person").n_unique()
    bins = (people // _PEOPLE_A_BIN).clip(1, _BINS)
    stretch = ((pl.col("pseudotime").rank("min") - 1) * bins // pl.len()).over("branch")
    parts = [
        places.with_columns(feature=pl.lit(name), value=own.astype(float))
        .fill_nan(None)
        .drop_nulls()
        .with_columns(stretch=stretch)
        .group_by("feature", "branch", "stretch", "person", maintain_order=True)
        .agg(pl.col("pseudotime", "value").mean())
        .group_by("feature", "branch", "stretch", maintain_order=True)
        .agg(
            pl.col("pseudotime").mean(),
            people=pl.len(),
            mean=pl.col("value").mean(),
            standard_error=pl.col("value").std() / pl.len().sqrt(),
        )
        .sort("branch", "stretch")
        for name, own in zip(names, values.T, strict=True)
    ]
    return pl.concat(parts).filter(pl.col("people") >= FEWEST_RECORDS).drop("stretch")
