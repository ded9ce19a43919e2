"""What each family of models adds to a report. The frame knows nothing else about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

from phenocourse.cohort import Cohort
from phenocourse.core.estimator import Estimator
from phenocourse.errors import InputError
from phenocourse.reporting.blocks import Block, Section
from phenocourse.reporting.context import Context
from phenocourse.reporting.document import Report


@dataclass(frozen=True)
class FamilyPages:
    """`findings` join the first section; `results` precede the performance, and `methods` follow.

    `tripod` has the family's answers by item, such as 12b on how predictors are handled.
    """

    description: str = ""
    findings: Sequence[Block] = ()
    results: Sequence[Section] = ()
    methods: Sequence[Section] = ()
    tripod: dict[str, str] = field(default_factory=dict)


@singledispatch
def family_pages(model: Estimator, context: Context) -> FamilyPages:
    return FamilyPages(type(model).__name__)


@singledispatch
def patient_page(model: Any, cohort: Cohort, id: Any, title: str) -> Report:
    raise InputError(f"A {type(model).__name__} has no page for one patient. Use predict.")
