"""One member of the consensus: a spanning tree of cluster centres, pruned and smoothed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.staging.pseudotime.tree import Tree

_FEWEST_EDGES = 16
_STIFFNESS = 0.06
_MEMBER_ITERATIONS = 4
# A branch shorter than this share of the backbone is noise.
_SHORTEST_BRANCH = 0.1


class SmoothedTree(NamedTuple):
    """A `tree`, the `stiffness` that smoothed it, and whether it reached a fixed point."""

    tree: Tree
    stiffness: float
    converged: bool


def fit_pruned_trees(
    points: np.ndarray,
    person: np.ndarray,
    labels: np.ndarray,
    max_branches: int,
    origin: np.ndarray | None,
) -> Iterator[SmoothedTree]:
    """Yield the backbone of the clusters' spanning tree with 0, 1, ... of its side branches.

    `labels` has each point's cluster. Nothing is yielded if fewer than two clusters have enough
    people. With an `origin`, the backbone starts at the tip that is nearest to it.
    """
    centres = group_means(points, labels, person)
    if len(centres) < 2:
        return
    whole = Tree.spanning(centres)
    (longest, backbone), *others = whole.paths(origin)
    if not longest:
        return
    branches = [path for length, path in others if length >= _SHORTEST_BRANCH * longest]
    for branch_count in range(min(len(branches), max_branches) + 1):
        rough = whole.along([backbone, *branches[:branch_count]])
        parts = max(_FEWEST_EDGES / len(rough.edges), 2)
        divided = rough.divided(rough.lengths.mean() / parts)
        # However finely it is divided, it can bend about once for each cluster.
        yield smooth_tree(divided, points, _STIFFNESS * parts**4, _MEMBER_ITERATIONS)


def group_means(points: np.ndarray, group: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Of the groups with enough people that a mean shows none of them."""
    people = np.bincount(np.unique(group * (person.max() + 1) + person) // (person.max() + 1))
    members = (group == np.flatnonzero(people >= FEWEST_RECORDS)[:, None]) * 1.0
    return np.asarray(members @ points / members.sum(1, keepdims=True))


def smooth_tree(
    tree: Tree, points: np.ndarray, stiffness: float, max_iterations: int
) -> SmoothedTree:
    """Minimise the squared distances from points to nodes, plus a penalty on curvature.

    Assigning the points and solving for the nodes are both exact minimisations. An iteration that
    changes no assignment has thus reached a local optimum, and nothing else counts as convergence.
    """
    count, degrees = len(tree.nodes), tree.degrees
    adjacent = np.zeros((count, count))
    adjacent[tree.edges, tree.edges[:, ::-1]] = 1
    bends = (np.eye(count) - adjacent / degrees[:, None])[degrees > 1] * 2
    # The slight tension settles a tip that has no points.
    penalty = stiffness * bends.T @ bends + 1e-3 * (np.diag(degrees) - adjacent)
    penalty *= len(points) / count
    nearest = tree.nearest_nodes(points)
    for _ in range(max_iterations):
        sums = np.array([np.bincount(nearest, column, count) for column in points.T]).T
        pull = np.diag(np.bincount(nearest, minlength=count))
        tree = Tree(np.linalg.solve(pull + penalty, sums), tree.edges)
        previous, nearest = nearest, tree.nearest_nodes(points)
        if np.array_equal(previous, nearest):
            return SmoothedTree(tree, stiffness, converged=True)
    return SmoothedTree(tree, stiffness, converged=False)
