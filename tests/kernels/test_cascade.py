"""Cascade attention: which sequences form groups, that results stay those of NumPy, and how many keys are read."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import interpret, paged_attention, ragged_batch, share_prefixes
from tests.kernels.paged_cases import LAYER, Case, every_backend, rounded, wide
from tests.kernels.test_attention import check

needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="works on CPU buffers")


def one_group(size=8, keys=272, page_size=16, others=(), **sizes):
    sequences = [(keys + 7 * s % 40, 1) for s in range(size)] + list(others)
    prefixes = [(s, 0, keys // page_size) for s in range(1, size)]
    return Case(sequences, prefixes=prefixes, page_size=page_size, **sizes)


def two_groups(**sizes):
    """Interleaved, among a prompt's chunk and a token that share too little, and a sequence that is switched off."""
    sequences = [(600 + s, 1) if s % 2 else (260 + 9 * s, 1) for s in range(18)] + [(300, 60), (400, 1), (0, 0)]
    prefixes = [(s, s % 2, 37 if s % 2 else 16) for s in range(2, 18)] + [(18, 0, 16), (19, 1, 15)]
    return Case(sequences, prefixes=prefixes, enabled=[s != 4 for s in range(21)], padding=2, **sizes)


def test_groups_share_what_all_their_members_have_in_common():
    keys = two_groups().batch().shared.keys
    assert keys.tolist() == [0 if s == 4 else (256, 592)[s % 2] for s in range(18)] + [0] * 63


def test_a_member_that_leaves_early_shortens_the_prefix():
    case = one_group(9, keys=320)
    case.table[5, 18] = 0
    assert case.batch().shared.keys.tolist() == [288] * 9


@pytest.mark.parametrize(("size", "keys"), [(7, 272), (9, 240)])
def test_few_sequences_or_few_keys_make_no_group(size, keys):
    shared = one_group(size, keys, others=[(300, 1)]).batch().shared
    assert not shared.keys.any() and not shared.groups.any()


def test_the_page_of_the_new_token_is_never_shared():
    table = np.tile(np.arange(20), (8, 1))
    batch = share_prefixes(ragged_batch(table, [1] * 8, [287] * 8, num_tokens=8, page_size=16))
    assert batch.shared.keys.tolist() == [272] * 8


@every_backend
def test_two_groups_in_a_mixed_batch(backend):
    check(two_groups(kv_heads=1, heads=3, dtype="bfloat16"), backend)


@every_backend
@pytest.mark.parametrize(
    "sizes",
    [
        {"dtype": "float16", "pool_dtype": "float8_e4m3fn", "head_dim": 32, "page_size": 256, "keys": 256},
        {"dtype": "bfloat16", "pool_dtype": "int8", "scales_each_token": True, "page_size": 12, "keys": 264},
    ],
    ids=["fp8", "int8"],
)
def test_eight_bit_pools(backend, sizes):
    check(one_group(kv_heads=1, **sizes), backend)


@every_backend
def test_options_and_own_keys_that_are_split(backend):
    case = one_group(others=[(900, 1)], heads=2, kv_heads=1, v_head_dim=24)
    case = dataclasses.replace(case, prefixes=[*case.prefixes, (8, 0, 17)])
    options = {"sinks": np.float32([1, 3]), "query_scale": rounded(case.rng.uniform(-1, 2, case.tokens), "float32")}
    check(case, backend, softcap=2.5, **options)


@every_backend
@pytest.mark.slow
def test_a_group_of_more_than_one_item(backend):
    check(one_group(133, heads=1, kv_heads=1, dtype="float16", max_query_len=1), backend)


@needs_cpu
def test_a_window_a_bias_and_determinism_read_every_sequence_alone():
    case = one_group()
    for options in ({"window": 280}, {"bias": np.ones((1, 1, 290), bool)}, {"deterministic": True}):
        shared, alone = (
            paged_attention(case.q, case.pool(), batch, layer=LAYER, backend="native", **options)
            for batch in (case.batch(), dataclasses.replace(case.batch(), shared=None))
        )
        np.testing.assert_array_equal(shared, alone)


@needs_cpu
def test_triton_reads_a_shared_key_once(monkeypatch):
    case, read, load = one_group(16, keys=512, kv_heads=1, dtype="float16"), [], interpret._Memory.load

    def counted(memory, pointers, mask, *rest):
        live = pointers.data[interpret._live(pointers, mask)]
        read.append(live.size if live.size and memory.locate(live, "load")[0].name == "k_pool_ptr" else 0)
        return load(memory, pointers, mask, *rest)

    monkeypatch.setattr(interpret._Memory, "load", counted)
    paged_attention(case.q, case.pool(), case.batch(), layer=LAYER, backend="interpret").block_until_ready()
    assert sum(read) == (512 + (case.cached + 1 - 512).sum()) * case.head_dim


@needs_cpu
def test_the_cpu_reads_the_prefix_through_one_members_table():
    case = one_group()
    batch = case.batch()
    blinded = dataclasses.replace(batch, block_table=jnp.asarray(case.table).at[1:, :17].set(0))  # a page of NaN
    out = paged_attention(case.q, case.pool(), blinded, layer=LAYER, backend="native")
    np.testing.assert_allclose(wide(out), case.expected()[0], atol=5e-6, equal_nan=False)
