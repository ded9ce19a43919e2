"""MultiPar on disk, on workers, and through interruptions."""

import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import assert_close, numbers

import phenocourse as pc
from phenocourse.core import training
from phenocourse.running import checkpoints, memory
from phenocourse.running.cluster import alone

pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
SETTINGS = {"rank": 6, "outcomes": ["death"]}


@pytest.fixture(scope="module")
def static(train):
    return pc.MultiPar(**SETTINGS).fit(train)


@pytest.fixture
def at_epoch(monkeypatch):
    """Runs an action before the nth epoch of a fit, counting through all its loops."""

    def at_epoch(number, action):
        begun, original = [], training.Loop._after_epoch

        def after_epoch(*arguments):
            begun.append(1)
            if len(begun) == number:
                action()
            return original(*arguments)

        monkeypatch.setattr(training.Loop, "_after_epoch", after_epoch)
        return begun

    return at_epoch


def interrupt():
    raise KeyboardInterrupt


def test_a_small_cohort_on_disk_gives_the_same_model(static, train, unseen, stored):
    model = pc.MultiPar(**SETTINGS).fit(stored(train))
    assert model.predict(unseen).equals(static.predict(unseen))
    assert model.phenotypes().equals(static.phenotypes())
    assert (model.digest_, model.labels_digest_, model.summary_) == (
        static.digest_,
        static.labels_digest_,
        static.summary_,
    )


def test_many_parts_give_one_model_whatever_the_memory(static, train, unseen, stored, monkeypatch):
    cohort = stored(train, 20)
    kept = pc.MultiPar(**SETTINGS, max_epochs=3).fit(cohort)
    monkeypatch.setenv(memory.VARIABLE, "100MB")
    assert (
        pc.MultiPar(**SETTINGS, max_epochs=3)
        .fit(cohort)
        .predict(unseen)
        .equals(kept.predict(unseen))
    )
    assert_close(kept.predict(train)["death"].sum(), train.outcomes["death"].sum(), 1e-3)
    assert_close(kept._fitted.profiles.means[-1], static._fitted.profiles.means[-1])


def test_a_file_sorted_by_its_outcome_fits_as_well(static, train, unseen, stored):
    cohort = stored(train[np.argsort(train.outcomes["death"].to_numpy(), kind="stable")], 40)
    ours, theirs = (
        numbers(m.predict(unseen))[:, 0] for m in (pc.MultiPar(**SETTINGS).fit(cohort), static)
    )
    assert np.corrcoef(ours, theirs)[0, 1] > 0.95
    assert ours.std() == pytest.approx(theirs.std(), rel=0.15)


def test_compact_batches_change_little(train, unseen, monkeypatch):
    model = pc.MultiPar(**SETTINGS, max_epochs=2)
    exact = numbers(model.fit(train).predict(unseen))
    monkeypatch.setattr("phenocourse.tensor.multipar.dealing._LARGE", 0)
    assert 0 < np.abs(numbers(model.fit(train).predict(unseen)) - exact).max() < 5e-3


def test_workers_reach_the_validation_loss_even_if_one_dies(client, at_epoch):
    cohort = pc.simulate.large(3000, 24, (4, 8), dynamic=False)[::-1]
    with alone():
        single = pc.MultiPar(12, refit=False).fit(cohort)
    spread = pc.MultiPar(12, refit=False).fit(cohort)
    assert spread.result_.scores.min() == pytest.approx(single.result_.scores.min(), rel=0.01)
    assert not np.array_equal(spread.components_, single.components_)
    at_epoch(3, lambda: os.kill(min(client.run(os.getpid).values()), signal.SIGKILL))
    assert_close(pc.MultiPar(12, refit=False).fit(cohort).components_, spread.components_)


def test_ranks_and_chains_give_the_same_on_workers(client):
    tensor, staged = pc.simulate.tensor(40, 12, 3).cohort, pc.simulate.staged(100, 4).cohort

    def results():
        return pc.choose_rank(pc.Parafac2(), tensor, [2, 3, 4]).table(), pc.Sustain(
            starts=4, max_subtypes=2
        ).fit(staged).search_

    with alone():
        expected = results()
    for ours, theirs in zip(results(), expected, strict=True):
        assert_close(ours.to_numpy().astype(float), theirs.to_numpy().astype(float), 1e-3)


