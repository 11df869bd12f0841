"""The kernels inside a compiled loop over steps and layers, on XLA:CPU and for an H100."""

import functools
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from google.protobuf import empty_pb2, unknown_fields
from jax.extend.mlir import ir

from accel.bench.offline import compile_for_h100, thunk_kinds
from accel_kernels import compile_for, make_pool, paged_attention, ragged_batch, rope_append, settings
from tests.kernels.paged_cases import KERNELS, LAYER, Case
from tests.offline_gpu import needs_cuda_plugin

HEADS, KV_HEADS, SIZE, PAGE, SEQUENCES = 8, 2, 64, 64, 8


def model(pool, qkv, tables, block_table, query_lens, count, *, layers):
    """`count` steps of layers that are attention and one elementwise launch."""

    def step(state):
        index, pool, qkv = state
        batch = ragged_batch(block_table, query_lens, index * query_lens, num_tokens=len(qkv), page_size=PAGE)
        for layer in range(layers):
            q, pool = rope_append(pool, batch, qkv, layer=layer, num_heads=HEADS, cos=tables[0], sin=tables[1])
            out = paged_attention(q, pool, batch, layer=layer).reshape(len(q), -1)
            qkv = jnp.concatenate([out, -out[:, : 2 * KV_HEADS * SIZE]], axis=1)
        return index + 1, pool, qkv

    return jax.lax.while_loop(lambda state: state[0] < count, step, (jnp.int32(0), pool, qkv))[1:]


