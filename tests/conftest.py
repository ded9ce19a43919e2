import os
import shlex
import sys
from pathlib import Path

import hypothesis
import pytest

import phenocourse as pc
from phenocourse.cli import main
from phenocourse.running.cluster import local_cluster

# Before the numerical libraries count their cores: the threads of two test processes would fight.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count] or cores)

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def simulation():
    return pc.simulate.icu(900, random_state=1)


@pytest.fixture(scope="session")
def train(simulation):
    return simulation.cohort[:600]


@pytest.fixture(scope="session")
def unseen(simulation):
    return simulation.cohort[600:]


@pytest.fixture(scope="session")
def model(train):
    """A static and a dynamic outcome, default settings."""
    return pc.MultiPar(6).fit(train)


@pytest.fixture(scope="session")
def alternating(train):
    with pytest.warns(pc.ConvergenceWarning):
        return pc.MultiPar(6, solver="alternating", max_epochs=12).fit(train)


@pytest.fixture(scope="session")
def parafac2(train):
    return pc.Parafac2(5, preset="clinical", non_negative=True).fit(train)


@pytest.fixture(scope="session")
def hidden_markov(train):
    return pc.HiddenMarkov(3, starts=2).fit(train)


@pytest.fixture(scope="session")
def linear(train):
    return pc.LinearStateSpace(2, tolerance=1e-3).fit(train)


@pytest.fixture(scope="session")
def deep(train):
    with pytest.warns(pc.ConvergenceWarning):
        return pc.DeepMarkov(2, max_epochs=1, samples=20).fit(train)


@pytest.fixture(scope="session")
def sustain(train):
    with pytest.warns(pc.ConvergenceWarning):
        return pc.Sustain(2, controls=["death=0"], thresholds=[1], starts=2, max_iterations=40).fit(
            train
        )


@pytest.fixture(scope="session")
def pseudotime(train):
    return pc.Pseudotime(refits=2).fit(train)


@pytest.fixture(scope="session")
def lasso(train):
    return pc.FusedSparseGroupLasso(marker="heart rate", times=["6h", "12h"], baseline=3).fit(train)


@pytest.fixture(scope="session")
def _cluster():
    with local_cluster(2, is_default=False) as client:
        yield client


@pytest.fixture
def client(_cluster):
    """Two real workers. Inside `alone()`, work stays in this process."""
    _cluster.wait_for_workers(2, timeout=120)
    with _cluster.as_current():
        yield _cluster


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Saves a cohort in about so many shards, and opens it lazily."""

    def stored(cohort, shards=4):
        monkeypatch.setattr(
            "phenocourse.cohort.lazy.SHARD_CELLS",
            sum(s.cells for s in cohort.sources()) // shards + 1,
        )
        path = tmp_path / f"stored-{len(list(tmp_path.glob('stored-*')))}.pcc"
        cohort.save(path)
        found = pc.read(path)
        assert found.is_stored
        return found

    return stored


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(command, code=0):
        monkeypatch.setattr(sys, "argv", ["phenocourse", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == code, printed.err
        return printed

    return run
