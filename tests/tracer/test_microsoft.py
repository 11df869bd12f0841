"""The other operators of com.microsoft against onnxruntime."""

import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from tests.tracer.models import MICROSOFT, assert_matches_onnxruntime, call, normal, one_node, run_traced

pytestmark = pytest.mark.filterwarnings("error")

X, SKIP, VECTOR = normal(2, 3, 32), normal(2, 3, 32, seed=1), [normal(32, seed=seed) for seed in range(3)]
SUM = ("y", "", "", "sum")
DELTA_RULE = [normal(2, 4, 8, 8), -abs(normal(2, 3, 4)), abs(normal(2, 3, 4, seed=1)) / 3]  # state, decay, beta
ROUTER, UP, DOWN = normal(6, 4), normal(4, 32, 32) / 6, normal(4, 32, 16) / 4
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
AXES, SECTIONS = np.random.default_rng(0).integers(9, size=(3, 2, 3)), {"mrope_section": [3, 3, 2], "num_heads": 2}


def random_bytes(*shape, below=256):
    return np.random.default_rng(shape).integers(0, below, shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes"),
    [
        ("Gelu", [X], "y", {}),
        ("FastGelu", [X], "y", {}),
        ("FastGelu", [X, VECTOR[0]], "y", {}),
        ("BiasGelu", [X, VECTOR[0]], "y", {}),
        ("QuickGelu", [X], "y", {}),
        ("QuickGelu", [X], "y", {"alpha": 1.0}),
        ("SkipLayerNormalization", [X, SKIP, *VECTOR], SUM, {"epsilon": 0.1}),
        ("SkipLayerNormalization", [X, SKIP[0], VECTOR[0]], "y", {}),
        ("SkipLayerNormalization", [X, SKIP, VECTOR[0]], ("y", "mean", "factor"), {}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP, *VECTOR[:2]], SUM, {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP[:1], VECTOR[0]], ("y", "mean", "factor"), {}),
        (
            "CausalConvWithState",
            [X, normal(3, 1, 4), normal(3), normal(2, 3, 3)],
            "yz",
            {"activation": "silu", "ndim": 1},
        ),
        ("LinearAttention", [X / 4, SKIP / 4, X, *DELTA_RULE], "yz", {"q_num_heads": 4, "kv_num_heads": 4}),
        (
            "LinearAttention",
            [X[..., :16] / 4, SKIP[..., :16] / 4, X, *DELTA_RULE],
            "yz",
            {"q_num_heads": 2, "kv_num_heads": 4},
        ),
        ("LinearAttentionGate", [X, *VECTOR[:2], SKIP], "yz", {}),
        ("GatedRMSNorm", [X, normal(8), SKIP], "y", {"epsilon": 0.1}),
        ("GatedAdd", [X, SKIP, normal(2, 3, 1)], "y", {}),
        ("MoE", [X, ROUTER, UP[:, :16], normal(4, 16), DOWN, normal(4, 32)], "y", {"k": 2, "activation_type": "gelu"}),
        ("MoE", [X, ROUTER, UP, None, DOWN], "y", SWIGLU | {"k": 3, "normalize_routing_weights": 1}),
        ("MoE", [X, ROUTER, UP, None, DOWN], "y", SWIGLU | {"swiglu_limit": 0.5, "activation_beta": 1.0}),
        (
            "QMoE",
            [
                X,
                ROUTER,
                random_bytes(4, 32, 32),
                normal(4, 32) / 400,
                None,
                random_bytes(4, 32, 16),
                normal(4, 32) / 400,
            ],
            "y",
            SWIGLU | {"k": 2, "expert_weight_bits": 8},
        ),
        (
            "MatMulBnb4",
            [X, random_bytes(96), abs(normal(3))],
            "y",
            {"K": 32, "N": 6, "block_size": 64, "quant_type": 1},
        ),
        (
            "MatMulBnb4",
            [X, random_bytes(96), abs(normal(12))],
            "y",
            {"K": 32, "N": 6, "block_size": 16, "quant_type": 0},
        ),
        (
            "DynamicQuantizeMatMul",
            [X, random_bytes(32, 5, below=128), normal(5) / 99, random_bytes(5), normal(5)],
            "y",
            {},
        ),
        *(
            (
                "MRotaryEmbedding",
                [X, AXES, normal(9, 8), normal(9, 8, seed=1)],
                "y",
                SECTIONS | {"mrope_layout": layout},
            )
            for layout in (0, 1)
        ),
        ("FusedMatMul", [X, SKIP], "y", {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, normal(2, 3, 5)], "y", {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
    ],
)
def test_float_operators(op, inputs, outputs, attributes):
    named = {f"x{i}": x for i, x in enumerate(inputs)}
    assert_matches_onnxruntime(*one_node(op, named, outputs, MICROSOFT, **attributes))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3)])
