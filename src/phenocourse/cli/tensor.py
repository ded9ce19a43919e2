"""The commands of the models that find phenotypes."""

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
    app,
)
from phenocourse.cli.flags import chosen, whole_numbers, with_flags
from phenocourse.cli.printing import (
    print_evaluation,
    print_phenotypes,
    print_ranks,
    print_stability,
    print_summary,
)
from phenocourse.cli.steps import (
    SETTINGS,
    Family,
    Study,
    check_out,
    estimator_for,
    fitted_aloud,
    opened,
    training_data,
    write_table,
)
from phenocourse.errors import InputError, listing
from phenocourse.options import checked
from phenocourse.reading_options import ReadOptions
from phenocourse.tensor.multipar.settings import MultiParSettings
from phenocourse.tensor.parafac2.settings import Parafac2Settings


@app.command()
@with_flags(Model=MultiParSettings)
def study(
    name: Annotated[Study, typer.Argument(help="Which of the two.")],
    data: Annotated[Path, typer.Argument(help="all_hourly_data.h5, or eICU's folder.")],
    out: Annotated[Path | None, typer.Option(help="Model file to write.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Repeat a study of the MULTIPAR paper: fit on 80% of the people, and score on the rest."""
    check_out(out, data)
    model = estimator_for(MultiParSettings, flags)
    checked(model)
    train, test = pc.paper_study(name.value, data, model.random_state)
    evaluation = pc.evaluate(fitted_aloud(model, train), test, train)
    if out:
        model.save(out)
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        print_phenotypes(model.phenotypes())
        print_evaluation(evaluation)


@app.command()
@with_flags(
    Reading=ReadOptions, Parafac2=Parafac2Settings, MultiPar=MultiParSettings, without="rank"
)
def rank(
    data: Data,
    model: Annotated[
        Family | None, typer.Option(help="By default multipar if there are outcomes.")
    ] = None,
    ranks: Annotated[
        str | None, typer.Option(help="Such as 2-8,10,15; by default, rising while they pay.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="CSV file for the table.")] = None,
    plot: Annotated[Path | None, typer.Option(help="PNG, SVG or PDF file for the plot.")] = None,
    repeats: Annotated[
        int, typer.Option(min=0, help="Splits behind each phenotype's stability; 0 skips it.")
    ] = 3,
    records: Records = None,
    format: Format = None,
    **flags: Any,
) -> None:
    """Compare ranks, choose one, and score the stability of its phenotypes."""
    check_out(out, data, records)
    check_out(plot, data, records, out)
    if plot:
        from phenocourse.reporting.plots.ranks import figure_format

        figure_format(plot)
    wanted = None if ranks is None else whole_numbers(ranks, "--ranks")
    cohort = training_data(data, records, format, flags)
    print_summary(cohort.summary())
    has_outcomes = cohort.schema != cohort.schema.without_outcomes()
    family = model or (Family.multipar if has_outcomes else Family.parafac2)
    known = chosen(ReadOptions, flags) | chosen(SETTINGS[family], flags)
    if stray := [
        name for name, value in flags.items() if name not in known and value not in (None, [])
    ]:
        raise InputError(f"{family} has no option {listing(stray)}. Drop it, or set --model.")
    estimator = estimator_for(SETTINGS[family], flags)
    search = pc.choose_rank(estimator, cohort, wanted)
    print_ranks(search)
    if out:
        write_table(search.table(), out)
    if plot:
        pc.plot_ranks(search, plot)
    if repeats:
        fitted = fitted_aloud(estimator.set_params(rank=search.best), cohort, announce=False)
        print_stability(fitted.stability(cohort, repeats))


@app.command()
def phenotypes(
    model: Model,
    out: Out = None,
    top: Annotated[int, typer.Option(help="Terms for each phenotype.")] = 5,
) -> None:
    """Write a model's phenotypes as CSV."""
    check_out(out, model)
    if not hasattr(fitted := opened(model), "phenotypes"):
        raise InputError(
            f"A {type(fitted).__name__} has no phenotypes. Use 'phenocourse describe'."
        )
    write_table(fitted.phenotypes(top), out)
