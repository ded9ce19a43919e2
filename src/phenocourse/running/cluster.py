"""The Dask cluster that a job runs on, if the user has one."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from phenocourse.errors import InputError, extra, notice
from phenocourse.running import memory
from phenocourse.running.cores import get_core_count
from phenocourse.running.environment import get_dask_worker
from phenocourse.running.settings import Resources

_is_alone = ContextVar("is_alone", default=False)
_SECONDS_TO_CONNECT, _SECONDS_TO_START = 20, 300


def active_client() -> Any:
    """None with no cluster, and inside one of its tasks. Without a client, Dask is never
    imported.
    """
    if _is_alone.get() or "distributed" not in sys.modules or get_dask_worker():
        return None
    try:
        client = sys.modules["distributed"].Client.current()
    except ValueError:
        return None
    return client if client.status == "running" else None


def workers(client: Any) -> dict[str, Any]:
    """What the scheduler knows of each, by address. A queue may have granted none yet."""
    with _translate_cluster_errors(client):
        while not (found := client.sync(client.scheduler.identity, n_workers=-1)["workers"]):
            notice("The cluster has no worker yet. Waiting for one.")
            client.wait_for_workers(1)
    return dict(sorted(found.items()))


@contextmanager
def _translate_cluster_errors(client: Any) -> Iterator[None]:
    """Raise a failure of the cluster as an `InputError`. A job's own error travels as a result.

    Dask's messages are not repeated, since they may show a task's arguments.
    """
    distributed = sys.modules["distributed"]
    try:
        yield
    except distributed.KilledWorker as error:
        raise InputError(
            "Dask workers died repeatedly on one task, most often for lack of memory. Give each "
            "worker more: lower --workers, raise --max-memory or the cluster's memory per worker, "
            "or run without a cluster. With --checkpoint, a fit resumes where it stopped."
        ) from error
    except Exception as error:
        is_disconnected = isinstance(error, OSError | CancelledError)
        if not is_disconnected and client.status == "running":
            raise
        raise InputError(
            "The connection to the Dask scheduler was lost, or it cancelled the job. Check that "
            "the scheduler is running and reachable, and run again. With --checkpoint, a fit "
            "resumes where it stopped."
        ) from error


def worker_count() -> int:
    return len(workers(client)) if (client := active_client()) else 1


@contextmanager
def alone() -> Iterator[None]:
    """Work in this process, whatever cluster there is."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


@dataclass(frozen=True, repr=False)
class _Failure:
    """An error travels as a result. Dask would log the task's arguments, which are patient data."""

    error: Exception


@dataclass(frozen=True, repr=False)
class _Task:
    """Dask looks inside plain containers, and shows what it finds."""

    job: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        if failures := [own for own in arguments if isinstance(own, _Failure)]:
            return failures[0]
        try:
            with alone():
                return self.job(*arguments)
        except Exception as error:
            return _Failure(error)


def submitted(client: Any, job: Callable[..., Any], *futures: Any, home: str | None = None) -> Any:
    """It runs at `home` unless that worker is lost. Dask then makes again whatever was there."""
    place = {"workers": [home], "allow_other_workers": True} if home else {}
    with _translate_cluster_errors(client), warnings.catch_warnings():
        # A cohort in memory has to reach the scheduler, to outlive a worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_Task(job), *futures, key=f"phenocourse-{uuid4().hex}", **place)


def collected(client: Any, futures: list[Any]) -> list[Any]:
    try:
        with _translate_cluster_errors(client):
            results: list[Any] = client.gather(futures)
    except KeyboardInterrupt:
        logging.getLogger("asyncio").addFilter(_is_not_of_an_abandoned_wait)
        raise
    for result in results:
        if isinstance(result, _Failure):
            raise result.error
    return results


@contextmanager
def using(resources: Resources) -> Iterator[None]:
    """What the flags --scheduler, --workers and --max-memory ask for."""
    if resources.scheduler and resources.workers:
        raise InputError("--workers starts a cluster, and --scheduler joins one. Give one of them.")
    with ExitStack() as stack:
        if resources.max_memory:
            memory.size_of(resources.max_memory)
            stack.callback(
                os.environ.update, {memory.VARIABLE: os.environ.get(memory.VARIABLE, "")}
            )
            os.environ[memory.VARIABLE] = resources.max_memory
        if resources.workers:
            if resources.workers > (core_count := get_core_count()):
                notice(
                    f"--workers {resources.workers} is more than this job's core count, "
                    f"{core_count}. The workers will share cores, and each has less memory."
                )
            stack.enter_context(local_cluster(resources.workers))
        elif resources.scheduler:
            distributed = extra("distributed", "dask")
            try:
                stack.enter_context(
                    distributed.Client(resources.scheduler, timeout=_SECONDS_TO_CONNECT)
                )
            except (OSError, ValueError) as error:
                raise InputError(
                    f"No Dask scheduler answers at {resources.scheduler}. Check the address."
                ) from error
        yield


@contextmanager
def local_cluster(count: int, is_default: bool = True) -> Iterator[Any]:
    """On loopback alone, with no dashboard and no web server to show data."""
    distributed = extra("distributed", "dask")
    settings = {
        "distributed.scheduler.work-stealing": False,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
        # Dask's own settings hand every large temporary back to the system, which halves the speed.
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
        "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
        "distributed.nanny.pre-spawn-environ.MALLOC_ARENA_MAX": 1,
    }
    with (
        sys.modules["dask"].config.set(settings),
        distributed.LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=memory.limit() // count,
            silence_logs=logging.ERROR,
        ) as cluster,
        distributed.Client(cluster, set_as_default=is_default) as client,
    ):
        client.wait_for_workers(count, timeout=_SECONDS_TO_START)
        # Ctrl-C reaches every process of a terminal, and the workers must finish the model.
        client.run(_ignore_interrupts)
        yield client


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _is_not_of_an_abandoned_wait(record: logging.LogRecord) -> bool:
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "AllExit")
