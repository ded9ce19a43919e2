"""What every section of a report is written from."""

from dataclasses import dataclass, field
from functools import cached_property

from phenocourse.cohort import Cohort
from phenocourse.core.estimator import Estimator
from phenocourse.evaluation import wording
from phenocourse.evaluation.result import Evaluation
from phenocourse.evaluation.samples import bounded, part_of, sample_words
from phenocourse.reporting.document import Names
from phenocourse.reporting.privacy import Privacy


@dataclass(frozen=True)
class Context:
    """`evaluation` has its small counts hidden already.

    `data` labels `cohort` for this very model. It is "training" where the scores are those of
    copies, which were fitted to parts of it. `train` is the training cohort, if it is at hand.
    """

    model: Estimator
    cohort: Cohort
    data: str
    train: Cohort | None
    evaluation: Evaluation
    privacy: Privacy
    repeats: int
    command: str | None
    names: Names = field(default_factory=Names)

    @property
    def outcomes(self) -> list[str]:
        """Not the chance of no event, or of the commoner of two classes."""
        return [
            name for name, about in self.evaluation.about.items() if not about["repeats_others"]
        ]

    @property
    def is_of_copies(self) -> bool:
        return self.data != self.evaluation.data

    @cached_property
    def sample(self) -> Cohort:
        """For descriptions that can't stream: the cohort, or a part if it is very large."""
        return part_of(self.cohort, bounded(self.cohort))

    def sample_note(self, size: int, subject: str = "This") -> str:
        """A sentence to add, if so many records are not all."""
        records = len(self.cohort)
        return f" {subject} is of {sample_words(size, records)}." * (size < records)

    def title(self, outcome: str) -> str:
        return wording.outcome_title(self.evaluation, outcome)


def data_words(data: str) -> str:
    return {"training": "the training data", "held out": "the held-out data"}.get(
        data, "the scored data, whose overlap with training is unchecked"
    )


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.99 < share < 0.9995 else f"{share:.0%}"


def number(value: float | None) -> str:
    """A measurement, to about three figures."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def in_a_row(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
