import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.special import expit

import phenocourse as pc
from phenocourse.cohort.shard import carried_forward, offsets_of
from phenocourse.core.buckets import Bucket, Padding, grouped, training_buckets
from phenocourse.core.folds import held_out
from phenocourse.core.heads import HEADS, label_loss
from phenocourse.core.losses import LOSSES
from phenocourse.core.products import densified, product
from phenocourse.core.scores import NormalScores
from phenocourse.core.task_weights import TaskWeighting
from phenocourse.core.tasks import Task
from phenocourse.core.training import Draws, Loop

lengths = st.lists(st.integers(0, 6), min_size=1, max_size=6).map(np.array)
X, M = np.array([0.5, 1.0, 3.0, 7.0]), np.array([1.5, 1.0, 0.4, 9.0])


def weighting(rule, window=5, temperature=None):
    return TaskWeighting.named(rule, ["a", "b"], window, temperature)


def test_sdw_matches_the_worked_example():
    assert_close(
        weighting("sdw", 1).after([np.array([2.0, 3]), np.array([1.0, 3])]), [0.6605, 1.3395], 1e-4
    )


@given(arrays(float, st.tuples(st.integers(1, 9), st.just(2)), elements=st.floats(0.5, 2)))
def test_task_weights_follow_their_definitions(history):
    ratios = [history[t] / history[t - 1] for t in range(1, len(history))][-5:]
    raw = np.exp(np.mean(ratios, axis=0) * 2**0.5) if ratios else np.ones(2)
    assert_close(weighting("sdw").after(list(history)), 2 * raw / raw.sum())
    assert_close(
        weighting("sdw", 1, 2.0).after(list(history)), weighting("dwa").after(list(history))
    )
    assert_close(weighting({"b": 3.0}).after(list(history)), [1, 3])


@pytest.mark.parametrize(
    ("name", "slope"),
    [
        ("squared", 2 * (M - X)),
        ("poisson", 1 - X / M),
        ("rayleigh", 2 / M - np.pi / 2 * X**2 / M**3),
    ],
)
def test_loss_gradients_are_the_published_ones(name, slope):
    assert_close(
        jax.grad(lambda m: LOSSES[name].deviance(jnp.asarray(X), m).sum())(jnp.asarray(M)), slope
    )


def test_deviances_are_likelihood_ratios():
    counts = np.array([0.0, 1, 3, 7])
    assert_close(
        LOSSES["poisson"].deviance(counts, M),
        stats.poisson.logpmf(counts, counts) - stats.poisson.logpmf(counts, M),
    )
    best, ours = (
        stats.rayleigh.logpdf(X, scale=scale) for scale in (X / 2**0.5, M * (2 / np.pi) ** 0.5)
    )
    assert_close(LOSSES["rayleigh"].deviance(X, M), best - ours)


