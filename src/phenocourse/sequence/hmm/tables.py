"""A fitted hidden Markov model in the user's units. A value that is not identified is null."""

import numpy as np
import polars as pl

from phenocourse.sequence.hmm.engine import Chain
from phenocourse.sequence.hmm.identification import (
    MAX_STANDARD_ERROR,
    compute_edge_covariance,
    find_identified_effects,
    find_identified_rates,
)
from phenocourse.sequence.mixtures import Mixture, Predictive

_Z = 1.959963984540054


def profiles(chain: Chain) -> pl.DataFrame:
    form, scales = chain.form, chain.form.preparation.columns
    structure, names = form.structure, form.preparation.treatments.names
    prior = form.personal_variances(chain.parameters)
    belief: tuple[np.ndarray, ...] = (np.eye(structure.size)[structure.is_alive],)
    living = len(belief[0])
    if form.is_personal:
        shape = living, structure.size, *prior.shape
        belief += (
            np.zeros(shape),
            np.broadcast_to(prior[..., None] * np.eye(prior.shape[1]), (*shape, prior.shape[1])),
        )
    mixture = chain.expected(belief, np.zeros((living, len(names))))
    own, means = (
        Predictive(mixture, scales),
        np.einsum(
            "nm,nmc->nc",
            mixture.weights,
            np.broadcast_to(mixture.means, (living, *mixture.means.shape[1:])),
        ),
    )
    columns = {"mean": own.mean(), "lower": own.quantile(0.05), "upper": own.quantile(0.95)}
    columns["standardised"] = (means - scales.mean) / np.sqrt(scales.variance.clip(1e-9))
    for j, name in enumerate(names if form.masking else ()):
        dosed = Predictive(
            chain.expected(belief, np.tile(np.eye(len(names))[j], (living, 1))), scales
        )
        # At a typical dose, the variance of the responses would count as an effect on a log scale.
        dosed = Predictive(Mixture(mixture.weights, dosed.mixture.means, mixture.variances), scales)
        columns[f"effect of {name}"] = (
            dosed.mean() - columns["mean"]
        ) / form.preparation.treatments.spread[j]
    shown = scales.modelled
    units = [scales.indicators.variables[owner].unit for owner in scales.indicators.owners]
    features = pl.DataFrame(
        {"feature": scales.indicators.names, "unit": units, "kind": scales.kinds}
    )[shown]
    keys = _living(chain).join(features, how="cross", maintain_order="left_right")
    is_estimated = np.ones(means.shape, bool)
    if (is_mean_estimated := chain.uncertainty.is_mean_estimated) is not None:
        is_estimated[:, form.emissions.columns] = is_mean_estimated[structure.is_alive]
    return keys.with_columns(
        pl.Series(name, np.where(is_estimated, values, np.nan)[:, shown].ravel(), nan_to_null=True)
        for name, values in columns.items()
    )


def rates(chain: Chain) -> pl.DataFrame:
    """With average covariates, and no treatment."""
    transitions, weights = chain.form.transitions, chain.parameters.edges
    usual = transitions.rates(weights, np.eye(1, weights.shape[1]))[0][transitions.edges]
    usual = np.where(find_identified_rates(chain), usual, np.nan)
    if not transitions.is_continuous:
        return _edges(chain).with_columns(probability=pl.Series(usual, nan_to_null=True))
    logs = np.log(usual / chain.form.preparation.clock.usual)
    return _edges(chain).hstack(_with_interval("rate", logs, _variances(chain)[:, 0]))


def effects(chain: Chain) -> pl.DataFrame:
    form, weights = chain.form, chain.parameters.edges
    spreads = np.r_[form.preparation.covariates.spread, form.preparation.treatments.spread][
        : len(form.input_names)
    ]
    source, target = form.transitions.edges
    if not form.transitions.is_continuous:
        weights = weights - weights[source == target][source]
    logs, variances = (
        own[source != target].ravel()
        for own in (weights[:, 1:] / spreads, _variances(chain)[:, 1:] / spreads**2)
    )
    logs = np.where(find_identified_effects(chain).ravel(), logs, np.nan)
    keys = (
        _edges(chain)
        .filter(source != target)
        .join(
            pl.DataFrame({"input": form.input_names}, {"input": pl.String}),
            how="cross",
            maintain_order="left_right",
        )
    )
    return keys.hstack(_with_interval("ratio", logs, variances))


def sojourn_times(chain: Chain) -> pl.DataFrame:
    """Of the states that can be left."""
    form, weights = chain.form, chain.parameters.edges
    usual = form.transitions.rates(weights, np.eye(1, weights.shape[1]))[0] * form.structure.edges
    left = np.flatnonzero(form.structure.edges.any(1))
    exits, (source, target) = usual.sum(1)[left], form.transitions.edges
    shares, own = (
        (source == left[:, None]) * usual[source, target] / exits[:, None],
        slice(None, None, weights.shape[1]),
    )
    variances = (shares @ compute_edge_covariance(chain)[own, own] * shares).sum(1)
    is_identified = (variances >= 0) & (variances <= MAX_STANDARD_ERROR**2)
    logs = np.where(is_identified, np.log(form.preparation.clock.usual / exits), np.nan)
    has_intervals = chain.uncertainty.covariance.size > 0
    found = _with_interval("mean", logs, np.where(has_intervals, variances, np.nan))
    return pl.DataFrame({"state": form.structure.labels})[left].hstack(found)


def misclassification(chain: Chain) -> pl.DataFrame:
    labels, confusion = (
        np.array(chain.form.structure.labels),
        chain.form.confusion(chain.parameters),
    )
    state, recorded = np.nonzero(confusion)
    return pl.DataFrame(
        {
            "state": labels[state],
            "recorded": labels[recorded],
            "probability": confusion[state, recorded],
        }
    )


def _living(chain: Chain) -> pl.DataFrame:
    return pl.DataFrame({"state": chain.form.structure.labels}).filter(
        chain.form.structure.is_alive
    )


def _edges(chain: Chain) -> pl.DataFrame:
    labels, (source, target) = pl.Series(chain.form.structure.labels), chain.form.transitions.edges
    return pl.DataFrame({"from": labels[source], "to": labels[target]})


def _variances(chain: Chain) -> np.ndarray:
    shape, covariance = chain.parameters.edges.shape, chain.uncertainty.covariance
    return covariance.diagonal().reshape(shape) if covariance.size else np.full(shape, np.nan)


def _with_interval(name: str, logs: np.ndarray, variances: np.ndarray) -> pl.DataFrame:
    margins = _Z * np.sqrt(np.where(variances > 0, variances, np.nan))
    ends = {name: logs, "lower": logs - margins, "upper": logs + margins}
    return pl.DataFrame({key: np.exp(own.clip(-700, 700)) for key, own in ends.items()}).fill_nan(
        None
    )
