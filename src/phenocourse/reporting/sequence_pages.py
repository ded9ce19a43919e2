"""A sequence model's report: which sections each kind has, and how the fit went."""

from functools import partial

from phenocourse.core.ascent import AscentResult
from phenocourse.evaluation.wording import estimate, score
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import MOST_LISTED, Block, Group, Plot, Section, Table, Text
from phenocourse.reporting.context import Context, percent
from phenocourse.reporting.families import FamilyPages, family_pages
from phenocourse.reporting.forecast_pages import forecast_blocks, forecast_findings
from phenocourse.reporting.state_pages import (
    heat_size,
    state_blocks,
    state_findings,
)
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.hmm.estimator import HiddenMarkov
from phenocourse.sequence.linear.estimator import LinearStateSpace

_TRIPOD = {
    "11": (
        "A missing value drops out of the likelihood, which assumes that it is missing at "
        "random. No record is excluded for one."
    ),
    "12b": (
        "Skewed markers enter as logs. Outcomes are predicted by a ridge regression on the "
        "filtered state, its mean so far, the treatments and the covariates."
    ),
    "13": "The model used no resampling or class weights.",
}


@family_pages.register
def _(model: HiddenMarkov, context: Context) -> FamilyPages:
    living = len(model.states_) - model._engine.has_death
    time = "continuous" if model.preparation_.clock.is_continuous else "discrete"
    kind = (
        "multi-state"
        if model.params_["observed"] and not model.params_["misclassified"]
        else "hidden Markov"
    )
    words = (
        f"HiddenMarkov, a {kind} model with {living} "
        f"state{'s' * (living > 1)}{' and death' * model._engine.has_death} in {time} time"
    )
    return _pages(
        model,
        context,
        words,
        list(state_findings(model)),
        Section("States", list(state_blocks(model, context))),
    )


@family_pages.register
def _(model: LinearStateSpace, context: Context) -> FamilyPages:
    caption = (
        "How far each feature moves with each latent, in standard deviations. Latents are a "
        "convenience, not things in the body."
    )
    table = model.loadings()
    plot = Plot(
        "loadings",
        caption,
        partial(plots.loadings, model),
        table,
        heat_size(len(table), model.latent_),
    )
    words = f"LinearStateSpace, with {model.latent_} latent{'s' * (model.latent_ > 1)}"
    return _pages(model, context, words, [], Section("Latents", [plot]))


@family_pages.register
def _(model: SequenceModel, context: Context) -> FamilyPages:
    """For DeepMarkov, which is not imported here, as it would load JAX."""
    facts, blocks = model._facts(), []
    if model.params_["transition"] == "pkpd" and any(
        shard.treatments.any()
        for shard in map(model.preparation_.encoded, model._parts(context.sample))
    ):
        table = model.mechanisms(context.sample)  # type: ignore[attr-defined]
        wide = table.pivot("mechanism", index="feature", values="share").head(MOST_LISTED)
        rows = [[name, *map(percent, shares)] for name, *shares in wide.rows()]
        note = (
            "Each mechanism's share of what treatment does in the model. They can stand in for "
            "one another, so check that another seed agrees."
        ) + context.sample_note(len(context.sample))
        blocks.append(
            Table(
                "mechanisms",
                "",
                [name.capitalize() for name in wide.columns],
                rows,
                table,
                note=note,
            )
        )
    return _pages(
        model,
        context,
        f"{type(model).__name__}, with {facts['latents']} latents: {facts['maps']}",
        [],
        Section("Mechanisms", blocks),
    )


def _pages(
    model: SequenceModel, context: Context, description: str, findings: list[Block], own: Section
) -> FamilyPages:
    results = [own, Section("Forecasts", list(forecast_blocks(model, context)))]
    return FamilyPages(
        description,
        [*findings, *forecast_findings(context)],
        [s for s in results if s.blocks],
        [_training(model, context)],
        _TRIPOD,
    )


def _training(model: SequenceModel, context: Context) -> Section:
    blocks: list[Block] = [
        Plot(
            "training",
            "With the priors. It never falls." * isinstance(model.result_, AscentResult),
            partial(plots.training_losses, model),
            size=(4.4, 2.6),
        )
    ]
    for line in context.evaluation.lines("likelihood"):
        rows = [["the model", estimate(line, "log_likelihood")]]
        rows += (
            []
            if line["independent"] is None
            else [["no model of time", estimate(line, "independent")]]
        )
        caption = f"Log-likelihood of a value ({context.evaluation.data})"
        blocks.append(
            Table(
                "likelihood",
                caption,
                ["Under", "Higher is better"],
                rows,
                context.evaluation.table("likelihood"),
            )
        )
    if (search := model.search_) is not None:
        rows = [
            [
                f"{size}{' (chosen)' * chosen}",
                score(value, 2),
                f"{score(behind, 2)} ({score(error, 2)})",
            ]
            for size, value, behind, error, chosen in search.rows()
        ]
        header = [
            model.size_name.capitalize(),
            "Log-likelihood of a person",
            "Behind the best (standard error)",
        ]
        blocks.append(
            Table("search", "Sizes, by cross-validation in the training data", header, rows, search)
        )
    return Section("Training", [Text(model.result_.message), Group("row", blocks)])
