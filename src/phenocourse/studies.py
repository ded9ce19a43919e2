"""The two studies of the MULTIPAR paper (Ren et al. 2022), for those who have its data."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.binning import MAX_FEATURES
from phenocourse.cohort.shard import record_adder
from phenocourse.core.shards import map_sum
from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation.layout import outline_of
from phenocourse.files.disk import PathLike
from phenocourse.formats import read

_TEST_SHARE = 0.2
_DIAGNOSES = 202


def paper_study(name: str, path: PathLike, random_state: int | None = 0) -> tuple[Cohort, Cohort]:
    """The training and test cohorts of 'mimic-extract' or 'eicu', split by person."""
    if name not in _STUDIES:
        raise InputError(f"There is no study {name!r}. {suggestion(name, _STUDIES)}")
    return _STUDIES[name](path, random_state)


def _mimic_extract(path: PathLike, random_state: int | None) -> tuple[Cohort, Cohort]:
    outcomes = ["hospital_death", "icu_death", "readmission", "ventilation"]
    return read(path, "mimic-extract", outcomes=outcomes).split(_TEST_SHARE, random_state)


def _eicu(path: PathLike, random_state: int | None) -> tuple[Cohort, Cohort]:
    """The diagnoses of the first day, which the labels describe too."""
    outcomes = ["intubation", "ventilation", "dialysis"]
    options: dict[str, Any] = {
        "outcomes": outcomes,
        "tables": ["diagnosis"],
        "max_features": MAX_FEATURES,
    }
    cohort = read(path, "eicu", **options)
    is_usable = (cohort.lengths > 0) & ~np.isnan(outline_of(cohort).static_outcomes).all(1)
    # Only training stays choose the codes. Each has a twin in ICD-10, which would count it twice.
    train = cohort[is_usable].split(_TEST_SHARE, random_state)[0]
    stays = map_sum(lambda s: ((record_adder(s.offsets) @ s.features) > 0).sum(0), train.shards)
    codes = {v.code: n for v, n in zip(cohort.schema.features, stays, strict=True) if n}
    ranked = sorted((code for code in codes if code.startswith("ICD-9")), key=lambda c: -codes[c])
    cohort = read(path, "eicu", features=ranked[:_DIAGNOSES], **options)
    excluded = {"stays with no label or no diagnosis, excluded": int((~is_usable).sum())}
    cohort = replace(cohort[is_usable], notes=Counter(cohort.notes) + Counter(excluded))
    return cohort.split(_TEST_SHARE, random_state)


_STUDIES: dict[str, Callable[[PathLike, int | None], tuple[Cohort, Cohort]]] = {
    "mimic-extract": _mimic_extract,
    "eicu": _eicu,
}
