"""New records, drawn from a fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import is_counted
from phenocourse.cohort.schema import Design
from phenocourse.cohort.shard import Shard
from phenocourse.errors import InputError
from phenocourse.sequence.engine import Engine
from phenocourse.sequence.forecasting import planned, whole_number
from phenocourse.sequence.inputs import reference_of
from phenocourse.sequence.mixtures import Predictive
from phenocourse.sequence.preparation import SequencePreparation

_MOST_CELLS = 50_000_000


def sampled(
    engine: Engine,
    preparation: SequencePreparation,
    records: Any,
    steps: Any,
    plan: Any,
    rng: np.random.Generator,
) -> tuple[Cohort, np.ndarray]:
    """The cohort, and when each died. The first row after a death is moved to it, and is last."""
    records, steps = whole_number(records, "n", _MOST_CELLS), whole_number(steps, "steps", 100_000)
    if records * steps * len(preparation.columns.kinds) > _MOST_CELLS:
        raise InputError(
            f"That would be over {_MOST_CELLS:,} values. Ask for fewer records or steps."
        )
    schema = replace(preparation.schema.without_outcomes(), design=Design(), step=None)
    given = planned(preparation, plan, records, steps).reshape(records * steps, -1)
    treatments = np.where(given == given, given, [reference_of(v) for v in schema.treatments])
    covariates, doses = (
        preparation.covariates.drawn(records, rng),
        preparation.treatments(treatments),
    )
    belief, deaths = engine.paths(
        doses.reshape(records, steps, -1), preparation.covariates(covariates), rng
    )
    features = Predictive(engine.expected(belief, doses), preparation.columns).bounded().drawn(rng)
    ids, step = np.arange(1, records + 1).astype(str).astype(object), np.arange(steps)
    shard = Shard(
        ids=ids,
        persons=ids,
        offsets=np.arange(records + 1) * steps,
        times=np.minimum(step, deaths[:, None]).ravel() * preparation.clock.usual,
        features=sp.csr_array(np.nan_to_num(features)) if is_counted(schema.features) else features,
        treatments=treatments,
        dynamic_outcomes=np.empty((records * steps, 0)),
        covariates=covariates,
        static_outcomes=np.empty((records, 0)),
        prediction_times=np.full(records, np.inf),
        groups=np.empty((records, 0)),
        follow_up=np.full(records, np.nan),
        event_kinds=np.full(records, np.nan),
        entry_times=np.full(records, np.nan),
    )
    shard = shard.keep_rows((step < deaths[:, None] + 1).ravel())
    return Cohort(schema, (shard,)), deaths * preparation.clock.usual
