"""What the kernels around attention compile to for GPUs, with their default settings."""

import functools
import itertools

import jax
import pytest

from accel.bench.offline import compile_for_h100, thunk_kinds
from accel_kernels import (
    Int4Layout,
    add_rms_norm,
    compile_for,
    gated_activation,
    matmul_int4,
    matmul_nbits,
    packed_attention,
    process_logits,
    sample,
    token_logprobs,
    top_logprobs,
)
from accel_kernels.int4.layout import UNIT
from tests.kernels import test_processors
from tests.offline_gpu import needs_cuda_plugin

static = pytest.importorskip("accel_kernels.static")
pytestmark = pytest.mark.lowering
Array = jax.ShapeDtypeStruct


def on_every_gpu(*cases):
    """Each case for sm_80, sm_90 and sm_100, and for one in turn of the three that share their tiles and limits."""
    small_archs = itertools.cycle((86, 89, 120))
    return [(arch, *case) for case in cases for arch in (80, 90, 100, next(small_archs))]


def fitting(arch, function, *arguments):
    found = static.analyse(function, *arguments, arch=arch)
    assert found
    for resources in found:
        assert resources.spill_bytes == 0 and resources.widest_load >= 128, resources
        assert resources.shared_bytes <= resources.shared_limit and resources.programs_per_multiprocessor, resources
        assert not resources.hazards and not resources.serialized_wgmma, resources
    return found


def sampling(dtype):
    def draw(logits, floats, top_k, words):
        return sample(logits, temperature=floats, top_k=top_k, top_p=floats, min_p=floats, seed=words, counter=words)

    return draw, Array((8, 151_936), dtype), Array((8,), "float32"), Array((8,), "int32"), Array((8, 2), "uint32")


def launches(function, *arguments):
    kinds = thunk_kinds(compile_for_h100(function, arguments)[1])
    return [kind for kind in kinds if kind != "kCommandBuffer"]


@pytest.mark.parametrize(("arch", "dtype"), [(80, "bfloat16"), (90, "float32"), (100, "bfloat16"), (120, "float32")])
def test_sampling_fits(arch, dtype):
    assert len(fitting(arch, *sampling(dtype))) == 2


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_the_processors_fit(arch):
    def both(logits, rows, processors, constraints):
        logits, raw = process_logits(logits, rows, processors, constraints)
        return logits, top_logprobs(raw, rows, most=20)

    requests = test_processors.packed([test_processors.FREE]), test_processors.automata(151_936)
    assert len(fitting(arch, both, Array((8, 151_936), "float32"), Array((8,), "int32"), *requests)) == 2


@pytest.mark.parametrize(
    ("arch", "head_dim", "dtype"), [(80, 32, "float16"), (90, 64, "bfloat16"), (120, 64, "float32")]
)
def test_packed_attention_fits(arch, head_dim, dtype):
    def attend(qkv, starts, bias):
        return packed_attention(qkv, starts, bias=bias)

    fitting(arch, attend, Array((2048, 3, 12, head_dim), dtype), Array((513,), "int32"), Array((12, 257), "float32"))


@needs_cuda_plugin
def test_sampling_is_two_launches_and_nothing_else():
    assert launches(*sampling("float32")) == ["kCustomCall"] * 2


@pytest.mark.parametrize(
    ("arch", "rows", "dtype", "bits", "block_size", "zeros"),
    on_every_gpu(
        (1, "float16", 4, 32, None),
        (32, "bfloat16", 8, 128, "uint8"),
        (64, "float16", 4, 32, "float16"),
        (128, "bfloat16", 4, 512, None),
        (2048, "float16", 4, 32, "uint8"),
        (1, "float32", 4, 32, "uint8"),
        (256, "float32", 4, 32, None),
    ),
)
def test_quantised_product_fits(arch, rows, dtype, bits, block_size, zeros):
    blocks = 4096 // block_size
    zero_points = zeros and Array((1024, blocks * bits // 8 if zeros == "uint8" else blocks), zeros)
    weight = Array((1024, blocks, block_size * bits // 8), "uint8"), Array((1024, blocks), dtype), zero_points
    multiply = functools.partial(matmul_nbits, bits=bits, block_size=block_size)
    (resources,) = fitting(arch, multiply, Array((rows, 4096), dtype), *weight)
    assert (resources.tensor_core is None) == (dtype == "float32")  # float32 must not be rounded to tf32


def repacked(rows, dtype, layout):
    arrays = Array((rows, 4096), dtype), Array(layout.shape(4096, 1024), "uint16")
    return functools.partial(matmul_int4, layout=layout), *arrays


@pytest.mark.parametrize(
    ("arch", "rows", "dtype", "layout"),
    on_every_gpu(
        (1, "float16", Int4Layout(32, False)),
        (64, "bfloat16", Int4Layout(128, True)),
        (2048, "bfloat16", Int4Layout(32, True)),
    ),
)
def test_the_repacked_product_fits(arch, rows, dtype, layout):
    (resources,) = fitting(arch, *repacked(rows, dtype, layout))
    assert resources.tensor_core is not None and not resources.scalar_products


@pytest.mark.parametrize(("arch", "dtype"), [(80, "bfloat16"), (90, "bfloat16"), (90, "float16")])
def test_a_decode_step_spends_at_most_three_instructions_on_a_repacked_weight(arch, dtype):
    with compile_for(arch):
        (call,) = static.launches(*repacked(8, dtype, Int4Layout(32, False)))
    weights_of_a_thread = call.settings["block_n"] * UNIT // (32 * call.build.num_warps)
    assert len(static.main_loop(call)) <= 3 * weights_of_a_thread


@pytest.mark.parametrize(
    ("arch", "rows", "dtype", "axis"),
    on_every_gpu((8, "bfloat16", 1), (64, "float16", 0), (2048, "bfloat16", 0), (64, "float32", 0)),
)
def test_log_probabilities_fit(arch, rows, dtype, axis):
    arrays = (
        Array((rows, 896), dtype),
        Array((896, 151_936) if axis else (151_936, 896), dtype),
        Array((rows,), "int32"),
    )
    (resources,) = fitting(arch, functools.partial(token_logprobs, vocabulary_axis=axis, softcap=30.0), *arrays)
    assert (resources.tensor_core is None) == (dtype == "float32")


def between_products(x, weight, packed, backend):
    return add_rms_norm(*x, weight, eps=1e-6, backend=backend), gated_activation(packed, backend=backend)


@pytest.mark.parametrize(("arch", "width"), [(80, 896), (90, 4096), (100, 8192)])
def test_norm_and_activation_fit(arch, width):
    x, weight = Array((32, width), "bfloat16"), Array((width,), "bfloat16")
    assert len(fitting(arch, functools.partial(between_products, backend="triton"), (x, x), weight, x)) == 2


@needs_cuda_plugin
@pytest.mark.parametrize("rows", [1, 256])
def test_auto_makes_one_launch_each_of_norm_and_activation(rows):
    x, weight, packed = (Array(shape, "bfloat16") for shape in ((rows, 896), (896,), (rows, 9728)))
    kinds = launches(functools.partial(between_products, backend="auto"), (x, x), weight, packed)
    assert len(kinds) == 2 and kinds.count("kCustomCall") == 1  # the norm is Triton's and the activation XLA's
