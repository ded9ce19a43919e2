"""The loops that arrays can't express. They hold only scalars, which keeps their compile short.

`links` has a line an event: its column, the events of its marker before and after it, and whether
it is a step. `levels` has the z-scores before, at and after it. `places` has each event's position
from 1, then 0 and N + 1 for the two ends.
"""

import math
from functools import partial

import numpy as np

from phenocourse.staging.sustain.compilation import compile_kernel

COLUMN, BEFORE, AFTER, IS_STEP = range(4)


@compile_kernel
def fill_means(
    places: np.ndarray, links: np.ndarray, levels: np.ndarray, masks: np.ndarray, out: np.ndarray
) -> None:
    """For each ordering and stage: each column's mean, and less half its square under its mask."""
    events = links.shape[0]
    for o in range(places.shape[0]):
        for e in range(events):
            column, at = links[e, COLUMN], places[o, e]
            start, end = places[o, links[e, BEFORE]], places[o, links[e, AFTER]]
            if links[e, IS_STEP]:
                for k in range(at, events + 1):
                    out[o, k, column] = 1
                continue
            for k in range(start, end if end > events else at):
                side = 0 if k < at else 2
                span = start - at if k < at else end - at
                mean = levels[e, 1] + (levels[e, side] - levels[e, 1]) * (k + 0.5 - at) / span
                out[o, k, column] = mean
                out[o, k, masks[column]] -= 0.5 * mean * mean


@compile_kernel
def draw_stages(
    table: np.ndarray, left: np.ndarray, design: np.ndarray, cells: np.ndarray, sums: np.ndarray
) -> None:
    """Each person takes the cell at which the table's running sum passes `left`, and is
    added up.
    """
    for cell in range(table.shape[0] - 1):
        for i in range(table.shape[1]):
            rest = left[i] - table[cell, i]
            left[i] = rest
            cells[i] += rest > 0
    for i in range(design.shape[0]):
        cell = cells[i]
        for d in range(design.shape[1]):
            sums[cell, d] += design[i, d]


@compile_kernel
def _segment(moments: np.ndarray, d: int, start: int, low: float, end: int, high: float) -> float:
    """The log-likelihood of the stages under one straight piece of a curve."""
    slope = (high - low) / (end - start)
    base = low - slope * start
    return (
        base * (moments[end, 0, d] - moments[start, 0, d])
        + slope * (moments[end, 1, d] - moments[start, 1, d])
        - 0.5 * base * base * (moments[end, 2, d] - moments[start, 2, d])
        - base * slope * (moments[end, 3, d] - moments[start, 3, d])
        - 0.5 * slope * slope * (moments[end, 4, d] - moments[start, 4, d])
    )


@compile_kernel
def move_events(
    order: np.ndarray,
    places: np.ndarray,
    links: np.ndarray,
    levels: np.ndarray,
    moments: np.ndarray,
    noise: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Move each event in turn to where its gain, given people's stages, plus `noise` is highest.

    Gumbel noise makes that a Gibbs step, and none a greedy one; NaN moves nothing. `gains` gets
    events by positions. An event walks a swap at a time, and a swap changes just two curves.
    """
    for e in range(links.shape[0]):
        home = places[e]
        best, highest = home, noise[e, home - 1]
        for step in range(-1, 2, 2):
            gain, at = 0.0, home
            while at + step != places[links[e, AFTER if step > 0 else BEFORE]]:
                passed = order[at + step - 1]
                for mover in range(2):
                    f = passed if mover else e
                    old, new = (at + step, at) if mover else (at, at + step)
                    d, start, end = (
                        links[f, COLUMN],
                        places[links[f, BEFORE]],
                        places[links[f, AFTER]],
                    )
                    # A neighbour that was passed already has made way.
                    start -= 1 if mover and step > 0 and start > home else 0
                    end += 1 if mover and step < 0 and end < home else 0
                    if links[f, IS_STEP]:
                        gain += moments[old, 0, d] - moments[new, 0, d]
                        continue
                    low, level, high = levels[f, 0], levels[f, 1], levels[f, 2]
                    gain += _segment(moments, d, start, low, new, level)
                    gain += _segment(moments, d, new, level, end, high)
                    gain -= _segment(moments, d, start, low, old, level)
                    gain -= _segment(moments, d, old, level, end, high)
                at += step
                gains[e, at - 1] = gain
                if gain + noise[e, at - 1] > highest:
                    best, highest = at, gain + noise[e, at - 1]
        _shift(order, places, e, best)


@compile_kernel
def _shift(order: np.ndarray, places: np.ndarray, e: int, target: int) -> None:
    step = 1 if target > places[e] else -1
    for at in range(places[e], target, step):
        order[at - 1] = order[at + step - 1]
        places[order[at - 1]] = at
    order[target - 1], places[e] = e, target


@partial(compile_kernel, fastmath=True)
def _log_product(values: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(values), 64):
        product = 1.0
        for i in range(np.uint64(start), np.uint64(min(start + 64, len(values)))):
            product *= values[i]
        if 1e-200 < product < 1e200:
            total += math.log(product)
        else:
            for i in range(start, min(start + 64, len(values))):
                total += math.log(values[i])
    return total


@compile_kernel
def move_steps(
    order: np.ndarray,
    places: np.ndarray,
    links: np.ndarray,
    ratios: np.ndarray,
    table: np.ndarray,
    totals: np.ndarray,
    noise: np.ndarray,
    work: np.ndarray,
) -> None:
    """A Gibbs step for each step event among its like, with people's stages summed out.

    Passing a neighbour changes one stage of `table`, which is kept up to date with its `totals`.
    """
    size, people = links.shape[0], table.shape[1]
    for e in range(size):
        home, d = places[e], links[e, COLUMN]
        best, highest = home, noise[e, home - 1]
        for step in range(-1, 2, 2):
            at, side = home, (step + 1) // 2
            for i in range(people):
                work[i] = 1
            while (
                links[e, IS_STEP]
                and at + step != places[links[e, AFTER if side else BEFORE]]
                and links[order[at + step - 1], IS_STEP]
            ):
                k = at + side - 1
                for i in range(people):
                    work[i] = max(
                        work[i]
                        + (table[k + step, i] * ratios[side, d, i] - table[k, i]) / totals[i],
                        1e-12,
                    )
                at += step
                gain = _log_product(work) + noise[e, at - 1]
                if gain > highest:
                    best, highest = at, gain
        step = 1 if best > home else -1
        side = (step + 1) // 2
        for k in range(home + side - 1, best + side - 1, step):
            for i in range(people):
                new = table[k + step, i] * ratios[side, d, i]
                totals[i] = max(totals[i] + new - table[k, i], 1e-12 * totals[i])
                table[k, i] = new
        _shift(order, places, e, best)
