"""With `deterministic=True` a token's bits depend only on its query and its keys and values."""

import numpy as np
import pytest

from accel_kernels import paged_attention
from tests.kernels.paged_cases import KERNELS, LAYER, Case

LENGTH = 150


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(("dtype", "window"), [("float32", 70), ("bfloat16", None)])
def test_chunks_neighbours_rows_and_pages_change_no_bit(backend, dtype, window):
    shape = {"heads": 3, "kv_heads": 1, "head_dim": 32, "dtype": dtype, "window": window, "columns": 20, "pages": 50}
    whole = Case([(0, LENGTH)], **shape)

    def run(case):
        options = {"window": window, "deterministic": True, "return_lse": True, "backend": backend}
        return [np.asarray(x) for x in paged_attention(case.q, case.pool(), case.batch(), layer=LAYER, **options)]

    want = run(whole)
    # Sequences before ours, our chunk, and the padding.
    for seed, (before, (cached, new), padding) in enumerate(
        [
            ([], (149, 1), 0),
            ([(300, 1), (5, 3)], (61, 7), 2),
            ([(9, 0), (0, 70)], (131, 1), 9),
            ([(7, 1), (0, 2)], (3, 77), 0),
        ]
    ):
        case = Case([*before, (cached, new)], padding=padding, seed=seed + 1, **shape)
        ours, theirs = slice(case.tokens - padding - new, case.tokens - padding), slice(cached, cached + new)
        case.q[ours] = whole.q[theirs]
        case.keys[-1], case.values[-1] = whole.keys[0][: cached + new], whole.values[0][: cached + new]
        for got, expected in zip(run(case), want, strict=True):
            assert got[ours].tobytes() == expected[theirs].tobytes(), f"chunk of {new} after {cached}"
