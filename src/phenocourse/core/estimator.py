"""What every estimator shares: scikit-learn's contract, and model files.

It does not import scikit-learn, which would add most of a second to every command.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl

import phenocourse
from phenocourse.cohort import Cohort
from phenocourse.cohort.digests import cohort_digest, labels_digest
from phenocourse.cohort.schema import Schema, names
from phenocourse.cohort.shard import Shard
from phenocourse.core.features import Features
from phenocourse.core.input_contract import InputContract, list_inputs
from phenocourse.core.input_validation import skip_input_checks
from phenocourse.core.legacy_contract import recover_contract
from phenocourse.core.rare_features import digest_measured_rows, drop_rare_features
from phenocourse.core.reference import Reference, sampled_people
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.core.selection import IDS, chosen_if_any, within, without_ids
from phenocourse.core.whole_records import waive_prediction_time_check
from phenocourse.errors import InputError, notice, quietly
from phenocourse.files.bundle import write_bundle
from phenocourse.files.disk import PathLike
from phenocourse.notebooks import fact_sheet
from phenocourse.options import check_names, checked
from phenocourse.running.checkpoints import inner, surviving
from phenocourse.running.cluster import worker_count
from phenocourse.running.settings import OF_A_RUN

if TYPE_CHECKING:
    from phenocourse.core.tasks import Task


@dataclass(eq=False, repr=False)
class Estimator(ABC):
    """A subclass is a dataclass whose fields, declared with `option`, are its parameters."""

    # Settings that spare a copy work which no score needs.
    only_for_reading: ClassVar[dict[str, Any]] = {}
    # Whether its result depends on how many workers there are.
    averages_workers: ClassVar[bool] = False
    # The parameter, if any, that chooses records. Their ids stay out of `params_`.
    chooses_records: ClassVar[str] = ""
    # Whether `predict` or `transform` summarises a record's whole window of time.
    summarises_window: ClassVar[bool] = False
    # A copy that is fitted inside a search or a validation applies itself with no input check.
    is_internal_copy = False
    if TYPE_CHECKING:
        random_state: int | None = field(init=False)
        progress: bool | None = field(init=False)
        preparation_: Features = field(init=False)
        result_: Any = field(init=False)

    @property
    def schema_(self) -> Schema:
        """The columns, step and study design that it was fitted to."""
        return self.preparation_.schema

    @property
    def tasks_(self) -> Sequence[Task]:
        """The outcomes that it predicts."""
        return getattr(self.preparation_, "tasks", ())

    def summary(self, cohort: Cohort) -> dict[str, int]:
        """Counts of what is odd in a cohort, and of how it differs from the training data."""
        self.require_fit()
        return self.preparation_.summary(cohort)

    def inputs(self) -> pl.DataFrame:
        """Return the contract against which new data is checked, with a row for each input.

        Returns
        -------
        polars.DataFrame
            `input`, `role`, `kind` and `unit`; `low`, `median` and `high`, the rounded 1st, 50th
            and 99th percentile in training; `frequency`, the share of the training people who have
            it; and `importance`, which sums to 1. What the model does not hold is null.
        """
        self.require_fit()
        return self.contract_.build_table(self.preparation_.input_schema, self._weigh_inputs())

    def _weigh_inputs(self) -> np.ndarray:
        """Return each input's importance, on any scale.

        An input that `_get_column_weights` does not name has the mean weight of those that it does.
        """
        by_column = self._get_column_weights()
        weights = np.array(
            [
                np.linalg.norm([by_column.get(name, 0) for name in variable.column_names])
                if role == "features" and by_column
                else np.nan
                for role, variable in list_inputs(self.preparation_.input_schema)
            ]
        )
        weights = np.nan_to_num(weights, nan=np.nanmean(weights) if by_column else 1)
        return weights * np.sqrt(np.nan_to_num(self.contract_.frequency, nan=1))

    def _get_column_weights(self) -> dict[str, float]:
        """Return the weight of each standardised feature column by name; empty if all are equal."""
        return {}

    def tables(self) -> dict[str, pl.DataFrame]:
        """What it has learnt, by title."""
        return {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {declared.name: getattr(self, declared.name) for declared in fields(self)}

    def set_params(self, **params: Any) -> Self:
        check_names(type(self), params)
        vars(self).update(params)
        return self

    def fit(self, cohort: Cohort, y: None = None) -> Self:
        """Learn from a cohort, which holds the outcomes too."""
        params = checked(self)
        if not isinstance(cohort, Cohort) or y is not None:
            raise InputError(
                "fit takes one Cohort, with the outcomes in it. Build it with phenocourse.read."
            )
        if params.get("checkpoint") and params["random_state"] is None:
            raise InputError(
                "A fit can only resume with a seed. Set random_state, or drop checkpoint."
            )
        retained = drop_rare_features(cohort)
        if dropped_count := len(cohort.features) - len(retained.features):
            notice(
                f"{dropped_count:,} features that under {FEWEST_RECORDS} people have (other than 0 "
                "or blank) are left out of the model."
            )
            params = self._restrict_params(params, cohort.features, retained.features)
        settings = replace(self, **params)
        path, params = (
            params.get("checkpoint"),
            params | {n: v for n, v in OF_A_RUN.items() if n in params},
        )

        def identity() -> list[Any]:
            own = [type(self).__name__, phenocourse.__version__, params | {"progress": None}]
            return [
                *own,
                self.averages_workers and worker_count(),
                cohort.digest(),
                labels_digest(cohort.outline().shards),
            ]

        # The digest is a pass over all the data, and a quick fit is only a few more.
        with surviving(path, identity), skip_input_checks(), ThreadPoolExecutor(1) as pool:
            digest = pool.submit(copy_context().run, cohort.digest)
            sample = pool.submit(copy_context().run, sampled_people, retained)
            if cohort.is_stored:
                # Side by side, they would each hold a shard.
                sample.result()
            self._fit(retained, settings)
        if params.get(name := self.chooses_records):
            params[name] = without_ids(cohort, _hide_rare_selectors(cohort, params[name]))
        self.reference_: Reference | None = Reference.from_sample(retained.schema, sample.result())
        (self.contract_,) = self.preparation_.map_inputs(
            replace(retained, shards=(sample.result(),)),
            partial(InputContract.from_sample, self.preparation_.input_schema),
        )
        self.retained_digest_ = self._digest_retained(cohort) if dropped_count else None
        self.version_ = phenocourse.__version__
        self.labels_digest_: str | None = self._labels_digest(cohort)
        self.params_, self.reading_, self.digest_ = params, dict(retained.reading), digest.result()
        return self

    def is_fitted_to(self, cohort: Cohort) -> bool:
        """Return whether `cohort` has the measurements of the training data.

        Parameters
        ----------
        cohort : Cohort
            Any cohort. Read with `like=model`, the training data may lack its rare features.
        """
        if cohort.digest() == self.digest_:
            return True
        return bool(self.retained_digest_) and self.retained_digest_ == self._digest_retained(
            cohort
        )

    def _digest_retained(self, cohort: Cohort) -> str:
        return cohort_digest(self.preparation_.each(cohort, digest_measured_rows))

    def _restrict_params(
        self, params: dict[str, Any], features: list[str], retained: list[str]
    ) -> dict[str, Any]:
        """Return `params` for a cohort that has only the `retained` ones of its `features`."""
        return params

    def has_labels_of(self, cohort: Cohort) -> bool:
        """Whether its outcomes and covariates are those of training. Early files can't tell."""
        return self.labels_digest_ in (None, self._labels_digest(cohort))

    def _labels_digest(self, cohort: Cohort) -> str:
        return labels_digest(self.preparation_.each(cohort, Shard.outline, labelled=True))

    def save(self, path: PathLike) -> None:
        """Write one file that `phenocourse.load` opens. It holds no patient's data."""
        write_bundle(path, "model", self.content())

    def content(self) -> dict[str, Any]:
        """What `save` writes."""
        self.require_fit()
        return {
            "estimator": type(self).__name__,
            "written_by": self.version_,
            "params": self.params_,
            "reading": self.reading_,
            "digest": self.digest_,
            "labels_digest": self.labels_digest_,
            "reference": self.reference_ and vars(self.reference_),
            "inputs": vars(self.contract_),
            "retained_digest": self.retained_digest_,
            "state": self._state(),
        }

    @staticmethod
    def restored(
        content: dict[str, Any], class_named: Callable[[str], type[Estimator] | None]
    ) -> Estimator:
        if not (estimator := class_named(content["estimator"])):
            raise InputError(
                f"The file holds a {content['estimator']}, which this release lacks. Upgrade "
                "phenocourse."
            )
        model = estimator().set_params(**content["params"])
        model.params_, model.reading_, model.digest_ = (
            content[key] for key in ("params", "reading", "digest")
        )
        model.reference_ = Reference(**content["reference"]) if content.get("reference") else None
        model.version_, model.labels_digest_ = content["written_by"], content.get("labels_digest")
        model.retained_digest_ = content.get("retained_digest")
        model._restore(content["state"])
        model.contract_ = (
            InputContract(**content["inputs"])
            if "inputs" in content
            else recover_contract(model.preparation_, model.reference_)
        )
        return model

    @abstractmethod
    def _fit(self, cohort: Cohort, settings: Self) -> None:
        """Set the learnt attributes. `settings` is a copy with its parameters checked."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """What was learnt, as JSON values and arrays."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None: ...

    def _fitted_to_part(self, part: Cohort, **changes: Any) -> Self:
        """A copy with the settings that it was fitted with, if it was."""
        copy = replace(self).set_params(**self._settled_params() | changes)
        copy.is_internal_copy = True
        chosen = {
            name: own for name, own in checked(self).items() if own and name == self.chooses_records
        }
        copy.set_params(**{name: within(part, wanted) for name, wanted in chosen.items()})
        if self.__sklearn_is_fitted__():
            part = waive_prediction_time_check(part)
        try:
            with quietly(), inner():
                return copy.fit(part).set_params(**chosen)
        except InputError as error:
            raise type(error)(f"Fitting a copy to {len(part):,} of the records: {error}") from error

    def _settled_params(self) -> dict[str, Any]:
        return {n: value for n, value in getattr(self, "params_", {}).items() if n not in OF_A_RUN}

    def _shards(self, cohort: Cohort) -> Iterator[Shard]:
        """The cohort as the model lays it out. How it differs from the training data is logged."""
        self.require_fit()
        notes: Counter[str] = Counter()
        shards = self.preparation_.shards(cohort, notes=notes)
        if len(cohort) == 0:
            raise InputError("The cohort has no records.")
        yield from filter(len, shards)
        self.preparation_.log_differences(cohort, notes)

    def _incidence(self, cohort: Cohort, horizons: np.ndarray) -> np.ndarray:
        """For a time to event: records by horizons by outputs."""
        raise NotImplementedError

    def _facts(self) -> dict[str, str]:
        """What a notebook shows of a fitted model."""
        schema = self.schema_
        return {
            "fit": self.result_.message,
            "features": f"{len(schema.features):,}",
            "covariates": ", ".join(names(schema.covariates)),
            "outcomes": ", ".join(task.name for task in self.tasks_),
            "design": schema.design.describe(schema.time_unit),
        }

    def _repr_html_(self) -> str:
        return fact_sheet(
            repr(self),
            self._facts() if self.__sklearn_is_fitted__() else {"fit": "Not fitted yet."},
        )

    def require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise InputError(
                f"This {type(self).__name__} is not fitted yet. Call fit(cohort) first."
            )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "params_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    def __repr__(self) -> str:
        changed = (f for f in fields(self) if repr(getattr(self, f.name)) != repr(f.default))
        shown = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in changed)
        return f"{type(self).__name__}({shown})"


def _hide_rare_selectors(cohort: Cohort, selectors: list[str]) -> list[str]:
    """Replace each 'column=label' that under 3 people match, as it would be an id."""
    persons = np.array(cohort.persons, object)
    return [
        IDS
        if "=" in selector and len(set(persons[chosen_if_any(cohort, [selector])])) < FEWEST_RECORDS
        else selector
        for selector in selectors
    ]
