"""An evaluation in words, for the terminal, the notebook and the report alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from phenocourse.cohort.clock import duration_text
from phenocourse.evaluation.persistence import PERSISTENCE
from phenocourse.evaluation.settings import FEWEST_EVENTS

if TYPE_CHECKING:
    from phenocourse.evaluation.result import Evaluation

METRICS = {
    "prevalence": "prevalence",
    "auroc": "AUROC",
    "auroc_within_sites": "AUROC within sites",
    "auprc": "AUPRC",
    "concordance": "concordance",
    "utility": "utility",
    "always_alarm_utility": "utility of always alarming",
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "brier": "Brier score",
    "observed_over_expected": "observed / expected",
    "r2": "R²",
    "correlation": "correlation",
    "rmse": "RMSE",
    "mae": "mean absolute error",
    "calibration_slope": "calibration slope",
    "calibration_intercept": "calibration intercept",
}
LOWER_IS_BETTER = ("brier", "log_loss", "rmse", "mae")
DATA = {
    "training": "the training data, which flatters the model",
    "overlap unchecked": "not the training cohort itself; any overlap with it is unchecked",
    "held out": "none of them seen in training",
}
GUESSES = {
    "feature_means": "feature means",
    "record_means": "record means",
    "carried_forward": "carrying forward",
}
ALL_FEATURES = "all features"
_NAMED = 8


def title(evaluation: Evaluation) -> str:
    split = f" ({evaluation.split})" if evaluation.split else ""
    data = evaluation.data
    scores = "Retrospective scores" if evaluation.retrospective else "Scores"
    return f"{scores} on {evaluation.records:,} records [{data}]: {DATA[data]}{split}"


def headlines(evaluation: Evaluation) -> dict[str, str]:
    found = {}
    for name in evaluation.outcomes:
        scores = {line["metric"]: line for line in evaluation.lines("scores", name)}
        shown = [
            metric
            for metric in ("auroc_within_sites", "auroc", "auprc", "prevalence", "r2", "rmse")
            if metric in scores
        ]
        words = ", ".join(f"{METRICS[metric]} {estimate(scores[metric])}" for metric in shown)
        if words and (censored_count := evaluation.about[name].get("censored")) is not None:
            words += f"; {censored_count:,} censored before the horizon"
        words += "".join(
            f"; persistence has {METRICS[line['metric']]} {score(line['score'])}"
            for line in evaluation.lines("baselines", name)
            if line["baseline"] == PERSISTENCE and line["metric"] in ("auroc", "r2")
        )
        found[outcome_title(evaluation, name)] = words or too_few(evaluation.outcomes[name])
        if all_rows := describe_all_rows(evaluation, name):
            found[outcome_title(evaluation, name, all_rows=True)] = all_rows
    found |= evaluation.findings
    fit = evaluation.hidden_entry_fit
    return found | (
        {"FIT on hidden entries": f"{score(fit['model'])} ({guesses(fit)})"} if fit else {}
    )


def outcome_title(evaluation: Evaluation, name: str, all_rows: bool = False) -> str:
    """`name` is an outcome or, for all the classes together, a task."""
    of_task = (about for about in evaluation.about.values() if about["task"] == name)
    about = evaluation.about.get(name) or next(of_task, None)
    if about is None:
        return name
    span = about["horizon"] and duration_text(about["horizon"], evaluation.time_unit)
    if span and not about["dynamic"]:
        return f"{name} (no event) at {span}" if about["event_free"] else f"{name} within {span}"
    parts = [name, f"{span} ahead"] if span else [name]
    if about["concurrent"]:
        parts.append("concurrent")
    if about["before_onset"]:
        parts.append("all rows" if all_rows or name not in evaluation.about else "before onset")
    return ", ".join(parts)


def describe_all_rows(evaluation: Evaluation, name: str) -> str:
    """Return the AUROC on all rows of an outcome that is scored before onset, else ''."""
    for line in evaluation.lines("all_rows", name):
        if line["metric"] == "auroc":
            return (
                f"AUROC {estimate(line)}, where persistence (the same as now) has "
                f"{score(line['persistence'])}. This counts the rows in which the outcome has "
                "already begun, and is no measure of early warning."
            )
    return ""


def describe_concurrent(names: list[str], has_dynamic: bool) -> str:
    words = (
        f"Concurrent, not predictive: {', '.join(names)}. The labels describe the same period as "
        "the data."
    )
    if has_dynamic:
        words += (
            " To predict a dynamic outcome, fit with a horizon (--horizon 6h). If its label already"
            " turns 1 ahead of the onset, give label_lead (--label-lead)."
        )
    return words


def list_do_not_use(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return the lead sentence and the reason of each warning not to use the model."""
    return [
        (f"Do not use this model for {outcome_title(evaluation, subject)}.", reason)
        for subject, reason in evaluation.do_not_use.items()
        if subject not in evaluation.too_few
    ]


