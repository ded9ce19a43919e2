"""The `MultiPar` estimator: it checks input, calls the mathematics and names the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.frames import record_keys
from phenocourse.cohort.schema import names
from phenocourse.cohort.shard import Shard
from phenocourse.core.buckets import grouped, scoring_buckets
from phenocourse.core.by_part import by_part
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.predictor import Predictor
from phenocourse.core.preparation import Preparation
from phenocourse.core.training import FitResult
from phenocourse.errors import InputError
from phenocourse.running.devices import on_device
from phenocourse.tensor.base import FactorModel, Regression
from phenocourse.tensor.multipar import fitting
from phenocourse.tensor.multipar.attribution import Coalitions, coalition_logits
from phenocourse.tensor.multipar.batches import Batch, in_order, make_batch
from phenocourse.tensor.multipar.encoding import reconstructed
from phenocourse.tensor.multipar.importance import compute_input_weights
from phenocourse.tensor.multipar.network import Parameters, Scales, compiled_read, predict_logits
from phenocourse.tensor.multipar.profiles import Profiles, column_names, phenotype_names
from phenocourse.tensor.multipar.settings import MultiParSettings
from phenocourse.tensor.strength_scale import StrengthScale

# A batch's results: arrays with a line a record, and arrays with a line a row.
_Results = tuple[Sequence[Any], Sequence[Any]]


@dataclass(eq=False, repr=False)
class MultiPar(MultiParSettings, FactorModel, Predictor):
    """Supervised multi-task PARAFAC2: phenotypes that predict outcomes, for new patients too.

    After `fit`: `components_` (V), `columns_` (its rows' names), `names_` (the phenotypes'),
    `phi_`, `result_` (whether it converged), `history_` and `summary_` (of the training data).
    """

    averages_workers: ClassVar[bool] = True
    if TYPE_CHECKING:
        preparation_: Preparation = field(init=False)

    def phenotypes(self, top: int = 5) -> pl.DataFrame:
        """A line for each phenotype's `top` terms, with the weight and the feature's mean."""
        self.require_fit()
        return self._fitted.profiles.table(self.components_, self.preparation_.columns, top)

    @check_inputs(uses_window=True)
    @by_part
    def explain(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `outcome`, `kind`, `term`, `contribution`; a record's sum is its logit.

        A continuous outcome's sum to its prediction. A dynamic one is explained at the last row.
        """
        tasks = self._tasks()
        covariates = names(self.preparation_.schema.covariates)
        coalitions = Coalitions(len(self.names_), self.preparation_.context.owners, len(covariates))
        terms = [("intercept", "intercept")] + [
            ("phenotype", f"{r}: {name}") for r, name in enumerate(self.names_, 1)
        ]
        terms += [("covariate", name) for name in covariates] + [("time", "time")]
        outputs = [(task, output) for task in tasks for output in task.outputs]
        lines = pl.DataFrame(
            [(output, *term) for _, output in outputs for term in terms],
            ["outcome", "kind", "term"],
            orient="row",
        )
        applies = np.array(
            [task.dynamic or kind != "time" for task, _ in outputs for kind, _ in terms]
        )

        def run(batch: Batch) -> _Results:
            logits = coalition_logits(
                self._network,
                self._fitted.parameters,
                self._fitted.scales,
                batch.inputs,
                coalitions.masks,
            )
            ends = np.cumsum([len(intercept) for intercept in self._fitted.scales.intercepts])
            parts = np.split(np.asarray(logits, float), ends[:-1], axis=-1)
            totals = [task.explainable(part) for task, part in zip(tasks, parts, strict=True)]
            values = coalitions.contributions(np.concatenate(totals, axis=-1))
            return [values.reshape(len(values), -1)[:, applies]], []

        return pl.concat(
            record_keys(shard)
            .join(lines.filter(applies), how="cross", maintain_order="left_right")
            .with_columns(contribution=values.ravel())
            for shard, (values,), _ in self._run(cohort, run)
        )

    @check_inputs(uses_window=True)
    @by_part
    def transform(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray:
        """S: each phenotype's strength in each record."""
        return np.concatenate(
            [
                strengths
                for _, (strengths,), _ in self._run(cohort, lambda b: (self._codes(b)[0], []))
            ]
        )

    @check_inputs(uses_window=True)
    def factors(
        self, cohort: Cohort, *, allow_shift: bool = False
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """(U, S, V), such that record k's prepared rows follow `U[k] * S[k] @ V.T`."""
        U: list[np.ndarray] = []
        S = []
        for shard, (strengths,), (activity, _) in self._run(cohort, self._codes):
            U += shard.split_rows(
                activity / np.where(strengths > 0, strengths, 1)[shard.record_of_row]
            )
            S.append(strengths)
        return U, np.concatenate(S), self.components_.copy()

    @check_inputs()
    @by_part
    def trajectories(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time` and each phenotype's activity in that row, blind to later rows."""
        return self._trajectory_table(
            (shard, by_row) for shard, _, (_, by_row) in self._run(cohort, self._codes)
        )

    @check_inputs()
    def reconstruct(self, cohort: Cohort, *, allow_shift: bool = False) -> Cohort:
        """The model's values for every row and feature, in the user's units, with no gaps."""

        def expected(activity: np.ndarray) -> np.ndarray:
            columns, loss = self.preparation_.columns, self._network.loss
            prepared = reconstructed(
                activity, self.components_, loss, self._fitted.parameters.baseline
            )
            return columns.unscale(columns.scaled_from(loss.mean(prepared)))

        results = self._run(cohort, self._codes)
        return self._rebuilt(((shard, activity) for shard, _, (activity, _) in results), expected)

    def _weigh_inputs(self) -> np.ndarray:
        features, contract = slice(len(self.schema_.features)), self.contract_
        return compute_input_weights(
            self._network,
            self.preparation_,
            self._fitted.parameters,
            self._fitted.scales,
            np.nan_to_num(contract.frequency[features], nan=1),
            np.nan_to_num(contract.estimate_std()[features], nan=1),
        )

    def _regression(self, cohort: Cohort) -> Regression:
        ((shard, (strengths,), (_, by_row)),) = self._run(cohort[:], self._codes)
        return Regression(shard.split_rows(by_row), strengths * np.sqrt(shard.lengths)[:, None])

    def _validation_score(self, cohort: Cohort) -> float | None:
        """The share of a constant prediction's loss that the model removes, mean over outcomes."""
        self.require_fit()
        shards, shares = list(self.preparation_.each(cohort, Shard.outline, labelled=True)), []
        for dynamic in {task.dynamic for task in self.tasks_}:
            predictions = self._predict(cohort, dynamic)
            for task in self._tasks(dynamic):
                labels = np.concatenate([task.labels(shard) for shard in shards])
                shares.append(task.explained(labels, predictions[task.outputs].to_numpy()))
        known = [share for share in shares if share is not None]
        return float(np.mean(known)) if known else None

    def _fit_rank(self, cohort: Cohort, settings: Self) -> None:
        with on_device(settings.device):
            fitted = fitting.fit(cohort, settings)
        self._adopt(fitted, settings, fitted.preparation.summary(cohort))

    def _adopt(
        self, fitted: fitting.Fitted, settings: MultiParSettings, summary: dict[str, int]
    ) -> None:
        self._network = fitting.network_for(settings, fitted.preparation)
        self._fitted, self._settings = fitted, settings
        V, shape = fitted.parameters.V, fitted.parameters.shape
        self.preparation_, self.result_, self.summary_ = fitted.preparation, fitted.result, summary
        self.components_, self.history_ = V, fitted.result.history()
        self.phi_ = shape.T @ shape if self._network.alternating else shape
        self.strength_scale_ = fitted.profiles.scale
        self.columns_ = column_names(fitted.preparation.columns)
        self.names_ = phenotype_names(V, fitted.preparation.columns)

    def _state(self) -> dict[str, Any]:
        fitted = self._fitted
        return super()._state() | {
            "preparation": fitted.preparation.state(),
            "parameters": fitted.parameters._asdict(),
            "scales": fitted.scales._asdict(),
            "profiles": asdict(fitted.profiles),
            "result": vars(fitted.result),
            "usual_length": fitted.usual_length,
            "summary": self.summary_,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        scales, profiles = Scales(**state["scales"]), dict(state["profiles"])
        # Format versions 1 to 4 hold only the scale on which the heads read the training strengths.
        scale = profiles.pop("scale", None) or {
            "mean": scales.summary_mean[0],
            "std": scales.summary_spread[0],
        }
        fitted = fitting.Fitted(
            Preparation.from_state(state["preparation"]),
            Parameters(**state["parameters"]),
            scales,
            Profiles(**profiles, scale=StrengthScale(**scale)),
            FitResult(**state["result"]),
            state["usual_length"],
        )
        self._adopt(fitted, replace(self), state["summary"])
        super()._restore(state)

    def _logits(self, cohort: Cohort, dynamic: bool) -> Iterator[tuple[Shard, list[np.ndarray]]]:
        def run(batch: Batch) -> _Results:
            logits = predict_logits(
                self._network, self._fitted.parameters, self._fitted.scales, batch.inputs
            )
            wanted = [
                one
                for one, task in zip(logits, self._network.tasks, strict=True)
                if task.dynamic == dynamic
            ]
            return ([], wanted) if dynamic else (wanted, [])

        for shard, by_record, by_row in self._run(cohort, run):
            yield shard, by_record + by_row

    def _codes(self, batch: Batch) -> _Results:
        codes, reading = compiled_read(self._network, self._fitted.parameters, batch.inputs)
        return [codes.strengths], [codes.activity, reading.activity]

    def _run(
        self, cohort: Cohort, run: Callable[[Batch], _Results]
    ) -> Iterator[tuple[Shard, list[np.ndarray], list[np.ndarray]]]:
        """Each shard as the model lays it out, with `run`'s results in its order."""
        for shard in self._shards(cohort):
            preparation = self.preparation_
            preparation.check_values(shard, self._settings.loss)
            buckets = scoring_buckets(
                self._fitted.usual_length, shard.lengths.max(), len(self.columns_)
            )
            places, by_record, by_row = [], [], []
            for bucket, records in grouped(np.arange(len(shard)), shard.lengths, buckets):
                with on_device(self.device):
                    batch = make_batch(
                        preparation, shard.take(records), records, bucket, labelled=False
                    )
                    of_records, of_rows = run(batch)
                places.append(records)
                by_record.append([batch.by_record(result) for result in of_records])
                by_row.append([batch.by_row(result) for result in of_rows])
            ordered = [
                [
                    in_order(zip(places, parts, strict=True), repeats)
                    for parts in zip(*results, strict=True)
                ]
                for results, repeats in ((by_record, None), (by_row, shard.lengths))
            ]
            if not all(np.isfinite(result).all() for result in ordered[0] + ordered[1]):
                raise InputError(
                    "The data holds values too large for this model. Check their units."
                )
            yield shard, ordered[0], ordered[1]
