"""The commands that serve any model. `pc` loads its names on first use."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import phenocourse as pc
from phenocourse.cli.arguments import (
    Data,
    Format,
    Json,
    Model,
    Out,
    Records,
    Train,
    TrainRecords,
    app,
)
from phenocourse.cli.flags import chosen, number_or_auto, with_flags
from phenocourse.cli.printing import (
    note,
    print_evaluation,
    print_phenotypes,
)
from phenocourse.cli.scoring import Splitting, scored, this_command, training_cohort
from phenocourse.cli.steps import (
    AllowShift,
    Result,
    check_out,
    check_page,
    fitted_aloud,
    model_and_cohort,
    model_of,
    result_table,
    write_table,
)
from phenocourse.errors import InputError
from phenocourse.evaluation.settings import SMALLEST_COUNT, Scoring
from phenocourse.reading_options import ReadOptions


def _print_version(wanted: bool) -> None:
    if wanted:
        print(pc.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Phenotypes and calibrated risks from irregular patient records."""


@app.command()
def demo(
    records: Annotated[int, typer.Option(min=200, max=100_000, help="Stays to simulate.")] = 3000,
    random_state: Annotated[int, typer.Option(min=0, help="Seed.")] = 0,
    out: Annotated[Path, typer.Option(help="HTML file for the report.")] = Path("demo-report.html"),
) -> None:
    """Fit a simulated ICU cohort, score it on unseen patients, and write the report."""
    check_page(out, None)
    simulation = pc.simulate.icu(records, random_state, prediction_time=23)
    train, test = simulation.cohort.split(test=1 / 3, random_state=random_state)
    note(
        f"Simulated {records:,} ICU stays with {len(simulation.phenotypes)} syndromes; fitting "
        f"{len(train):,} of them."
    )
    model = fitted_aloud(pc.MultiPar(len(simulation.phenotypes), random_state=random_state), train)
    print_phenotypes(model.phenotypes())
    recovery = simulation.recovery(model.components_, model.columns_)
    print(
        "Cosine with the planted syndromes: "
        + ", ".join(f"{name} {cosine:.2f}" for name, cosine in recovery.items()),
        end="\n\n",
    )
    evaluation = pc.evaluate(model, test, train, random_state=random_state)
    print_evaluation(evaluation)
    pc.report(
        model,
        test,
        out,
        train,
        evaluation=evaluation,
        title="A simulated ICU",
        command=this_command(),
    )
    note(f"Wrote the report to {out}. Open it in a browser.")


