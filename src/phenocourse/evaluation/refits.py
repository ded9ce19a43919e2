"""Records rolled forward under each plan: by the model, and by its refits to half-samples."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit
from threadpoolctl import threadpool_limits

from phenocourse.cohort.shard import Shard
from phenocourse.core.ascent import Ascent
from phenocourse.core.progress import progress_bar
from phenocourse.errors import ConvergenceWarning, quietly
from phenocourse.evaluation.half_samples import HalfSamples
from phenocourse.running.spreading import spread
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.engine import Engine
from phenocourse.sequence.forecasting import Origins, note_stale
from phenocourse.sequence.hazard import Hazard
from phenocourse.sequence.hmm.engine import Chain
from phenocourse.sequence.hmm.fitting import laid_out
from phenocourse.sequence.linear.engine import Linear
from phenocourse.sequence.linear.fitting import Problem
from phenocourse.sequence.plans import Plan
from phenocourse.sequence.rollout import Rollout
from phenocourse.sequence.visits import Visits

_PATHS_AT_ONCE, _FITS_AT_ONCE = 2**15, 32
# An exact model's refit continues from its parameters. Any other is a whole training run.
_EXACT_REFIT_COUNT, _TRAINED_REFIT_COUNT = 104, 32
# In nats. A half-sample moves each parameter's optimum by about 0.5, whatever the cohort's size.
# A larger value stops refits near their start along flat directions, which narrows intervals.
_REFIT_GAIN = 0.01
# A linear model's effects under fixed plans are smooth in its antithetic noise, so few are needed.
_LINEAR_REFIT_PATH_COUNT = 8


class Fit(NamedTuple):
    engine: Engine
    hazard: Hazard | None
    is_stalled: bool = False


@dataclass(frozen=True)
class Rolled:
    """`records` are those at risk, with no rows, and `origins` their times.

    `means` are plans by records by horizons by outcomes, and `average` is over the records. The
    variances are those of the effects among the `refits`.
    """

    records: Shard
    origins: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    average: np.ndarray
    average_variance: np.ndarray
    refits: int

    def margins(self, variances: np.ndarray) -> np.ndarray:
        """Half of a 95% interval; NaN with no refits."""
        return stdtrit(self.refits - 1, 0.975) * np.sqrt(variances)


def get_default_refit_count(engine: Engine) -> int:
    """Return the number of refits behind the intervals of a model with this `engine`."""
    return _EXACT_REFIT_COUNT if isinstance(engine, Linear | Chain) else _TRAINED_REFIT_COUNT


def refitted(model: SequenceModel, visits: Shard, count: int) -> list[Fit]:
    """At least `count` fits to balanced half-samples, which depend on the data alone."""
    if not count:
        return []
    samples, start = HalfSamples.create(len(set(visits.persons)), count), model._engine
    if isinstance(start, Linear):
        # The standard form has the same likelihood but not the same prior, so it is no optimum.
        start = _refit_engine(model, start, visits, np.random.default_rng(0))[0]
    with progress_bar("Refitting", len(samples), "samples", model.progress) as advance:
        job = partial(_refit, model, start, visits, samples)
        return spread(job, range(len(samples)), advance=advance)


def _refit(
    model: SequenceModel, start: Engine, visits: Shard, samples: HalfSamples, replicate_index: int
) -> Fit:
    counts, rng = samples.get_counts(replicate_index), np.random.default_rng(replicate_index)
    sample = visits.take(np.repeat(np.arange(len(visits)), counts[visits.person_of_record]))
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        threadpool_limits(1, "blas"),
        quietly(),
    ):
        engine, is_stalled = _refit_engine(model, start, sample, rng)
        hazard = model._hazard and Hazard.fit(
            engine, model.preparation_, sample, rng, model._hazard.has_competing_event
        )
    return Fit(engine, hazard, is_stalled or bool(hazard and not hazard.converged))


def _refit_engine(
    model: SequenceModel, start: Engine, sample: Shard, rng: np.random.Generator
) -> tuple[Engine, bool]:
    """Return the engine fitted to `sample`, and whether its EM stalled."""
    visits, settings = Visits.held(sample).only(sample.lengths > 0), model.params_
    step: Any
    if isinstance(start, Linear):
        step = Problem(start.preparation, visits, start.noise_size, settings["prior"]).step
    elif isinstance(start, Chain):
        step = partial(start.form.step, blocks=laid_out(start.form, visits))
    else:
        return model._refitted(sample, rng), False
    ascent: Ascent[Any] = Ascent(step, start.parameters)
    result = ascent.run(_REFIT_GAIN, settings["max_iterations"])
    return replace(start, parameters=ascent.parameters), result.status == "stalled"


def rolled(
    rollout: Rollout,
    fits: Sequence[Fit],
    parts: Iterable[Shard],
    start: float | None,
    plans: Sequence[Plan],
) -> Rolled:
    """One pass over the `parts`, of which some record must be at risk."""
    records, origins, means, variances, totals = [], [], [], [], np.zeros(1)
    refit_rollout = rollout
    if isinstance(rollout.engine, Linear) and not any(plan.rules for plan in plans):
        refit_rollout = replace(rollout, paths=min(rollout.paths, _LINEAR_REFIT_PATH_COUNT))
    for part, times in _at_risk(rollout, parts, start):
        job = partial(_outcomes, refit_rollout, part, start, plans)
        own = _outcomes(rollout, part, start, plans, Fit(rollout.engine, rollout.hazard))
        sums, squares, weighed = 0 * own, 0 * own, [_weighed(own)]
        for at in range(0, len(fits), _FITS_AT_ONCE):
            for found in spread(job, fits[at : at + _FITS_AT_ONCE]):
                sums, squares = sums + (found - found[0]), squares + (found - found[0]) ** 2
                weighed.append(_weighed(found))
        records.append(part.outline().keep_rows(np.zeros(len(part.times), bool)))
        origins.append(times)
        means.append(own)
        variances.append(_variance(sums, squares, len(fits)))
        totals = totals + np.array(weighed)
    averages = totals[:, 0] / totals[:, 1]
    effects = averages[1:] - averages[1:, :1]
    return Rolled(
        Shard.stack(records),
        np.concatenate(origins),
        np.concatenate(means, axis=1),
        np.concatenate(variances, axis=1),
        averages[0],
        _variance(effects.sum(0), (effects**2).sum(0), len(fits)),
        len(fits),
    )


def _at_risk(
    rollout: Rollout, parts: Iterable[Shard], start: float | None
) -> Iterator[tuple[Shard, np.ndarray]]:
    stale = 0
    for part in parts:
        # Each part, and each refit, would repeat the notice.
        with quietly():
            origins = Origins.of(rollout.engine, rollout.preparation, part, start)
        if origins:
            count, stale = len(origins.records), stale + origins.stale
            runs = min(-(-count * rollout.paths // _PATHS_AT_ONCE), count)
            for run in np.array_split(np.arange(count), runs):
                yield part.take(origins.records[run]), origins.times[run]
    note_stale(stale)


def _outcomes(
    rollout: Rollout, part: Shard, start: float | None, plans: Sequence[Plan], fit: Fit
) -> np.ndarray:
    own = replace(rollout, engine=fit.engine, hazard=fit.hazard)
    with quietly():
        origins = Origins.of(own.engine, own.preparation, part, start)
    assert origins is not None
    return np.array([own.run(part, origins, plan) for plan in plans])


def _weighed(found: np.ndarray) -> np.ndarray:
    """A mean's two sums over the records. A marker's is among the survivors."""
    weights = np.repeat(found[..., -1:], found.shape[-1], axis=-1)
    weights[..., -1] = 1
    return np.array([(found * weights).sum(1), weights.sum(1)])


def _variance(sums: np.ndarray, squares: np.ndarray, count: int) -> np.ndarray:
    return (squares - sums**2 / count).clip(0) / (count - 1) if count else sums + np.nan
