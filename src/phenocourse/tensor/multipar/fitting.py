"""One whole fit of MultiPar, from a cohort to a frozen model."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import is_counted
from phenocourse.core.columns import HighLowColumns
from phenocourse.core.heads import HEADS
from phenocourse.core.losses import LOSSES, SQUARED, gross_cutoff
from phenocourse.core.penalties import unit_columns
from phenocourse.core.preparation import Preparation
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.core.task_weights import TaskWeighting
from phenocourse.core.training import FitResult, Loop
from phenocourse.errors import InputError, suggestion
from phenocourse.running.cluster import alone
from phenocourse.running.parts import total
from phenocourse.tensor.multipar import alternating_solver
from phenocourse.tensor.multipar.dealing import Common, Side, deal
from phenocourse.tensor.multipar.encoder_solver import EncoderSolver
from phenocourse.tensor.multipar.encoding import robust_residuals
from phenocourse.tensor.multipar.finishing import finished
from phenocourse.tensor.multipar.network import HeadTask, Network, Parameters, Scales
from phenocourse.tensor.multipar.problem import BOTH, Problem, fresh_heads, measured
from phenocourse.tensor.multipar.profiles import Profiles
from phenocourse.tensor.multipar.settings import MultiParSettings
from phenocourse.tensor.multipar.start import moments, multiply_by_gram, starting_phenotypes

_BACKGROUND_RATE = 0.01
# The start costs the square of the columns for each row. Of more rows, it sees batches from all
# over.
_START_ROWS, _START_PRODUCTS = (2**14, 2**20), 2**39
_PREPARED_CUTOFF, _CUTOFF_ROUNDS = 1.0, 4


@dataclass(frozen=True)
class Fitted:
    """All that a fit learns. `usual_length` is the first rung of the scoring buckets."""

    preparation: Preparation
    parameters: Parameters
    scales: Scales
    profiles: Profiles
    result: FitResult
    usual_length: int


def network_for(settings: MultiParSettings, preparation: Preparation) -> Network:
    static, dynamic = HEADS[settings.static_head], HEADS[settings.dynamic_head]
    if static.sequential:
        raise InputError(
            f"{settings.static_head!r} reads rows, so it can't be a static_head. Use 'mlp' or "
            "'linear'."
        )
    tasks = tuple(
        HeadTask(dynamic if task.dynamic else static, task.kind, task.dynamic, task.intervals)
        for task in preparation.tasks
    )
    is_scored = isinstance(preparation.columns, HighLowColumns)
    return Network(
        loss=LOSSES[settings.loss],
        refine=not (is_scored or is_counted(preparation.schema.features)),
        learns_baseline=is_scored,
        alternating=settings.solver == "alternating",
        tasks=tasks,
    )


def fit(cohort: Cohort, settings: MultiParSettings) -> Fitted:
    if np.count_nonzero(cohort.lengths) < FEWEST_RECORDS:
        raise InputError(f"A fit needs at least {FEWEST_RECORDS} records with rows. Add data.")
    if settings.robust and LOSSES[settings.loss] is not SQUARED:
        raise InputError(f"robust needs the squared loss, not {settings.loss!r}. Drop one of them.")
    rng = np.random.default_rng(settings.random_state)
    as_given = settings.preparation == "none" or LOSSES[settings.loss] is not SQUARED
    preparation = Preparation.fit(
        cohort.with_outcomes(settings.outcomes),
        settings.horizon,
        as_given,
        rng,
        settings.smoothness,
    )
    loop = _loop(settings, preparation)
    # The published algorithm keeps factors for every record, so it takes them all in one place.
    with alone() if settings.solver == "alternating" else nullcontext():
        problem, start = set_up(preparation, cohort, settings, rng)
        parameters, result = _solve(problem, start, settings, loop, rng)
        scales, profiles = finished(problem, parameters, cohort.persons)
    usual_length = 2 ** int(
        np.ceil(np.log2(max(np.quantile(cohort.lengths, 0.9), len(start.shape), 4)))
    )
    return Fitted(
        preparation,
        parameters,
        scales,
        profiles,
        result,
        usual_length,
    )


def _loop(settings: MultiParSettings, preparation: Preparation) -> Loop:
    tasks = ["reconstruction", *(task.name for task in preparation.tasks)]
    for name in settings.task_weights if isinstance(settings.task_weights, dict) else ():
        if name not in tasks:
            raise InputError(f"task_weights names no task {name!r}. {suggestion(name, tasks)}")
    weighting = TaskWeighting.named(
        settings.task_weights, tasks, settings.window, settings.temperature
    )
    return Loop(tasks, weighting, settings.max_epochs, settings.patience, settings.progress)


def set_up(
    preparation: Preparation,
    cohort: Cohort,
    settings: MultiParSettings,
    rng: np.random.Generator,
) -> tuple[Problem, Parameters]:
    network = network_for(settings, preparation)
    common = Common(
        network, preparation, settings.device, preparation.layout_of(cohort, labelled=True)
    )
    problem = Problem(network, preparation, deal(cohort, common, settings, rng))
    heads = fresh_heads(network, preparation, settings, rng)
    width = 1 if cohort.is_sparse else len(preparation.columns.labels())
    most = int(np.clip(_START_PRODUCTS // width**2, *_START_ROWS))
    every = int(cohort.lengths.sum()) // most + 1
    sums = total(problem.sampled(every, moments, _summed))
    V = starting_phenotypes(
        sums,
        int(settings.rank),
        network.loss.positive,
        lambda block: total(problem.sampled(every, partial(multiply_by_gram, block), _summed)),
    )
    mean = sums.totals / sums.rows
    if network.learns_baseline:
        baseline = mean - V @ np.linalg.lstsq(V, mean)[0]
    else:
        baseline = network.loss.positive * (_BACKGROUND_RATE * np.abs(mean) + 1e-10)
    start = Parameters(V, baseline.astype(np.float32), np.eye(V.shape[1], dtype=np.float32), heads)
    start = _with_cutoff(problem, start) if settings.robust else start
    phi = problem.rescale(start)
    return problem, start._replace(shape=_square_root(phi) if network.alternating else phi)


def _solve(
    problem: Problem,
    start: Parameters,
    settings: MultiParSettings,
    loop: Loop,
    rng: np.random.Generator,
) -> tuple[Parameters, FitResult]:
    network, supervised = problem.network, bool(problem.network.tasks)
    earlier = None
    if network.alternating:
        start, earlier = alternating_solver.fit_factors(
            problem, settings, start, replace(loop, gives_model=not supervised), rng
        )
        if not supervised:
            return start, earlier
        # The fitted factors have absorbed their labels, so new heads learn from folded-in ones.
        sides = problem.at_hand()
        for side in sides:
            side.frozen = {
                n: measured(side, start, problem.scales, n).reading
                for n in range(len(side.batches))
            }
        problem.is_frozen = True
        problem.rescale(start)
    elif supervised and (network.refine or network.loss is not SQUARED):
        # The start knows only covariances; let it meet the loss and the gaps before it anchors V.
        settled, _ = EncoderSolver(problem, settings, start, rng, supervised=False).fit(
            replace(loop, gives_model=False), "Starting", refit=False
        )
        start = start._replace(V=settled.V)
        start = _with_cutoff(problem, start) if settings.robust else start
        start = start._replace(shape=problem.rescale(start))
    solver = EncoderSolver(problem, settings, start, rng, supervised)
    parameters, result = solver.fit(loop, "Fitting", settings.refit)
    return parameters, earlier if earlier and result.status not in (
        "stalled",
        "diverged",
        "interrupted",
    ) else result


def _with_cutoff(problem: Problem, parameters: Parameters) -> Parameters:
    """Scores and logs have a known scale. Data as given shows its own, as its residuals settle."""
    cutoff, columns = np.float32(_PREPARED_CUTOFF), problem.preparation.columns
    if not (isinstance(columns, HighLowColumns) or columns.logged):
        (cutoff,) = problem.sampled(problem.batches_in(BOTH), partial(_cutoff, parameters))
    return parameters._replace(cutoff=np.array([cutoff]))


def _cutoff(parameters: Parameters, side: Side, index: int, _: bool) -> np.float32:
    cutoff, inputs = np.float32(1e30), side.batches[index].inputs
    for _round in range(_CUTOFF_ROUNDS):
        x, residuals = map(
            np.asarray, robust_residuals(parameters.V, parameters.baseline, cutoff, inputs)
        )
        known = x != 0 if inputs.known is None else np.asarray(inputs.known)
        cutoff = np.float32(gross_cutoff(residuals[known], x[known]))
    return cutoff


def _summed[Result](each: Iterator[Result]) -> list[Result]:
    return [total(each)]


def _square_root(phi: np.ndarray) -> np.ndarray:
    values, axes = np.linalg.eigh(phi)
    return unit_columns(axes * np.sqrt(np.maximum(values, 1e-3)) @ axes.T)
