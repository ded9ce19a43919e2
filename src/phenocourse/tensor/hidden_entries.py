"""FIT on entries that the model was not shown, beside three plain guesses."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard, carried_forward, dense, record_adder
from phenocourse.core.features import sampled_records
from phenocourse.core.shards import chunks, get_min_sample_size, map_sum
from phenocourse.tensor.base import FactorModel

_HIDDEN_SHARE = 0.1
_MOST_RECORDS, _MOST_CELLS = 2000, 2**25


def hidden_entry_fit(model: FactorModel, cohort: Cohort) -> dict[str, float | None]:
    """1 - Σ(x - guess)² / Σx² over a tenth of the measured entries, on the model's own scale."""
    rng = np.random.default_rng(0)
    preparation = model.preparation_
    columns = preparation.columns
    schema = preparation.schema.without_outcomes()
    # Sized here, so that a stored cohort gives the same sample as one in memory.
    cells_a_record = max(cohort.lengths.mean(), 1) * len(schema.features)
    min_size = get_min_sample_size(100, cells_a_record)
    most = int(np.clip(_MOST_CELLS / cells_a_record, min_size, _MOST_RECORDS))
    sample = sampled_records(cohort, 1, most, rng)

    def squared_errors(shard: Shard) -> np.ndarray:
        values = dense(shard.features)
        hide = rng.random(values.shape) < _HIDDEN_SHARE
        gapped = np.where(hide, np.nan, values)
        # Sparse data has no gaps, so there a hidden count looks like a zero.
        shown = sp.csr_array(np.nan_to_num(gapped)) if shard.is_sparse else gapped
        (rebuilt,) = model.reconstruct(Cohort(schema, (replace(shard, features=shown),))).shards
        truth, seen = columns.scale(values), columns.scale(gapped)
        carried = carried_forward(seen, shard.offsets)
        adder, record = record_adder(shard.offsets), shard.record_of_row
        sums, counts = (adder @ np.nan_to_num(seen))[record], (adder @ (seen == seen))[record]
        guesses = (
            columns.scale(rebuilt.features),
            columns.means,
            np.where(counts > 0, sums / np.maximum(counts, 1), columns.means),
            np.where(np.isnan(carried), columns.means, carried),
            0,
        )
        scored = np.isnan(seen) & ~np.isnan(truth)
        return np.array(
            [
                *(np.square((truth - guess)[scored], dtype=float).sum() for guess in guesses),
                scored.sum(),
            ]
        )

    *errors, total, entries = map_sum(squared_errors, chunks(preparation.shards(sample)))
    names = "model", "feature_means", "record_means", "carried_forward"
    fits = {
        name: float(1 - error / total) if total else None
        for name, error in zip(names, errors, strict=True)
    }
    return fits | {"entries": int(entries)}
