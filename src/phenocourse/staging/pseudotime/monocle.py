"""Monocle's shape: the backbone and main branches of the spanning tree of the samples."""

import numpy as np

from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.staging.pseudotime.principal import group_means
from phenocourse.staging.pseudotime.tree import Tree

# Unless the number of ends is given, a branch needs these shares of the backbone and the samples.
_SHORTEST_BRANCH, _SMALLEST_BRANCH = 0.2, 0.1
_MOST_NODES = 60


def monocle_tree(
    points: np.ndarray, person: np.ndarray, ends: int | None, origin: np.ndarray | None
) -> Tree | None:
    """Its nodes are the means of runs of samples along the paths, as it may hold no one's own."""
    tree = Tree.spanning(points)
    (longest, backbone), *others = tree.paths(origin)
    walk = tree.walk(backbone[0])
    beyond = walk.sums_below(np.ones(len(points)))
    paths = [backbone]
    is_kept = np.isin(np.arange(len(points)), backbone)
    for length, path in others:
        is_main = length >= _SHORTEST_BRANCH * longest and (
            beyond[path[1]] >= _SMALLEST_BRANCH * len(points)
        )
        if is_kept[path[0]] and (is_main if ends is None else len(paths) < ends):
            paths.append(path)
            is_kept[path] = True

    # A sample off these paths goes with the one that its twig hangs from.
    anchor = np.arange(len(points))
    for node in walk.order:
        anchor[node] = node if is_kept[node] else anchor[walk.parent[node]]
    people: dict[int, set[int]] = {}
    for node, own in zip(anchor.tolist(), person.tolist(), strict=True):
        people.setdefault(node, set()).add(own)

    size = max(FEWEST_RECORDS, len(np.unique(person)) // _MOST_NODES)
    group, count, edges = np.zeros(len(points), int), 0, []
    for path in paths:
        previous = -1 if path is backbone else int(group[path[0]])
        run: set[int] = set()
        waiting = []
        for node in path if path is backbone else path[1:]:
            run |= people[node]
            waiting.append(node)
            if len(run) >= size:
                group[waiting] = count
                edges += [(previous, count)] * (previous >= 0)
                previous, count, run, waiting = count, count + 1, set(), []
        if previous < 0:
            return None
        group[waiting] = previous
    return Tree(group_means(points, group[anchor], person), np.array(edges)) if edges else None