def test_simplified_layer_normalization(dtype, tolerance):
    inputs = {"x": (300 * X).astype(dtype), "scale": VECTOR[0].astype(dtype)}  # the squares overflow float16
    assert_matches_onnxruntime(*one_node("SimplifiedLayerNormalization", inputs, epsilon=0.1), tolerance=tolerance)


@pytest.mark.parametrize(
    ("x", "positions", "columns", "attributes"),
    [
        (X, [[4, 0, 9], [1, 2, 3]], 8, {}),
        (X, [5], 8, {"interleaved": 1, "scale": 2.0}),
        (X, [[4, 0, 9], [1, 2, 3]], 4, {"num_heads": 2, "rotary_embedding_dim": 8}),
        (normal(2, 4, 3, 16), [2], 8, {}),
        (normal(2, 4, 3, 16), [[4, 0, 9], [1, 2, 3]], 4, {"num_heads": 4, "rotary_embedding_dim": 8, "interleaved": 1}),
    ],
)
def test_rotary_embedding(x, positions, columns, attributes):
    angles = normal(10, columns)
    inputs = {"x": x, "positions": np.array(positions), "cos": np.cos(angles), "sin": np.sin(angles)}
    assert_matches_onnxruntime(*one_node("RotaryEmbedding", inputs, domain=MICROSOFT, **attributes))


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None), (2, "packed")],
)
def test_matmul_nbits(bits, zero_points):
    columns, inner, blocks = 5, 72, 3  # the last block is partly padding, and so is each row of zero points
    zeros = {None: None, "packed": random_bytes(columns * -(-blocks * bits // 8)), "float": 8 + normal(columns, blocks)}
    inputs = {
        "a": normal(2, 3, inner),
        "b": random_bytes(columns, blocks, 32 * bits // 8),
        "scales": normal(columns * blocks) / 2**bits,
        "zero_points": zeros[zero_points],
        "g_idx": None,
        "bias": normal(columns),
    }
    model, feed = one_node("MatMulNBits", inputs, domain=MICROSOFT, K=inner, N=columns, bits=bits, block_size=32)
    assert_matches_onnxruntime(model, feed)


def test_matmul_nbits_with_blocks_of_512_is_not_zero():
    """microsoft/onnxruntime#28551."""
    inputs = {
        "a": np.ones((1, 2048), np.float32),
        "b": np.full((4, 4, 256), 0x22, np.uint8),
        "scales": np.full((4, 4), 0.5, np.float32),
        "zero_points": np.full((4, 2), 0x33, np.uint8),
    }
    model, feed = one_node("MatMulNBits", inputs, domain=MICROSOFT, K=2048, N=4, bits=4, block_size=512)
    np.testing.assert_array_equal(run_traced(model, feed)["y"], np.full((1, 4), -1024))


def gather_quantized(data, scales, zero_points, **attributes):
    inputs = {"data": data, "indices": np.array([[0, -1], [17, 3]]), "scales": scales, "zero_points": zero_points}
    model, feed = one_node("GatherBlockQuantized", inputs, domain=MICROSOFT, block_size=16, **attributes)
    for name in ("data", "zero_points"):  # onnxruntime takes 4-bit tensors only as initializers
        if name in feed:
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
            model.graph.input.remove(next(port for port in model.graph.input if port.name == name))
    return model, feed


@pytest.mark.parametrize("with_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_of_packed_bytes(bits, with_zero_points):
    zero_points = random_bytes(20, -(-3 * bits // 8)) if with_zero_points else None
    assert_matches_onnxruntime(
        *gather_quantized(random_bytes(20, 48 * bits // 8), normal(20, 3), zero_points, bits=bits)
    )


@pytest.mark.parametrize(
    ("dtype", "gather_axis", "quantize_axis"),
    [(ml_dtypes.int4, 0, 1), (ml_dtypes.uint4, 1, 0), (ml_dtypes.uint4, 0, 0)],
)
def test_gather_of_nibbles(dtype, gather_axis, quantize_axis):
    blocks = (2, 40) if quantize_axis == 0 else (20, 3)
    data, zero_points = (random_bytes(*shape, below=16).astype(dtype) for shape in ((20, 40), blocks))
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    assert_matches_onnxruntime(*gather_quantized(data, normal(*blocks), zero_points, **axes))


def test_only_the_gathered_rows_are_dequantised():
    def embed(table, ids, scales):
        return call("GatherBlockQuantized", table, ids, scales, domain=MICROSOFT, block_size=32)

    table = random_bytes(4096, 32)
    program = jax.jit(embed).lower(table, np.array([3, 4096], np.int32), normal(4096, 2)).compile()
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 10
    first, out_of_range = program(table, np.array([3, 4096], np.int32), normal(4096, 2))
    assert first.any()
    assert not out_of_range.any()
