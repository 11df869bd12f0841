"""The planner against a pool of labels: each token must find its own prefix in the pages that it is given."""

import numpy as np
import pytest

from accel.engine.pages import Pages
from accel.engine.planned.planner import plan_steps
from accel.engine.planned.pool import Pool
from accel.engine.planned.tree import Span, build_tree


@pytest.mark.parametrize("seed", range(40))
def test_random_trees_in_tight_pools(seed):
    rng = np.random.default_rng(seed)
    size, slots, rows = rng.choice([1, 4, 8]), rng.integers(1, 6), rng.integers(1, 14)
    chunk, windows, forks = rng.integers(1, rows + 1), (None, rng.integers(1, 9)), seed % 5 > 0
    texts = [rng.integers(0, 3, 30, dtype=np.int32)]
    for _ in range(25):
        stem = texts[rng.integers(len(texts))][: rng.integers(30)]
        texts.append(np.concatenate([stem, rng.integers(0, 300, rng.integers(2, 8), dtype=np.int32)])[:30])
    spans = [Span(text, int(rng.integers(1, len(text)))) for text in texts]
    least = -(-29 // size), min(-(-29 // size), -(-(windows[1] + chunk) // size) + 2)
    counts = [count + rng.choice([0, 2, 200]) for count in least]
    records = [Pages.empty(n)._replace(depth=np.zeros(n, int), used=rng.permutation(n)) for n in counts]
    pools = [Pool(pages, 1000, size, window) for pages, window in zip(records, windows, strict=True)]
    stores = [np.full((count, size), None) for count in counts]

    tree, fed, prefixes = build_tree(spans, forks), {}, {}
    for step in plan_steps(tree.roots, pools, slots, rows, chunk):
        assert 0 < sum(len(part.tokens) for part in step.chunks) <= rows
        for store, copies in zip(stores, step.copies, strict=True):
            for source, destination in copies:
                store[destination] = store[source]
        for part in step.chunks:
            before = stores[0][part.tables[0][(part.cached - 1) // size], (part.cached - 1) % size]
            fed[part.slot] = (*(before if part.cached else ()), *part.tokens.tolist())
            for store, table in zip(stores, part.tables, strict=True):
                for p in range(part.cached, len(fed[part.slot])):
                    store[table[p // size], p % size] = fed[part.slot][: p + 1]
        for part in step.chunks:
            text = fed[part.slot]
            for store, table, window in zip(stores, part.tables, windows, strict=True):
                for p in range(0 if window is None else max(part.cached + 1 - window, 0), len(text)):
                    assert store[table[p // size], p % size] == text[: p + 1]
            assert prefixes.keys().isdisjoint(part.new)
            prefixes |= {node: text[: node - part.origin + 1] for node in part.new}

    asked = [(*prefixes[tree.nodes[score]], tree.targets[score]) for score in tree.scores]
    assert asked == [tuple(tokens[: p + 1]) for tokens, first in spans for p in range(first, len(tokens))]
    assert [len(pool.free) for pool in pools] == counts
    assert not forks or len(set(prefixes.values())) == len(prefixes) == tree.size
