"""Records laid end to end in lanes of one length: one compiled shape, and little padding."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.sequence.deep import therapy
from phenocourse.sequence.deep.network import Shape


class Rows(NamedTuple):
    """`control` and `gap` lead into a row. Padding is a first row with no weight."""

    values: Any
    is_known: Any
    control: Any
    gap: Any
    is_first: Any
    weight: Any

    @classmethod
    def of(cls, shape: Shape, visits: Shard, gaps: np.ndarray) -> Rows:
        """With one more row, for padding."""
        is_first, is_known = (
            visits.is_first,
            visits.features == visits.features,
        )
        doses = np.roll(visits.treatments, 1, axis=0) * ~is_first[:, None]
        control = shape.control(
            visits.covariates[visits.record_of_row], doses, therapy.histories(visits, gaps)
        )
        parts = (
            np.where(is_known, visits.features, 0),
            is_known,
            control,
            gaps * ~is_first,
            is_first,
            np.ones(len(gaps)),
        )
        padded = (
            np.concatenate([own, np.full((1, *own.shape[1:]), fill)], dtype=np.float32)
            for own, fill in zip(parts, (0, 0, 0, 0, 1, 0), strict=True)
        )
        return cls(*padded)

    def take(self, places: np.ndarray) -> Rows:
        return Rows(*(part[places] for part in self))


def lanes_of(offsets: np.ndarray, length: int, records: np.ndarray) -> np.ndarray:
    """The row at each place of each lane, or -1. Each record goes to the fullest lane with room."""
    lengths = np.diff(offsets)
    with_room: dict[int, list[int]] = defaultdict(list)
    lanes: list[list[int]] = []
    for record in records[np.argsort(-lengths[records], kind="stable")].tolist():
        size = int(lengths[record])
        room = next((own for own in range(size, length) if with_room[own]), length)
        if room == length:
            with_room[room].append(len(lanes))
            lanes.append([])
        lane = with_room[room].pop()
        lanes[lane] += range(offsets[record], offsets[record + 1])
        with_room[room - size].append(lane)
    return np.array([lane + [-1] * (length - len(lane)) for lane in lanes], int).reshape(-1, length)


def batches(lanes: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Places by `count` lanes, with empty lanes to fill the last."""
    for at in range(0, len(lanes), count):
        own = lanes[at : at + count]
        yield np.pad(own, ((0, count - len(own)), (0, 0)), constant_values=-1).T
