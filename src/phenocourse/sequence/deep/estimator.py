"""The `DeepMarkov` estimator: it checks input, calls the mathematics and names the results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard, record_adder
from phenocourse.core.by_part import by_part
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.training import FitResult
from phenocourse.errors import InputError
from phenocourse.options import checked
from phenocourse.running.devices import gpu_for
from phenocourse.sequence.base import SequenceModel
from phenocourse.sequence.deep import therapy
from phenocourse.sequence.deep.engine import Deep
from phenocourse.sequence.deep.fitting import Trainer
from phenocourse.sequence.deep.network import MECHANISMS, Shape
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.settings import DeepMarkovSettings
from phenocourse.sequence.visits import Visits

_DRAWS_FOR_THE_ELBO = 20


@dataclass(eq=False, repr=False)
class DeepMarkov(DeepMarkovSettings, SequenceModel):
    """A state-space model whose transition and emission may be networks, or pharmacological.

    After `fit`: `latent_` (the state's size), `result_` and `history_`.
    """

    averages_workers: ClassVar[bool] = True
    size_name: ClassVar[str] = "latent"
    if TYPE_CHECKING:
        _fitted: Deep = field(init=False)
        result_: FitResult = field(init=False)

    @property  # type: ignore[override]
    def _engine(self) -> Deep:
        """It follows `device`, which may be set after the fit."""
        if self._fitted.device != self.device:
            self._fitted = replace(self._fitted, device=checked(self)["device"])
        return self._fitted

    @_engine.setter
    def _engine(self, engine: Deep) -> None:
        self._fitted = engine

    @property
    def latent_(self) -> int:
        self.require_fit()
        return self._engine.shape.latent

    @property
    def history_(self) -> pl.DataFrame:
        self.require_fit()
        return self.result_.history()

    @check_inputs()
    @by_part
    def elbo(self, cohort: Cohort, *, allow_shift: bool = False) -> np.ndarray:
        """The bound that it was trained on, for each record. `log_likelihood` is a tighter one."""
        return np.concatenate(
            [
                self._engine.bounds(self.preparation_.encoded(shard), _DRAWS_FOR_THE_ELBO)[1]
                + record_adder(shard.offsets)
                @ self.preparation_.columns.corrections(shard.features)
                for shard in self._parts(cohort)
            ]
        )

    @check_inputs()
    @by_part
    def therapy_lines(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time`, the `line` that led to each row, and its `clock` since it began."""

        def columns(visits: Shard) -> dict[str, Any]:
            line, clock = therapy.histories(visits, self._engine.gaps(visits))[:, :2].T
            return {"line": line.astype(int), "clock": clock * self.preparation_.clock.usual}

        return self._by_row(cohort, columns)

    @check_inputs()
    def mechanisms(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """For each `feature`, each PK/PD `mechanism`'s `share` of what treatment does to it."""
        self.require_fit()
        if self._engine.shape.transition != "pkpd":
            raise InputError(
                "Only the PK/PD transition has mechanisms. Fit with transition='pkpd'."
            )
        sizes = self._pushes(cohort).sum(0)
        if not sizes.any():
            raise InputError("No row of this data follows a treatment. Give records that do.")
        names = np.array(self.preparation_.columns.indicators.names)[self._engine.modelled]
        return pl.DataFrame(
            {
                "feature": np.repeat(names, 3),
                "mechanism": MECHANISMS * len(names),
                "share": (sizes / sizes.sum(0, float)).T.ravel(),
            }
        )

    @by_part
    def _pushes(self, cohort: Cohort) -> np.ndarray:
        """Runs of records by mechanisms by columns."""
        runs = map(self.preparation_.encoded, self._parts(cohort))
        return np.array([self._engine.mechanisms(visits) for visits in runs])

    def _prepared(self, cohort: Cohort, rng: np.random.Generator) -> SequencePreparation:
        gpu_for(self.device)
        preparation = SequencePreparation.fit(cohort, self, rng, self.counts or ())
        if self.transition == "pkpd" and not preparation.treatments.names:
            raise InputError(
                "The PK/PD transition needs a treatment that varies. Read the data with "
                "treatments (--treatment)."
            )
        return preparation

    def _sizes(self, cohort: Cohort) -> Sequence[int]:
        return ()

    def _settled(self) -> dict[str, Any]:
        return {name: getattr(self._engine.shape, name) for name in ("latent", "width")}

    def _trainer(self, visits: Visits, rng: np.random.Generator) -> Trainer:
        scales = self.preparation_.columns
        kinds = tuple(np.array(scales.kinds)[scales.is_modelled].tolist())
        width = self.width or int(np.clip(2 ** round(np.log2(visits.rows) / 2 - 1.5), 32, 128))
        shape = Shape(
            latent=self.latent or min(len(kinds) + 6, 16),
            width=width,
            emission_width=self.emission_width or width,
            memory=self.memory or 2 * width,
            transition=self.transition,
            emission=self.emission
            or ("linear" if 2 * kinds.count("continuous") > len(kinds) else "nonlinear"),
            inference=self.inference or ("prior-sharing" if "continuous" in kinds else "dks"),
            kinds=kinds,
            owners=tuple(scales.indicators.owners[scales.is_modelled].tolist()),
            covariates=len(self.preparation_.covariates.names),
            treatments=len(self.preparation_.treatments.names),
        )
        engine = Deep(self.preparation_, shape, {}, self.samples, self.device)
        return Trainer(engine, visits, self, rng)

    def _fit_engine(self, visits: Visits, rng: np.random.Generator) -> tuple[Deep, FitResult]:
        return self._trainer(visits, rng).run()

    def _restored_engine(self, state: dict[str, Any]) -> Deep:
        return Deep.from_state(state, self.preparation_)

    def _facts(self) -> dict[str, str]:
        shape = self._engine.shape
        return super()._facts() | {
            "latents": str(shape.latent),
            "maps": f"{shape.transition} transition, {shape.emission} emission",
        }
