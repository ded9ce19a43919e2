"""The steps that several commands share."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import phenocourse as pc
from phenocourse.cli.flags import chosen
from phenocourse.cli.printing import (
    note,
    print_summary,
)
from phenocourse.errors import InputError, listing
from phenocourse.files.disk import existing
from phenocourse.reading_options import ReadOptions
from phenocourse.tensor.multipar.settings import MultiParSettings
from phenocourse.tensor.parafac2.settings import Parafac2Settings

if TYPE_CHECKING:
    import polars as pl

AllowShift = Annotated[
    bool,
    typer.Option(
        "--allow-shift", help="Continue although the data does not match the model's inputs."
    ),
]


class Result(StrEnum):
    risks = "risks"
    risks_over_time = "risks-over-time"
    risks_by_horizon = "risks-by-horizon"
    explanations = "explanations"
    trajectories = "trajectories"
    strengths = "strengths"
    reconstruction = "reconstruction"
    filtered = "filtered"
    smoothed = "smoothed"
    paths = "paths"
    filled = "filled"
    mechanisms = "mechanisms"
    therapy_lines = "therapy-lines"
    likelihoods = "likelihoods"


class Study(StrEnum):
    mimic_extract = "mimic-extract"
    eicu = "eicu"


class Family(StrEnum):
    multipar = "multipar"
    parafac2 = "parafac2"


SETTINGS: dict[str, type] = {"multipar": MultiParSettings, "parafac2": Parafac2Settings}
_METHODS = {
    Result.risks: "predict",
    Result.risks_over_time: "predict_over_time",
    Result.risks_by_horizon: "predict_by_horizon",
    Result.explanations: "explain",
    Result.trajectories: "trajectories",
    Result.strengths: "transform",
    Result.reconstruction: "reconstruct",
    Result.filtered: "filter",
    Result.smoothed: "smooth",
    Result.paths: "paths",
    Result.mechanisms: "mechanisms",
    Result.therapy_lines: "therapy_lines",
    Result.filled: "fill_gaps",
    Result.likelihoods: "log_likelihood",
}


def training_data(
    data: Path, records: Path | None, format: str | None, flags: dict[str, Any]
) -> pc.Cohort:
    """--horizon is the cohort's, and MultiPar takes it from there; a saved cohort's is fixed."""
    from phenocourse.formats.reader import format_of

    options = chosen(ReadOptions, flags)
    format = format_of(existing(data), format, ReadOptions.of(options))
    if format == "cohort":
        options.pop("horizon", None)
    else:
        flags["horizon"] = None
    return pc.read(data, format, records=records, purpose="fit", **options)


def estimator_for(settings: type, flags: dict[str, Any]) -> Any:
    return getattr(pc, settings.__name__.removesuffix("Settings"))(**chosen(settings, flags))


def result_table(
    model: Any, cohort: pc.Cohort, result: Result, horizons: list[str] | None, allow_shift: bool
) -> pl.DataFrame:
    import polars as pl

    from phenocourse.core.input_checks import InputCheck
    from phenocourse.core.input_validation import mark_unmeasured

    if not hasattr(model, _METHODS[result]):
        known = [str(name) for name, method in _METHODS.items() if hasattr(model, method)]
        lacks = f"outcomes, and so no {result}" if result.startswith("risks") else result
        raise InputError(f"A {type(model).__name__} has no {lacks}. Choose from {listing(known)}.")
    method = getattr(model, _METHODS[result])
    found = method(cohort, *([horizons] if horizons else []), allow_shift=allow_shift)
    if isinstance(found, pl.DataFrame):
        return found
    if result == Result.strengths:
        table = pl.DataFrame(
            {"id": cohort.ids} | {f"phenotype_{r}": s for r, s in enumerate(found.T, 1)}
        )
    elif result == Result.likelihoods:
        table = pl.DataFrame({"id": cohort.ids, "log_likelihood": found})
    else:
        table = found.to_long()
    check = InputCheck.scan(model, cohort, uses_window=result == Result.strengths)
    return mark_unmeasured(table, check.unmeasured_ids)


def fitted_aloud(model: Any, cohort: pc.Cohort, announce: bool = True) -> Any:
    read = cohort.summary()
    if announce:
        print_summary(read)
    with warnings.catch_warnings(action="ignore", category=pc.ConvergenceWarning):
        model.fit(cohort)
    summary = getattr(model, "summary_", None) or model.summary(cohort)
    print_summary({reason: n for reason, n in summary.items() if reason not in read})
    note(model.result_.message)
    if cohort.reads_whole_records and model.schema_.static_outcomes and model.tasks_:
        note(cohort.schema.design.whole_record_warning)
    if model.result_.status == "diverged":
        note("Nothing was saved.")
        raise typer.Exit(1)
    return model


def opened(path: Path) -> Any:
    return model_of(pc.load(path))


def model_of(saved: Any) -> Any:
    """A file may hold subtypes, with their model inside."""
    return getattr(saved, "model", saved)


def model_and_cohort(
    model: Any,
    data: Path,
    records: Path | None,
    format: str | None,
    flags: dict[str, Any],
    purpose: str | None = None,
) -> tuple[Any, pc.Cohort]:
    fitted = model if hasattr(model, "schema_") else opened(model)
    cohort = pc.read(
        data, format, records=records, like=fitted, purpose=purpose, **chosen(ReadOptions, flags)
    )
    print_summary(fitted.summary(cohort))
    return fitted, cohort


def check_out(out: Path | None, *inputs: Path | None) -> None:
    if out:
        from phenocourse.formats.overwrite import check_output_file

        check_output_file(out, inputs)


def check_page(page: Path | None, export: Path | None, *inputs: Path | None) -> None:
    if page:
        from phenocourse.reporting.document import check_places

        check_places(page, export, inputs)


def write_table(table: pl.DataFrame, out: Path | None) -> None:
    from phenocourse.files import writing

    if out:
        writing.write_table(table, out)
    else:
        sys.stdout.write(writing.csv_text(table))


def method_of(model: Any, name: str) -> Any:
    if not hasattr(model, name):
        raise InputError(
            f"A {type(model).__name__} has no {name.replace('_', ' ')}. Fit another kind of model."
        )
    return getattr(model, name)
