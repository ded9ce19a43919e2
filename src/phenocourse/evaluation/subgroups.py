"""Ways to divide the test data: by a covariate or a group, and by time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.schema import YEAR, Variable, names
from phenocourse.errors import InputError

# Each part's name, and which lines are in it.
Parts = list[tuple[str, np.ndarray]]

BLANK = "not recorded"
_USUAL_VARIABLES, _USUAL_LEVELS, _MOST_LEVELS = 8, 12, 300
_FEW_VALUES = 5
_WINDOWS = 8


def subgroups(cohort: Cohort, wanted: Sequence[str] | None) -> Iterator[tuple[str, Parts]]:
    """Numbers are cut into thirds."""
    known = list(dict.fromkeys(names(cohort.schema.groups + cohort.schema.covariates)))
    for name in known[:_USUAL_VARIABLES] if wanted is None else wanted:
        variable, values = cohort.column(name)
        parts = _levels(cohort, variable, values)
        if wanted and len(parts) > _MOST_LEVELS:
            raise InputError(f"{name!r} has over {_MOST_LEVELS} categories. Merge some.")
        if wanted or 1 < len(parts) <= _USUAL_LEVELS:
            yield variable.name, parts


def _levels(cohort: Cohort, variable: Variable, values: np.ndarray) -> Parts:
    given = values[values == values]
    seen = np.unique(given)
    if variable.categories or (len(seen) <= _FEW_VALUES and not (seen % 1).any()):
        labels = cohort.labels(variable, seen).to_list()
        parts = [(label, values == code) for label, code in zip(labels, seen, strict=True)]
    else:
        digits = 5 if variable.unit == YEAR or 1900 < seen[0] <= seen[-1] < 2300 else 3
        cuts = np.unique([float(f"{cut:.{digits}g}") for cut in np.quantile(given, [1 / 3, 2 / 3])])
        parts = [(f"up to {cuts[0]:g}", values <= cuts[0])]
        parts += [
            (f"over {a:g}, up to {b:g}", (values > a) & (values <= b)) for a, b in pairwise(cuts)
        ]
        parts.append((f"over {cuts[-1]:g}", values > cuts[-1]))
    return [part for part in [*parts, (BLANK, values != values)] if part[1].any()]


def windows(times: np.ndarray) -> list[tuple[float, float]]:
    """Spans of time with like numbers of rows. The last has no end, which would be one person's."""
    cuts = np.quantile(times, np.arange(1, _WINDOWS) / _WINDOWS, method="lower")
    cuts = np.unique([float(f"{cut:.2g}") for cut in cuts])
    return list(pairwise([-np.inf, *cuts[cuts < times.max()].tolist(), np.inf]))
