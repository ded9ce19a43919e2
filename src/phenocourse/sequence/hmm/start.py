"""Where EM starts: states from k-means on real rows, and moves that mostly stay."""

from collections.abc import Iterator

import numpy as np

from phenocourse.cohort.shard import Shard, record_adder
from phenocourse.core.clusters import clusters
from phenocourse.sequence.hmm.emissions import Design
from phenocourse.sequence.hmm.form import Form, Parameters

_ROWS = 4000
_LEAVING, _MISRECORDED, _BLUR = 0.2, 0.1, 0.02
_PERSONAL_VARIANCE = 0.2


def starts(form: Form, visits: Shard, count: int, rng: np.random.Generator) -> Iterator[Parameters]:
    structure, emissions = form.structure, form.emissions
    rows = rng.permutation(len(visits.times))[:_ROWS]
    values = visits.features[:, emissions.columns]
    visit = (np.arange(len(values)) - visits.offsets[visits.record_of_row])[rows]
    terms = form.state_terms(visits.treatments)
    source, target = form.transitions.edges
    edges = np.zeros((len(source), 1 + len(form.input_names)))
    exits = np.maximum(structure.edges.sum(1), 1)[source]
    edges[:, 0] = np.log(np.where(source == target, 1 - _LEAVING, _LEAVING / exits))
    errors = np.log(_MISRECORDED) * structure.errors
    personal = np.full(
        (emissions.normal.stop, len(form.personal_terms(visits.treatments))),
        np.log(_PERSONAL_VARIANCE),
    )
    views = _views(form, visits, values)
    spreads = np.sqrt(emissions.scales.variance[emissions.columns].clip(0.1))
    for number in range(1 if len(structure.recorded) or structure.is_alive.sum() == 1 else count):
        own = views[number % len(views)][rows]
        if len(structure.recorded):
            codes = structure.codes(visits.features[rows], visit == 0)
            states = structure.evidence(np.eye(structure.size))[:, codes]
        else:
            cluster = clusters(
                ((own - emissions.scales.mean[emissions.columns]) / spreads).clip(-4, 4),
                int(structure.is_alive.sum()),
                rng,
            )
            states = (cluster == np.arange(structure.size)[:, None]) * 1.0
            lateness = np.where(structure.is_alive, states @ visit / (states.sum(1) + 1e-9), np.inf)
            if number % 2 == 0:
                # Stages often lie along a line, which says more of their order than time does.
                centres = states @ np.nan_to_num(own / spreads) / (states.sum(1)[:, None] + 1e-9)
                is_used = structure.is_alive & states.any(1)
                along = (
                    centres
                    @ np.linalg.svd(
                        centres[is_used] - centres[is_used].mean(0), full_matrices=False
                    )[2][0]
                )
                trend = (along @ states - (along @ states).mean()) @ visit
                lateness = np.where(structure.is_alive, along * (1 if trend >= 0 else -1), np.inf)
            states = states[np.argsort(lateness)] + _BLUR / structure.size
        # Doses' effects are learnt from the values as they are.
        own = np.ascontiguousarray(values[rows].T)
        known = np.nan_to_num(own)
        design = Design(known, np.square(known[emissions.normal]), own == own, terms[:, rows])
        locations, log_variances = emissions.updated(design.sums(states / states.sum(0)))
        yield Parameters(
            np.zeros(structure.size), edges, locations, log_variances, errors, personal
        )


def _views(form: Form, visits: Shard, values: np.ndarray) -> list[np.ndarray]:
    """Offsets and doses compete with the states, so starts differ in what they take out first."""
    normal, views = form.emissions.normal, [values]
    if form.masking or form.responses:
        # The jump where a dose changes is mostly its effect: the state seldom moves just then.
        is_later = np.diff(visits.record_of_row) == 0
        changes, jumps = (
            np.diff(a, axis=0)[is_later] for a in (visits.treatments, values[:, normal])
        )
        is_known = jumps == jumps
        grams = np.einsum("ng,na,nb->gab", is_known, changes, changes, optimize=True) + np.eye(
            changes.shape[1]
        )
        effects = np.linalg.solve(grams, (np.nan_to_num(jumps).T @ changes)[..., None])[..., 0]
        views.insert(0, values.copy())
        views[0][:, normal] -= visits.treatments @ effects.T
    if form.offsets:
        adder, own = record_adder(visits.offsets), views[0][:, normal]
        means = adder @ np.nan_to_num(own) / (adder @ (own == own) + 1)
        views.insert(1, views[0].copy())
        views[1][:, normal] -= means[visits.record_of_row]
    return views
