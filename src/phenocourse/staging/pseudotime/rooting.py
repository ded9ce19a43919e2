"""What the root shows about which variation is the course, and which is nuisance."""

import numpy as np

from phenocourse.staging.pseudotime.space import FEWEST_AXES, Space, compute_principal_axes

MIN_GROUP_SIZE = 6
# A direction is nuisance if the root has at least this fraction of all samples' variance in it.
_MIN_NUISANCE_FRACTION = 0.15
# It is not, if the squared offset of the root's mean is above this fraction of that variance: the
# root's samples then differ in how far along the course they are.
_MAX_NUISANCE_OFFSET = 0.5
# A first component on which the root is at least this early is used as it is.
_SUFFICIENT_EARLINESS = 0.6
_MIN_ROOT_FRACTION = 0.1
# A limit on a single root's squared distance from the centre, as a fraction of the total variance.
# The start of a path with nothing else about it has 1 to 3.
_CENTRAL_RECORD = 1.0
# A limit on its standard score on the first component, times the square of that component's
# fraction of the variance: the more dominant the component, the harder it is to overrule.
_CENTRAL_FIRST_COMPONENT = 0.12
_MIN_RECORD_EARLINESS = 0.4
_ROUNDS = 2
_MANY_FEATURES = 500


def compute_nuisance_metric(space: Space, points: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Return a matrix that shrinks to the noise level each direction in which the `roots` vary.

    They are all at the same stage, so their variation is due to batches, cell size or the like.
    """
    variances, axes = compute_principal_axes(roots)
    noise = max(space.noise, variances[-1])
    # Marchenko and Pastur's upper bound on a sample eigenvalue of pure noise.
    is_nuisance = variances > noise * (1 + np.sqrt(len(variances) / len(roots))) ** 2
    total_variances = (points @ axes).var(0)
    is_nuisance &= variances > _MIN_NUISANCE_FRACTION * total_variances
    is_nuisance &= np.square(roots.mean(0) @ axes) < _MAX_NUISANCE_OFFSET * total_variances
    scales = np.where(is_nuisance, np.sqrt(noise / variances.clip(noise)), 1)
    return np.asarray(axes * scales @ axes.T)


def compute_course_direction(
    space: Space, points: np.ndarray, roots: np.ndarray, metric: np.ndarray
) -> np.ndarray:
    """Return the weights on the principal components that give a straight course's order.

    It is a mixture of the first component, the first component under the nuisance `metric`, and
    the discriminant of the `roots`. Each takes over as far as those before it fail to put the
    roots early.
    """
    centre = roots.mean(0)

    def orient_direction(direction: np.ndarray) -> np.ndarray:
        return np.asarray(direction / np.copysign((points @ direction).std(), -centre @ direction))

    def compute_earliness(direction: np.ndarray) -> float:
        return max(measure_earliness(points @ direction, roots @ direction), 1e-6)

    first = orient_direction(np.eye(len(centre))[0])
    adjusted = orient_direction(metric @ compute_principal_axes(points @ metric)[1][:, 0])
    first_earliness, adjusted_earliness = compute_earliness(first), compute_earliness(adjusted)
    weight = (1 - first_earliness**2) * min(adjusted_earliness / first_earliness, 1) ** 4
    direction = orient_direction(first_earliness**2 * first + weight * adjusted)
    discriminant = centre * _compute_reliability(space) / space.variances
    # Under the null hypothesis that the roots are a random sample, this is chi-squared.
    statistic = len(roots) * (centre**2 / space.variances).sum()
    if statistic < len(centre) + 3 * np.sqrt(2 * len(centre)):
        return direction
    discriminant = orient_direction(discriminant)
    # Unless the first component is early enough, the mixture is compared with the discriminant.
    relative_earliness = compute_earliness(direction) / compute_earliness(discriminant)
    weight = min(max((first_earliness / _SUFFICIENT_EARLINESS) ** 2, relative_earliness**4), 1)
    return np.asarray(weight * direction + (1 - weight) * discriminant)


def find_root_group(space: Space, points: np.ndarray, roots: np.ndarray) -> np.ndarray | None:
    """Return the `points` that stand in for fewer than `MIN_GROUP_SIZE` `roots`, or None.

    A few records are weak evidence. They count only if the leading components put them in the
    middle of the samples, and the others set them apart.
    """
    total, centre = space.variances.sum(), roots.mean(0)
    first_component = abs(centre[0]) / np.sqrt(space.variances[0])
    first_component *= (space.variances[0] / total) ** 2
    if len(centre) <= FEWEST_AXES or first_component > _CENTRAL_FIRST_COMPONENT:
        return None
    evened = _compute_reliability(space) / np.sqrt(space.variances)
    compared = evened[:, None] * _without_level(space, evened)
    scores, group_size = points @ compared, max(int(_MIN_ROOT_FRACTION * len(points)), 10)
    gaps = np.square(scores - centre @ compared).sum(1)
    centre = points[np.argsort(gaps)[:group_size]].mean(0)
    direction = centre @ compared
    # One record's direction is mostly its own noise, so it moves to that of the samples there.
    for _ in range(_ROUNDS):
        direction = scores[np.argsort(-scores @ direction)[: len(points) // 5 + 1]].mean(0)
    earliness = measure_earliness(-scores @ direction, -roots @ compared @ direction)
    # A root that is central in every direction is where the path parts, or in a dense end.
    if centre @ centre > _CENTRAL_RECORD * total or earliness < _MIN_RECORD_EARLINESS:
        return None
    return np.asarray(points[np.argsort(-scores @ direction)[:group_size]])


def measure_earliness(scores: np.ndarray, root_scores: np.ndarray) -> float:
    """Return 1 if the roots have the lowest of the `scores`, and 0 if they are average."""
    fraction = np.clip(len(root_scores) / len(scores), _MIN_ROOT_FRACTION, 0.9)
    lowest = np.sort(scores)[: max(int(fraction * len(scores)), 1)].mean()
    shift, max_shift = scores.mean() - root_scores.mean(), scores.mean() - lowest
    return float(np.clip(shift / max_shift, 0, 1)) if max_shift > 0 else 0.0


def _compute_reliability(space: Space) -> np.ndarray:
    """Return the fraction of each component's variance that is above the noise."""
    return np.asarray((1 - space.noise / space.variances).clip(1e-3))


def _without_level(space: Space, evened: np.ndarray) -> np.ndarray:
    """Over hundreds of features, a sample's overall level is mostly how deeply it was read."""
    level, kept = space.axes.sum(0) / evened, np.eye(len(evened))
    if len(space.axes) < _MANY_FEATURES or not level.any():
        return kept
    return np.asarray(kept - np.outer(level, level) / (level @ level))
