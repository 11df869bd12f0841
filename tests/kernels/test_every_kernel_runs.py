"""Each Triton kernel at the sizes and types of real models, on a GPU or on the mock. A short run for any one GPU.

On the mock a check also fails unless it executed exactly the kernels that it names.
"""

import importlib
import pkgutil
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton

import accel_kernels
from tests import mock_cuda
from tests.kernels import (
    test_append,
    test_attention,
    test_cascade,
    test_grouped,
    test_int4,
    test_latent,
    test_logprobs,
    test_packed_attention,
    test_pointwise,
    test_processors,
    test_quantized,
    test_recurrent,
    test_sampling,
)
from tests.kernels.paged_cases import Case

MIXED = [(290, 1), (200, 70), (0, 2)]  # a prefill launch, and a decode launch that splits its keys
ATTENTION = {"paged_attention", "merge_splits"}
EXPERTS, LATENT = {"sort_pairs", "multiply_groups"}, {"attend_to_latents"}
PACKED = {"attend_within_sequences"}
EACH_TOKEN = {"dtype": "bfloat16", "pool_dtype": "int8", "scales_each_token": True}


def attention(backend, *, deterministic=False, **sizes):
    test_attention.check(Case(MIXED, page_size=16, **sizes), backend, deterministic=deterministic)


def cascade(backend):
    test_attention.check(test_cascade.one_group(heads=7, kv_heads=1, head_dim=64, dtype="bfloat16"), backend)


def append(backend, **types):
    case = Case(test_append.SEQUENCES, head_dim=128, **types)
    test_append.check(case, backend, pairs=64, packed=True, norm=True)


def sampling(backend):
    logits = test_sampling.normal(7, 3, shape=(4, test_sampling.LARGE))
    test_sampling.check(logits, backend, top_k=(1, 0, 50, 0), top_p=(1, 1, 0.9, 0.8))


def quantized(backend, **case):
    test_quantized.test_sixteen_bit_inputs(backend, **case)


def logprobs(backend):
    test_logprobs.test_matches_numpy(backend, 130, 128, 300, "bfloat16", 0, 30.0)


def norm(backend):
    test_pointwise.test_add_rms_norm(backend, (1, 896), "float16", 500)
    test_pointwise.test_add_rms_norm(backend, (8, 128), "float32", 1)


def activation(backend):
    test_pointwise.test_gated_activation(backend, "silu", "bfloat16", packed=True)


# Name: (the check, the kernels that it executes).
CHECKS = {
    "attention-float16-64": (partial(attention, dtype="float16", head_dim=64), ATTENTION),
    "attention-bfloat16-128": (partial(attention, dtype="bfloat16", head_dim=128), ATTENTION),
    "attention-fp8-128": (partial(attention, dtype="bfloat16", pool_dtype="float8_e4m3fn", head_dim=128), ATTENTION),
    "attention-int8-64": (partial(attention, dtype="float16", pool_dtype="int8", head_dim=64), ATTENTION),
    "attention-int8-each-token": (partial(attention, **EACH_TOKEN, head_dim=128), ATTENTION),
    "attention-deterministic-128": (
        partial(attention, dtype="float16", head_dim=128, deterministic=True),
        {"paged_attention"},
    ),
    "attention-cascade-64": (cascade, ATTENTION),
    "append-bfloat16": (partial(append, dtype="bfloat16"), {"rope_append"}),
    "append-fp8": (partial(append, dtype="bfloat16", pool_dtype="float8_e4m3fn"), {"rope_append"}),
    "append-int8-each-token": (partial(append, **EACH_TOKEN), {"rope_append"}),
    "sampling": (sampling, {"summarise_groups", "draw_token"}),
    "processors": (test_processors.test_each_processor_alone_and_all_together, {"process_row", "rank_alternatives"}),
    "int4-1-row": (partial(quantized, dtype="float16", rows=1, bits=4, block_size=32), {"quantized_matmul"}),
    "int4-150-rows": (partial(quantized, dtype="float16", rows=150, bits=4, block_size=128), {"quantized_matmul"}),
    "repacked-1-row": (partial(test_int4.check, dtype="bfloat16", rows=1, zeros="packed"), {"int4_matmul"}),
    "repacked-150-rows": (partial(test_int4.check, dtype="float16", rows=150, block_size=128), {"int4_matmul"}),
    "logprobs": (logprobs, {"reduce_logits"}),
    "norm": (norm, {"add_and_normalise"}),
    "activation": (activation, {"activate_and_gate"}),
    "experts-bfloat16": (partial(test_grouped.check, dtype="bfloat16", depth=256, columns=128), EXPERTS),
    "experts-int4": (partial(test_grouped.check, dtype="float16", depth=256, columns=128, bits=4), EXPERTS),
    "adapters": (partial(test_grouped.check_low_rank, dtype="bfloat16", rank=16), EXPERTS | {"expand_and_add"}),
    "delta-rule": (partial(test_recurrent.check, dtype="bfloat16", sizes=(128, 128)), {"step_tokens", "step_chunks"}),
    "convolution": (partial(test_recurrent.check_conv, dtype="bfloat16", channels=600), {"convolve"}),
    "packed-bfloat16-64": (partial(test_packed_attention.check, dtype="bfloat16", head_dim=64), PACKED),
    "packed-bias": (partial(test_packed_attention.check, bias=test_packed_attention.by_distance(2, 9)), PACKED),
    "latent": (partial(test_latent.check, dtype="bfloat16", heads=16, rotary=64, latent=512), LATENT),
}


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("check", "kernels"), CHECKS.values(), ids=CHECKS)
def test_matches_its_reference(check, kernels):
    if not mock_cuda.active():
        check("triton")
        return
    mock_cuda.counts()
    check("triton")
    counts = mock_cuda.counts()
    assert set(counts.triton_kernels) == kernels
    assert not counts.skipped
    assert not counts.ambiguous_stores


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_a_kernel_may_update_a_slice_in_place():
    """XLA pads a product of two rows for cuBLAS, so its result is a slice."""
    head = np.random.default_rng(0).integers(-9, 9, (128, 9216)).astype(jnp.bfloat16)
    requests = test_processors.packed([test_processors.FREE]), test_processors.automata(9216)

    @partial(jax.jit, compiler_options={"xla_gpu_enable_triton_gemm": False})
    def process(hidden, head, *arguments):
        return accel_kernels.process_logits(jnp.dot(hidden, head, preferred_element_type=np.float32), *arguments)

    logits, _ = process(np.eye(2, 128, dtype=head.dtype), head, np.int32([0, -1]), *requests)
    np.testing.assert_array_equal(logits, head[:2].astype(np.float32))


def kernels_of_the_package():
    """The names of the Triton functions that no other calls, and that therefore exist to be launched."""
    sources = {}
    for module in pkgutil.walk_packages(accel_kernels.__path__, "accel_kernels."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, triton.JITFunction):
                sources[value] = value.src
    called = {name for source in sources.values() for name in re.findall(r"(?<!def )\b(\w+)\(", source)}
    return {function.__name__ for function in sources} - called


def test_some_check_executes_each_kernel_of_the_package():
    executed = set().union(*(kernels for _, kernels in CHECKS.values()))
    assert kernels_of_the_package() == executed