def shapes(tokens, dtype="bfloat16", pool_dtype=None, columns=64):
    pool = jax.eval_shape(lambda: make_pool(3, 2048, KV_HEADS, PAGE, SIZE, pool_dtype or dtype))
    width, array = (HEADS + 2 * KV_HEADS) * SIZE, jax.ShapeDtypeStruct
    floats = array((tokens, width), dtype), [array((4096, SIZE // 2), dtype)] * 2
    return pool, *floats, array((SEQUENCES, columns), "int32"), array((SEQUENCES,), "int32"), array((), "int32")


def check_in_place(compiled, pool):
    half, memory = pool.k.size * pool.k.dtype.itemsize, compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * half
    assert memory.temp_size_in_bytes < half // 3, "there is room for a copy of a layer"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA:CPU")
@pytest.mark.parametrize(
    ("tokens", "pool_dtype"),
    [pytest.param(16, "bfloat16", marks=pytest.mark.lowering), (1, "float32"), (1, "float8_e4m3fn")],
)
def test_the_cpu_never_copies_the_pool(tokens, pool_dtype):
    arguments = shapes(tokens, "float32", pool_dtype)
    compiled = jax.jit(functools.partial(model, layers=2), donate_argnums=0).lower(*arguments).compile()
    check_in_place(compiled, arguments[0])


@pytest.mark.parametrize(("kv_heads", "page_size"), [(1, 64), (2, 1)])
def test_axes_of_size_one_do_not_make_xla_copy_the_pool(kv_heads, page_size):
    pool = jax.eval_shape(lambda: make_pool(1, 2**16, kv_heads, page_size, SIZE, "float32"))
    batch = ragged_batch([[0, 1, 2]], [3], [0], num_tokens=3, page_size=page_size)
    append = jax.jit(lambda pool, x: rope_append(pool, batch, x, x, x, layer=0, backend="xla")[1], donate_argnums=0)
    check_in_place(append.lower(pool, np.ones((3, kv_heads, SIZE), np.float32)).compile(), pool)


@needs_cuda_plugin
@pytest.mark.lowering
def test_a_decode_layer_on_an_h100_is_append_attention_and_merge_alone():
    with compile_for(90):
        arguments = shapes(8)
    launches = []
    for layers in (1, 3):
        compiled, listing = compile_for_h100(functools.partial(model, layers=layers), arguments, 0)
        check_in_place(compiled, arguments[0])
        assert "callback" not in compiled.as_text()
        assert compiled.as_text().count('custom_call_target="triton_kernel_call_ffi"') == 3 * layers
        body = thunk_kinds(listing.partition("body:")[2])
        assert body[0] == "kCommandBuffer" and body.count("kCommandBuffer") == 1, "a step is one CUDA graph"
        launches.append(len(body) - 1)
    per_layer = (launches[1] - launches[0]) / 2
    assert per_layer == 3 + 1
    assert launches[0] - per_layer <= 10, "describing the batch takes few launches"


def fields(message):
    """A protocol buffer, without its schema, as lists of values by field number."""
    found = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        found.setdefault(field.field_number, []).append(field.data)
    return found


@needs_cuda_plugin
@pytest.mark.lowering
def test_each_call_passes_what_its_kernel_declares():
    """Read back from the lowered program: the handler's buffers and parameters against the PTX signature."""
    with compile_for(90):
        traced = jax.jit(functools.partial(model, layers=1)).trace(*shapes(256))
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    calls = []

    def collect(operation):
        if operation.name == "stablehlo.custom_call":
            calls.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    names = []
    for call in calls:
        opaque = ir.DictAttr(call.attributes["mhlo.backend_config"])["opaque"]
        launch = fields(fields(zlib.decompress(ir.StringAttr(opaque).value_bytes))[1][0])
        kernel = fields(launch[1][0])
        name, ptx = kernel[1][0].decode(), kernel[4][0].decode()
        passed = [{1: "pointer", 3: "32", 7: "32"}[next(iter(fields(parameter)))] for parameter in launch[5]]
        signature = re.findall(r"\.param \.\w(\d+)( \.ptr)?", ptx.partition(f".entry {name}(")[2].partition(")")[0])
        assert [*passed, "pointer", "pointer"] == ["pointer" if pointer else bits for bits, pointer in signature]
        assert f".reqntid {32 * kernel[2][0]}" in ptx

        # The handler takes the operands and then the results, so those that alias an operand must come last.
        aliased = sorted(int(index or 0) for index in re.findall(r"output_tuple_indices = \[(\d*)\]", str(call)))
        fresh = len(call.results) - len(aliased)
        assert passed.count("pointer") == len(call.operands) + fresh
        assert aliased == list(range(fresh, len(call.results)))
        names.append(name)
    assert sorted(names) == ["merge_splits", "paged_attention", "paged_attention", "rope_append"]


@needs_cuda_plugin
def test_tiles_that_overflow_shared_memory_are_refused_when_lowering():
    tiles = {"block_keys": 128, "num_stages": 6}
    with compile_for(80), settings.override([{"kernel": "attention_decode", "settings": tiles}]):
        traced = jax.jit(functools.partial(model, layers=1)).trace(*shapes(8, columns=1))
        with pytest.raises(ValueError, match="bytes of shared memory and sm_80 has 166912"):
            traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
def test_x64_changes_nothing(backend):
    case = Case([(200, 1), (3, 4)], window=150, padding=1)
    tables = {"cos": np.full((256, 8), 0.6), "sin": np.full((256, 8), 0.8)}

    def run(pool, tables, table, new, cached, layer):
        batch = ragged_batch(table, new, cached, num_tokens=case.tokens, page_size=case.page_size)
        q, pool = rope_append(pool, batch, case.q, case.q[:, :2], case.q[:, 2:], layer=layer, backend=backend, **tables)
        return batch, paged_attention(q, pool, batch, layer=layer, window=150, return_lse=True, backend=backend)

    results = []
    for enabled in (False, True):
        with jax.enable_x64(enabled):
            integers = [np.asarray(value, np.int64) for value in (case.table, case.new, case.cached, LAYER)]
            results.append(jax.tree.leaves(jax.jit(run)(case.pool(), tables, *integers)))
    for narrow, wide in zip(*results, strict=True):
        np.testing.assert_array_equal(narrow, wide, strict=True)
