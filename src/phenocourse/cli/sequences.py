"""The commands of the sequence models, and subtyping."""

from pathlib import Path
from typing import Annotated, Any

import typer

import phenocourse as pc
from phenocourse.cli.arguments import (
    Data,
    Format,
    Model,
    Out,
    Page,
    Records,
    TrainRecords,
    app,
)
from phenocourse.cli.flags import number_or_auto, with_flags
from phenocourse.cli.printing import note, print_frame
from phenocourse.cli.scoring import training_cohort
from phenocourse.cli.steps import (
    AllowShift,
    check_out,
    check_page,
    method_of,
    model_and_cohort,
    opened,
    write_table,
)
from phenocourse.errors import InputError
from phenocourse.reading_options import ReadOptions

Plan = Annotated[
    list[str] | None,
    typer.Option(help="A treatment's value, such as drug=A, or one for each step: dose=1,1,0."),
]
Seed = Annotated[int, typer.Option(min=0, help="Seed.")]


@app.command()
@with_flags(Reading=ReadOptions)
def forecast(
    model: Model,
    data: Data,
    steps: Annotated[
        int | None, typer.Option(help="Rows ahead, if they are evenly spaced.")
    ] = None,
    horizons: Annotated[
        str | None, typer.Option("--horizons", "--at", help="Times ahead, such as 6mo,1y.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            "--from", help="The origin: forecast those at risk at this time, from nothing later."
        ),
    ] = None,
    plan: Plan = None,
    level: Annotated[float, typer.Option(help="Of the intervals.")] = 0.9,
    only: Annotated[
        list[str] | None, typer.Option(help="Forecast this feature alone. Repeat it for more.")
    ] = None,
    reach: Annotated[
        list[str] | None,
        typer.Option(
            help="Give the risk of reaching this state instead. Repeat it for any of several."
        ),
    ] = None,
    allow_shift: AllowShift = False,
    out: Out = None,
    records: Records = None,
    format: Format = None,
    **flags: Any,
) -> None:
    """Forecast each feature with an interval, or the risk of reaching a state."""
    check_out(out, model, data, records)
    run = method_of(fitted := opened(model), "risk_of" if reach else "forecast")
    if flags["origin"] and not flags["origin"][:1].isalpha() and len(flags["origin"]) < 8:
        raise InputError(
            "--origin sets time zero for reading. To forecast from a time, use --from."
        )
    if reach and only:
        raise InputError("--reach gives a risk, and no features. Drop it, or --only.")
    cohort = model_and_cohort(fitted, data, records, format, flags)[1]
    own: dict[str, Any] = {"state": reach} if reach else {"level": level, "features": only or None}
    own["allow_shift"] = allow_shift
    times = horizons.split(",") if horizons else None
    table = run(cohort, steps=steps, horizons=times, origin=start, treatments=_plan(plan), **own)
    if left := len(cohort) - table["id"].n_unique():
        note(f"  {left:>9,}  records with no row by then, or no longer at risk: no forecast")
    write_table(table, out)


@app.command()
def simulate(
    model: Model,
    records: Annotated[int, typer.Option(help="How many.")] = 100,
    steps: Annotated[int, typer.Option(help="Rows in each, a usual gap apart.")] = 10,
    plan: Plan = None,
    like: Annotated[
        Path | None, typer.Option(help="Real data to compare the new records with.")
    ] = None,
    random_state: Seed = 0,
    out: Annotated[
        Path | None, typer.Option(help="A .pcc cohort, or a CSV, .xlsx or .parquet table.")
    ] = None,
) -> None:
    """Draw new records from a sequence model."""
    check_out(out, model, like)
    if like and not out:
        raise InputError("--like prints a comparison, so the records need --out.")
    cohort = method_of(fitted := opened(model), "sample")(
        records, steps, _plan(plan), random_state=random_state
    )
    if like:
        found = pc.compare_cohorts(model_and_cohort(fitted, like, None, None, {})[1], cohort)
        print_frame("Beside the real data", found.select("feature", "^middle.*$", "^spread.*$"))
        print_frame(
            "Their likeness",
            found.select("feature", "^persistence.*$", "distance", "correlation_gap"),
        )
    if out and out.suffix.lower() == ".pcc":
        cohort.save(out)
    else:
        # With the model's own names, so that it reads the table back.
        table, options = cohort.to_wide(), fitted.reading_.get("options", {})
        own = {
            role: options[role]
            for role in ("id", "time", "follow_up")
            if isinstance(options.get(role), str) and role in table.columns
        }
        write_table(table.rename(own), out)


