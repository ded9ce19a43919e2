"""Parafac2 over parts: on disk, on workers, after a crash, and on a JAX device."""

import itertools
import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, fit_of, modelled

import phenocourse as pc
from phenocourse.running import checkpoints, devices, memory
from phenocourse.running.cluster import alone
from phenocourse.simulate import tensor
from phenocourse.tensor.parafac2 import fitting, keeping, model

pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")

COUNTS = {"kind": "counts", "density": 1}
CASES = {
    "complete": ({}, {}),
    "signed": ({}, {"signed": True}),
    "gaps": ({"missing": 0.2}, {"smoothness": 0.5, "ridge": 0.01}),
    "robust": ({"missing": 0.1, "corrupted": 0.02}, {"preset": "repair"}),
    "sparse": (COUNTS, {"preset": "copa"}),
    "sparse robust": (COUNTS, {"robust": True}),
    "splitting": ({"kind": "non-negative"}, {"preset": "aoadmm"}),
    "poisson": (COUNTS, {"loss": "poisson"}),
}


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch):
    """So that a cohort of 90 goes through every stage that a large one does."""
    monkeypatch.setattr(fitting, "_SAMPLE_RECORDS", 30)
    monkeypatch.setattr(fitting, "_SAMPLE_VALUES", 0)


@pytest.fixture
def sweeps(monkeypatch):
    """`sweeps(act)` calls `act(n)` before the nth sweep of the next fit, counting from 1."""

    def watched(act):
        count = itertools.count(1)

        @contextmanager
        def bar(*_):
            yield lambda: act(next(count))

        monkeypatch.setattr(model, "progress_bar", bar)

    return watched


def case(name, **more):
    data, options = CASES[name]
    cohort = tensor(90, 12, 3, rows=(2, 14), **data).cohort
    return cohort, pc.Parafac2(3, **{"max_iterations": 12, "starts": 1} | options | more)


def learnt(fitted):
    return np.r_[fitted.components_.ravel(), fitted.phi_.ravel(), fitted.result_.losses]


def counted(sweeps, estimator, cohort):
    sweeps((seen := []).append)
    return learnt(estimator.fit(cohort)), len(seen)


def failing_at(when, error):
    def act(n):
        if n == when:
            raise error

    return act


@pytest.mark.parametrize("name", CASES)
def test_parts_give_the_fit_of_one_whatever_the_room(name, stored, monkeypatch):
    cohort, estimator = case(name)
    whole, cohort = learnt(estimator.fit(cohort)), stored(cohort, 3)
    in_parts = learnt(estimator.fit(cohort))
    # The polar factors are only as fine as a sweep needs, and their steps suit each part.
    assert_close(in_parts, whole, 2e-3)
    monkeypatch.setenv(memory.VARIABLE, "500MB")
    assert_close(learnt(estimator.fit(cohort)), in_parts, 1e-10)


def test_parts_may_be_blank_or_alone_in_having_gaps(stored):
    sim = tensor(90, 12, 3, noise=0)
    X = sim.cohort.to_arrays()
    for x in X[:10]:
        x[::3, ::4] = np.nan
    cohort = stored(pc.Cohort.from_arrays(X + [np.full((30, 12), np.nan)] * 90), 6)
    rebuilt = pc.Parafac2(3).fit(cohort).reconstruct(cohort)
    assert rebuilt.is_stored and rebuilt.ids == cohort.ids
    assert fit_of(sim.clean, rebuilt.to_arrays()[:90]) > 1 - 1e-5


def test_people_are_counted_once_across_parts(stored):
    record, rng = np.repeat(np.arange(60), 5), np.random.default_rng(0)
    # Person p has records p, p + 20 and p + 40, one in each part.
    person = record % 20
    table = pl.DataFrame(
        {
            "id": record + 100,
            "who": person,
            "t": np.tile([0, 1, 3, 7, 15], 60),
            "x": rng.normal(size=300),
            "of two": np.where(person < 2, rng.normal(size=300), np.nan),
            "of three": np.where(np.isin(record, [0, 21, 42]), rng.normal(size=300), np.nan),
            "ward": np.select([person < 2, np.isin(record, [5, 26, 47])], ["Doe", "ICU"], "main"),
        }
    )
    cohort = pc.Cohort.from_wide(
        table, "id", "t", ["x", "of two", "of three", "ward"], person="who"
    )
    fitted = pc.Parafac2(2, smoothness=0, max_iterations=2).fit(stored(cohort, 3))
    assert fitted.columns_ == ["x", "of three", "ward=ICU", "ward=main"]
    assert not np.isnan(fitted.preparation_.columns.means).any()
    assert fitted._model.terms.usual_gap == 3


def test_a_fit_with_no_room_holds_a_fraction_of_the_cohort(stored, monkeypatch):
    cohort = stored(tensor(480, 100, 2, rows=(40, 41), missing=0.1).cohort, 24)
    monkeypatch.setenv(memory.VARIABLE, "500MB")
    monkeypatch.setattr(fitting, "_keep_memory_mapped", lambda: None)
    settings = pc.Parafac2(2, max_iterations=2, smoothness=0, starts=1)
    tracemalloc.start()
    model.Model.fit(cohort, settings)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 100 * cohort.lengths.sum() / 3


