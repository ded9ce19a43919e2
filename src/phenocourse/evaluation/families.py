"""What each family of models adds to an evaluation.

Outcomes, baselines and guards need nothing here: they come from any estimator's `tasks_`.
"""

from dataclasses import dataclass, field
from functools import singledispatch
from importlib import import_module
from typing import Any

from phenocourse.cohort import Cohort
from phenocourse.core.estimator import Estimator
from phenocourse.evaluation.settings import Scoring
from phenocourse.tensor.base import FactorModel
from phenocourse.tensor.hidden_entries import hidden_entry_fit

_MODULES = {
    "FactorModel": ["reporting.factor_pages"],
    "SequenceModel": [
        "evaluation.forecasts",
        "reporting.sequence_pages",
        "reporting.sequence_patient",
    ],
    "Sustain": ["evaluation.staging", "reporting.sustain_pages"],
    "Pseudotime": ["evaluation.pseudotime", "reporting.pseudotime_pages"],
    "FusedSparseGroupLasso": ["evaluation.horizons", "reporting.horizon_pages"],
}


@dataclass(frozen=True)
class FamilyScores:
    """`lines` are those of the family's own tables, by name."""

    hidden_entry_fit: dict[str, float | None] = field(default_factory=dict)
    lines: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def tables(self, scoring: Scoring) -> dict[str, list[dict[str, Any]]]:
        return self.lines

    def findings(self, tables: dict[str, list[dict[str, Any]]]) -> dict[str, str]:
        """Its `tables` in a few sentences, by subject."""
        return {}

    def find_unusable(self, tables: dict[str, list[dict[str, Any]]]) -> dict[str, str]:
        """Return the reason not to use each of the family's results that has one, by subject."""
        return {}

    @classmethod
    def pooled(cls, folds: list[Any]) -> FamilyScores:
        """FIT is a mean over the folds, by their entries; tables gain a column `fold`."""
        fits: list[Any] = [
            fold.hidden_entry_fit
            for fold in folds
            if fold.hidden_entry_fit.get("model") is not None
        ]
        entries = sum(fit["entries"] for fit in fits)
        means = {
            name: sum(fit[name] * fit["entries"] for fit in fits) / entries
            for name in (fits[0] if fits else ())
        }
        lines: dict[str, list[dict[str, Any]]] = {}
        for number, fold in enumerate(folds, 1):
            for name, own in fold.lines.items():
                lines.setdefault(name, []).extend({"fold": number} | line for line in own)
        return cls(means | {"entries": entries} if fits else folds[0].hidden_entry_fit, lines)


def scores_of(
    model: Estimator, cohort: Cohort, train: Cohort | None, scoring: Scoring
) -> FamilyScores:
    register_family(model, "evaluation")
    return family_scores(model, cohort, train, scoring)


def register_family(model: Any, package: str) -> None:
    """Import the modules in which the model's family registers: no other's libraries are loaded."""
    for kind in type(model).__mro__:
        for module in _MODULES.get(kind.__name__, ()):
            if module.startswith(f"{package}."):
                import_module(f"phenocourse.{module}")


@singledispatch
def family_scores(
    model: Estimator, cohort: Cohort, train: Cohort | None, scoring: Scoring
) -> FamilyScores:
    return FamilyScores()


@family_scores.register
def _(model: FactorModel, cohort: Cohort, train: Cohort | None, scoring: Scoring) -> FamilyScores:
    return FamilyScores(hidden_entry_fit(model, cohort))
