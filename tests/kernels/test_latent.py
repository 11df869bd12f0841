"""One suite for every implementation of `latent_attention`, against NumPy."""

import numpy as np
import pytest

from accel_kernels import latent_attention
from tests.kernels.paged_cases import LAYER, TOLERANCE, Case, every_backend, rounded, wide

MIXED = [(290, 1), (20, 19), (7, 0), (0, 2)]


def check(backend, sequences=MIXED, rotary=8, latent=24, deterministic=False, **sizes):
    case = Case(sequences, kv_heads=1, head_dim=rotary, v_head_dim=latent, padding=2, **sizes)
    q, scale = rounded(case.rng.normal(size=(case.tokens, case.heads, rotary + latent)), case.dtype), latent**-0.5
    options = {"scale": scale, "window": case.window, "deterministic": deterministic, "backend": backend}
    found = latent_attention(q, case.pool(), case.batch(), layer=LAYER, **options)

    expected = np.zeros((case.tokens, case.heads, latent))
    for row, s, position in case.rows():
        seen = slice(max(position + 1 - (case.window or 10**9), 0), position + 1)
        keys, latents = (case.numbers(half, s)[seen, 0] for half in (0, 1))
        odds = np.exp(scale * wide(q[row]) @ np.hstack([keys, latents]).T)
        expected[row] = odds / odds.sum(1, keepdims=True) @ latents
    np.testing.assert_allclose(wide(found), expected, atol=TOLERANCE[case.dtype])


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"sequences": [(100, 1), (3, 1)], "max_query_len": 1, "heads": 20, "dtype": "float16", "page_size": 8},
        {"window": 12, "deterministic": True, "rotary": 16, "latent": 64},
        {"sequences": [(70, 1), (66, 1), (64, 3)], "prefixes": ((1, 0, 4), (2, 0, 4))},
    ],
    ids=str,
)
@every_backend
def test_matches_numpy(backend, case):
    check(backend, **case)


def test_a_pool_of_several_heads_is_refused():
    case = Case(MIXED)
    with pytest.raises(ValueError, match="pool must have one head"):
        latent_attention(case.q, case.pool(), case.batch(), layer=0, scale=1.0)