@pytest.mark.parametrize(("name", "has_room"), [("robust", True), ("poisson", False)])
def test_workers_give_one_process_s_fit_though_one_is_killed(
    name, has_room, stored, client, sweeps, monkeypatch
):
    monkeypatch.setattr("phenocourse.tensor.parafac2.splitting._TIGHTENING", [2.0, 50.0])
    cohort, estimator = case(name, max_iterations=4)
    cohort = stored(cohort, 2)
    with alone():
        expected, count = counted(sweeps, estimator, cohort)
    if has_room:
        victim = min(client.run(os.getpid).values())
        sweeps(lambda n: n == count - 1 and os.kill(victim, 9))
    else:
        monkeypatch.setattr(memory, "room", lambda *_: 0)
    assert_close(learnt(estimator.fit(cohort)), expected, 1e-10)


def test_workers_fit_and_apply_a_cohort_that_is_in_memory(client, monkeypatch):
    cohort, estimator = case("complete", max_iterations=4)
    monkeypatch.setattr("phenocourse.cohort.lazy.SHARD_CELLS", cohort.sources()[0].cells // 6)
    with alone():
        expected = learnt(estimator.fit(cohort))
        S, table = estimator.transform(cohort), estimator.trajectories(cohort)
    before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_close(learnt(estimator.fit(cohort)), expected, 1e-10)
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > before
    assert_close(estimator.transform(cohort), S, 1e-6)
    ours = estimator.trajectories(cohort)
    assert ours[:, :2].equals(table[:, :2])
    assert_close(ours[:, 2:].to_numpy(), table[:, 2:].to_numpy(), 1e-6)


@pytest.mark.parametrize(("name", "shards"), [("gaps", 2), ("signed", 0), ("poisson", 2)])
def test_a_killed_fit_resumes_to_the_same_model(
    name, shards, stored, sweeps, tmp_path, monkeypatch
):
    for module, pause in (checkpoints, "_LEAST_SECONDS"), (checkpoints, "_PATIENCE"):
        monkeypatch.setattr(module, pause, 0)
    monkeypatch.setattr(keeping, "_PATIENCE", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    cohort, estimator = case(name)
    cohort = stored(cohort, shards) if shards else cohort
    expected, count = counted(sweeps, estimator, cohort)
    (folder := tmp_path / "run").mkdir()
    sweeps(failing_at(count - 2, SystemExit))
    with pytest.raises(SystemExit):
        estimator.set_params(checkpoint=folder / "fit").fit(cohort)
    resumed, repeated = counted(sweeps, estimator, cohort)
    assert_close(resumed, expected, 1e-10)
    assert repeated < count - 8
    assert not list(folder.iterdir())


def test_ctrl_c_keeps_the_best_model_and_a_checkpoint(sweeps, tmp_path, caplog):
    cohort, estimator = case("gaps", checkpoint=tmp_path / "fit")
    expected, count = counted(sweeps, estimator, cohort)
    losses, best = estimator.result_.losses, estimator.factors(cohort)
    sweeps(failing_at(1, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(cohort)

    sweeps(failing_at(count - 3, KeyboardInterrupt))
    with pytest.warns(pc.ConvergenceWarning, match="interrupted"):
        estimator.fit(cohort).save(tmp_path / "model")
    result = (loaded := pc.load(tmp_path / "model")).result_
    assert result.status == "interrupted" and not result.converged
    assert 0 < len(result.losses) < len(losses)
    assert_close(result.losses, losses[: len(result.losses)], 1e-10)
    assert fit_of(modelled(best), modelled(loaded.factors(cohort))) > 0.99

    for path in (tmp_path / "fit.factors").iterdir():
        path.write_bytes(path.read_bytes()[:-40])
    assert_close(counted(sweeps, estimator, cohort)[0], expected, 1e-10)
    assert "damaged" in caplog.text


@pytest.mark.parametrize("name", ["robust", "sparse"])
def test_a_jax_device_gives_numpy_s_fit(name, monkeypatch):
    """JAX's CPU stands in for a GPU."""
    import jax

    from phenocourse.tensor.parafac2 import accelerator

    cohort, estimator = case(name, device="cpu")
    expected, compiled, used = learnt(estimator.fit(cohort)), accelerator._compiled, set()
    monkeypatch.setattr(devices, "_gpu", lambda: jax.devices("cpu")[0])
    monkeypatch.setattr(accelerator, "_compiled", lambda job: used.add(job) or compiled(job))
    assert_close(learnt(estimator.set_params(device="gpu").fit(cohort)), expected, 1e-5)
    assert {"_stepped", "transposed_product"} < {job.__name__ for job in used}
    assert not jax.config.jax_enable_x64


def test_a_gpu_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "_gpu", lambda: None)
    cohort, estimator = case("complete", device="gpu")
    with pytest.raises(pc.InputError, match="finds no GPU"):
        estimator.fit(cohort)
