"""A fitted PARAFAC2 model: from a cohort to it, and from it to any record's factors."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import scipy

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import is_counted
from phenocourse.cohort.shard import Shard
from phenocourse.core.columns import ScoreColumns
from phenocourse.core.losses import LOSSES
from phenocourse.core.progress import progress_bar
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.tensor.parafac2 import diagnostics, fold_in, splitting
from phenocourse.tensor.parafac2.fitting import Fit
from phenocourse.tensor.parafac2.intake import taken_in
from phenocourse.tensor.parafac2.keeping import Keeper
from phenocourse.tensor.parafac2.pilot import needed_smoothness
from phenocourse.tensor.parafac2.presets import resolved
from phenocourse.tensor.parafac2.result import Parafac2Result
from phenocourse.tensor.parafac2.scaling import Scaling
from phenocourse.tensor.parafac2.search import Search
from phenocourse.tensor.parafac2.settings import Parafac2Settings
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.parafac2.updates import Penalties
from phenocourse.tensor.strength_scale import StrengthScale

_MIN_RELATIVE_SIZE = 0.1


@dataclass(frozen=True)
class Model:
    """All that a fit learns, from `records` that hold something other than zeros.

    `typical` values stand in for what a record lacks. `shrinkage` is the penalty on its strengths,
    and `usual` is where they start too, if they have several minima.
    """

    scaling: Scaling
    terms: Terms
    H: np.ndarray
    V: np.ndarray
    typical: np.ndarray
    shrinkage: np.ndarray
    usual: np.ndarray
    records: int
    result: Parafac2Result
    strength_scale: StrengthScale

    @classmethod
    def fit(cls, cohort: Cohort, settings: Parafac2Settings) -> Model:
        rank, rng = int(settings.rank), np.random.default_rng(settings.random_state)
        terms, prepares = resolved(settings)
        scaling, terms, records, order, typical, telling = taken_in(
            cohort, terms, prepares, rank, settings.device, rng
        )
        keeper, notes, is_interrupted = Keeper(settings.checkpoint), [], False
        with progress_bar("Fitting", None, "sweeps", settings.progress) as advance:
            fit = Fit(Search(settings, rng, advance, keeper), terms, typical)
            is_open = settings.smoothness is None and not terms.smoothness
            if is_open and (smoothness := needed_smoothness(fit, records, order)):
                fit.terms = replace(terms, smoothness=smoothness)
                notes.append("A plain fit would fill the gaps wildly, so the rows were smoothed.")
            try:
                descent = fit.run(records, order)
            except KeyboardInterrupt:
                if not (keeper.survives_interruption() and keeper.best):
                    raise
                (descent, fit.terms), is_interrupted = keeper.best, True
        solution = diagnostics.canonical(descent.solution)
        H, V, gram = *map(np.ascontiguousarray, solution[:2]), solution.gram()
        if ignored := int(np.isnan(scaling.features.columns.means).sum()):
            notes.append(
                f"Features measured in under {FEWEST_RECORDS} records were ignored: {ignored}."
            )
        if terms.loss == "squared" and not prepares:
            notes += _scale_notes(H, V, gram, scaling.features.columns.indicators.names)
        result = Parafac2Result(
            descent.converged and not is_interrupted,
            np.array(descent.losses),
            [[r + 1 for r in pair] for pair in diagnostics.degenerate_pairs(H, V, gram)],
            diagnostics.spare_components(V, gram),
            notes,
            is_interrupted,
            descent.stall_reason,
        )
        terms = replace(fit.terms, ignorable=0.0)
        shrinkage = Penalties.at(terms, gram, records.total).shrinkage(gram)
        usual = diagnostics.usual_strengths(solution, fit.unusual)
        strengths = np.concatenate(list(solution.parts.results(_get_strengths)))
        scale = StrengthScale.from_strengths(strengths * scaling.unit)
        if not is_interrupted:
            keeper.clear()
        return cls(scaling, terms, H, V, typical, shrinkage, usual, telling, result, scale)

    def factors(self, shard: Shard, with_rows: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """U, stacked (empty unless `with_rows`), and S."""
        terms, H, V, scaling = self.terms, self.H, self.V, self.scaling
        scaling.features.check_values(shard, terms.loss)
        slices = scaling.slices(shard, len(H)).with_blank_records_as(self.typical)
        if terms.non_negative_trajectories:
            U, W = splitting.folded_in(slices, terms, H, V, self.typical)
            return U, W * scaling.unit
        factors, products = fold_in.new_factors(
            slices, terms, H, V, self.typical, self.shrinkage, self.usual
        )
        W = factors.W * diagnostics.record_signs(factors.W)
        # Records of zeros are otherwise left with the solvers' nudges.
        factors = factors._replace(W=np.where(np.abs(W) > 1e-50, W, 0))
        U = fold_in.trajectories(slices, terms, factors, products) if with_rows else np.empty(0)
        return U, factors.W * scaling.unit

    def activity(self, shard: Shard) -> np.ndarray:
        """U S, stacked."""
        U, S = self.factors(shard)
        return U * S[shard.record_of_row]

    def expected(self, activity: np.ndarray) -> np.ndarray:
        """The features in the user's units, for these rows of U S."""
        return self.scaling.restored(LOSSES[self.terms.loss].mean(activity @ self.V.T))

    def state(self) -> dict[str, Any]:
        parts = {"terms": asdict(self.terms), "result": vars(self.result)}
        parts["strength_scale"] = vars(self.strength_scale)
        return vars(self) | parts | {"scaling": self.scaling.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Model:
        scaling, scale = Scaling.from_state(state["scaling"]), state.get("strength_scale")
        parts: dict[str, Any] = {
            "scaling": scaling,
            "terms": Terms(**state["terms"]),
            "result": Parafac2Result(**state["result"]),
            "strength_scale": StrengthScale(**scale) if scale else _estimate_scale(scaling, state),
        }
        return cls(**state | parts)


def _get_strengths(factors: Factors) -> np.ndarray:
    return factors.W


def _estimate_scale(scaling: Scaling, state: dict[str, Any]) -> StrengthScale:
    """Estimate the relative sizes of the training strengths, which format versions 1 to 4 omit.

    The ranking of a record's phenotypes depends only on the ratios of these sizes. They are the
    leading eigenvector of WᵀW where the file has it. Otherwise they are solved from each column's
    mean square, which is the sum over the components of V² times the squared size.
    """
    V, typical = state["V"], state["typical"]
    if len(state["usual"]):
        sizes = np.abs(state["usual"][0])
    else:
        is_scored = isinstance(scaling.features.columns, ScoreColumns)
        variances = np.abs(typical) if is_counted(scaling.features.schema.features) else is_scored
        sizes = np.sqrt(scipy.optimize.nnls(V**2, typical**2 + variances)[0])
    # The components are saved in order of falling size.
    sizes = scipy.optimize.isotonic_regression(sizes, increasing=False).x
    sizes = sizes.clip(_MIN_RELATIVE_SIZE * sizes[0])
    return StrengthScale(np.zeros(len(sizes)), sizes)


def _scale_notes(H: np.ndarray, V: np.ndarray, gram: np.ndarray, names: list[str]) -> list[str]:
    squares = ((V @ (H.T @ H * gram)) * V).sum(1)
    if len(names) < 6 or 2 * squares.max() <= squares.sum():
        return []
    return [
        f"{names[squares.argmax()]!r} makes up {squares.max() / squares.sum():.0%} of the fit. If "
        "the features' units differ, use preset='clinical' or preparation='auto'."
    ]
