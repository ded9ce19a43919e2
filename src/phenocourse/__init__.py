"""Phenotypes and risks from irregular patient records.

Names load on first use, so that importing the package does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from phenocourse.errors import ConvergenceWarning, InputError

if TYPE_CHECKING:
    from phenocourse import simulate
    from phenocourse.cohort import Cohort
    from phenocourse.core.heads import Head, register_head
    from phenocourse.core.losses import register_loss
    from phenocourse.evaluation.courses import forecast_fans
    from phenocourse.evaluation.patient import describe_patient
    from phenocourse.evaluation.phenotypes import describe_phenotypes
    from phenocourse.evaluation.scoring import evaluate
    from phenocourse.evaluation.subtypes import subtype
    from phenocourse.evaluation.synthetic import compare_cohorts
    from phenocourse.evaluation.treatments import compare_treatments
    from phenocourse.evaluation.validation import cross_validate, hold_out
    from phenocourse.formats import read
    from phenocourse.formats.conversion import convert
    from phenocourse.formats.download import download_physionet2012
    from phenocourse.formats.export import export
    from phenocourse.formats.inspection import inspect
    from phenocourse.horizons.estimator import FusedSparseGroupLasso
    from phenocourse.loading import load
    from phenocourse.reporting import plots
    from phenocourse.reporting.patient import patient_report
    from phenocourse.reporting.plots.ranks import plot_ranks
    from phenocourse.reporting.study import report
    from phenocourse.reporting.treatment_page import treatment_report
    from phenocourse.sequence.deep.estimator import DeepMarkov
    from phenocourse.sequence.hmm.estimator import HiddenMarkov
    from phenocourse.sequence.linear.estimator import LinearStateSpace
    from phenocourse.staging.pseudotime.estimator import Pseudotime
    from phenocourse.staging.sustain.estimator import Sustain
    from phenocourse.studies import paper_study
    from phenocourse.tensor.multipar.estimator import MultiPar
    from phenocourse.tensor.parafac2.estimator import Parafac2
    from phenocourse.tensor.ranks import choose_rank

__version__ = "0.6.0"

_MODULES = {"plots": "reporting.plots", "simulate": "simulate"}
_HOMES = {
    "Cohort": "cohort",
    "DeepMarkov": "sequence.deep.estimator",
    "FusedSparseGroupLasso": "horizons.estimator",
    "Pseudotime": "staging.pseudotime.estimator",
    "Sustain": "staging.sustain.estimator",
    "Head": "core.heads",
    "HiddenMarkov": "sequence.hmm.estimator",
    "LinearStateSpace": "sequence.linear.estimator",
    "subtype": "evaluation.subtypes",
    "MultiPar": "tensor.multipar.estimator",
    "Parafac2": "tensor.parafac2.estimator",
    "choose_rank": "tensor.ranks",
    "download_physionet2012": "formats.download",
    "compare_cohorts": "evaluation.synthetic",
    "compare_treatments": "evaluation.treatments",
    "convert": "formats.conversion",
    "cross_validate": "evaluation.validation",
    "describe_phenotypes": "evaluation.phenotypes",
    "evaluate": "evaluation.scoring",
    "forecast_fans": "evaluation.courses",
    "hold_out": "evaluation.validation",
    "export": "formats.export",
    "inspect": "formats.inspection",
    "load": "loading",
    "paper_study": "studies",
    "plot_ranks": "reporting.plots.ranks",
    "report": "reporting.study",
    "patient_report": "reporting.patient",
    "treatment_report": "reporting.treatment_page",
    "describe_patient": "evaluation.patient",
    "read": "formats",
    "register_head": "core.heads",
    "register_loss": "core.losses",
}

__all__ = [
    "Cohort",
    "ConvergenceWarning",
    "DeepMarkov",
    "FusedSparseGroupLasso",
    "Head",
    "HiddenMarkov",
    "InputError",
    "LinearStateSpace",
    "MultiPar",
    "Parafac2",
    "Pseudotime",
    "Sustain",
    "choose_rank",
    "compare_cohorts",
    "compare_treatments",
    "convert",
    "cross_validate",
    "describe_patient",
    "describe_phenotypes",
    "download_physionet2012",
    "evaluate",
    "export",
    "forecast_fans",
    "hold_out",
    "inspect",
    "load",
    "paper_study",
    "patient_report",
    "plot_ranks",
    "plots",
    "read",
    "register_head",
    "register_loss",
    "report",
    "simulate",
    "subtype",
    "treatment_report",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"phenocourse.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'phenocourse' has no attribute {name!r}")
    return getattr(import_module(f"phenocourse.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
