"""Core counts, memory limits, full disks, read-only installs and failing clusters."""

import errno
import os
import pickle
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
import pytest

import phenocourse as pc
from phenocourse.files import bundle
from phenocourse.files.disk import write_files_atomically
from phenocourse.files.writing import write_table
from phenocourse.running import cluster, cores, environment, memory
from phenocourse.running.parts import Parts
from phenocourse.running.spreading import spread

FIXTURES = Path(__file__).parent / "fixtures" / "v4"
MIB = 2**20


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    """A 64-core machine outside SLURM, whose process is in the cgroup /job/step."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "PHENOCOURSE_MEM"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(environment, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(environment, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/job/step\n")

    def write_cgroup(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_cgroup


@pytest.mark.parametrize(
    ("variables", "files", "expected"),
    [
        ({}, {"job/step/cpu.max": "max 100000"}, 64),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "16"}, {}, 4),
        ({"SLURM_CPUS_ON_NODE": "16"}, {}, 16),
        ({"SLURM_CPUS_PER_TASK": "128"}, {}, 64),
        ({"SLURM_CPUS_PER_TASK": "many"}, {}, 64),
        ({}, {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ({}, {"cpu/job/cpu.cfs_quota_us": 50_000, "cpu/job/cpu.cfs_period_us": 100_000}, 1),
        ({}, {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100_000}, 64),
    ],
)
def test_core_count(write_cgroup, monkeypatch, variables, files, expected):
    write_cgroup(files)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cores.get_core_count() == expected


@pytest.mark.parametrize(
    ("variables", "files", "expected_mib"),
    [
        ({"SLURM_MEM_PER_NODE": "700"}, {}, 700),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_PER_TASK": "4"}, {}, 400),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3"}, {}, 300),
        ({"SLURM_MEM_PER_GPU": "100", "SLURM_GPUS_ON_NODE": "2"}, {}, 200),
        ({"SLURM_MEM_PER_NODE": "0"}, {"memory.max": 600 * MIB}, 600),
        ({}, {"job/memory.max": 500 * MIB, "job/step/memory.max": "max"}, 500),
        ({}, {"memory/job/step/memory.limit_in_bytes": 800 * MIB}, 800),
        ({"PHENOCOURSE_MEMORY": "1TB"}, {"job/memory.max": 500 * MIB}, 500),
    ],
)
def test_memory_limit(write_cgroup, monkeypatch, variables, files, expected_mib):
    write_cgroup(files)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.limit() == expected_mib * MIB


def test_thread_pools_use_the_core_count(write_cgroup, monkeypatch):
    from threading import get_ident
    from time import sleep

    from phenocourse.cohort.scratch import IN_MEMORY

    def get_thread_id(_):
        sleep(0.01)
        return get_ident()

    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert len(set(spread(get_thread_id, range(6), threads=True))) == 1
    assert len(set(IN_MEMORY.results(get_thread_id, range(6), ""))) == 1
    monkeypatch.setattr(os, "environ", {"SLURM_CPUS_PER_TASK": "3", "OMP_NUM_THREADS": "2"})
    cores.limit_library_threads()
    assert (os.environ["POLARS_MAX_THREADS"], os.environ["OMP_NUM_THREADS"]) == ("3", "2")


def test_a_task_has_one_core_and_its_worker_s_memory(client):
    (limits,) = spread(lambda _: (cores.get_core_count(), memory.limit()), [0])
    assert limits == (1, memory.limit() // 2)


@contextmanager
def limit_file_size(size):
    resource = pytest.importorskip("resource")
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


WRITERS = {
    "cohort.pcc": lambda cohort, path: cohort.save(path),
    "cohort.h5ed": pc.export,
    "meds": pc.export,
    "converted.pcc": lambda cohort, path: pc.convert(
        cohort.to_long(), path, id="id", time="time", feature="feature", value="value"
    ),
    "model.pcm": lambda _, path: pc.load(next(FIXTURES.glob("*.pcm"))).save(path),
    "table.csv": lambda cohort, path: write_table(cohort.to_long(), path),
    "table.xlsx": lambda cohort, path: write_table(cohort.to_long(), path),
    "table.parquet": lambda cohort, path: write_table(cohort.to_long(), path),
    "figures": lambda _, path: write_files_atomically(path, {"a.csv": b"1", "b.svg": bytes(5000)}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_named_and_changes_no_file(name, train, tmp_path):
    if name.endswith(".h5ed"):
        pytest.importorskip("anndata")
    write = partial(WRITERS[name], train[:10], tmp_path / name)
    for _ in range(1 if name == "meds" else 2):
        expected = read_tree(tmp_path)
        with pytest.raises(pc.InputError, match=f"{name}.*no room") as raised, limit_file_size(900):
            write()
        assert read_tree(tmp_path) == expected
        write()
        if name == "figures":
            (tmp_path / name / "a.csv").write_text("earlier")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.errno) == (str(raised.value), errno.EFBIG)


def test_a_full_temporary_directory_is_named():
    parts = Parts.of([partial(np.zeros, 200)] * 2, [np.inf] * 2)
    with pytest.raises(pc.InputError, match="TMPDIR"), limit_file_size(900):
        parts.state(np.copy)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_exits_with_2():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "phenocourse", "--version"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "standard output" in result.stderr


@pytest.mark.parametrize(
    ("make_frame", "message"),
    [
        (lambda: pl.DataFrame(np.zeros((1, 16_385))), "16,385 columns"),
        (lambda: pl.DataFrame({"x": np.zeros(2**20)}), "1,048,576 rows"),
        (lambda: pl.DataFrame({"x": [None, "a" * 32_768]}), "'x' has text of 32,768"),
        (lambda: pl.DataFrame({"x": ["\U0001f600" * 16_384]}), "text of 32,768"),
        (lambda: pl.DataFrame({"x": ["a" * 32_768]}, {"x": pl.Categorical}), "text of 32,768"),
        (lambda: pl.DataFrame({"a" * 32_768: [1]}), "header has text"),
    ],
)
def test_a_table_past_an_excel_limit_is_refused(make_frame, message, tmp_path):
    with pytest.raises(pc.InputError, match=f"out.xlsx.*{message}.*csv"):
        write_table(make_frame(), tmp_path / "out.xlsx")
    assert not any(tmp_path.iterdir())


def test_a_table_at_the_excel_limits_is_complete(tmp_path):
    frame = pl.DataFrame(np.ones((1, 16_383))).with_columns(text=pl.lit("a" * 32_767))
    write_table(frame, tmp_path / "out.xlsx")
    sheet = fastexcel.read_excel(tmp_path / "out.xlsx").load_sheet(0, use_columns=[16_383])
    assert sheet.to_polars().equals(frame.select("text"))


def test_a_kernel_runs_without_a_writable_cache(tmp_path, monkeypatch):
    import runpy

    from numba.core import caching, config

    from phenocourse.staging.sustain.compilation import compile_kernel

    (tmp_path / "kernel.py").write_text("def double(x):\n    return 2 * x\n")
    double = runpy.run_path(str(tmp_path / "kernel.py"))["double"]
    monkeypatch.setattr(config, "CACHE_DIR", "")
    with limit_file_size(0):
        assert compile_kernel(double)(2) == 4
    assert compile_kernel(double)(2) == 4
    assert list(tmp_path.rglob("*.nbc"))

    def refuse_directory(_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse_directory)
    assert compile_kernel(double)(3) == 6


def raise_error(error, *args, **kwargs):
    raise error


@pytest.mark.parametrize(
    "restore",
    [
        partial(raise_error, RuntimeError("Unable to initialize backend")),
        lambda *_: exec("raise ValueError('Unable to import a library')"),
    ],
)
def test_a_library_failure_is_not_reported_as_damage(restore, monkeypatch):
    monkeypatch.setattr("phenocourse.core.estimator.Estimator.restored", restore)
    with pytest.raises((RuntimeError, ValueError), match=r"^Unable"):
        pc.load(next(FIXTURES.glob("*.pcm")))


def test_a_system_failure_is_not_reported_as_damage(train, stored, tmp_path, monkeypatch):
    cohort = stored(train)
    bundle.write_bundle(tmp_path / "fit.ckpt", "checkpoint", {})
    fail = partial(raise_error, OSError(errno.EIO, "Input/output error"))
    monkeypatch.setattr(bundle, "safe_open", fail)
    monkeypatch.setattr(zipfile.ZipFile, "read", fail)
    for action in (
        partial(pc.load, next(FIXTURES.glob("*.pcm"))),
        partial(pc.read, tmp_path / "stored-0.pcc"),
        cohort.to_long,
        partial(bundle.read_bundle, tmp_path / "fit.ckpt", "checkpoint"),
    ):
        with pytest.raises(pc.InputError, match="Input/output error") as raised:
            action()
        assert "damaged" not in str(raised.value)


def test_killed_workers_and_a_lost_scheduler_are_explained():
    import dask

    settings = {
        "distributed.scheduler.allowed-failures": 0,
        "distributed.comm.timeouts.connect": "5s",
    }
    with (
        dask.config.set(settings),
        cluster.local_cluster(1, is_default=False) as client,
        client.as_current(),
    ):
        parts = Parts.of([lambda: "Jane Doe"], [0])
        with pytest.raises(pc.InputError, match=r"workers died.*--workers") as raised:
            parts.sum(lambda _: os._exit(1))
        assert "Jane Doe" not in f"{raised.value} {raised.value.__cause__}"
        client.cluster.close()
        for action in (partial(parts.sum, len), partial(cluster.workers, client)):
            with pytest.raises(pc.InputError, match="scheduler was lost"):
                action()


@pytest.mark.parametrize(
    "command", ["fit multipar", "fit parafac2", "fit deep", "rank", "study eicu"]
)
def test_a_missing_gpu_is_reported_before_the_data_is_read(command, run, monkeypatch):
    monkeypatch.setattr("phenocourse.running.devices._gpu", lambda: None)
    assert "no GPU" in run(f"{command} absent.csv --out out.pcm --device gpu", code=2).err