def test_label_losses_skip_missing_labels():
    logits, labels = np.array([[[0.5], [-1.0], [9.0]]]), np.array([1, 0, np.nan])
    assert_close(label_loss("binary", logits, labels), -np.log(expit([0.5, 1.0])).sum())
    assert_close(
        label_loss("categorical", np.concatenate([0 * logits, logits], -1), labels),
        -np.log(expit([0.5, 1.0])).sum(),
    )
    assert_close(label_loss("continuous", logits, labels), (0.25 + 1) / 2)


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm"])
def test_recurrent_heads_equal_a_plain_loop(name):
    rng = np.random.default_rng(0)
    head, x = HEADS[name], rng.normal(size=(2, 5, 3))
    w = head.init(rng, 3, 2, 4)
    expected = np.empty((2, 5, 2))
    for k in range(2):
        h, c = np.zeros(4), np.zeros(4)
        for t in range(5):
            a, b = (
                (x[k, t] @ w["drive"] + w["gate_bias"]).reshape(-1, 4),
                (h @ w["feedback"]).reshape(-1, 4),
            )
            gates = expit(a + b)
            if name == "rnn":
                h = np.tanh(a + b)[0]
            elif name == "gru":
                h = (1 - gates[0]) * h + gates[0] * np.tanh(a[2] + gates[1] * b[2])
            else:
                c = (1 - gates[0]) * c + gates[1] * np.tanh(a + b)[3]
                h = gates[2] * np.tanh(c)
            expected[k, t] = (
                np.maximum(np.r_[x[k, t], h] @ w["hidden"] + w["hidden_bias"], 0) @ w["linear"]
            )
    assert_close(head.apply(w, jnp.asarray(x)), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_head_that_reads_later_rows_or_other_records_is_refused(axis):
    peeking = pc.Head(
        HEADS["linear"].init, lambda w, x: (x - x.mean(axis, keepdims=True)) @ w["linear"]
    )
    with pytest.raises(pc.InputError, match="later rows or other records"):
        pc.register_head("peeking", peeking)


@given(lengths, st.data())
def test_values_are_carried_forward_within_records_only(lengths, data):
    values = data.draw(
        arrays(float, (int(lengths.sum()), 2), elements=st.sampled_from([np.nan, 1.0, 2.0]))
    )
    offsets, expected = offsets_of(lengths), values.copy()
    for row in set(range(len(values))) - set(offsets):
        expected[row] = np.where(np.isnan(values[row]), expected[row - 1], values[row])
    np.testing.assert_array_equal(carried_forward(values, offsets), expected)


def test_normal_scores_equal_rank_scores_and_invert():
    values = np.random.default_rng(0).lognormal(size=(5000, 1))
    scores = NormalScores.fit(values, np.arange(5001))
    expected = stats.norm.ppf((stats.rankdata(values) - 0.5) / 5000)
    inside = np.abs(expected) < 2.3
    assert np.abs(scores.apply(values)[:, 0] - expected)[inside].max() < 0.06
    assert_close(scores.invert(scores.apply(values))[inside], values[inside], 1e-4)


def test_no_knot_is_an_extreme_record_s_value_however_often_it_repeats():
    weights = np.repeat([30.0, 60, 61, 62, 63, 64, 250], 40)[:, None]
    (knots,) = NormalScores.fit(weights, np.arange(0, 281, 40)).knots
    assert knots.tolist() == [61, 62, 63]


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=200).map(np.array), st.integers(1, 64))
def test_buckets_hold_every_record_once(lengths, size):
    batches = grouped(np.arange(len(lengths)), lengths, training_buckets(lengths, size))
    assert sorted(np.concatenate([records for _, records in batches])) == list(range(len(lengths)))
    assert all(
        len(records) <= b.size and lengths[records].max() <= b.length for b, records in batches
    )


def test_sparse_products_equal_dense_ones():
    rng = np.random.default_rng(0)
    (shard,) = pc.Cohort.from_arrays(
        [sp.random(n, 6, 0.4, random_state=n) for n in (3, 1, 4)]
    ).shards
    padding, V = Padding(shard, Bucket(4, 5)), jnp.asarray(rng.normal(size=(6, 2)))
    rows, full = padding.matrix(shard.features), padding.matrix(shard.features.toarray())
    assert_close(product(rows, (4, 5), V), full @ V)
    assert_close(densified(rows, (4, 5), 6), full)


def test_labels_at_a_horizon_stay_inside_their_record():
    cohort = pc.Cohort.from_arrays(
        [np.ones((4, 1)), np.ones((2, 1))],
        times=[[0, 1, 2, 5], [0, 2]],
        outcomes={"y": [[1, 2, 3, 4], [5, 6]]},
    )
    task = Task(cohort.schema.dynamic_outcomes[0], True, 0, horizon=2)
    np.testing.assert_array_equal(task.labels(cohort.shards[0]), [3, 4, 4, np.nan, 6, np.nan])


def test_held_out_people_are_whole_and_share_the_events():
    persons = [str(i // 2) for i in range(400)]
    events = np.arange(400) < 20
    is_held = held_out(persons, events * 1.0, 0.2, np.random.default_rng(0))
    assert (is_held[::2] == is_held[1::2]).all()
    assert (is_held.sum(), is_held[events].sum()) == (80, 4)


@pytest.mark.parametrize(
    ("scores", "status", "best", "epochs"),
    [
        ([3, 2, 2.5, 2.1, 0], "converged", 2, 4),
        ([5, 4, 3, 2, 1], "epoch limit", 5, 5),
        ([3, 2, np.nan], "diverged", 2, 2),
    ],
)
def test_the_loop_keeps_the_best_state_and_says_how_it_ended(scores, status, best, epochs):
    loop = Loop(["a", "b"], weighting("fixed"), max_epochs=5, patience=2, progress=False)
    state, result = loop.run(
        "",
        0,
        lambda n, _: (n + 1, np.ones(2)),
        lambda n, _: scores[n - 1],
        Draws(np.random.default_rng(0)),
    )
    assert (result.status, state, result.best_epoch, result.epochs) == (status, best, best, epochs)