@app.command()
@with_flags(Reading=ReadOptions)
def predict(
    model: Model,
    data: Data,
    out: Out = None,
    result: Annotated[
        Result | None, typer.Option(help="By default risks, or else the first that the model has.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(help="Time to event: horizons to give risks for, such as 1y,5y.")
    ] = None,
    allow_shift: AllowShift = False,
    records: Records = None,
    format: Format = None,
    **flags: Any,
) -> None:
    """Write a model's results for new records as CSV. It reads them as it read its own."""
    check_out(out, model, data, records)
    saved = pc.load(model)
    # Predictions need no labels, so those are not read. A timed death is part of the data, though.
    unlabelled = {} if getattr(model_of(saved), "death", None) else {"outcomes": [""]}
    fitted, cohort = model_and_cohort(model_of(saved), data, records, format, flags | unlabelled)
    if fitted is not saved and not (result or at):
        write_table(saved.predict(cohort, allow_shift=allow_shift), out)
        return
    tasks = fitted.tasks_
    usual = Result.filtered if hasattr(fitted, "filter") else Result.trajectories
    if tasks:
        usual = Result.risks_over_time if tasks[0].dynamic else Result.risks
    elif hasattr(fitted, "places_rows"):
        usual = Result.risks_over_time if cohort.lengths.max() > 1 else Result.risks
    if at and result not in (None, Result.risks_by_horizon):
        raise InputError("--at gives risks by horizon. Drop it, or --result.")
    result = Result.risks_by_horizon if at else result
    horizons = at.split(",") if at else None
    write_table(result_table(fitted, cohort, result or usual, horizons, allow_shift), out)
    if result is None and tasks and usual == Result.risks and tasks[-1].dynamic:
        note("For the dynamic outcomes, add --result risks-over-time.")


@app.command()
@with_flags(Reading=ReadOptions, Split=Splitting, Scoring=Scoring)
def evaluate(
    model: Model,
    data: Data,
    records: Records = None,
    format: Format = None,
    train: Train = None,
    train_records: TrainRecords = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Score a model, with intervals, baselines, and checks for leaks and shifts."""
    fitted, cohort = model_and_cohort(model, data, records, format, flags, _purpose(flags))
    known = training_cohort(fitted, train, train_records, records, flags)
    evaluation = scored(fitted, cohort, known, flags)
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        print_evaluation(evaluation)


@app.command()
@with_flags(Reading=ReadOptions, Split=Splitting, Scoring=Scoring)
def report(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(help="HTML file to write.")] = Path("report.html"),
    records: Records = None,
    format: Format = None,
    train: Train = None,
    train_records: TrainRecords = None,
    export: Annotated[
        Path | None, typer.Option(help="A folder for every figure as SVG and table as CSV.")
    ] = None,
    min_count: Annotated[
        int, typer.Option(min=0, help="Hide counts of people under this; 0 shows all.")
    ] = SMALLEST_COUNT,
    repeats: Annotated[
        int, typer.Option(min=0, help="Splits behind each phenotype's stability; 0 skips it.")
    ] = 1,
    subtypes: Annotated[
        str | None,
        typer.Option(help="Add subtypes: a number, or 'auto'. A file of subtypes has its own."),
    ] = None,
    title: Annotated[str | None, typer.Option(help="The page's title.")] = None,
    patient: Annotated[
        str | None, typer.Option(help="Write the page of the record with this id instead.")
    ] = None,
    show_id: Annotated[bool, typer.Option("--show-id", help="Put that id on its page.")] = False,
    allow_shift: AllowShift = False,
    **flags: Any,
) -> None:
    """Write one HTML page with the findings, tables and figures for a paper."""
    check_page(out, export, model, data, records, train, train_records)
    if patient is not None:
        if train or title or chosen(Splitting, flags) or chosen(Scoring, flags):
            raise InputError(
                "A patient's page has no scores or title. Drop those flags, or --patient."
            )
        fitted, cohort = model_and_cohort(model, data, records, format, flags | {"outcomes": [""]})
        pc.patient_report(
            fitted, cohort, patient, out, show_id=show_id, export=export, allow_shift=allow_shift
        )
        note(f"Wrote {out}. It holds patient data.")
        return
    if show_id:
        raise InputError("--show-id needs --patient: the report of a cohort has no ids.")
    saved = pc.load(model)
    fitted, cohort = model_and_cohort(
        model_of(saved), data, records, format, flags, _purpose(flags)
    )
    if Splitting.of(flags).is_asked and not fitted.is_fitted_to(cohort):
        raise InputError("A report with a split needs the model's own training data as DATA.")
    known = training_cohort(fitted, train, train_records, records, flags)
    evaluation = scored(fitted, cohort, known, flags)
    print_evaluation(evaluation)
    pc.report(
        fitted,
        cohort,
        out,
        known,
        evaluation=evaluation,
        export=export,
        min_count=min_count,
        repeats=repeats,
        subtypes=number_or_auto(subtypes) or (None if saved is fitted else saved),
        title=title,
        command=this_command(),
    )
    note(f"Wrote {out}" + (f" and {export}." if export else "."))


def _purpose(flags: dict[str, Any]) -> str:
    """A split of our own is made inside a format's training data."""
    return "fit" if Splitting.of(flags).is_asked else "evaluate"
