"""Running independent jobs side by side: restarts, chains, folds and ranks."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from phenocourse.running import cluster
from phenocourse.running.checkpoints import inner
from phenocourse.running.cores import get_core_count


def spread[Item, Result](
    job: Callable[[Item], Result],
    items: Iterable[Item],
    threads: bool = False,
    advance: Callable[[], Any] = lambda: None,
    workers: bool = True,
) -> list[Result]:
    """The results, in order. A job must give the same result wherever it runs.

    With a cluster, each item is a task, and the `job` with its data travels to a worker once. Jobs
    that spread over the `workers` by themselves, or are too short to send, should say False.
    `threads` pay only where the job's array operations are long.
    """
    results = []
    for result in _results(partial(_inner, job), items, threads, workers):
        results.append(result)
        advance()
    return results


def _results[Item, Result](
    job: Callable[[Item], Result], items: Iterable[Item], threads: bool, workers: bool
) -> Iterator[Result]:
    if workers and (client := cluster.active_client()):
        shared, homes = cluster.submitted(client, lambda: job), list(cluster.workers(client))
        futures = [
            cluster.submitted(client, partial(_applied, item), shared, home=homes[n % len(homes)])
            for n, item in enumerate(items)
        ]
        yield from (cluster.collected(client, [future])[0] for future in futures)
    elif threads:
        context = copy_context()
        with threadpool_limits({"blas": 1}), ThreadPoolExecutor(get_core_count()) as pool:
            yield from pool.map(lambda item: context.copy().run(job, item), items)
    else:
        yield from map(job, items)


def _inner[Item, Result](job: Callable[[Item], Result], item: Item) -> Result:
    with inner():
        return job(item)


def _applied[Item, Result](item: Item, job: Callable[[Item], Result]) -> Result:
    return job(item)
