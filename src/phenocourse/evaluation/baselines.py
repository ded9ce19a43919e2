"""Ordinary models, fitted to the model's own training data and applied to its test data.

The labels alone choose a bounded set of examples. Only those are summarised, and the test data is
predicted a batch at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from phenocourse.cohort.schema import Schema
from phenocourse.cohort.shard import Shard
from phenocourse.core.scores import NormalScores
from phenocourse.core.tasks import Task
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.evaluation import learners
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.learners import Candidate, Examples, Predictor
from phenocourse.evaluation.summaries import COVARIATE, LAST, LENGTH, Summariser
from phenocourse.running import memory

_MOST_EXAMPLES, _FOR_SCALES = 120_000, 20_000
_MOST_CELLS, _CELLS_FOR_THREADS = 2**25, 2**22
# So that the ridge leaves each interval its own hazard.
_INTERVAL_GAIN = 10
_NORMAL, _LINEAR = 0, 1
# As a share of the range between the 0.5th and 99.5th percentiles.
_WINSOR_MARGIN = 1.0
_MAX_LASSO_CELLS = 2**18


@dataclass(frozen=True)
class _Baseline:
    """One learner and its inputs. Linear learners read `inputs` with no gaps; trees read gaps."""

    inputs: Callable[[np.ndarray], np.ndarray]
    tune: Callable[[Examples], Candidate] = learners.tune_regression


@dataclass(frozen=True)
class _Scales:
    """Gives each summary twice: as a normal score, and standardised on its own scale.

    An outcome may be linear in either. On its own scale, a value is winsorised at `bounds`.
    """

    normal: NormalScores
    bounds: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, summaries: np.ndarray) -> _Scales:
        normal = NormalScores.fit(summaries, np.arange(len(summaries) + 1))
        low, high = np.nan_to_num(normal.ranges)
        bounds = np.array([low, high]) + _WINSOR_MARGIN * np.outer([-1, 1], high - low)
        mean, std = np.zeros((2, len(low)))
        for index in np.flatnonzero(high > low):
            values = summaries[:, index].astype(float).clip(*bounds[:, index])
            mean[index], std[index] = np.nanmean(values), np.nanstd(values)
        return cls(normal, bounds, mean, np.where(std > 0, std, np.inf))

    def apply(self, summaries: np.ndarray) -> np.ndarray:
        """Return lines by the two scales by columns. A gap stays NaN."""
        result = np.empty((len(summaries), 2, summaries.shape[1]), np.float32)
        step = _CELLS_FOR_THREADS // summaries.shape[1] + 1
        for start in range(0, len(summaries), step):
            part, scaled = summaries[start : start + step], result[start : start + step]
            scaled[:, _NORMAL] = self.normal.apply(part)
            scaled[:, _LINEAR] = (part.clip(*self.bounds) - self.mean) / self.std
        return result


class Baselines(NamedTuple):
    """By task: each baseline's records (or rows) by horizons by outputs; and, where they learnt
    from a sample, how many examples it had and how many there were.
    """

    predicted: dict[str, dict[str, np.ndarray]]
    sampled: dict[str, tuple[int, int]]


def baseline_predictions(
    schema: Schema,
    tasks: Sequence[Task],
    train: LaidOut,
    test: LaidOut,
    horizons: np.ndarray,
    random_state: int | None,
) -> Baselines:
    rng, found = np.random.default_rng(random_state), Baselines({}, {})
    # The order of the records then can't matter.
    train = train.take(np.argsort(train.outline.ids))
    for dynamic in sorted({task.dynamic for task in tasks}):
        own = [task for task in tasks if task.dynamic == dynamic]
        summariser = Summariser.of(schema, train, dynamic, own)
        fitters = [_Fitter(task, train.outline, summariser, horizons, rng) for task in own]
        scales, predictors = _fitted(fitters, summariser, train)
        size = len(test.outline.times if dynamic else test.outline)
        with _threads(max(fitter.cells for fitter in fitters)):
            for lines, summaries in summariser.batches(test):
                new = scales.apply(summaries)
                for task, by_name in zip(own, predictors, strict=True):
                    results = found.predicted.setdefault(task.name, {})
                    for name, predict in by_name.items():
                        values = predict(new)
                        if name not in results:
                            # Rounding keeps ties, which a line's place in its batch would break.
                            results[name] = np.empty((size, *values.shape[1:]), np.float32)
                        results[name][lines] = values
        found.sampled.update(
            {f.task.name: (len(f.y), f.available) for f in fitters if len(f.y) < f.available}
        )
    return found


def _fitted(
    fitters: list[_Fitter], summariser: Summariser, train: LaidOut
) -> tuple[_Scales, list[dict[str, Predictor]]]:
    count = len(train.outline.times if summariser.dynamic else train.outline)
    for_scales = np.arange(0, count, count // _FOR_SCALES + 1)
    needed = np.unique(np.concatenate([for_scales, *(f.needed for f in fitters)]))
    # One pass serves all the tasks, if there is room for what they need.
    is_held = 4 * len(needed) * len(summariser.columns) <= memory.room() // 2
    held = summariser.at(train, needed) if is_held else None

    def summaries(lines: np.ndarray) -> np.ndarray:
        return summariser.at(train, lines) if held is None else held[np.searchsorted(needed, lines)]

    scales = _Scales.fit(summaries(for_scales))
    return scales, [f.fitted(lambda lines: scales.apply(summaries(lines))) for f in fitters]


def _threads(cells: int) -> threadpool_limits:
    """Idle threads spin, which on small data or a busy machine costs more than they gain."""
    return threadpool_limits({"blas": 1} if cells > _CELLS_FOR_THREADS else 1)


def _baselines(summariser: Summariser, task: Task, x: np.ndarray) -> Mapping[str, list[_Baseline]]:
    """Return the learners that each baseline averages. `x` holds the training examples."""
    covariates, length = summariser.of_kind(COVARIATE), summariser.of_kind(LENGTH)
    distinct = _find_distinct_columns(x[:, _NORMAL])
    regressions = [
        *_build_on_both_scales(distinct),
        *_build_on_both_scales(summariser.of_kind(LAST, COVARIATE)),
    ]
    # The lasso would penalise the hazard of each interval too.
    if not task.intervals and len(x) * len(distinct) <= _MAX_LASSO_CELLS:
        regressions += _build_on_both_scales(
            distinct, partial(learners.tune_regression, sparse=True)
        )

    def select_covariates(x: np.ndarray, scale: int) -> np.ndarray:
        values = x[:, scale, covariates]
        return np.hstack([np.nan_to_num(values), np.isnan(values)])

    def select_length(x: np.ndarray) -> np.ndarray:
        values = x[:, _NORMAL, length]
        return np.hstack([values, *(np.maximum(values, knot) for knot in (-1, 0, 1))])

    baselines = {
        "covariates alone": [
            _Baseline(partial(select_covariates, scale=scale)) for scale in (_NORMAL, _LINEAR)
        ],
        "record length alone": [_Baseline(select_length)],
        "linear regression" if task.kind == "continuous" else "logistic regression": regressions,
        "gradient boosting": [_Baseline(lambda x: x[:, _NORMAL, distinct], learners.tune_boosting)],
    }
    if not len(covariates):
        del baselines["covariates alone"]
    return baselines


def _build_on_both_scales(
    columns: np.ndarray, tune: Callable[[Examples], Candidate] = learners.tune_regression
) -> list[_Baseline]:
    def select(x: np.ndarray, scale: int) -> np.ndarray:
        return np.nan_to_num(x[:, scale].take(columns, axis=1), copy=False)

    return [_Baseline(partial(select, scale=scale), tune) for scale in (_NORMAL, _LINEAR)]


def _find_distinct_columns(x: np.ndarray) -> np.ndarray:
    """Return one column of each set of equal ones, such as the summaries of a single visit."""
    indices = {blake2b(column.tobytes()).digest(): index for index, column in enumerate(x.T)}
    return np.sort(list(indices.values()))


def _fit_average(
    baselines: Sequence[_Baseline], build_examples: Callable[[_Baseline], Examples]
) -> list[tuple[float, _Baseline, Predictor]]:
    """Tune each of `baselines`, and return those that get a weight, fitted to all the examples."""
    candidates = [baseline.tune(build_examples(baseline)) for baseline in baselines]
    weighted = zip(learners.compute_weights(candidates), baselines, candidates, strict=True)
    return [(weight, baseline, each.fit()) for weight, baseline, each in weighted if weight]


class _Fitter:
    """One task's examples. For a time to event, a record is one in each interval of its own."""

    def __init__(
        self,
        task: Task,
        train: Shard,
        summariser: Summariser,
        horizons: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.task, self.summariser, self.horizons = task, summariser, horizons
        self.seed, labels = int(rng.integers(2**31)), task.labels(train)
        person = train.person_of_row if task.dynamic else train.person_of_record
        if isinstance(task, TimeToEvent):
            events, exposures = task.tallies(task.targets(train))
            lines, interval = np.nonzero(events.any(1) | (exposures[:, 0] >= 0.5))
            y = (events.argmax(1) + 1) * events.any(1)
            y, self.classes = y[lines, interval], len(task.kinds) + 1
        else:
            lines = np.flatnonzero(labels == labels)
            y, interval = labels[lines], np.zeros(len(lines), int)
            self.classes = 0 if task.kind == "continuous" else max(len(task.outputs), 2)
            y = y.astype(int) if self.classes else y
        most = min(_MOST_EXAMPLES, _MOST_CELLS // len(summariser.columns))
        self.rates = _sampling_rates(
            np.bincount(y, minlength=self.classes) if self.classes else np.array([len(y)]), most
        )
        is_kept = rng.random(len(y)) < self.rates[y if self.classes else 0]
        self.lines, self.interval, self.y = lines[is_kept], interval[is_kept], y[is_kept]
        self.person, self.available = person[self.lines], len(y)
        self.cells = len(self.y) * len(summariser.columns)
        # Cox's model reads whole times, which can't be thinned by class.
        timed = np.flatnonzero(labels == labels) if task.intervals else lines[:0]
        if len(timed) > most:
            timed = np.sort(rng.permutation(timed)[:most])
        self.for_cox = timed, labels[timed], person[timed]
        self.needed = np.union1d(self.lines, timed)

    def fitted(self, scored: Callable[[np.ndarray], np.ndarray]) -> dict[str, Predictor]:
        """`scored` gives the inputs of some lines. The predictors take those of others."""
        x, task, found = scored(self.needed), self.task, {}
        with _threads(self.cells):
            if isinstance(task, TimeToEvent):
                found["Cox on last values"] = self._cox(task, x)
                x = x[np.searchsorted(self.needed, self.lines)]
            return {
                name: self._fit_baseline(baselines, x)
                for name, baselines in _baselines(self.summariser, task, x).items()
            } | found

    def _fit_baseline(self, baselines: Sequence[_Baseline], x: np.ndarray) -> Predictor:
        def build_examples(baseline: _Baseline) -> Examples:
            inputs = self._timed(baseline.inputs(x), self.interval)
            return Examples(inputs, self.y, self.person, self.classes, self.seed)

        members = _fit_average(baselines, build_examples)
        return lambda new: np.sum(
            [weight * self._predicted(each, predict, new) for weight, each, predict in members], 0
        )

    def _predicted(self, baseline: _Baseline, predict: Predictor, new: np.ndarray) -> np.ndarray:
        task, new = self.task, baseline.inputs(new)
        if not self.classes:
            return predict(new)[:, None].astype(float)

        def chances(interval: int) -> np.ndarray:
            found = predict(self._timed(new, np.full(len(new), interval))) / self.rates
            return found / found.sum(1, keepdims=True)

        if not isinstance(task, TimeToEvent):
            return chances(0)[:, None, -len(task.outputs) :]
        states = np.stack([chances(k) for k in range(task.intervals)], axis=2).clip(1e-9, 1 - 1e-9)
        hazards = -np.log(states[:, :1]) * states[:, 1:] / states[:, 1:].sum(1, keepdims=True)
        return task.incidence(np.log(hazards).reshape(len(new), -1), self.horizons)

    def _cox(self, task: TimeToEvent, x: np.ndarray) -> Predictor:
        (lines, labels, person), columns = self.for_cox, self.summariser.of_kind(LAST, COVARIATE)
        rows = np.searchsorted(self.needed, lines)
        tune = partial(learners.tune_cox, kinds=len(task.kinds), horizons=self.horizons)
        members = _fit_average(
            _build_on_both_scales(columns, tune),
            lambda baseline: Examples(baseline.inputs(x)[rows], labels, person, 0, self.seed),
        )
        return lambda new: task.select_outputs(
            np.sum([weight * predict(each.inputs(new)) for weight, each, predict in members], 0)
        )

    def _timed(self, x: np.ndarray, interval: np.ndarray) -> np.ndarray:
        steps = interval[:, None] >= np.arange(1, self.task.intervals)
        return np.hstack([x, _INTERVAL_GAIN * steps], dtype=np.float32) if steps.size else x


def _sampling_rates(counts: np.ndarray, most: int) -> np.ndarray:
    """Only the commonest classes are thinned, and predictions are corrected for it."""
    room, ordered = float(most), np.sort(counts)
    for done, count in enumerate(ordered):
        share = room / (len(ordered) - done)
        if count > share:
            return np.minimum(share / np.maximum(counts, 1), 1)
        room -= count
    return np.ones(len(counts))
