"""Applying a fitted model on the workers, where a cohort's shards are."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, cast

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.shard import Shard
from phenocourse.core.input_validation import skip_input_checks
from phenocourse.core.registry import Registered
from phenocourse.running.cluster import active_client
from phenocourse.running.parts import Parts


def by_part[Method: Callable[..., Any]](method: Method) -> Method:
    """For a method of a cohort that gives a frame or an array, in which each record stands
    alone.
    """

    @wraps(method)
    def spread(model: Any, cohort: Cohort, *arguments: Any, **options: Any) -> Any:
        if not (
            isinstance(cohort, Cohort)
            and active_client()
            and len(sources := cohort.sources(lazy.SHARD_CELLS)) > 1
        ):
            return method(model, cohort, *arguments, **options)
        model.require_fit()
        parts, bare = Parts.of(sources), replace(cohort, shards=(), details={})
        found, notes = zip(
            *parts.results(
                partial(_applied, method.__name__, arguments, options),
                parts.shared((model, bare, Registered())),
            ),
            strict=True,
        )
        model.preparation_.log_differences(cohort, sum(notes, Counter[str]()))
        return pl.concat(found) if isinstance(found[0], pl.DataFrame) else np.concatenate(found)

    return cast(Method, spread)


def _applied(
    name: str, arguments: Any, options: Any, shard: Shard, shared: tuple[Any, Cohort, Registered]
) -> Any:
    model, bare, _ = shared
    part, notes = replace(bare, shards=(shard,)), Counter[str]()
    # A worker's log is not the user's, so what it would say is counted.
    deque(model.preparation_.shards(part, notes=notes), 0)
    with skip_input_checks():
        return getattr(model, name)(part, *arguments, **options), notes
