"""Trees of points in space: the spanning tree, its backbone and branches, and nearest places."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Walk(NamedTuple):
    """The nodes with parents before children, and each one's parent and distance from the start."""

    order: list[int]
    parent: np.ndarray
    distance: np.ndarray

    def path_to(self, node: int) -> list[int]:
        path = [node]
        while self.parent[path[-1]] >= 0:
            path.append(int(self.parent[path[-1]]))
        return path[::-1]

    def sums_below(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum over it and all that lies beyond it."""
        sums = values.astype(float)
        for node in self.order[:0:-1]:
            sums[self.parent[node]] += sums[node]
        return sums


@dataclass(frozen=True)
class Tree:
    nodes: np.ndarray
    edges: np.ndarray

    @classmethod
    def spanning(cls, points: np.ndarray) -> Tree:
        """Prim's algorithm. SciPy's needs every pair, and reads a length of zero as no edge."""
        count, latest = len(points), 0
        gap, nearest, is_out = np.full(count, np.inf), np.zeros(count, int), np.ones(count, bool)
        edges, columns = np.empty((count - 1, 2), int), np.ascontiguousarray(points.T)
        for edge in edges:
            is_out[latest], gap[latest] = False, np.inf
            squares = np.square(columns - columns[:, latest, None]).sum(0)
            is_closer = is_out & (squares < gap)
            gap[is_closer], nearest[is_closer] = squares[is_closer], latest
            latest = int(gap.argmin())
            edge[:] = nearest[latest], latest
        return cls(points, edges)

    @cached_property
    def steps(self) -> np.ndarray:
        return np.asarray(self.nodes[self.edges[:, 1]] - self.nodes[self.edges[:, 0]])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(np.linalg.norm(self.steps, axis=1))

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self.nodes))

    @cached_property
    def tips(self) -> np.ndarray:
        return np.flatnonzero(self.degrees == 1)

    def walk(self, start: int) -> Walk:
        neighbours: list[list[tuple[int, float]]] = [[] for _ in self.nodes]
        for (one, other), length in zip(self.edges.tolist(), self.lengths.tolist(), strict=True):
            neighbours[one].append((other, length))
            neighbours[other].append((one, length))
        order, parent, distance = [start], [-1] * len(neighbours), [0.0] * len(neighbours)
        for node in order:
            for other, length in neighbours[node]:
                if other != parent[node]:
                    parent[other], distance[other] = node, distance[node] + length
                    order.append(other)
        return Walk(order, np.array(parent), np.array(distance))

    def paths(self, origin: np.ndarray | None = None) -> list[tuple[float, list[int]]]:
        """With their lengths: the backbone (the diameter), and then the branches, longest first.

        A branch begins with the node at which it leaves a longer path. With an `origin`, the
        backbone is the longest path from the tip that is nearest to that point.
        """
        if origin is None:
            start = self.walk(0).distance.argmax()
        else:
            start = self.tips[np.square(self.nodes[self.tips] - origin).sum(1).argmin()]
        order, parent, distance = self.walk(int(start))
        reach, heir = distance.copy(), np.full(len(parent), -1)
        for node in order[:0:-1]:
            if heir[parent[node]] < 0 or reach[node] > reach[parent[node]]:
                reach[parent[node]], heir[parent[node]] = reach[node], node
        paths = []
        for node in order[1:]:
            if heir[parent[node]] != node or parent[node] == order[0]:
                path = [int(parent[node]), node]
                while heir[path[-1]] >= 0:
                    path.append(int(heir[path[-1]]))
                paths.append((float(reach[node] - distance[path[0]]), path))
        return sorted(paths, key=lambda pair: -pair[0])

    def along(self, paths: list[list[int]]) -> Tree:
        """The part of it that these paths make up."""
        edges = np.concatenate([np.c_[path[:-1], path[1:]] for path in paths])
        kept, renumbered = np.unique(edges, return_inverse=True)
        return Tree(self.nodes[kept], renumbered.reshape(-1, 2))

    def contract_path(self, path: list[int]) -> Tree:
        """Return the tree with the nodes of `path` replaced by one node at their mean."""
        nodes = self.nodes.copy()
        nodes[path] = nodes[path].mean(0)
        edges = np.where(np.isin(self.edges, path), path[0], self.edges)
        return Tree(nodes, edges).along(edges[edges[:, 0] != edges[:, 1]].tolist())

    def divided(self, longest: float) -> Tree:
        """The same shape, with more nodes on the edges that are longer than this."""
        nodes = list(self.nodes)
        edges: list[tuple[int, int]] = []
        for (start, end), step, length in zip(self.edges, self.steps, self.lengths, strict=True):
            parts = max(round(length / longest), 1)
            chain = [start, *range(len(nodes), len(nodes) + parts - 1), end]
            nodes += [self.nodes[start] + step * part / parts for part in range(1, parts)]
            edges += pairwise(chain)
        return Tree(np.array(nodes), np.array(edges))

    def nearest_nodes(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points @ self.nodes.T - np.square(self.nodes).sum(1) / 2).argmax(1))

    def projections(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points by edges: how far along the edge its nearest place is, and the squared gap."""
        starts, steps = self.nodes[self.edges[:, 0]], self.steps
        squares = np.square(steps).sum(1).clip(1e-300)
        dots = points @ steps.T - (starts * steps).sum(1)
        share = dots.clip(0, squares) / squares
        gaps = np.square(points).sum(1)[:, None] - 2 * points @ starts.T + np.square(starts).sum(1)
        return share, (gaps - share * (2 * dots - share * squares)).clip(0)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the point on the tree that is nearest to each of `points`."""
        fractions, squared = self.projections(points)
        edge = squared.argmin(1)
        fraction = fractions[np.arange(len(points)), edge, None]
        return np.asarray(self.nodes[self.edges[edge, 0]] + fraction * self.steps[edge])

    def compute_residual_std(self, points: np.ndarray) -> float:
        """Return the standard deviation of `points` about the tree, in its widest direction."""
        residuals = points - self.project_points(points)
        return float(np.linalg.norm(residuals, 2) / np.sqrt(len(points)))

    def compute_node_distances(self) -> np.ndarray:
        """Return the matrix of distances between nodes, along the edges."""
        order, parent, depth = self.walk(0)
        distances = np.zeros((len(order), len(order)))
        for index, node in enumerate(order[1:], 1):
            visited, above = order[:index], parent[node]
            distances[node, visited] = distances[above, visited] + depth[node] - depth[above]
            distances[visited, node] = distances[node, visited]
        return distances

    def with_longer_tips(self, extra: np.ndarray) -> Tree:
        """Each tip goes straight on, by its entry of `extra`."""
        tips = self.tips
        nodes = self.nodes[tips] + extra[:, None] * self.headings()
        edges = np.c_[tips, len(self.nodes) + np.arange(len(tips))]
        return Tree(np.vstack([self.nodes, nodes]), np.vstack([self.edges, edges]))

    def headings(self) -> np.ndarray:
        """For each tip, the unit vector that points out of the tree."""
        neighbour = np.zeros(len(self.nodes), int)
        neighbour[self.edges] = self.edges[:, ::-1]
        steps = self.nodes[self.tips] - self.nodes[neighbour[self.tips]]
        return np.asarray(steps / np.linalg.norm(steps, axis=1, keepdims=True).clip(1e-300))
