"""A tree with a start: what a model keeps, and where it places a sample."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from phenocourse.staging.pseudotime.rooting import MIN_GROUP_SIZE
from phenocourse.staging.pseudotime.tree import Tree

# A root is taken to mean the nearest tip, if the farthest is this many times as far.
_NEAR_TIP = 1.5
# It also means that tip within this many standard deviations of the noise, as the tip lies about
# three beyond the true start, and a root may lie three on the other side.
_MAX_TIP_DEVIATIONS = 6


class Places(NamedTuple):
    """For each sample: from 0 to 1, its branch from 1, and its nearest point on the curve."""

    pseudotime: np.ndarray
    branch: np.ndarray
    nearest: np.ndarray


@dataclass(frozen=True)
class Curve:
    """Node 0 is the start, and each other follows its `parent`. `noise` is a variance."""

    nodes: np.ndarray
    parent: np.ndarray
    noise: float

    @classmethod
    def of(
        cls,
        tree: Tree,
        points: np.ndarray,
        roots: np.ndarray,
        rising: np.ndarray,
        ends: int | None,
    ) -> Curve:
        """With no `roots`, it starts at the end of the backbone that is lower along `rising`."""
        tree = _reaching_out(tree, points)
        if len(roots):
            start = _start(tree, points, roots, ends)
        else:
            backbone = tree.paths()[0][1]
            start = min(backbone[0], backbone[-1], key=lambda node: tree.nodes[node] @ rising)
        order, parent, _ = tree.walk(start)
        parent = np.r_[-1, np.argsort(order)[parent[order[1:]]]]
        squared = np.median(tree.projections(points)[1].min(1))
        return cls(tree.nodes[order], parent, float(squared / max(points.shape[1] - 1, 1)))

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.nodes, np.c_[self.parent[1:], np.arange(1, len(self.nodes))])

    @property
    def ends(self) -> int:
        return int(np.count_nonzero(self.tree.tips))

    @cached_property
    def times(self) -> np.ndarray:
        """Each node's distance from the start, as a share of the greatest."""
        distance = self.tree.walk(0).distance
        return np.asarray(distance / distance.max())

    @cached_property
    def branches(self) -> np.ndarray:
        """That of the edge into each node. A new one begins after each fork, the longest first."""
        children = np.bincount(self.parent[1:], minlength=len(self.nodes))
        reach = self.times.copy()
        for node in range(len(reach) - 1, 0, -1):
            reach[self.parent[node]] = max(reach[self.parent[node]], reach[node])
        first = np.arange(len(reach))
        for node, above in enumerate(self.parent[1:], 1):
            first[node] = first[above] if above and children[above] == 1 else node
        firsts = sorted(set(first[1:]), key=lambda at: (self.times[self.parent[at]], -reach[at]))
        return np.array([1] + [firsts.index(node) + 1 for node in first[1:]])

    def place(self, points: np.ndarray) -> Places:
        """A mean over the edges by their likelihood, so that a sample near a bend doesn't jump."""
        tree, rows = self.tree, np.arange(len(points))
        share, squared = tree.projections(points)
        edge = squared.argmin(1)
        weights = np.exp((squared[rows, edge, None] - squared) / (4 * self.noise + 1e-9))
        weights *= tree.lengths + 1e-12
        before = self.times[self.parent[1:]]
        times = before + share * (self.times[1:] - before)
        return Places(
            ((weights * times).sum(1) / weights.sum(1)).clip(0, 1),
            self.branches[1:][edge],
            self.nodes[self.parent[1:][edge]] + share[rows, edge, None] * tree.steps[edge],
        )


def _reaching_out(tree: Tree, points: np.ndarray) -> Tree:
    """Means stop short of the ends, where samples would tie. Whole steps show no one's value."""
    nearest, step = tree.nearest_nodes(points), tree.lengths.mean()
    beyond = []
    for tip, heading in zip(tree.tips, tree.headings(), strict=True):
        ahead = np.r_[0, (points[nearest == tip] - tree.nodes[tip]) @ heading].clip(0)
        # It does not chase an outlier.
        beyond.append(min(ahead.max(), 3 * np.quantile(ahead, 0.75)))
    return tree.with_longer_tips(step * (np.array(beyond) // step + 1)).divided(step)


def _start(tree: Tree, points: np.ndarray, roots: np.ndarray, ends: int | None) -> int:
    """A root lies among the early samples, not before them, so it usually stands for a tip."""
    counts = np.bincount(tree.nearest_nodes(roots), minlength=len(tree.nodes))
    used = np.flatnonzero(counts)
    mean_distance = counts[used] @ np.array([tree.walk(node).distance for node in used.tolist()])
    middle, tips = int(mean_distance.argmin()), tree.tips
    everyone = np.bincount(tree.nearest_nodes(points), minlength=len(tree.nodes))
    costs = mean_distance[tips]
    # On a skewed course, a weak root group can be early in rank and yet nearer to the late tip.
    # One record's rank is too noisy for that.
    if len(roots) >= MIN_GROUP_SIZE:
        for index, tip in enumerate(tips.tolist()):
            distance = tree.walk(tip).distance
            is_after = np.heaviside(distance[:, None] - distance, 0.5)
            costs[index] = counts @ is_after @ everyone
    tip, walk = int(tips[np.argmin(costs)]), tree.walk(middle)
    # A start inside the tree makes an end of every tip.
    is_allowed = ends is None or len(tips) <= ends
    if not is_allowed or _NEAR_TIP * walk.distance[tip] <= walk.distance.max():
        return tip
    if walk.distance[tip] <= _MAX_TIP_DEVIATIONS * tree.compute_residual_std(points):
        return tip
    # A large group, such as the healthy, may fill the whole way from the tip.
    behind = walk.path_to(tip)[1:]
    return tip if 2 * counts[behind].sum() > everyone[behind].sum() else middle
