"""From scaled features to a curve: the fit that bootstrap samples and feature tests repeat."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.staging.pseudotime import rooting
from phenocourse.staging.pseudotime.batches import compute_batch_metric
from phenocourse.staging.pseudotime.consensus import fit_consensus_tree
from phenocourse.staging.pseudotime.curve import Curve, Places
from phenocourse.staging.pseudotime.monocle import monocle_tree
from phenocourse.staging.pseudotime.settings import PseudotimeSettings
from phenocourse.staging.pseudotime.space import Space
from phenocourse.staging.pseudotime.tree import Tree

_MONOCLE_DIMENSIONS = 2
# Members of a model's consensus, and of the consensus of each refit that assesses the model.
SPLIT_COUNT, _REFIT_SPLIT_COUNT = 16, 3
# Under this correlation with the first component, the root is said to have chosen the direction.
_SAME_WAY = 0.85
# A tree whose order correlates less than this with the straight one needs either this held-out
# gain in nats, or this ratio of length to width. Nor may it put a root group much less early.
_SIMILAR_ORDER = 0.9
_MIN_REORDERING_GAIN, _MIN_ASPECT_RATIO, _MAX_EARLINESS_LOSS = 0.5, 25, 0.1
# It must also leave at most this fraction of the variance unexplained.
_MAX_RESIDUAL_FRACTION = 0.2
# If 2% of the samples span more than this much of its pseudotime, it needs this larger gain.
_MAX_GAP, _MIN_BRIDGING_GAIN = 0.09, 1.0
_LINE_NODES = 17


@dataclass(frozen=True)
class Samples:
    """Scaled `values`, a line a sample, with each one's `person`; and those of the `roots`."""

    values: np.ndarray
    person: np.ndarray
    roots: np.ndarray

    def rows(self, chosen: np.ndarray) -> Samples:
        return Samples(self.values[chosen], self.person[chosen], self.roots)

    def columns(self, chosen: np.ndarray) -> Samples:
        return Samples(self.values[:, chosen], self.person, self.roots[:, chosen])


@dataclass(frozen=True)
class Ordering:
    """`is_straight` says that held-out people gave no evidence of a bend or a fork."""

    space: Space
    curve: Curve
    follows_root: bool = False
    is_straight: bool = False
    converged: bool = True

    @classmethod
    def fit(
        cls, samples: Samples, settings: PseudotimeSettings, split_count: int = _REFIT_SPLIT_COUNT
    ) -> Ordering | None:
        """None, if too few people differ for a curve. It depends on no seed."""
        values, is_monocle = samples.values, settings.method == "monocle"
        if not (values.size and (np.fmax.reduce(values) > np.fmin.reduce(values)).any()):
            return None
        count = settings.dimensions or (_MONOCLE_DIMENSIONS if is_monocle else None)
        space = Space.fit(values, count, is_monocle)
        if not is_monocle:
            return _fit_principal_ordering(space, samples, settings, split_count)
        points, roots = space.points(values), space.points(samples.roots)
        tree = monocle_tree(points, samples.person, settings.ends, _get_origin(roots, settings))
        curve = _build_curve(tree, space, points, roots, settings)
        return cls(space, curve) if curve else None

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Ordering:
        flags = {name: value for name, value in state.items() if name not in ("space", "curve")}
        return cls(Space(**state["space"]), Curve(**state["curve"]), **flags)

    def compute_first_component(self, values: np.ndarray) -> np.ndarray:
        """Return standard scores on the first principal component, rising along the curve."""
        axis, times = self.space.axes[:, 0], self.curve.times
        trend = self.space.values(self.curve.nodes) @ axis @ (times - times.mean())
        return np.asarray((self.space.filled(values) - self.space.centre) @ axis) * np.copysign(
            1 / np.sqrt(self.space.variances[0]), trend
        )

    def place(self, values: np.ndarray) -> Places:
        return self.curve.place(self.space.points(values))


def _fit_principal_ordering(
    space: Space, samples: Samples, settings: PseudotimeSettings, split_count: int
) -> Ordering | None:
    """Return the ordering, with as much guidance from the root as it can give."""
    points, roots = space.points(samples.values), space.points(samples.roots)
    fit = partial(_fit_guided_ordering, space, samples, settings, split_count)
    if settings.follow_root and len(roots) >= rooting.MIN_GROUP_SIZE:
        metric = rooting.compute_nuisance_metric(space, points, roots)
        return fit(metric, rooting.compute_course_direction(space, points, roots, metric))
    batch_metric = compute_batch_metric(points)
    plain = fit(batch_metric, space.metric[0])
    if not (plain and settings.follow_root and len(roots)) or _is_thin(plain, samples):
        return plain
    if (group := rooting.find_root_group(space, points, roots)) is None:
        return plain
    # The group was chosen along one direction, so its spread must not choose another.
    direction = rooting.compute_course_direction(space, points, group, space.metric)
    metric = rooting.compute_nuisance_metric(space, points @ batch_metric, group @ batch_metric)
    return fit(batch_metric @ metric, direction)


