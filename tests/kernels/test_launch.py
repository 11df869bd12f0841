import jax
import jax.numpy as jnp
import numpy as np
import pytest

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from accel.bench.offline import compile_for_h100, thunk_kinds  # noqa: E402
from accel_kernels.backend import compile_for  # noqa: E402
from accel_kernels.launch import launch  # noqa: E402
from accel_kernels.static import analyse  # noqa: E402
from tests.offline_gpu import needs_cuda_plugin  # noqa: E402


@triton.jit
def accumulate(x_ptr, total_ptr, bias_ptr, count, factor, old_ptr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    old = tl.load(total_ptr + index, mask=index < count)
    new = old + tl.load(x_ptr + index, mask=index < count).to(tl.float32) * factor
    if bias_ptr is not None:
        new += tl.sum(tl.load(bias_ptr + tl.arange(0, 2)))
    tl.store(total_ptr + index, new, mask=index < count)
    tl.store(old_ptr + index, old, mask=index < count)


def add(total, x, backend, bias=None, count=None, in_place=("total_ptr",)):
    return launch(
        accumulate,
        (triton.cdiv(x.size, 1024),),
        backend,
        in_place=in_place,
        x_ptr=x,
        total_ptr=total,
        bias_ptr=bias,
        count=count or x.size,
        factor=1.5,
        old_ptr=jax.ShapeDtypeStruct(x.shape, total.dtype),
        BLOCK=1024,
    )


@pytest.mark.lowering
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int8"])
def test_interpreter_updates_in_place_inside_a_loop(dtype):
    x = jnp.asarray(np.arange(1500) % 7 - 3, dtype)

    def body(_, state):
        return add(state[0], x, "interpret", jnp.array([0.25, 0.75], jnp.float32))

    total, old = jax.jit(lambda start: jax.lax.fori_loop(0, 3, body, (start, start)))(jnp.zeros(1500, jnp.bfloat16))
    step = np.asarray(x, np.float32) * 1.5 + 1
    np.testing.assert_array_equal(np.asarray(total, np.float32), 3 * step)
    np.testing.assert_array_equal(np.asarray(old, np.float32), 2 * step)


def test_interpreter_leaves_the_callers_array_alone_and_marks_unwritten_output():
    start = jnp.zeros(8, jnp.float32)
    total, old = add(start, jnp.ones(8, jnp.float32), "interpret", count=5)
    np.testing.assert_array_equal(start, np.zeros(8))
    np.testing.assert_array_equal(total, [1.5] * 5 + [0] * 3)
    np.testing.assert_array_equal(old, [0] * 5 + [np.nan] * 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"count": 9}, "outside the kernel's arguments"), ({"in_place": ()}, "total_ptr is written")],
)
def test_interpreter_refuses_a_stray_access(change, message):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(add(jnp.zeros(8, jnp.float32), jnp.ones(8, jnp.float32), "interpret", **change))


@triton.jit
def shift(x_ptr, READ: tl.constexpr, WRITE: tl.constexpr):
    tl.store(x_ptr + tl.program_id(0) * WRITE + 1, tl.load(x_ptr + tl.program_id(0) * READ + 2 * (READ < 0)))


@pytest.mark.parametrize(("read", "write"), [(1, 1), (0, 0), (-2, 1)])
def test_interpreter_finds_races(read, write):
    x = jnp.zeros(4, jnp.float32)
    with pytest.raises(Exception, match="race: x_ptr"):
        jax.block_until_ready(launch(shift, (2,), "interpret", in_place=["x_ptr"], x_ptr=x, READ=read, WRITE=write))


@needs_cuda_plugin
@pytest.mark.lowering
def test_a_launch_compiles_in_place_for_an_h100():
    x = jax.ShapeDtypeStruct((2**20,), jnp.float32)
    compiled, listing = compile_for_h100(lambda total, x: add(total, x, "triton"), (x, x), 0)
    assert thunk_kinds(listing) == ["kCustomCall"]
    assert compiled.memory_analysis().alias_size_in_bytes == 4 * 2**20


def test_static_analysis_finds_a_launch_inside_control_flow():
    def function(total, x):
        return jax.lax.fori_loop(0, 3, lambda _, total: jax.jit(add, static_argnums=2)(total, x, "triton")[0], total)

    x = jax.ShapeDtypeStruct((4096,), jnp.float32)
    for arch in (80, 90):
        (found,) = analyse(function, x, x, arch=arch)
        assert (found.kernel, found.arch, found.grid) == ("accumulate", arch, (4, 1, 1))
        assert (found.widest_load, found.spill_bytes, found.tensor_core) == (128, 0, None)
        assert 0 < found.registers < 64 and 0.5 <= found.occupancy <= 1


@pytest.mark.parametrize(("transform", "name"), [(jax.vmap, "vmap"), (jax.jacfwd, "differentiation")])
def test_transforms_without_a_rule_are_refused_by_name(transform, name):
    with compile_for(90), pytest.raises(TypeError, match=f"{name} does not apply to the Triton kernel accumulate"):
        jax.eval_shape(transform(lambda x: add(x, x, "triton")), jnp.zeros((2, 8), jnp.float32))
