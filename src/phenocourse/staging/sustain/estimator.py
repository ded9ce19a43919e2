"""The `Sustain` estimator: it checks input, calls the mathematics and names results."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from phenocourse.cohort import Cohort
from phenocourse.cohort.frames import record_keys, row_keys
from phenocourse.cohort.shard import Shard
from phenocourse.core.by_part import by_part
from phenocourse.core.estimator import Estimator
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.shards import chunks
from phenocourse.errors import ConvergenceWarning, notice
from phenocourse.files.names import is_among
from phenocourse.staging.sustain import staging, tables
from phenocourse.staging.sustain.chain import Fit
from phenocourse.staging.sustain.fitting import fitted
from phenocourse.staging.sustain.noise import Sample
from phenocourse.staging.sustain.posterior import SustainResult, thinned
from phenocourse.staging.sustain.preparation import Preparation, blank_rare_words, first_visits
from phenocourse.staging.sustain.proposals import FEWEST_PEOPLE
from phenocourse.staging.sustain.setting_up import set_up
from phenocourse.staging.sustain.settings import SustainSettings

# Enough for a probability to two places.
_DRAWS_A_PERSON = 250

_MAX_NOTICES = 20


@dataclass(eq=False, repr=False)
class Sustain(SustainSettings, Estimator):
    """Subtypes of a disease, each an ordering of events, from one visit a person.

    After `fit`: `orderings_` (subtypes by positions, of events' numbers) and `fractions_` at the
    best fit; `subtypes_`; `draws_` of the posterior; `result_`; `search_` if the number was "auto".
    """

    chooses_records: ClassVar[str] = "controls"
    places_rows: ClassVar[bool] = True
    if TYPE_CHECKING:
        preparation_: Preparation = field(init=False)

    @property
    def subtypes_(self) -> int:
        self.require_fit()
        return len(self.fractions_)

    @check_inputs()
    @by_part
    def predict(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """At each record's first visit: `subtype` from 1, `stage` from 0, and their
        probabilities.
        """
        return self._staged(cohort, record_keys, first_visits)

    @check_inputs()
    @by_part
    def predict_over_time(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """The same for every visit, each by itself."""
        return self._staged(cohort, row_keys, lambda z, shard: z)

    @check_inputs()
    @by_part
    def probabilities(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray:
        """Records by subtypes by stages, at each record's first visit."""
        return self._joint(self._first_visits(cohort))

    @check_inputs()
    @by_part
    def log_likelihood(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray:
        """Of each record's first visit, at the best fit: a density of z-scores, or a chance of
        scores.
        """
        z = self._first_visits(cohort, bounded=False)
        return staging.predictive(self.preparation_.likelihood(z), self._best.at(None))

    @check_inputs()
    def z_scores(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time` and each marker as the model sees it, where higher is worse."""
        return pl.concat(
            row_keys(shard).hstack(
                pl.DataFrame(
                    self.preparation_.z_scores(shard, False), self.preparation_.names, orient="row"
                ).fill_nan(None)
            )
            for shard in self._shards(cohort)
        )

    def markers(self) -> pl.DataFrame:
        """A line a feature: its scale, direction, thresholds and maximum, or why it was
        left out.
        """
        self.require_fit()
        return tables.markers(self.preparation_)

    def events(self) -> pl.DataFrame:
        """A line for each subtype's events in order, with the 90% interval of each position."""
        self.require_fit()
        return tables.events(self.preparation_, self.orderings_, self.draws_)

    def fractions(self) -> pl.DataFrame:
        """Each subtype's share of the patients, with its 95% interval."""
        self.require_fit()
        return tables.fractions(self.fractions_, self.draws_)

    def positional_variance(self) -> np.ndarray:
        """Subtypes by events by positions: the share of the draws that put the event there."""
        self.require_fit()
        _, subtypes, size = self.draws_.orderings.shape
        shares = np.zeros((subtypes, size, size))
        np.add.at(shares, (np.arange(subtypes)[:, None], self.draws_.orderings, np.arange(size)), 1)
        return shares / len(self.draws_.orderings)

    def diagnostics(self) -> pl.DataFrame:
        """R-hat and the effective sample size."""
        self.require_fit()
        return tables.diagnostics(self.result_)

    def tables(self) -> dict[str, pl.DataFrame]:
        return tables.described(
            self.preparation_,
            self.patients_,
            self.search_,
            self.fractions(),
            self.events(),
            self.diagnostics(),
        )

    @property
    def _best(self) -> Fit:
        return Fit(np.zeros(1), np.array(self.orderings_), np.array(self.fractions_))

    def _get_column_weights(self) -> dict[str, float]:
        features = self.schema_.features
        return {
            features[marker.column].column_names[0]: len(marker.thresholds)
            for marker in self.preparation_.markers
        }

    def _restrict_params(
        self, params: dict[str, Any], features: list[str], retained: list[str]
    ) -> dict[str, Any]:
        """Settings that are given for each feature become dictionaries of the retained ones."""
        dropped, params = set(features) - set(retained), dict(params)
        for name in ("thresholds", "maxima", "directions"):
            value = params[name]
            if isinstance(value, list) and len(value) == len(features):
                is_shared = name == "thresholds" and list not in map(type, value)
                value = value if is_shared else dict(zip(features, value, strict=True))
            if isinstance(value, dict):
                params[name] = {key: v for key, v in value.items() if not is_among(key, dropped)}
        if params["ordinal"]:
            params["ordinal"] = [key for key in params["ordinal"] if not is_among(key, dropped)]
        return params

    def _checks(self, cohort: Cohort) -> dict[str, np.ndarray]:
        """For each record: its log-likelihood, that with one subtype, and its residuals."""
        z = self._first_visits(cohort)
        sample, (ordering, plain) = Sample(self.preparation_, z), self._single
        single = Fit(np.zeros(1), ordering[None, None], np.ones((1, 1)))
        squares = sample.squared_residuals(self._best)
        return {
            "model": staging.predictive(sample.likelihood, self._best.at(None)),
            "single": staging.predictive(plain.likelihood(z), single),
            "z_scores": (squares == squares).sum(1),
            "squares": np.nansum(squares, 1),
        }

    def _first_visits(self, cohort: Cohort, bounded: bool = True) -> np.ndarray:
        return np.concatenate(
            [first_visits(self.preparation_.z_scores(s, bounded), s) for s in self._shards(cohort)]
        )

    def _joint(self, z: np.ndarray) -> np.ndarray:
        return staging.joint(self.preparation_.likelihood(z), thinned(self.draws_, _DRAWS_A_PERSON))

    def _staged(
        self,
        cohort: Cohort,
        keys: Callable[[Shard], pl.DataFrame],
        visits: Callable[[np.ndarray, Shard], np.ndarray],
    ) -> pl.DataFrame:
        frames = []
        for shard in chunks(self._shards(cohort), 2**17):
            z = visits(self.preparation_.z_scores(shard), shard)
            frames.append(keys(shard).hstack(tables.stages(self._joint(z), (z == z).sum(1))))
        return pl.concat(frames)

    def _fit(self, cohort: Cohort, settings: Self) -> None:
        preparation, patients, controls = set_up(blank_rare_words(cohort), settings)
        z = first_visits(preparation.z_scores(patients), patients)
        z = z[~np.isnan(z).all(1)]
        for name, reason in islice(preparation.left_out.items(), _MAX_NOTICES):
            notice(f"{name} is left out: {reason}.")
        if (remaining_count := len(preparation.left_out) - _MAX_NOTICES) > 0:
            notice(f"{remaining_count:,} more markers are left out.")
        # The products are too small for threads of their own.
        with threadpool_limits({"blas": 1}):
            found = fitted(Sample(preparation, z), settings)
        self.preparation_, self.result_, self.draws_ = (
            found.preparation,
            found.result,
            found.draws,
        )
        self.orderings_, self.fractions_ = found.best.orderings, found.best.fractions
        self._single = found.single
        self.patients_, self.controls_ = len(z), controls
        self.search_ = pl.DataFrame(found.search) if found.search else None
        if self.fractions_[-1] * len(z) < FEWEST_PEOPLE and len(self.fractions_) > 1:
            notice(
                f"The last subtype has under {FEWEST_PEOPLE} patients, so its ordering means "
                "little."
            )
        if not found.result.converged:
            warnings.warn(found.result.message, ConvergenceWarning, stacklevel=3)

    def _state(self) -> dict[str, Any]:
        return {
            "preparation": self.preparation_.state(),
            "result": vars(self.result_),
            "single": [self._single[0], self._single[1].state()],
            "draws": self.draws_._asdict(),
            "search": None if self.search_ is None else self.search_.to_dicts(),
        } | {name: getattr(self, f"{name}_") for name in _KEPT}

    def _restore(self, state: dict[str, Any]) -> None:
        self.preparation_ = Preparation.from_state(state["preparation"])
        self.result_, self.draws_ = SustainResult(**state["result"]), Fit(**state["draws"])
        self.search_ = pl.DataFrame(state["search"]) if state["search"] else None
        self._single = state["single"][0], Preparation.from_state(state["single"][1])
        vars(self).update({f"{name}_": state[name] for name in _KEPT})

    def _facts(self) -> dict[str, str]:
        shares = ", ".join(f"{share:.0%}" for share in self.fractions_)
        return super()._facts() | {"subtypes": shares, "events": str(len(self.preparation_.events))}


_KEPT = ("orderings", "fractions", "patients", "controls")