def _fit_guided_ordering(
    space: Space,
    samples: Samples,
    settings: PseudotimeSettings,
    split_count: int,
    metric: np.ndarray,
    direction: np.ndarray,
) -> Ordering | None:
    """Return the consensus tree under `metric` if it has the evidence, or a line in `direction`."""
    points, roots = space.points(samples.values), space.points(samples.roots)
    follows_root = abs(rank_correlation(points[:, 0], points @ direction)) < _SAME_WAY

    straight = _fit_straight_ordering(space, samples, settings, direction, follows_root)
    space, points, roots = replace(space, metric=metric), points @ metric, roots @ metric
    origin = _get_origin(roots, settings)
    consensus = fit_consensus_tree(points, samples.person, settings.ends, origin, split_count)
    if straight is None or consensus is None:
        return straight
    if not (curve := _build_curve(consensus.tree, space, points, roots, settings)):
        return straight
    follows_root &= bool(np.linalg.norm(metric[0]) < _SAME_WAY)
    bent = Ordering(space, curve, follows_root, converged=consensus.converged)
    return bent if _is_reordering_supported(bent, straight, consensus.gain, samples) else straight


def _fit_straight_ordering(
    space: Space,
    samples: Samples,
    settings: PseudotimeSettings,
    direction: np.ndarray,
    follows_root: bool,
) -> Ordering | None:
    """Return the ordering by the principal components with the weights in `direction`."""
    if follows_root:
        # With whitened components, a point on the line is the mean of the samples there.
        deviations = np.sqrt(space.variances)
        space, direction = replace(space, metric=np.diag(1 / deviations)), direction * deviations
    points, roots = space.points(samples.values), space.points(samples.roots)
    tree = _build_line(points, samples.person, direction)
    curve = _build_curve(tree, space, points, roots, settings)
    return Ordering(space, curve, follows_root, is_straight=True) if curve else None


def _is_reordering_supported(
    bent: Ordering, straight: Ordering, gain: float, samples: Samples
) -> bool:
    """Return whether `bent` has enough evidence for how far it departs from `straight`.

    A better density need not be a better order: a transient response bends a thick cloud too.
    """
    orderings = (bent, straight)
    orders = [ordering.place(samples.values).pseudotime for ordering in orderings]
    if abs(rank_correlation(*orders)) >= _SIMILAR_ORDER:
        return True
    if len(samples.roots) >= rooting.MIN_GROUP_SIZE:
        bent_earliness, straight_earliness = (
            rooting.measure_earliness(order, ordering.place(samples.roots).pseudotime)
            for order, ordering in zip(orders, orderings, strict=True)
        )
        if bent_earliness < straight_earliness - _MAX_EARLINESS_LOSS:
            return False
    if not _is_thin(bent, samples):
        return False
    # Clusters with nothing between them can be joined in several orders that are about as likely.
    if np.diff(np.quantile(orders[0], np.linspace(0.04, 0.96, 47))).max() > _MAX_GAP:
        return gain >= _MIN_BRIDGING_GAIN
    tree = bent.curve.tree
    width = tree.compute_residual_std(bent.space.points(samples.values))
    return gain >= _MIN_REORDERING_GAIN or tree.lengths.sum() >= _MIN_ASPECT_RATIO * width


def _is_thin(ordering: Ordering, samples: Samples) -> bool:
    """Return whether the curve accounts for nearly all the variance in its space."""
    points = ordering.space.points(samples.values)
    residuals = points - ordering.curve.tree.project_points(points)
    return bool(np.square(residuals).sum(1).mean() <= _MAX_RESIDUAL_FRACTION * points.var(0).sum())


def _build_line(points: np.ndarray, person: np.ndarray, direction: np.ndarray) -> Tree | None:
    """Return a line along `direction`, between the means of the people at either extreme."""
    direction = direction / np.linalg.norm(direction)
    positions = np.sort(
        np.bincount(person, points @ direction)[np.unique(person)]
        / np.unique(person, return_counts=True)[1]
    )
    if len(positions) < 2 * FEWEST_RECORDS:
        return None
    count = max(FEWEST_RECORDS, len(positions) // 50)
    nodes = np.linspace(positions[:count].mean(), positions[-count:].mean(), _LINE_NODES)
    return Tree(np.outer(nodes, direction), np.c_[: _LINE_NODES - 1, 1:_LINE_NODES])


def _get_origin(roots: np.ndarray, settings: PseudotimeSettings) -> np.ndarray | None:
    """Return the point whose branch a limit on the ends must not prune."""
    return roots.mean(0) if settings.ends and len(roots) else None


def _build_curve(
    tree: Tree | None,
    space: Space,
    points: np.ndarray,
    roots: np.ndarray,
    settings: PseudotimeSettings,
) -> Curve | None:
    """Return the rooted `tree`, or None if it is None or has no length."""
    if tree is None or tree.lengths.sum() < 1e-6 * np.ptp(points):
        return None
    rising = np.linalg.solve(space.metric, space.axes.sum(0))
    return Curve.of(tree, points, roots, rising, settings.ends)


def rank_correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Zero, if either is constant."""
    if not (np.ptp(one) and np.ptp(other)):
        return 0.0
    return float(scipy.stats.spearmanr(one, other).statistic)
