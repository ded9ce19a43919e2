"""Lines of therapy. One begins whenever a treatment starts, and has its own clock."""

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.sequence.packing import Packed

# Line 0 is before any treatment. The last stands for all the later ones too.
LINES = 5


def untreated(records: int, treatments: int) -> np.ndarray:
    """A history has the line, the time since it began, and which treatments are on."""
    return np.zeros((records, 2 + treatments))


def after(history: np.ndarray, doses: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    is_on = doses != 0
    begins = (is_on & (history[:, 2:] == 0)).any(1)
    return np.c_[
        np.minimum(history[:, 0] + begins, LINES - 1), history[:, 1] * ~begins + gaps, is_on
    ]


def histories(visits: Shard, gaps: np.ndarray) -> np.ndarray:
    """At each row, from the treatments of the rows before it."""
    packed = Packed(visits.offsets)
    found = untreated(len(gaps), visits.treatments.shape[1])
    for now, before in packed.steps:
        rows, earlier = packed.rows[now], packed.rows[before]
        found[rows] = after(found[earlier], visits.treatments[earlier], gaps[rows])
    return found
