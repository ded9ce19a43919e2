"""The consensus of trees fitted to many subsets, which bends or forks on held-out evidence only."""

from collections.abc import Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy

from phenocourse.staging.pseudotime.likelihood import score_straight_models, score_tree
from phenocourse.staging.pseudotime.principal import SmoothedTree, fit_pruned_trees, smooth_tree
from phenocourse.staging.pseudotime.tree import Tree

_FOLD_COUNT = 4
_CLUSTER_COUNTS = (3, 4, 6, 9, 13, 19, 28)
_MIN_POINTS_PER_CLUSTER = 4
_MAX_TRAIN_POINTS, _MAX_TEST_POINTS = 600, 300
_MAX_BRANCHES = 6
_MAX_ITERATIONS = 500
# The held-out gains, in nats a sample, that a bend and each further end must exceed.
_MIN_BEND_GAIN, _MIN_BRANCH_GAIN = 0.15, 0.05
_MAX_BRANCH_LOSS = 0.02
_STANDARD_ERRORS = 2
# Two members agree if their distances between samples correlate at least this much.
_MIN_AGREEMENT = 0.8
# Forks that are closer than this fraction of the tree's diameter are one fork.
_MIN_FORK_SEPARATION = 0.15
_COMPARED_POINTS = 100


class SplitFit(NamedTuple):
    """Fits to one training subset, with their log-densities at the points in `test_rows`.

    `trees` and `tree_scores` are indexed by cluster count, then by the limit on side branches.
    """

    test_rows: np.ndarray
    straight_scores: np.ndarray
    trees: list[list[SmoothedTree]]
    tree_scores: list[list[np.ndarray]]


class Consensus(NamedTuple):
    """A `tree`, whether its smoothing `converged`, and its members' held-out `gain` in nats."""

    tree: Tree
    converged: bool
    gain: float