@pytest.mark.parametrize("is_refit", [False, True])
def test_ctrl_c_keeps_the_best_model_and_the_fit_resumes(
    static, train, unseen, at_epoch, tmp_path, is_refit
):
    path, done = tmp_path / "fit.ckpt", 3 + is_refit * static.result_.epochs
    begun = at_epoch(done + 1, interrupt)
    with pytest.warns(pc.ConvergenceWarning, match="interrupted"):
        model = pc.MultiPar(**SETTINGS, checkpoint=path).fit(train)
    assert model.result_.status == "interrupted"
    assert path.stat().st_mode & 0o077 == 0
    assert "interrupted" in pc.evaluate(model, unseen[:5]).flags[-1]
    early = pc.MultiPar(**SETTINGS, refit=False, max_epochs=model.result_.epochs).fit(train)
    assert model.predict(unseen).equals(early.predict(unseen))
    model.save(tmp_path / "m.pcm")
    assert b"fit.ckpt" not in (tmp_path / "m.pcm").read_bytes()
    with pytest.raises(pc.InputError, match="other data or settings"):
        pc.MultiPar(**SETTINGS, checkpoint=path).fit(train[1:])
    before = len(begun)
    assert model.fit(train).predict(unseen).equals(static.predict(unseen))
    assert len(begun) - before == static.result_.epochs + static.result_.best_epoch - done
    assert not path.exists()


def test_ctrl_c_ends_a_cross_validation_or_a_fit_with_nothing_to_keep(static, train, at_epoch):
    for number, run in (
        (3, lambda: pc.cross_validate(static, train)),
        (1, lambda: pc.MultiPar(**SETTINGS).fit(train)),
    ):
        at_epoch(number, interrupt)
        with pytest.raises(KeyboardInterrupt):
            run()


def test_a_killed_command_resumes_to_the_same_model(static, train, unseen, run, tmp_path):
    train.save("c.pcc")
    command = (
        "fit multipar c.pcc --rank 6 --outcome death --checkpoint fit.ckpt --test 0 --out m.pcm"
    )
    with subprocess.Popen([sys.executable, "-m", "phenocourse", *command.split()]) as process:
        while process.poll() is None and not (tmp_path / "fit.ckpt").exists():
            time.sleep(0.01)
        process.kill()
    assert (tmp_path / "fit.ckpt").exists()
    run(command)
    assert_close(numbers(pc.load("m.pcm").predict(unseen)), numbers(static.predict(unseen)))


def test_a_full_disk_leaves_earlier_files_whole_and_the_fit_going(
    static, train, unseen, tmp_path, monkeypatch, caplog
):
    static.save(tmp_path / "m.pcm")
    unseen.save(tmp_path / "c.pcc")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS", 0)
    model = pc.MultiPar(**SETTINGS, max_epochs=2, checkpoint=tmp_path / "fit.ckpt").fit(train)
    assert "could not be written" in caplog.text
    for thing, name in ((model, "m.pcm"), (train, "c.pcc")):
        with pytest.raises(pc.InputError, match=f"{name}.*No space"):
            thing.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_gpu_that_is_not_there_is_named(train, monkeypatch):
    monkeypatch.setattr("phenocourse.running.devices._gpu", lambda: None)
    with pytest.raises(pc.InputError, match="no GPU"):
        pc.MultiPar(device="gpu").fit(train)


def test_the_flags_start_and_join_a_cluster(static, unseen, run, stored, _cluster):
    stored(unseen)
    static.save("m.pcm")
    expected = run("predict m.pcm stored-0.pcc --max-memory 2GB").out
    for flag in ("--workers 1", f"--scheduler {_cluster.scheduler.address}"):
        assert run(f"predict m.pcm stored-0.pcc {flag}").out == expected
    assert "such as 8GB" in run("predict m.pcm stored-0.pcc --max-memory lots", 2).err


def test_a_registered_loss_reaches_the_workers(client, stored):
    pc.register_loss("quartic", lambda x, m: (x - m) ** 4)
    cohort = stored(pc.simulate.planted(40, 6, 2).cohort, 2)
    model = pc.MultiPar(2, [], loss="quartic", max_epochs=1, refit=False).fit(cohort)
    with alone():
        expected = model.transform(cohort)
    assert_close(model.transform(cohort), expected)