def people(count: int, least: int = 0) -> str:
    if 0 < count < least:
        return f"under {least} people"
    return "1 person" if count == 1 else f"{count:,} people"


def too_few(counts: Mapping[str, Any], least: int = 0) -> str:
    """Beside a count under `least`, the other is not given: a total would show the first."""
    needed = max(FEWEST_EVENTS, least)
    if "events" not in counts:
        return f"There are labels for {people(counts['people'], least)}; a score needs {needed}."
    had, lacked = counts["people_with_event"], counts["people_without"]
    if min(had, lacked) >= needed or not had + lacked:
        return "Nobody was followed to the horizon, so there is no score."
    sides = {"had the event": had, "did not have the event": lacked}
    small = {words: n for words, n in sides.items() if 0 < n < least}
    found = " and ".join(f"{people(n, least)} {words}" for words, n in (small or sides).items())
    return f"{found.capitalize()}; a score needs {needed} with it, and as many without."


def score(value: float | None, digits: int = 3, sign: str = "") -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}z.{digits}f}" if abs(value) < 10 else f"{value:{sign}.1f}"


def estimate(line: Mapping[str, Any], name: str = "", show: Callable[[Any], str] = score) -> str:
    """Of the columns `estimate`, `lower` and `upper`, or of `name` and its two."""
    value, lower, upper = (
        line[key]
        for key in (
            (name, f"{name}_lower", f"{name}_upper") if name else ("estimate", "lower", "upper")
        )
    )
    if value is None:
        return "-"
    return show(value) if lower is None else f"{show(value)} ({show(lower)} to {show(upper)})"


def difference(line: Mapping[str, Any]) -> str:
    """With more digits where three would hide on which side of zero an end lies."""
    ends = [abs(line[f"difference_{end}"] or 1) for end in ("lower", "upper")]
    digits = 3 + (min(ends) < 5e-4) + (min(ends) < 5e-5)
    return estimate(line, "difference", lambda value: score(value, digits, "+"))


def verdict(line: Mapping[str, Any]) -> str:
    """How the model stands to a baseline."""
    lower, upper = line["difference_lower"], line["difference_upper"]
    if lower is None or lower <= 0 <= upper:
        return "no clear difference"
    return "model better" if (lower > 0) != (line["metric"] in LOWER_IS_BETTER) else "model worse"


def guesses(fits: Mapping[str, float | None]) -> str:
    return ", ".join(f"{words} {score(fits[name])}" for name, words in GUESSES.items())


def flags(telling: Iterable[Mapping[str, Any]], shifts: Iterable[Mapping[str, Any]]) -> list[str]:
    by_outcome: dict[str, list[str]] = {}
    for line in telling:
        if line["flagged"]:
            metric = "AUROC" if line["metric"] == "auroc" else "rank correlation"
            why = (
                "found almost only with the event"
                if line["summary"] == "presence"
                else f"{line['summary']}, {metric} {line['score']:.2f}"
            )
            by_outcome.setdefault(line["outcome"], []).append(f"{line['input']} ({why})")
    found = [
        f"A single input nearly determines {outcome}: {some_of(inputs)}. Check that it is known "
        "at the time of the prediction, and is not a result of the outcome."
        for outcome, inputs in by_outcome.items()
    ]
    if moved := [line["input"] for line in shifts if line["flagged"]]:
        found.append(
            f"Shifted since training, in values or in who is measured: {some_of(moved)}. Check "
            "their units, and whether the patients or the practice differ."
        )
    return found


def sampled_baselines(sampled: Mapping[str, tuple[int, int]]) -> list[str]:
    sizes = [f"{name} ({used:,} of {had:,})" for name, (used, had) in sampled.items()]
    return [
        f"The baselines learnt from a sample of the training examples for {some_of(sizes)}. With "
        "all of them they might do better, so a small lead over them may flatter the model."
    ] * bool(sizes)


def some_of(names: list[str], most: int = _NAMED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def is_shown(evaluation: Evaluation, name: str) -> bool:
    """Of two classes, one says it all; so do the kinds of event, without the chance of none."""
    if name in evaluation.about:
        return not evaluation.about[name]["repeats_others"]
    return sum(about["task"] == name for about in evaluation.about.values()) > 2