@app.command()
@with_flags(Reading=ReadOptions)
def subtype(
    model: Model,
    data: Data,
    subtypes: Annotated[str, typer.Option(help="A number, or 'auto'.")] = "auto",
    out: Annotated[
        Path | None, typer.Option(help="Table for each record's subtype: CSV, .xlsx or .parquet.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="File of subtypes, with which 'predict' assigns new records."),
    ] = None,
    random_state: Seed = 0,
    allow_shift: AllowShift = False,
    records: Records = None,
    format: Format = None,
    **flags: Any,
) -> None:
    """Group records by their trajectories under any model."""
    check_out(out, model, data, records)
    check_out(save, model, data, records, out)
    count = number_or_auto(subtypes) or "auto"
    fitted, cohort = model_and_cohort(model, data, records, format, flags)
    found = pc.subtype(fitted, cohort, count, random_state=random_state, allow_shift=allow_shift)
    print_frame("Numbers of subtypes, each fitted to halves of the people", found.search)
    print_frame("Subtypes", found.table)
    for flag in found.flags:
        print(f"Check: {flag}")
    if out:
        write_table(found.predict(cohort, allow_shift=allow_shift), out)
    if save:
        found.save(save)


@app.command()
@with_flags(Reading=ReadOptions)
def compare_treatments(
    model: Model,
    data: Data,
    plan: Annotated[
        list[str],
        typer.Option(
            help=(
                "One for each plan, the reference first: dose=0; 'late: dose=0,1'; 'rule: dose=1 "
                "if glucose > 180 else 0; diet=yes'."
            )
        ),
    ],
    steps: Annotated[
        int | None, typer.Option(help="Rows ahead, if they are evenly spaced.")
    ] = None,
    horizons: Annotated[
        str | None, typer.Option("--horizons", "--at", help="Times ahead, such as 6mo,1y.")
    ] = None,
    start: Annotated[
        str, typer.Option("--from", help="Each record's 'first' or 'last' row, or a time.")
    ] = "first",
    only: Annotated[
        list[str] | None, typer.Option(help="Compare this feature alone. Repeat it for more.")
    ] = None,
    train: Annotated[
        Path | None,
        typer.Option(help="The training data, for support and intervals, if DATA is not it."),
    ] = None,
    train_records: TrainRecords = None,
    refits: Annotated[
        int | None,
        typer.Option(
            help="Refits behind the intervals: by default 104, or 32 of a deep model; 0 for none."
        ),
    ] = None,
    paths: Annotated[int, typer.Option(help="Paths drawn for each record.")] = 32,
    random_state: Seed = 0,
    out: Annotated[Path | None, typer.Option(help="Table for the average effects.")] = None,
    individual: Annotated[
        Path | None, typer.Option(help="Table for each record's effects.")
    ] = None,
    page: Page = None,
    allow_shift: AllowShift = False,
    records: Records = None,
    format: Format = None,
    **flags: Any,
) -> None:
    """Estimate what each of several treatment plans would do."""
    inputs = model, data, records, train, train_records
    check_out(out, *inputs)
    check_out(individual, out, *inputs)
    check_page(page, None, out, individual, *inputs)
    plans = {}
    for words in plan:
        name, _, parts = (
            words.partition(":") if ":" in words.partition("=")[0] else (words, "", words)
        )
        own = _plan([part.strip() for part in parts.split(";")]) or {}
        plans[name.strip()] = {
            key: values[0] if len(values) == 1 else values for key, values in own.items()
        }
    if len(plans) < len(plan):
        raise InputError("Two plans have one name. Name each, as in 'full: dose=1'.")
    fitted, cohort = model_and_cohort(model, data, records, format, flags)
    effects = pc.compare_treatments(
        fitted,
        cohort,
        plans,
        horizons.split(",") if horizons else None,
        steps=steps,
        origin=start,
        features=only or None,
        train=training_cohort(fitted, train, train_records, records, flags),
        refits=refits,
        paths=paths,
        allow_shift=allow_shift,
        random_state=random_state,
    )
    print_frame(
        f"Averages over {effects.people:,} people; effects are against the first plan, with 95% "
        "intervals",
        effects.average.drop("step"),
    )
    print_frame("Support in the data", effects.support)
    print(
        *(f"Check: {flag}" for flag in effects.flags),
        "These are causal effects only if:",
        *(f"- {own}" for own in effects.assumptions),
        sep="\n",
    )
    for table, path in ((effects.average, out), (effects.individual, individual)):
        if path:
            write_table(table, path)
    if page:
        pc.treatment_report(effects, page)


def _plan(given: list[str] | None) -> dict[str, list[str]] | None:
    parts = [entry.partition("=") for entry in given or []]
    if not all(values for _, _, values in parts):
        raise InputError("--plan must look like drug=A, or dose=1,1,0.")
    if len({name.lower() for name, _, _ in parts}) < len(parts):
        raise InputError(
            "--plan gives one treatment twice. To compare plans, use compare-treatments."
        )
    return {
        name: [value.strip() for value in values.split(",")] for name, _, values in parts
    } or None
