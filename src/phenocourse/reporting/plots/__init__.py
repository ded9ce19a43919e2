"""Every figure of a report. Each draws on `ax`, or on a new figure, and returns the axes."""

from phenocourse.reporting.plots.horizons import stability_map, weight_map
from phenocourse.reporting.plots.patient import patient_phenotypes, patient_risk, reasons
from phenocourse.reporting.plots.performance import (
    baselines,
    calibration,
    net_benefit,
    over_time,
    precision_recall,
    roc,
    subgroups,
)
from phenocourse.reporting.plots.phenotypes import survival, trajectories, weights
from phenocourse.reporting.plots.pseudotime import pseudotime_tree, pseudotime_trend
from phenocourse.reporting.plots.sequences import (
    fans,
    forecast,
    loadings,
    occupancy,
    patient_states,
    state_profiles,
    subtype_curves,
    transitions,
)
from phenocourse.reporting.plots.sustain import positional_variance, stage_probabilities
from phenocourse.reporting.plots.training import stopping_score, task_weights, training_losses
from phenocourse.reporting.plots.treatments import plans, treatment_effects

__all__ = [
    "baselines",
    "calibration",
    "fans",
    "forecast",
    "loadings",
    "net_benefit",
    "occupancy",
    "over_time",
    "patient_phenotypes",
    "patient_risk",
    "patient_states",
    "plans",
    "positional_variance",
    "precision_recall",
    "pseudotime_tree",
    "pseudotime_trend",
    "reasons",
    "roc",
    "stability_map",
    "stage_probabilities",
    "state_profiles",
    "stopping_score",
    "subgroups",
    "subtype_curves",
    "survival",
    "task_weights",
    "training_losses",
    "trajectories",
    "transitions",
    "treatment_effects",
    "weight_map",
    "weights",
]
