"""`phenocourse fit`: one command for each estimator, made from its settings."""

from pathlib import Path
from typing import Any

import typer

import phenocourse as pc
from phenocourse.cli.arguments import Data, Format, ModelOut, Page, Records, fit_app
from phenocourse.cli.flags import chosen, with_flags
from phenocourse.cli.printing import note, print_model
from phenocourse.cli.scoring import Splitting, score_itself, this_command
from phenocourse.cli.steps import check_out, check_page, estimator_for, fitted_aloud, training_data
from phenocourse.evaluation.settings import Scoring
from phenocourse.horizons.settings import FusedSparseGroupLassoSettings
from phenocourse.options import checked
from phenocourse.reading_options import ReadOptions
from phenocourse.sequence.settings import (
    DeepMarkovSettings,
    HiddenMarkovSettings,
    LinearStateSpaceSettings,
)
from phenocourse.staging.pseudotime.settings import PseudotimeSettings
from phenocourse.staging.sustain.settings import SustainSettings
from phenocourse.tensor.multipar.settings import MultiParSettings
from phenocourse.tensor.parafac2.settings import Parafac2Settings


def add_fit_command(name: str, settings: type, help: str, scoring: bool = True) -> None:
    """`phenocourse fit NAME`, for the estimator whose parameters are `settings`."""
    panels = {"Reading": ReadOptions, "Model": settings, "Split": Splitting}

    @fit_app.command(name, help=help)
    @with_flags("", **panels, **{"Scoring": Scoring} if scoring else {})
    def _(
        data: Data,
        out: ModelOut,
        records: Records = None,
        format: Format = None,
        page: Page = None,
        **flags: Any,
    ) -> None:
        for_scoring = flags if scoring else {"random_state": flags["random_state"]}
        _fit_and_save(settings, data, out, records, format, page, flags, for_scoring)


def _fit_and_save(
    settings: type,
    data: Path,
    out: Path,
    records: Path | None,
    format: str | None,
    page: Path | None,
    flags: dict[str, Any],
    for_scoring: dict[str, Any],
) -> None:
    check_out(out, data, records)
    check_page(page, None, data, records, out)
    if flags.get("checkpoint"):
        check_out(Path(flags["checkpoint"]), data, records, out, page)
    split = Splitting.of(flags)
    Scoring.of(chosen(Scoring, for_scoring))
    checked(settings(**chosen(settings, flags)))
    cohort = training_data(data, records, format, flags)
    split.check(cohort, for_scoring)
    model = fitted_aloud(estimator_for(settings, flags), cohort)
    model.save(out)
    print_model(model)
    note(f"Saved {out}.")
    if model.result_.status == "interrupted":
        raise typer.Exit(130)
    evaluation = score_itself(model, cohort, split, for_scoring)
    if page:
        pc.report(model, cohort, page, evaluation=evaluation, command=this_command())
        note(f"Wrote {page}.")


add_fit_command(
    "multipar",
    MultiParSettings,
    "Find phenotypes that predict outcomes, and score the fit on held-out people.",
)
add_fit_command("parafac2", Parafac2Settings, "Find phenotypes, with no outcomes.", scoring=False)
add_fit_command(
    "hmm",
    HiddenMarkovSettings,
    "Find the states through which people pass: a hidden Markov or multi-state model.",
)
add_fit_command(
    "linear", LinearStateSpaceSettings, "Fit a linear state-space model, for forecasts of markers."
)
add_fit_command(
    "deep", DeepMarkovSettings, "Fit a Deep Markov Model, with a linear, gated or PK/PD transition."
)
add_fit_command(
    "sustain",
    SustainSettings,
    "Find subtypes and stages of a disease, from one visit a person.",
    scoring=False,
)
add_fit_command(
    "pseudotime", PseudotimeSettings, "Order samples that have no clock, along a branching path."
)
add_fit_command(
    "lasso",
    FusedSparseGroupLassoSettings,
    "Find the baseline measures that predict a score at several horizons.",
)