def fit_consensus_tree(
    points: np.ndarray,
    person: np.ndarray,
    ends: int | None,
    origin: np.ndarray | None,
    split_count: int,
) -> Consensus | None:
    """Return the consensus tree, or None if held-out people favour a straight line.

    The members are fitted to `split_count` training sets of repeated cross-validation by `person`.
    The folds have a fixed seed, so that the result depends on the data alone even where the
    evidence is borderline. `ends` limits the tips other than the one nearest to `origin`.
    """
    if points.shape[1] < 2:
        return None
    rng = np.random.default_rng(0)
    max_branches = _MAX_BRANCHES if ends is None else ends - 1
    splits = []
    for train_rows, test_rows in islice(_generate_splits(person, rng), split_count):
        splits.append(_fit_split(points, person, train_rows, test_rows, max_branches, origin, rng))
        if not splits[-1].trees or (len(splits) > 1 and not any(map(_has_gain, splits))):
            return None
    if not splits:
        return None
    compared = points[:: len(points) // _COMPARED_POINTS + 1]
    for members, gain in reversed(_select_members(splits, person)):
        majority = _find_majority(members, compared)
        if majority:
            medoid = majority[0]
            nodes = np.mean([each.tree.project_points(medoid.tree.nodes) for each in majority], 0)
            averaged = _merge_close_forks(Tree(nodes, medoid.tree.edges))
            smoothed = smooth_tree(averaged, points, medoid.stiffness, _MAX_ITERATIONS)
            return Consensus(smoothed.tree, smoothed.converged, gain)
    return None


def _generate_splits(
    person: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield training and test rows that share no person, without end; none for too few people."""
    people, person_index = np.unique(person, return_inverse=True)
    if len(people) < 2 * _CLUSTER_COUNTS[0] * _MIN_POINTS_PER_CLUSTER:
        return
    while True:
        folds = (rng.permutation(len(people)) % _FOLD_COUNT)[person_index]
        for fold in range(_FOLD_COUNT):
            rows = rng.permutation(len(person))
            is_test = folds[rows] == fold
            yield rows[~is_test][:_MAX_TRAIN_POINTS], rows[is_test][:_MAX_TEST_POINTS]


def _fit_split(
    points: np.ndarray,
    person: np.ndarray,
    train_rows: np.ndarray,
    test_rows: np.ndarray,
    max_branches: int,
    origin: np.ndarray | None,
    rng: np.random.Generator,
) -> SplitFit:
    train, test = points[train_rows], points[test_rows]
    linkage = hierarchy.ward(train)
    trees, scores = [], []
    for count in _CLUSTER_COUNTS:
        if count * _MIN_POINTS_PER_CLUSTER > len(train):
            break
        labels = hierarchy.fcluster(linkage, count, "maxclust")
        pruned_trees, pruned_scores = [], []
        for member in fit_pruned_trees(train, person[train_rows], labels, max_branches, origin):
            pruned_trees.append(member)
            pruned_scores.append(score_tree(member.tree, train, test))
            # The remaining branches are shorter than this one, which has lowered the score.
            if pruned_scores[-1].mean() < np.mean(pruned_scores, 1).max() - _MAX_BRANCH_LOSS:
                break
        if pruned_trees:
            trees.append(pruned_trees)
            scores.append(pruned_scores)
    return SplitFit(test_rows, score_straight_models(train, test, rng), trees, scores)


def _has_gain(split: SplitFit) -> bool:
    """Return whether any tree beats the straight models. If none does twice, the search stops."""
    best = max(scores.mean() for pruned in split.tree_scores for scores in pruned)
    return bool(best > split.straight_scores.mean(1).max())


def _select_members(
    splits: list[SplitFit], person: np.ndarray
) -> list[tuple[list[SmoothedTree], float]]:
    """Return the members and gain of each shape that beats the simpler ones, simplest first.

    A shape is a limit on the side branches. Its cluster count has the best score over all splits.
    """
    test_person = person[np.concatenate([split.test_rows for split in splits])]
    straight = np.hstack([split.straight_scores for split in splits])
    best_scores = null_scores = straight[straight.mean(1).argmax()]
    min_gain, accepted = _MIN_BEND_GAIN, []
    size_count = min(len(split.trees) for split in splits)
    for limit in range(max(len(pruned) for split in splits for pruned in split.trees)):
        scores = np.array(
            [
                np.concatenate([split.tree_scores[size][: limit + 1][-1] for split in splits])
                for size in range(size_count)
            ]
        )
        size = int(scores.mean(1).argmax())
        gains = scores[size] - best_scores
        if gains.mean() > max(
            min_gain, _STANDARD_ERRORS * _compute_standard_error(gains, test_person)
        ):
            members = [split.trees[size][: limit + 1][-1] for split in splits]
            accepted.append((members, float((scores[size] - null_scores).mean())))
            best_scores, min_gain = scores[size], 0
        min_gain += _MIN_BRANCH_GAIN
    return accepted


def _compute_standard_error(values: np.ndarray, person: np.ndarray) -> float:
    """Return the standard error of the mean of `values`, clustered by `person`."""
    return float(np.linalg.norm(np.bincount(person, values - values.mean())) / len(values))


def _find_majority(members: list[SmoothedTree], points: np.ndarray) -> list[SmoothedTree]:
    """Return the medoid and then the members that agree with it, or none if they are under half.

    The medoid is the most typical member with the median number of tips. Members are compared by
    their distances between pairs of `points`, which needs no root and no matching of branches.
    """
    pairs, distances = np.triu_indices(len(points), 1), []
    for member in members:
        nearest = member.tree.nearest_nodes(points)
        distances.append(member.tree.compute_node_distances()[nearest][:, nearest][pairs])
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(np.corrcoef(distances))
    tip_counts = np.array([len(member.tree.tips) for member in members])
    is_typical = tip_counts == np.quantile(tip_counts, 0.5, method="lower")
    medoid = int(np.where(is_typical, correlations.sum(1), -np.inf).argmax())
    agreeing = np.flatnonzero(correlations[medoid] >= _MIN_AGREEMENT)
    if 2 * len(agreeing) < len(members):
        return []
    return [members[medoid], *(members[index] for index in agreeing if index != medoid)]


def _merge_close_forks(tree: Tree) -> Tree:
    """Contract the paths between close forks: noise splits one four-way junction into two."""
    distances, forks = tree.compute_node_distances(), np.flatnonzero(tree.degrees > 2)
    for first, second in combinations(forks.tolist(), 2):
        if distances[first, second] < _MIN_FORK_SEPARATION * distances.max():
            return _merge_close_forks(tree.contract_path(tree.walk(first).path_to(second)))
    return tree
