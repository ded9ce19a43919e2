"""Figures of one record."""

import polars as pl
from matplotlib.axes import Axes

from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation.patient import Patient
from phenocourse.reporting.plots.style import (
    BLUE,
    GREY,
    RED,
    framed,
    legend,
    line_style,
    name_rows,
    time_label,
)

_REASONS = 8


def patient_phenotypes(patient: Patient, ax: Axes | None = None) -> Axes:
    """The activity of the record's leading phenotypes."""
    ax, rows = (
        framed(ax, "Leading phenotypes", time_label(_checked(patient).time_unit), "Activity"),
        patient.activity,
    )
    leading = (
        patient.phenotypes.filter(pl.col("phenotype").is_in(patient.leading))
        .select("phenotype", "name")
        .rows()
    )
    drawn = [
        ax.plot(rows["time"], rows[f"phenotype_{r}"], marker=".", markersize=3, **line_style(n))[0]
        for n, (r, _) in enumerate(leading)
    ]
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + 0.5 * (high - low))
    legend(ax, drawn, [f"{r}: {name}" for r, name in leading], "upper left")
    return ax


def patient_risk(
    patient: Patient, outcome: str | None = None, ax: Axes | None = None, by_horizon: bool = False
) -> Axes:
    """What was predicted from the rows up to each time; or for a time to event, `by_horizon`."""
    lines = _of(
        _checked(patient).by_horizon if by_horizon else _checked(patient).over_time, outcome
    )
    name = lines["outcome"][0]
    is_risk = name not in patient.continuous
    x = time_label(patient.time_unit, "after the prediction" if by_horizon else "")
    ax = framed(ax, name, x, "Risk" if is_risk else "Prediction", "y" * is_risk)
    ax.plot(lines["horizon" if by_horizon else "time"], lines["prediction"], ".-", color=BLUE)
    if is_risk:
        ax.set_ylim(0, min(max(1.15 * lines["prediction"].to_numpy().max(), 0.1), 1.02))
    return ax


def reasons(patient: Patient, outcome: str | None = None, ax: Axes | None = None) -> Axes:
    """The terms that move this prediction furthest from that of an average record."""
    lines = _of(_checked(patient).reasons, outcome).head(_REASONS)
    ax = framed(ax, lines["outcome"][0], "Lowers  ←  contribution  →  raises")
    colours = [RED if value > 0 else BLUE for value in lines["contribution"]]
    ax.barh(name_rows(ax, lines["term"].to_list()), lines["contribution"], color=colours)
    ax.axvline(0, color=GREY, linewidth=0.8)
    return ax


def _checked(patient: Patient) -> Patient:
    if not isinstance(patient, Patient):
        raise InputError("This figure takes what describe_patient returns.")
    return patient


def _of(frame: pl.DataFrame, outcome: str | None) -> pl.DataFrame:
    if frame.is_empty():
        raise InputError("The model has no outcome for this figure.")
    known = frame["outcome"].unique(maintain_order=True).to_list()
    if (outcome := outcome or known[0]) not in known:
        raise InputError(f"There is no such figure for {outcome!r}. {suggestion(outcome, known)}")
    return frame.filter(pl.col("outcome") == outcome)
