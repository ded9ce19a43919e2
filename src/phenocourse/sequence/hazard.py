"""The hazard of the cohort's event, from the true markers, the treatments and the covariates.

The markers are known only as well as the filter knows them, so a row's hazard is the mean over
draws of them. Putting in their means would understate how much they matter.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from phenocourse.cohort.design import COMPETING_KIND
from phenocourse.cohort.risk_set import list_exposure_intervals
from phenocourse.cohort.shard import Shard
from phenocourse.core.minimization import minimize_loss
from phenocourse.sequence.engine import Belief, Engine, taken
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.visits import Visits

_DRAWS, _PIECES = 8, 12
_RIDGE = 0.25
FEWEST_EVENTS = 10
_MOST_CELLS = 2**23


@dataclass(frozen=True)
class Hazard:
    """Its rate is for each usual gap.

    `standard_errors` are those of the `weights`, with the prior; None if they were not saved.
    `competing_weights` give the rate of an event that rules this one out, such as discharge.
    """

    engine: Engine
    columns: np.ndarray
    weights: np.ndarray
    standard_errors: np.ndarray | None = None
    competing_weights: np.ndarray | None = None
    converged: bool = True

    @classmethod
    def fit(
        cls,
        engine: Engine,
        preparation: SequencePreparation,
        records: Visits | Shard,
        rng: np.random.Generator,
        has_competing_event: bool = False,
    ) -> Hazard:
        """A long wait for the next row is cut into usual gaps, over which the state moves on."""
        columns = preparation.columns.modelled
        records = Visits.held(records) if isinstance(records, Shard) else records
        rows_at_most = _MOST_CELLS // (_DRAWS * (len(columns) + engine.noise_size))
        most = max(rows_at_most * len(records) // records.rows, 200)
        followed = np.flatnonzero(records.is_followed & (records.lengths > 0))
        visits = records.take(rng.permutation(followed)[:most])
        record, usual = visits.record_of_row, preparation.clock.usual
        rows, starts, ends, is_event = list_exposure_intervals(visits)
        kinds = np.where(is_event, visits.event_kinds[record[rows]], 0)
        left, belief, pieces = (ends - starts) / usual, engine.beliefs(visits, False), []
        belief, delays = taken(belief, rows), (starts - visits.times[rows]) / usual
        if delays.any():
            # A record that enters between two rows is at risk only from its entry.
            delays = delays if preparation.clock.is_continuous else delays.round()
            belief = engine.advanced(
                belief, delays, visits.treatments[rows], visits.covariates[record[rows]]
            )
        model = cls(engine, columns, np.zeros(0))
        for piece in range(_PIECES):
            doses, covariates = visits.treatments[rows], visits.covariates[record[rows]]
            goes_on = (left > 1.5) & (piece < _PIECES - 1)
            noise = rng.normal(size=(_DRAWS // 2, len(rows), engine.noise_size))
            time = starts / usual + piece
            inputs = [
                model._inputs(engine.drawn(belief, own), doses, covariates, time)
                for own in (*noise, *-noise)
            ]
            pieces.append((np.stack(inputs, axis=1), np.where(goes_on, 1, left), kinds * ~goes_on))
            if not goes_on.any():
                break
            belief = engine.advanced(
                taken(belief, goes_on), np.ones(goes_on.sum()), doses[goes_on], covariates[goes_on]
            )
            rows, left = rows[goes_on], left[goes_on] - 1
            starts, kinds = starts[goes_on], kinds[goes_on]
        designs, exposures, kinds = map(np.concatenate, zip(*pieces, strict=True))
        is_competing = (kinds == COMPETING_KIND) & has_competing_event
        weights, errors, converged = _weights(designs, exposures, (kinds > 0) & ~is_competing)
        if not has_competing_event:
            return cls(engine, columns, weights, errors, None, converged)
        competing_weights, _, has_converged = _weights(designs, exposures, is_competing)
        return cls(engine, columns, weights, errors, competing_weights, converged and has_converged)

    @property
    def has_competing_event(self) -> bool:
        return self.competing_weights is not None

    @property
    def first_dose_index(self) -> int:
        """The index in `weights` of the first treatment's."""
        return 2 + len(self.columns)

    def rates(
        self, sure: Belief, doses: np.ndarray, covariates: np.ndarray, time: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rates of the event, and of the competing event (0 if there is none)."""
        inputs = self._inputs(sure, doses, covariates, time)
        rates = np.exp((inputs @ self.weights).clip(None, 30))
        if self.competing_weights is None:
            return rates, np.zeros_like(rates)
        return rates, np.exp((inputs @ self.competing_weights).clip(None, 30))

    def _inputs(
        self, sure: Belief, doses: np.ndarray, covariates: np.ndarray, time: np.ndarray
    ) -> np.ndarray:
        weights, means, _ = self.engine.expected(sure, doses)
        markers = (weights[..., None] * means[..., self.columns]).sum(1)
        return np.c_[np.ones(len(time)), np.log1p(time.clip(0)), markers, doses, covariates]


def _weights(
    inputs: np.ndarray, exposures: np.ndarray, is_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the weights, their standard errors, and whether the optimiser converged."""
    flat, ridge = inputs.reshape(-1, inputs.shape[2]), _RIDGE * (np.arange(inputs.shape[2]) > 0)

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = (flat @ weights).reshape(len(inputs), -1).clip(None, 30)
        slopes = np.exp(logs) * exposures[:, None] / _DRAWS
        totals = logsumexp(logs[is_event], axis=1, keepdims=True)
        loss = slopes.sum() - totals.sum() + ridge @ weights**2 / 2
        slopes[is_event] -= np.exp(logs[is_event] - totals)
        return loss, slopes.ravel() @ flat + ridge * weights

    start = np.eye(inputs.shape[2])[0] * np.log((is_event.sum() + 0.5) / (exposures.sum() + 1))
    weights, converged = minimize_loss(objective, start, int(is_event.sum()))
    # The Poisson information, as if the drawn markers were observed.
    expected_events = np.exp((flat @ weights).clip(None, 30)) * exposures.repeat(_DRAWS) / _DRAWS
    information = flat.T * expected_events @ flat + np.diag(ridge + 1e-12)
    return weights, np.sqrt(np.linalg.inv(information).diagonal()), converged
