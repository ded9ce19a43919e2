"""The sequence models on disk, on a cluster, and after a kill or Ctrl-C."""

import logging
import os
from functools import partial

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from polars.testing import assert_frame_equal

import phenocourse as pc
from phenocourse.running.cluster import alone
from phenocourse.sequence.deep.fitting import Trainer
from phenocourse.sequence.hmm.form import Form
from phenocourse.sequence.linear.fitting import Problem
from phenocourse.sequence.visits import Visits

pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")

BRIEFLY = {"starts": 2, "max_iterations": 7}
# Each model, and a method that the driver calls at every step of its fit.
CASES = {
    "states": (partial(pc.HiddenMarkov, 2, clock="continuous", **BRIEFLY), Form, "updated"),
    "personal": (partial(pc.HiddenMarkov, 2, personalized=True, **BRIEFLY), Form, "updated"),
    "linear": (partial(pc.LinearStateSpace, 2, max_iterations=10), Problem, "step"),
    "deep": (lambda: deep_model(max_epochs=6), Trainer, "score"),
}


class Killed(BaseException):
    pass


def deep_model(**settings):
    return pc.DeepMarkov(2, transition="linear", width=8, batch_rows=96, samples=20, **settings)


@pytest.fixture(scope="module")
def cohort():
    return pc.simulate.medicated(160).cohort


@pytest.fixture(autouse=True)
def _small_race(monkeypatch):
    """So that a small cohort is more than its sample."""
    monkeypatch.setattr("phenocourse.sequence.hmm.fitting._RACE_ROWS", 500)


@pytest.fixture
def watch(monkeypatch):
    """Counts the calls of a method, and does something at one of them."""

    def watch(owner, name, at=0, action=None):
        calls, method = [], getattr(owner, name)

        def watched(*arguments):
            calls.append(name)
            if len(calls) == at:
                action()
            return method(*arguments)

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


def raising(error):
    def action():
        raise error

    return action


def kill_a_worker(client):
    os.kill(min(client.run(os.getpid).values()), 9)


def leave_no_room(monkeypatch):
    monkeypatch.setattr("phenocourse.running.memory.room", lambda total=None: 0)


def assert_alike(ours, theirs, cohort, tolerance=1e-7):
    with alone():
        np.testing.assert_allclose(*(m.log_likelihood(cohort) for m in (ours, theirs)), tolerance)


@pytest.mark.parametrize("case", ["states", "personal", "linear"])
def test_em_on_disk_with_no_room_is_em_in_memory(case, cohort, stored, monkeypatch):
    expected = CASES[case][0]().fit(cohort)
    leave_no_room(monkeypatch)
    found = CASES[case][0]().fit(stored(cohort[::-1]))
    assert_alike(found, expected, cohort)
    if case == "states":
        assert_frame_equal(found.rates(), expected.rates(), rel_tol=1e-3)


def test_parts_pool_uneven_gaps_alike_and_keep_heads_and_hazard(train, stored):
    rng = np.random.default_rng(0)
    slices = pc.simulate.medicated(120).cohort.to_arrays()
    times = [np.cumsum(rng.uniform(0.5, 2, len(own))) for own in slices]
    uneven = pc.Cohort.from_arrays(slices, times=times)
    deaths = pc.simulate.confounded(200, deaths=True).cohort
    for own in (uneven, train[:150], deaths):
        ours, theirs = (pc.LinearStateSpace(1, max_iterations=6).fit(c) for c in (stored(own), own))
        assert_alike(ours, theirs, own)
        for predict in ("predict", "predict_over_time") if ours.tasks_ else ():
            assert_frame_equal(*(getattr(m, predict)(own) for m in (ours, theirs)), abs_tol=1e-4)
    np.testing.assert_allclose(ours._hazard.weights, theirs._hazard.weights, atol=1e-4)


def test_recorded_states_are_read_from_every_part(stored, caplog):
    slices = [np.array([[1.0], [1], [2]])] * 30 + [np.array([[1.0], [2], [2], [3]])] * 5
    cohort = pc.Cohort.from_arrays(slices, ["stage"])
    model = pc.HiddenMarkov(observed="stage").fit(stored(cohort))
    assert set(model.rates().filter(pl.col("from") != pl.col("to"))["from"]) == {"1", "2"}
    assert "follows state 3" in caplog.text


def test_sparse_parts_are_cut_by_their_dense_size(stored):
    rng = np.random.default_rng(0)
    slices = [sp.csr_array(rng.poisson(0.01, (5, 300)) * 1.0) for _ in range(60)]
    cohort = stored(pc.Cohort.from_arrays(slices), 2)
    most = max(source.cells for source in cohort.sources())
    parts = [source() for source, _ in Visits.of(cohort).cut()]
    assert [id for part in parts for id in part.ids] == cohort.ids
    assert max(np.prod(part.features.shape) for part in parts) < 2 * most


def test_heads_of_a_huge_cohort_learn_from_its_labelled_records(stored, monkeypatch):
    rng = np.random.default_rng(0)
    level = rng.normal(size=900)
    slices = list(level[:, None, None] + 0.1 * rng.normal(size=(900, 3, 2)))
    labels = np.where(np.arange(900) % 9 == 4, level, np.nan)
    cohort = stored(pc.Cohort.from_arrays(slices, outcomes={"level": labels}))
    whole = pc.LinearStateSpace(1, max_iterations=5).fit(cohort)
    monkeypatch.setattr("phenocourse.sequence.visits._STREAMED_SAMPLE_CELLS", 150)
    monkeypatch.setattr("phenocourse.sequence.linear.fitting._MANY_ROWS", 1000)
    sampled = pc.LinearStateSpace(1, max_iterations=5).fit(cohort)
    errors = [np.std(m.predict(cohort)["level"].to_numpy() - level) for m in (whole, sampled)]
    assert errors[0] < errors[1] < 0.15


