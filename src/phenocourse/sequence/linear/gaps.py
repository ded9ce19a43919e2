"""The few gaps that stand for all of a cohort's while fitting, so that its parts' sums add up."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.sequence.linear.engine import later_gaps
from phenocourse.sequence.packing import gap_classes
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.visits import Visits


class Gaps(NamedTuple):
    """`lengths` are the means of the `classes`, and the usual gap. `kinds` are places in them."""

    lengths: np.ndarray
    classes: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, preparation: SequencePreparation, visits: Visits) -> Gaps:
        counts, totals = Counter[float](), Counter[float]()
        for outline in visits.outlines():
            gaps = later_gaps(preparation, outline)
            classes, like = np.unique(gap_classes(gaps), return_inverse=True)
            for tally, own in ((counts, np.bincount(like)), (totals, np.bincount(like, gaps))):
                tally.update(dict(zip(classes.tolist(), own.tolist(), strict=True)))
        seen = sorted(counts)
        means = [totals[own] / counts[own] for own in seen]
        lengths, kinds = np.unique([*means, 1.0], return_inverse=True)
        return cls(lengths, np.array(seen), kinds)

    def of_rows(self, preparation: SequencePreparation, visits: Shard) -> np.ndarray:
        """The kind of gap that leads to each row; the usual one, for a record's first."""
        found = np.full(len(visits.times), -1)
        classes = gap_classes(later_gaps(preparation, visits))
        found[~visits.is_first] = np.searchsorted(self.classes, classes)
        return self.kinds[found]
