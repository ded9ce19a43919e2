"""Hashes by which a cohort is recognised, whatever the order of its records."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
import polars as pl

from phenocourse.cohort.schema import RECORD_ROLES, ROW_ROLES
from phenocourse.cohort.shard import Shard

_AT_ONCE = 2**14


def record_digests(shard: Shard) -> pl.DataFrame:
    """Of each row's time and total: enough to recognise it, at a fraction of the bytes to hash."""
    values = shard.features
    runs = [values] if shard.is_sparse else np.array_split(values, values.size // 2**22 + 1)
    totals = np.concatenate(
        [own.sum(1) if shard.is_sparse else own.sum(1, where=own == own) for own in runs]
    )
    hashes = [
        hashlib.sha256(rows).hexdigest()
        for rows in shard.split_rows(np.column_stack([shard.times, totals]))
    ]
    return pl.DataFrame(
        {"id": shard.ids.tolist(), "hash": hashes}, {"id": pl.String, "hash": pl.String}
    )


def cohort_digest(parts: Iterable[pl.DataFrame]) -> str:
    """Of the sorted pairs as JSON, which is written a piece at a time."""
    digest = hashlib.sha256(b"[")
    for n, pairs in enumerate(pl.concat(parts).sort("id", "hash").iter_slices(_AT_ONCE)):
        digest.update((", " * (n > 0) + json.dumps(pairs.rows())[1:-1]).encode())
    digest.update(b"]")
    return digest.hexdigest()


def labels_digest(shards: Iterable[Shard]) -> str:
    """One hash of all but the features and groups, whatever the order of the records."""
    bare = Shard.stack([shard.outline() for shard in shards])
    bare, digest = bare.take(np.argsort(bare.ids)), hashlib.sha256()
    for name in (*ROW_ROLES[1:], *RECORD_ROLES[:2], "prediction_times", "follow_up", "event_kinds"):
        digest.update(np.nan_to_num(bare.of(name).astype(float), nan=-1e300).tobytes())
    digest.update(bare.entry_times[~np.isnan(bare.entry_times)].tobytes())
    return digest.hexdigest()
