"""Parts, wherever they are, and cohorts on disk."""

import io
import os
import pickle
import time
from functools import partial

import numpy as np
import pytest
from helpers import cells

import phenocourse as pc
from phenocourse.cohort.mingling import even_part_numbers, mingled
from phenocourse.running import memory
from phenocourse.running.parts import Parts
from phenocourse.running.spreading import spread


def squares_after_steps(parts, steps, between=lambda step: None):
    data = parts.kept(lambda x: x * 1.0)
    state = data.state(np.zeros_like)
    for step in range(steps):
        state = state.state(lambda own, x, shift: own / 2 + x + shift, data, parts.shared(step))
        state.sum(np.sum)
        between(step)
    return state.sum(lambda own, weight: (weight * own @ own, 1), parts.each([1, 2, 3]))


def expected(steps):
    x, state = np.arange(12.0), 0
    for step in range(steps):
        state = state / 2 + x + step
    return np.repeat([1, 2, 3], 4) @ state**2, 3


SOURCES = [partial(np.arange, start, start + 4) for start in (0, 4, 8)]


@pytest.mark.parametrize("size", [0, 0.4, np.inf])
def test_parts_give_the_same_with_or_without_room(size, monkeypatch):
    files = []
    monkeypatch.setattr(
        "phenocourse.running.parts.TemporaryFile", lambda: files.append(io.BytesIO()) or files[-1]
    )
    assert squares_after_steps(Parts.of(SOURCES, [size * memory.room()] * 3), 4) == expected(4)
    assert len(files) == (5 if size else 0)
    assert all(file.closed for file in files)


def test_parts_outlive_a_worker(client):
    parts = Parts.of(SOURCES, [0, 0, np.inf])
    processes = list(parts.results(lambda _: os.getpid()))
    assert len({os.getpid(), *processes}) == 3
    assert squares_after_steps(
        parts, 4, lambda step: step == 2 and os.kill(processes[0], 9)
    ) == expected(4)


def test_a_worker_s_error_comes_back_and_its_data_stays_out_of_the_log(client):
    def refuse(x):
        raise pc.InputError("Too large.")

    with pytest.raises(pc.InputError, match="Too large"):
        Parts.of([lambda: "Jane Doe"], [0]).kept(str).kept(refuse).sum(len)
    time.sleep(0.1)
    assert "Jane Doe" not in str(client.get_worker_logs())


def test_jobs_spread_in_order(client):
    found = spread(lambda n: (n * n, os.getpid()), range(6))
    assert [square for square, _ in found] == [0, 1, 4, 9, 16, 25]
    assert len({process for _, process in found} - {os.getpid()}) == 2


def test_a_stored_cohort_is_the_same_cohort(train, stored):
    cohort = stored(train, 8)
    assert (len(cohort), cohort.ids, cohort.digest(), cohort.summary()) == (
        len(train),
        train.ids,
        train.digest(),
        train.summary(),
    )
    for change in (
        lambda c: c,
        lambda c: c[::-1],
        lambda c: c[[]],
        lambda c: c[[7, 500, 7]],
        lambda c: c.split()[0].until(5).with_features(c.features[2:4]).with_outcomes("death"),
        lambda c: pickle.loads(pickle.dumps(c[100:])),
    ):
        ours, theirs = change(cohort), change(train)
        assert cells(ours) == cells(theirs)
        assert ours.to_wide().equals(theirs.to_wide())
        assert ours.lengths.tolist() == theirs.lengths.tolist()
    assert cohort.split()[0].until(5).with_outcomes("death").is_stored


def test_a_shard_is_read_and_checked_only_when_it_is_used(train, stored, tmp_path):
    stored(train)
    path = tmp_path / "stored-0.pcc"
    content = bytearray(path.read_bytes())
    content[content.rindex(b"about", 0, content.index(b"PK\x01\x02")) - 1000] ^= 1
    path.write_bytes(content)
    cohort = pc.read(path)
    assert cohort.outcomes.equals(train.outcomes)
    assert cells(cohort[:10]) == cells(train[:10])
    with pytest.raises(pc.InputError, match="damaged"):
        cohort.to_long()


def test_a_cohort_can_be_saved_over_its_own_file(train, stored, tmp_path):
    cohort = stored(train)
    elsewhere = pickle.loads(pickle.dumps(cohort))
    cohort[::2].save(tmp_path / "stored-0.pcc")
    assert cells(cohort) == cells(train)
    assert cells(pc.read(tmp_path / "stored-0.pcc")) == cells(train[::2])
    with pytest.raises(pc.InputError, match="has changed"):
        elsewhere.to_long()


def test_what_needs_the_whole_cohort_refuses_one_too_large(train, stored, monkeypatch):
    cohort = stored(train)
    monkeypatch.setenv(memory.VARIABLE, "1 mb")
    with pytest.raises(pc.InputError, match="in memory"):
        cohort.stacked()


def test_workers_predict_what_one_process_does(model, unseen, stored, client):
    from phenocourse.running.cluster import alone

    with alone():
        expected = model.predict(unseen)
    assert model.predict(stored(unseen)).equals(expected)
    assert model.predict(unseen).equals(expected)


def test_parts_of_a_sorted_file_are_alike_and_those_of_a_shuffled_one_are_whole_shards(stored):
    cohort = pc.simulate.large(4000, 2, (2, 3), dynamic=False)[::-1]
    died = cohort.outcomes["death"].to_numpy()
    order = np.argsort(died, kind="stable")
    sources = stored(cohort[order], 64).sources()
    parts = mingled(sources, even_part_numbers(sources, 8))
    assert sorted(np.concatenate([positions for _, positions in parts])) == list(range(4000))
    for source, positions in parts:
        assert source().ids.tolist() == cohort[order[positions]].ids
        assert abs(source().static_outcomes[:, 0].mean() - died.mean()) < 0.04
    sources = stored(cohort, 64).sources()
    assert sum(
        len(own.sources) for own, _ in mingled(sources, even_part_numbers(sources, 8))
    ) == len(sources)


def test_a_converted_cohort_is_as_private_as_its_source(tmp_path):
    (source := tmp_path / "t.csv").write_text("id,x\na,1\nb,2\n")
    source.chmod(0o600)
    pc.convert(source, tmp_path / "c.pcc", id="id")
    assert (tmp_path / "c.pcc").stat().st_mode & 0o077 == 0
