"""Tables for the terminal. Users' text is printed as typed, never as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import polars as pl

    from phenocourse.evaluation.result import Evaluation
    from phenocourse.tensor.ranks import RankSearch

_RANK_COLUMNS = {
    "rank": "rank",
    "hidden_entry_fit": "hidden FIT",
    "core_consistency": "core consistency",
    "stability": "stability",
    "least_stable": "least stable",
    "validation": "validation",
}
_MOST_LINES = 40
_SIZES = ("records", "people", "rows", "features")


def note(text: str) -> None:
    print(text, file=sys.stderr)


def print_summary(summary: Mapping[str, int]) -> None:
    if "records" in summary:
        note("Read " + ", ".join(f"{summary[size]:,} {size}" for size in _SIZES) + ".")
    for reason, count in summary.items():
        if reason not in _SIZES:
            note(f"  {count:>9,}  {reason}")


def print_model(model: Any) -> None:
    if hasattr(model, "phenotypes"):
        if model.ranks_:
            print_ranks(model.ranks_)
        print_phenotypes(model.phenotypes())
        return
    if tables := model.tables():
        for title, table in tables.items():
            print_frame(title, table)
        return
    if model.search_ is not None:
        print_frame("Sizes, by the log-likelihood of a held-out person", model.search_)
    if hasattr(model, "elbo"):
        print(
            *(
                f"{name.capitalize()}: {words}"
                for name, words in model._facts().items()
                if words and name != "fit"
            ),
            sep="\n",
        )
        return
    if hasattr(model, "loadings"):
        print_frame("Loadings and noise, in standard deviations", model.loadings())
        return
    unit = model.schema_.time_unit or "time units"
    if not model.observed or len(model.schema_.features) > 1:
        print_frame(
            "Each state's means", model.profiles().pivot("state", index="feature", values="mean")
        )
    rates = model.rates()
    if "rate" in rates.columns:
        print_frame(f"Rates for each {unit.removesuffix('s')}, with 95% intervals", rates)
    else:
        print_frame("Chances in one step, from each state to each", rates.pivot("to", index="from"))
    print_frame(f"Mean stays, in {unit}", model.sojourn_times())
    print_frame("Effects of one unit on the transitions", model.effects())
    if model.misclassified:
        print_frame("How states are recorded", model.misclassification())
    estimates = rates[:, 2], model.sojourn_times()["mean"], model.effects()["ratio"]
    if any(column.has_nulls() for column in (*estimates, model.profiles()["mean"])):
        print("A dash in place of an estimate: the value is not identified by the training data.")


def print_frame(title: str, frame: pl.DataFrame) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return value_text(value)
        return "-" if value is None else "yes" * value if isinstance(value, bool) else str(value)

    if len(frame):
        print(title + f" (the first {_MOST_LINES} of {len(frame):,})" * (len(frame) > _MOST_LINES))
        words = [at for at, kind in enumerate(frame.dtypes) if not kind.is_numeric()]
        print_table(
            [name.replace("_", " ") for name in frame.columns],
            (list(map(cell, line)) for line in frame.head(_MOST_LINES).rows()),
            *words,
        )


def print_phenotypes(phenotypes: pl.DataFrame) -> None:
    lines, has_means = [], "mean" in phenotypes.columns
    for (number,), terms in phenotypes.group_by("phenotype", maintain_order=True):
        leading = terms.filter(3 * terms["weight"] >= terms["weight"].max())
        described = [
            f"{t['feature']} {t['direction']} "
            + (
                f"({value_text(t['mean'])} vs {value_text(t['overall_mean'])})"
                if has_means
                else f"({t['weight']:.2f})"
            )
            for t in leading.iter_rows(named=True)
        ]
        share = [f"{terms['share'][0]:.0%}"] if has_means else []
        lines.append((number, *share, ", ".join(described)))
    brackets = "the mean in the records that it dominates vs in all" if has_means else "the weight"
    print(f"Phenotypes (in brackets: {brackets})")
    print_table(["", *["dominates"] * has_means, "leading features"], lines, 1 + has_means)


def print_ranks(search: RankSearch) -> None:
    from phenocourse.evaluation.wording import guesses

    table = search.table()
    columns = [name for name in _RANK_COLUMNS if name in table.columns]
    lines = [
        [
            *(_score(line[name]) for name in columns),
            ", ".join(mark for mark in ("chosen", "degenerate") if line[mark]),
        ]
        for line in table.iter_rows(named=True)
    ]
    print("Ranks, each fitted to either half of the people and tried on the other")
    print_table([*map(_RANK_COLUMNS.__getitem__, columns), ""], lines, len(columns))
    print(f"Hidden-entry FIT of plain guesses: {guesses(search.baselines)}")
    print(f"Chosen rank: {search.best}. {search.doubt}".rstrip(), end="\n\n")


def print_stability(stability: pl.DataFrame) -> None:
    print("Stability of each phenotype between halves (1 is identical; distrust those under 0.9)")
    lines = [(number, _score(score), name) for number, name, score in stability.iter_rows()]
    print_table(["", "stability", "phenotype"], lines, 2)


def print_evaluation(evaluation: Evaluation) -> None:
    from phenocourse.evaluation import wording

    print(wording.title(evaluation))
    for warning in wording.list_do_not_use(evaluation):
        Console().print(Text(" ".join(warning), "bold red"), soft_wrap=True)
    for reason, count in evaluation.left_out.items():
        print(f"{count:,} {reason}")
    for name in dict.fromkeys(
        [*evaluation.outcomes, *(line["outcome"] for line in evaluation.lines("scores"))]
    ):
        if wording.is_shown(evaluation, name):
            _print_outcome(evaluation, name)
    if evaluation.unlabelled:
        print(f"No labels, so not scored: {', '.join(evaluation.unlabelled)}")
    for name, count in evaluation.other_classes.items():
        print(
            f"{count:,} labels of {name} are classes unknown to the model, scored as none of its "
            "own"
        )
    if fit := evaluation.hidden_entry_fit:
        print(
            f"FIT on {_score(fit['entries'])} hidden entries: {_score(fit['model'])} "
            f"({wording.guesses(fit)})"
        )
    for name, words in evaluation.findings.items():
        print(f"{name}: {words}")
    if "forecasts" in evaluation.tables:
        columns = [
            "feature",
            "ahead",
            "rmse",
            "last_value_rmse",
            "crps",
            "last_value_crps",
            "coverage",
        ]
        print_frame(
            "\nForecasts, by rows ahead",
            evaluation.table("forecasts").select(columns).drop_nulls("rmse"),
        )
    if "baselines" in evaluation.skipped:
        print(f"Fitted baselines. {evaluation.skipped['baselines']}")
    for flag in evaluation.flags:
        print(f"Check: {flag}")


def _print_outcome(evaluation: Evaluation, name: str) -> None:
    from phenocourse.evaluation import wording

    title, counts = wording.outcome_title(evaluation, name), evaluation.outcomes.get(name, {})
    if name in evaluation.too_few:
        print(f"\n{title}: {wording.too_few(counts)}\n")
        _print_all_rows(evaluation, name)
        return
    sizes = [f"{counts[size]:,} {size}" for size in ("events", "labels") if size in counts]
    lost = 0
    if evaluation.about.get(name, {}).get("kind") == "time to event":
        lost = counts["people"] - counts["people_with_event"] - counts["people_without"]
    censored = f", {lost:,} censored before then" * (lost > 0)
    print(f"\n{title}: {' in '.join(sizes) or 'all classes'}{censored}")
    scores = {line["metric"]: wording.estimate(line) for line in evaluation.lines("scores", name)}
    lines = [
        (words, scores[metric]) for metric, words in wording.METRICS.items() if metric in scores
    ]
    print_table(["", "estimate (95% interval)"], lines, 0)
    if compared := evaluation.lines("baselines", name):
        shown = list(
            dict.fromkeys(line["metric"] for line in compared if line["metric"] != "brier")
        )[:3]
        rows = [
            (
                wording.METRICS[metric],
                line["baseline"],
                _score(line["score"]),
                wording.difference(line),
                wording.verdict(line),
            )
            for metric in shown
            for line in compared
            if line["metric"] == metric
        ]
        print_table(["", "baseline", "its score", "model less baseline", ""], rows, 0, 1, 4)
    _print_all_rows(evaluation, name)


def _print_all_rows(evaluation: Evaluation, name: str) -> None:
    from phenocourse.evaluation import wording

    if words := wording.describe_all_rows(evaluation, name):
        title = wording.outcome_title(evaluation, name, all_rows=True)
        print(f"{title} ({evaluation.about[name]['rows_after_onset']:,} more labels): {words}\n")


def print_table(header: Sequence[str], lines: Iterable[Sequence[Any]], *text_columns: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for position, title in enumerate(header):
        is_text = position in text_columns
        table.add_column(
            Text(title),
            justify="left" if is_text else "right",
            no_wrap=not is_text,
            overflow="fold",
        )
    for line in lines:
        table.add_row(*(Text(str(cell)) for cell in line))
    Console(width=None if sys.stdout.isatty() else 110).print(table)


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def value_text(value: float | None) -> str:
    return "too few" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
