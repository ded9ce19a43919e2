"""Fitting a hidden Markov model: starts, a race among them, and EM on everyone."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.core.ascent import Ascent, AscentResult, flat
from phenocourse.core.progress import progress_bar
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.running.checkpoints import Stage, is_interrupted
from phenocourse.running.cluster import alone, worker_count
from phenocourse.running.parts import Parts
from phenocourse.running.spreading import spread
from phenocourse.sequence.hmm.block import Block
from phenocourse.sequence.hmm.emissions import Terms
from phenocourse.sequence.hmm.form import Form, Parameters
from phenocourse.sequence.hmm.intervals import Uncertainty, compute_min_variances, edge_covariance
from phenocourse.sequence.hmm.start import starts
from phenocourse.sequence.packing import adder_of
from phenocourse.sequence.settings import HiddenMarkovSettings
from phenocourse.sequence.visits import Visits

_BLOCK_CELLS = 2**23
# Starts race on a sample of this many rows, until their gain for each row is this small.
_RACE_ROWS, _RACE_GAIN, _RACE_STEPS = 20_000, 1e-3, 40
# Rates are reported to four figures, and cheap to refine.
_FINER_FOR_RATES = 0.01
_MOST_FOR_INTERVALS = 1500
# A person counts towards a state with this much of a row in it.
_HAS_STATE = 0.2


def laid_out(form: Form, visits: Visits) -> Parts[list[Block]]:
    # Each row's own exponential keeps a dozen matrices for the way back.
    matrices = 12 if form.transitions.is_continuous and form.input_names else 1
    size, width = form.structure.size, len(form.emissions.scales.kinds)
    rows = max(_BLOCK_CELLS // max(matrices * size**2, 3 * width), 2000)
    terms = 1 + form.masking * len(form.preparation.treatments.names)
    # The values, the design, the indexes, and two steps' carry.
    numbers = width * (2.2 + terms + terms**2) + 10 + len(form.input_names) + 2 * size
    return visits.blocks(rows, partial(Block, form, fitting=True), 8 * numbers)


def fitted(
    form: Form, visits: Visits, settings: HiddenMarkovSettings, rng: np.random.Generator
) -> tuple[Parameters, AscentResult, Uncertainty]:
    is_sampled = visits.rows > 1.5 * (rows := visits.bounded(_RACE_ROWS))
    chosen = visits.take(visits.drawn(rows, 300, rng) if is_sampled else np.arange(len(visits)))
    with alone():
        # It goes whole to each worker that races, as one part.
        sample = Parts.of([_all_blocks(form, chosen).copy], [0])
    everyone = laid_out(form, visits) if is_sampled else sample
    points = list(starts(form, chosen, settings.starts, rng))
    if form.structure.death >= 0 or len(form.structure.recorded):
        list(everyone.results(partial(_check, points[0])))
    with progress_bar("Fitting", None, "iterations", settings.progress) as advance:
        best = Ascent(partial(form.step, blocks=sample), points[0])
        if len(points) > 1:
            limits = _RACE_GAIN * len(chosen.times), min(_RACE_STEPS, settings.max_iterations)
            best = _winner(partial(form.step, blocks=sample), points, limits, advance)
        result = AscentResult(False, np.array(best.objectives))
        if not is_interrupted():
            if is_sampled:
                best = Ascent(partial(form.step, blocks=everyone), best.parameters)
            finer = _FINER_FOR_RATES if len(form.structure.recorded) else 1
            gain = settings.tolerance * visits.rows * finer
            result = best.run(gain, settings.max_iterations, advance, list(result.objectives))
    parameters, is_shared = _in_order(form, best.parameters, everyone)
    is_wanted = settings.intervals and form.transitions.is_continuous and not form.is_personal
    covariance = np.empty((0, 0))
    flows = form.summed(parameters, everyone)[0].flows
    min_variances = compute_min_variances(form, parameters, flows)
    is_possible = parameters.edges.size and len(flat(parameters)) <= _MOST_FOR_INTERVALS
    if is_wanted and is_possible and not is_interrupted():
        covariance = edge_covariance(form, parameters, everyone, settings.progress)
    if is_interrupted():
        result = replace(result, converged=False, is_interrupted=True)
    # A mean of one or two people would be their own values, so it becomes that of everyone.
    nobody = Terms(
        *(
            np.zeros((form.structure.size, *own.shape))
            for own in form.emissions.prior(parameters.locations.shape[1])
        )
    )
    locations = np.where(
        is_shared[:, None], parameters.locations, form.emissions.updated(nobody)[0]
    )
    log_variances = parameters.log_variances * is_shared[:, form.emissions.normal]
    parameters = parameters._replace(locations=locations, log_variances=log_variances)
    return parameters, result, Uncertainty(covariance, min_variances, is_shared)


def _all_blocks(form: Form, visits: Shard) -> list[Block]:
    return laid_out(form, Visits.held(visits)).sum(list.copy)


def _check(parameters: Parameters, blocks: list[Block]) -> None:
    for block in blocks:
        moves = block.form.transitions.moves(parameters.edges, block.legs)[0]
        block.check(block.posterior(parameters, moves, block.design, smooth=False).evidence)


def _winner(
    step: Any, points: list[Parameters], limits: tuple[float, int], advance: Callable[[], Any]
) -> Ascent[Parameters]:
    """Starts race as many at a time as there are workers, and only the leader is kept."""
    stage, job, at_once = Stage(), partial(_raced, step, limits), worker_count()
    now = stage.saved or (0, -np.inf, None)
    try:
        while (done := now[0]) < len(points):
            found = spread(job, points[done : done + at_once], advance=advance)
            leaders = [now[1:], *found] if done else found
            now = (done + len(found), *max(leaders, key=lambda pair: pair[0]))
            stage.offer(partial(tuple, now), is_last=True)
    except KeyboardInterrupt:
        if not stage.survives_interruption(lambda: now, now[0] > 0):
            raise
    return Ascent(step, points[0], now[2])


def _raced(step: Any, limits: tuple[float, int], start: Parameters) -> tuple[float, Any]:
    run = Ascent(step, start)
    # NaN would win or lose the race by its position, as it compares false with everything.
    return float(np.fmax(run.run(*limits).objectives[-1], -np.inf)), run.snapshot()


def _occupants(
    parameters: Parameters, blocks: list[Block]
) -> tuple[np.ndarray, dict[tuple[int, int], set[str]]]:
    """Sums for how late each state comes, and a few of the people behind each of its means."""
    kinds, lateness = blocks[0].form.emissions.kinds, np.zeros((2, len(parameters.start)))
    amounts = np.flatnonzero(kinds["continuous"] | kinds["count"])
    people: dict[tuple[int, int], set[str]] = defaultdict(set)
    for block in blocks:
        states, packed = block.sums(parameters, None)[1], block.packed
        for number, (now, _) in enumerate([(packed.first, None), *packed.steps]):
            lateness += np.outer([number, 1], states[:, now].sum(1))
        for k, own in enumerate(states):
            adder = adder_of(packed.record, packed.records, own)
            for j, has in zip(
                amounts.tolist(), (adder @ block.is_known[amounts].T).T > _HAS_STATE, strict=True
            ):
                people[k, j] |= set(block.persons[has][: 20 * FEWEST_RECORDS])
    return lateness, {place: set(sorted(own)[:FEWEST_RECORDS]) for place, own in people.items()}


def _in_order(
    form: Form, parameters: Parameters, parts: Parts[list[Block]]
) -> tuple[Parameters, np.ndarray]:
    """States in the order in which they tend to come, and which means are of enough people."""
    size = form.structure.size
    lateness = np.zeros((2, size))
    people: dict[tuple[int, int], set[str]] = defaultdict(set)
    for late, occupants in parts.results(partial(_occupants, parameters)):
        lateness += late
        for at, seen in occupants.items():
            people[at] |= seen if len(people[at]) < FEWEST_RECORDS else set()
    is_shared = np.ones((size, len(form.emissions.columns)), bool)
    for (k, j), seen in people.items():
        is_shared[k, j] = len(seen) >= FEWEST_RECORDS
    if not form.structure.is_exchangeable:
        return parameters, is_shared
    order = np.argsort(
        np.where(form.structure.is_alive, lateness[0] / (lateness[1] + 1e-9), np.inf)
    )
    source, target = form.transitions.edges
    place = np.zeros((len(order), len(order)), int)
    place[source, target] = np.arange(len(source))
    return parameters._replace(
        start=parameters.start[order],
        edges=parameters.edges[place[order[source], order[target]]],
        locations=parameters.locations[order],
        log_variances=parameters.log_variances[order],
    ), is_shared[order]
