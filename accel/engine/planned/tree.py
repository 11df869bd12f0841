"""The sequences to score as a tree, in which each distinct prefix is one node and is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accel.engine.planned.planner import Branch


class Span(NamedTuple):
    """A sequence whose tokens from index `first` on are scored. Its last token is never fed to the model."""

    tokens: np.ndarray  # int32
    first: int  # at least 1


class Tree(NamedTuple):
    roots: list[Branch]
    size: int  # in nodes
    nodes: np.ndarray  # each distinct score to compute is a node, in ascending order...
    targets: np.ndarray  # ...and a token that may follow it
    scores: np.ndarray  # for each scored token, span after span, its index in those two


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def build_tree(spans: Sequence[Span], forks: bool, shares: bool = True, unit: int = 1) -> Tree:
    """Merges `spans`. Without `forks`, one shares work only with one that contains it; without `shares`, with none.

    A fork starts at a multiple of `unit`.
    """
    roots: list[Branch] = []
    path: list[Branch] = []  # the branches that hold the previous input
    nodes = [np.empty(0, np.int64)] * len(spans)
    size = 0
    # In descending order an input has its longest match in the one before, and comes after all that extend it.
    for index in sorted(range(len(spans)), key=lambda i: spans[i].tokens[:-1].tobytes(), reverse=True):
        tokens = spans[index].tokens[:-1]
        shared = common_prefix(tokens, path[-1].tokens) if path and shares else 0
        if shared < len(tokens):
            shared = shared // unit * unit if forks else 0
        while path and path[-1].start >= shared:
            path.pop()
        if shared < len(tokens):
            branch = Branch(tokens, shared, origin=size - shared)
            (path[-1].forks if path else roots).append(branch)
            path.append(branch)
            size += len(tokens) - shared
        nodes[index] = _nodes_along(path, spans[index].first - 1, len(tokens))
    targets = np.concatenate([span.tokens[span.first :] for span in spans])
    keys, scores = np.unique(np.concatenate(nodes).astype(np.int64) << 32 | targets, return_inverse=True)
    return Tree(roots, size, keys >> 32, keys.astype(np.int32), scores)


def _nodes_along(path: Sequence[Branch], first: int, length: int) -> np.ndarray:
    """The nodes of the positions from `first` to `length`. Each is in the last branch that starts at or before it."""
    ends = [*(branch.start for branch in path[1:]), length]
    pairs = zip(path, ends, strict=True)
    return np.concatenate([branch.origin + np.arange(max(branch.start, first), end) for branch, end in pairs])
