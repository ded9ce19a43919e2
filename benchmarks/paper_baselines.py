"""What MultiPar is compared with: SPARTan or COPA under the same heads, and an LSTM on the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import optax
from paper_studies import Study, labels_of

import phenocourse as pc
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import Shard, dense, record_adder
from phenocourse.core.buckets import Bucket, Padding
from phenocourse.core.heads import HEADS, label_loss
from phenocourse.core.preparation import Preparation
from phenocourse.tensor.multipar.profiles import column_names

BATCH, WIDTH, PATIENCE, MOST_EPOCHS, HELD_OUT = 128, 16, 5, 200, 0.15
OPTIMISER = optax.adamw(0.005, weight_decay=0.1)


@dataclass(frozen=True)
class Inputs:
    """What MultiPar has: its high, low and measured columns, the covariates, and the time."""

    preparation: Preparation

    @classmethod
    def fit(cls, train: pc.Cohort) -> Inputs:
        return cls(Preparation.fit(train, 0, False, np.random.default_rng(0)))

    def scores(self, cohort: pc.Cohort) -> np.ndarray:
        return self.preparation.columns.scale(cohort.shards[0].features)

    def prepared(self, cohort: pc.Cohort) -> pc.Cohort:
        (shard,), columns = cohort.shards, self.preparation.columns
        kind = "count" if shard.is_sparse else "continuous"
        schema = replace(
            cohort.schema, features=tuple(Variable(n, kind) for n in column_names(columns))
        )
        shard = replace(shard, features=columns.prepare(shard)[0])
        return replace(cohort, schema=schema, shards=(shard,))

    def by_record(self, cohort: pc.Cohort, values: np.ndarray) -> np.ndarray:
        return np.c_[values, self.preparation.context.covariates(cohort.shards[0])]

    def by_row(self, cohort: pc.Cohort, values: np.ndarray) -> np.ndarray:
        (shard,) = cohort.shards
        covariates = self.preparation.context.covariates(shard)[shard.record_of_row]
        return np.c_[values, covariates, self.preparation.context.clock(shard)]


def factor_risks(study: Study, inputs: Inputs, model: pc.Parafac2, seed: int) -> dict:
    """Dynamic heads read each row regressed on V, as U knows later rows.

    Static ones read S and, as MultiPar's do, something of the course: its mean and its last row.
    Like MultiPar's, they see nothing after a prediction time.
    """
    solver, (static, _) = np.linalg.pinv(model.components_).T, labels_of(study.train)
    rows, records = [], []
    for cohort in map(inputs.prepared, (study.train, study.test)):
        (shard,) = cohort.shards
        rows.append(inputs.by_row(cohort, activity := shard.features @ solver))
        if static:
            activity, shard = activity[shard.is_in_time], shard.keep_rows(shard.is_in_time)
            cohort = replace(cohort, shards=(shard,))
            mean = record_adder(shard.offsets) @ activity / shard.lengths[:, None]
            summaries = np.c_[model.transform(cohort), mean, activity[shard.offsets[1:] - 1]]
            records.append(inputs.by_record(cohort, summaries))
    return {
        task: head_risks(
            study, task, *(("mlp", records) if task in static else ("gru", rows)), seed
        )
        for task in study.tasks
    }


def lstm_risks(study: Study, inputs: Inputs, seed: int) -> dict:
    rows = [
        inputs.by_row(c, dense(inputs.prepared(c).shards[0].features))
        for c in (study.train, study.test)
    ]
    return {task: head_risks(study, task, "lstm", rows, seed) for task in study.tasks}


def head_risks(study: Study, task: str, name: str, x: list[np.ndarray], seed: int) -> np.ndarray:
    """Test risks. A recurrent head answers a static outcome at the record's last row."""
    head, rng = HEADS[name], np.random.default_rng(seed)
    static, dynamic = labels_of(study.train)
    mean, spread = x[0].mean(0), x[0].std(0) + 1e-3
    train, test = (((part - mean) / spread).astype(np.float32) for part in x)
    y = (static | dynamic)[task].astype(np.float32)
    if head.sequential:
        shards = study.train.shards + study.test.shards
        pads = [Padding(s, Bucket(len(s), s.lengths.max())) for s in shards]
        if task in static:
            at_last = np.full(len(train), np.nan, np.float32)
            at_last[_last_in_time(shards[0])] = y
            y = at_last
        train, test, y = pads[0].rows(train), pads[1].rows(test), pads[0].rows(y, np.nan)
    held, rest = np.split(rng.permutation(len(y)), [round(HELD_OUT * len(y))])
    start = head.start(rng, train.shape[-1], 1, WIDTH)
    start["bias"] += np.log(np.nanmean(y) / (1 - np.nanmean(y)))

    def epochs(records: np.ndarray) -> Iterator[dict]:
        weights, state = start, OPTIMISER.init(start)
        while True:
            for batch in rng.permutation(records)[: len(records) // BATCH * BATCH].reshape(
                -1, BATCH
            ):
                weights, state = _step(head, weights, state, train[batch], y[batch])
            yield weights

    # As MultiPar does: stop early, then train on everyone for that many epochs.
    losses = []
    for weights in islice(epochs(rest), MOST_EPOCHS):
        losses.append(float(_loss(head, weights, train[held], y[held])))
        if len(losses) - np.argmin(losses) > PATIENCE:
            break
    best = next(islice(epochs(np.arange(len(y))), np.argmin(losses), None))
    logits = np.asarray(head.each(best, test).mean(0))[..., 0]
    if not head.sequential:
        return logits
    logits = logits[pads[1].present]
    return logits[_last_in_time(shards[1])] if task in static else logits


def _last_in_time(shard: Shard) -> np.ndarray:
    return shard.offsets[:-1] + shard.keep_rows(shard.is_in_time).lengths - 1


@partial(jax.jit, static_argnums=0)
def _loss(head: pc.Head, weights: dict, x: jax.Array, y: jax.Array) -> jax.Array:
    return label_loss("binary", head.each(weights, x), y) / jnp.maximum(jnp.isfinite(y).sum(), 1)


@partial(jax.jit, static_argnums=0)
def _step(head: pc.Head, weights: dict, state: tuple, x: jax.Array, y: jax.Array) -> tuple:
    updates, state = OPTIMISER.update(jax.grad(_loss, 1)(head, weights, x, y), state, weights)
    return optax.apply_updates(weights, updates), state