def test_em_on_a_cluster_outlives_a_worker(cohort, stored, client, watch, monkeypatch):
    on_disk = stored(cohort, 3)
    monkeypatch.setattr("phenocourse.sequence.linear.fitting._BLOCK_CELLS", 1)
    for case, data in (("linear", cohort), ("states", on_disk), ("personal", on_disk)):
        make, *step = CASES[case]
        with alone():
            expected = make().fit(data)
        if case == "personal":
            leave_no_room(monkeypatch)
            calls = watch(*step, 3, lambda: kill_a_worker(client))
        before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        assert_alike(make().fit(data), expected, cohort, 1e-10)
        after = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        assert case == "personal" or after - before > 2 * len(expected.result_.objectives)
    assert len(calls) > 3


def test_workers_choose_the_size_that_one_process_does(cohort, client):
    model, few = pc.HiddenMarkov(starts=1, max_iterations=2), cohort[:12].until(1)
    with alone():
        expected = model.fit(few).search_
    assert_frame_equal(model.fit(few).search_, expected)


def test_the_deep_model_on_a_cluster_is_as_good(cohort, stored, client, watch, monkeypatch):
    with alone():
        expected = deep_model(max_epochs=12).fit(cohort).result_.scores.min()
    leave_no_room(monkeypatch)
    calls = watch(Trainer, "score", 11, lambda: kill_a_worker(client))
    found = deep_model(max_epochs=12).fit(stored(cohort, 5))
    assert len(calls) > 11
    assert found.result_.scores.min() == pytest.approx(expected, rel=0.01)


def test_models_are_applied_where_the_parts_are(cohort, stored, client, caplog):
    with alone():
        model = pc.HiddenMarkov(3, starts=1, max_iterations=2).fit(cohort)
    plans = np.random.default_rng(0).random((len(cohort), 2, 1))

    def applied(data):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            found = [
                pl.DataFrame(model.log_likelihood(data)),
                model.filter(data),
                model.paths(data),
                model.forecast(data, 2, plans),
                model.risk_of(data, 3, [1, 2], origin=14),
                model.occupancy(data, steps=2),
                model.fill_gaps(data).to_wide(),
            ]
        return found, [line.message for line in caplog.records if "phenocourse" in line.name]

    with alone():
        expected, said = applied(cohort)
    assert "last seen" in said[0]
    for data in (stored(cohort), cohort):
        found, heard = applied(data)
        assert heard == said
        for pair in zip(found, expected, strict=True):
            assert_frame_equal(*pair, rel_tol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_a_killed_fit_resumes(case, cohort, stored, tmp_path, watch, monkeypatch):
    for name in ("_LEAST_SECONDS", "_PATIENCE"):
        monkeypatch.setattr(f"phenocourse.running.checkpoints.{name}", 0)
    (make, *step), path = CASES[case], tmp_path / "fit.checkpoint"
    data = stored(cohort, 5) if case in ("deep", "personal") else cohort
    calls = watch(*step)
    expected, whole = make().fit(data), len(calls)
    # It is killed twice, the second time near its end.
    for at in (whole // 3 + 1, whole // 2 + 1):
        watch(*step, at, raising(Killed))
        with pytest.raises(Killed):
            make().set_params(checkpoint=path).fit(data)
    calls.clear()
    found = make().set_params(checkpoint=path).fit(data)
    assert len(calls) < 0.7 * whole
    assert np.array_equal(found.log_likelihood(cohort), expected.log_likelihood(cohort))
    assert not path.exists()
    assert found.params_["checkpoint"] is None
    if case == "states":
        assert found.rates().equals(expected.rates())


@pytest.mark.parametrize("case", CASES)
def test_ctrl_c_keeps_the_best_so_far(case, cohort, tmp_path, watch):
    make, *step = CASES[case]
    calls = watch(*step)
    expected, whole = make().fit(cohort), len(calls)
    watch(*step, whole - 2, raising(KeyboardInterrupt))
    model = make().set_params(checkpoint=tmp_path / "fit.checkpoint")
    with pytest.warns(pc.ConvergenceWarning, match="interrupted"):
        model.fit(cohort).save(tmp_path / "model.pcm")
    model = pc.load(tmp_path / "model.pcm")
    assert model.result_.status == "interrupted"
    best = expected.log_likelihood(cohort).mean()
    assert model.log_likelihood(cohort).mean() == pytest.approx(best, rel=0.1)
    if case == "states":
        assert model.rates()["lower"].is_null().all()
    resumed = make().set_params(checkpoint=tmp_path / "fit.checkpoint").fit(cohort)
    assert resumed.log_likelihood(cohort).mean() == best


def test_ctrl_c_before_any_model_is_passed_on(cohort, watch):
    watch(Form, "updated", 2, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        pc.HiddenMarkov(3).fit(cohort)


def test_the_deep_model_runs_on_the_device_that_it_is_given(cohort, monkeypatch):
    monkeypatch.setattr("phenocourse.running.devices._gpu", lambda: None)
    with pytest.raises(pc.InputError, match="no GPU"):
        deep_model(device="gpu").fit(cohort)
    model = deep_model(device="cpu", max_epochs=1).fit(cohort)
    assert model.params_["device"] == "auto"
    for method in (model.set_params(device="gpu").filter, model.log_likelihood):
        with pytest.raises(pc.InputError, match="no GPU"):
            method(cohort[:2])
