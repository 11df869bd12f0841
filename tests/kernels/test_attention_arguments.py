"""A wrong shape, type or setting is refused while tracing, by the argument's name."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from accel_kernels import KVPool, compile_for, make_pool, paged_attention, ragged_batch, rope_append
from accel_kernels.backend import resolve


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


POOL = KVPool(zeros(2, 3, 2, 4, 16), zeros(2, 3, 2, 4, 16))
BATCH = {"block_table": [[0, 1]], "query_lens": [3], "cached_lens": [0], "num_tokens": 3, "page_size": 4}
VALID = {
    make_pool: {"layers": 2, "pages": 3, "kv_heads": 2, "page_size": 4, "head_dim": 16, "dtype": "float16"},
    ragged_batch: BATCH,
    rope_append: {"pool": POOL, "q": zeros(3, 4, 16), "k": zeros(3, 2, 16), "v": zeros(3, 2, 16), "layer": 0},
    paged_attention: {"pool": POOL, "q": zeros(3, 4, 16), "layer": 0},
}
PACKED = {"k": None, "v": None}
MISTAKES = {
    make_pool: [
        ("pages", {"pages": 0}),
        ("page_size", {"page_size": 4.0}),
        ("head_dim", {"head_dim": 1024}),
        ("v_head_dim", {"v_head_dim": 0}),
        ("dtype", {"dtype": "int32"}),
        ("k_scale", {"dtype": "int8"}),
        ("k_scale", {"k_scale": 1.0}),
        ("v_scale", {"dtype": "float8_e4m3fn", "v_scale": 0.0}),
        ("v_scale", {"dtype": "float8_e4m3fn", "v_scale": np.ones(3)}),
        ("backend", {"backend": "cuda"}),
    ],
    ragged_batch: [
        ("block_table", {"block_table": [0, 1]}),
        ("block_table", {"cached_lens": [6]}),
        ("query_lens", {"query_lens": [1, 2]}),
        ("query_lens", {"query_lens": [4]}),
        ("query_lens", {"query_lens": [-1]}),
        ("query_lens", {"max_query_len": 1}),
        ("cached_lens", {"cached_lens": [0.0]}),
        ("cached_lens", {"cached_lens": [-1]}),
        ("enabled", {"enabled": [True, False]}),
        ("num_tokens", {"num_tokens": zeros(dtype="int32")}),
    ],
    rope_append: [
        ("q", {"q": zeros(2, 4, 16)}),
        ("q", {"q": zeros(3, 100), "num_heads": 4, **PACKED}),
        ("num_heads", {"q": zeros(3, 128), **PACKED}),
        ("k", {"v": None}),
        ("k", {"k": zeros(3, 4, 16)}),
        ("v", {"v": zeros(3, 2, 16, dtype="int8")}),
        ("cos", {"cos": zeros(9, 8)}),
        ("cos", {"cos": zeros(9, 16), "sin": zeros(9, 16)}),
        ("sin", {"cos": zeros(9, 8), "sin": zeros(8, 8)}),
        ("positions", {"positions": zeros(3)}),
        ("k_norm", {"k_norm": zeros(2, 16)}),
        ("norm_eps", {"norm_eps": -1.0}),
        ("layer", {"layer": 2}),
    ],
    paged_attention: [
        ("q", {"q": zeros(3, 3, 16)}),
        ("q", {"q": zeros(3, 64)}),
        ("q", {"q": zeros(3, 4, 16, dtype="float64")}),
        ("pool", {"pool": (POOL.k, POOL.v)}),
        ("pool.v", {"pool": KVPool(POOL.k, zeros(2, 3, 1, 4, 16))}),
        ("pool.k_scale", {"pool": jax.tree.map(np.int8, POOL)}),
        ("batch", {"batch": None}),
        ("batch", {"pool": jax.tree.map(lambda half: half[:, :, :, :2], POOL)}),
        ("layer", {"layer": -1}),
        ("layer", {"layer": zeros(1, dtype="int32")}),
        ("scale", {"scale": 0.0}),
        ("window", {"window": -1}),
        ("softcap", {"softcap": float("nan")}),
        ("sinks", {"sinks": zeros(2)}),
        ("bias", {"bias": zeros(3, 2, 8)}),
        ("query_scale", {"query_scale": zeros(8)}),
    ],
}


@pytest.mark.parametrize(
    ("function", "name", "change"), [(function, *case) for function, cases in MISTAKES.items() for case in cases]
)
def test_mistakes(function, name, change):
    arguments = VALID[function] | ({"batch": ragged_batch(**BATCH)} if "pool" in VALID[function] else {})
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        jax.eval_shape(lambda: function(**arguments | change))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about a machine with no GPU")
def test_the_choice_of_backend():
    assert resolve("auto") == "native"
    with pytest.raises(ValueError, match="backend='triton' needs an NVIDIA GPU"):
        resolve("triton")
    with compile_for(80):
        assert resolve("auto") == "triton"
    with pytest.raises(ValueError, match=r"^arch "), compile_for(70):
        pass


def test_the_xla_backend_imports_neither_triton_nor_accel():
    script = """
import sys, numpy as np, accel_kernels as kernels
pool, x = kernels.make_pool(1, 1, 1, 4, 16, "float32", backend="xla"), np.ones((1, 1, 16), np.float32)
batch = kernels.ragged_batch([[0]], [1], [0], num_tokens=1, page_size=4)
q, pool = kernels.rope_append(pool, batch, x, x, x, layer=0, backend="xla")
assert (kernels.paged_attention(q, pool, batch, layer=0, backend="xla") == 1).all()
assert not {"triton", "accel", "onnx"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
