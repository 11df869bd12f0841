"""Other libraries' kernels. Each gets the same numbers in its own layout, arranged before the clock starts."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.bench.kernels.around import QuantisedProduct
from accel.bench.kernels.entrants import Call, NotApplicable, compiled_call
from accel.bench.kernels.paged import Attention
from accel.bench.kernels.problem import Problem
from accel_kernels.backend import on_cpu
from accel_kernels.pool import from_stored
from accel_kernels.quantized.layout import Quantized, unpack


class _Dense(NamedTuple):
    """Sequences with equally many queries, as (sequence, token, head, channel). More than one query means causal."""

    q: Any
    k: Any
    v: Any
    lengths: Any  # of the keys, if they differ


def _dense_parts(shape: Attention, problem: Problem) -> list[_Dense]:
    """The decoding sequences and the prompts, which a dense kernel takes in two calls."""
    if shape.window or shape.kv_dtype != "same" or (shape.prompts and shape.cached):
        raise NotApplicable("not compared with a window, an 8-bit cache or a cached prefix")
    (q, pool, _), table, lengths = problem.arguments, shape.block_table(), shape.lengths()[1]
    parts = []
    for part in (slice(shape.batch), slice(shape.batch, None)):  # which fits the rows of q too
        if count := len(table[part]):
            longest = int(lengths[part].max())
            pages = table[part, : -(-longest // shape.page_size)]
            k, v = (from_stored(half[0, pages], shape.dtype).swapaxes(2, 3) for half in (pool.k, pool.v))
            k, v = (half.reshape(count, -1, shape.kv_heads, shape.head_dim)[:, :longest] for half in (k, v))
            own = jnp.asarray(lengths[part], jnp.int32) if lengths[part].min() < longest else None
            parts.append(_Dense(q[part].reshape(count, -1, *q.shape[1:]), k, v, own))
    return parts


def _packed(outputs: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([output.reshape(-1, *output.shape[2:]) for output in outputs])


def jax_attention(shape: Attention, problem: Problem) -> Call:
    """`jax.nn.dot_product_attention`: cuDNN for 16-bit types on a GPU, else XLA."""
    implementation: Any = "xla" if on_cpu() or shape.dtype == "float32" else "cudnn"

    def attend(parts: list[_Dense]) -> list[jax.Array]:
        with jax.default_matmul_precision("highest" if shape.dtype == "float32" else "default"):
            return [
                jax.nn.dot_product_attention(
                    q, k, v, is_causal=q.shape[1] > 1, key_value_seq_lengths=lengths, implementation=implementation
                )
                for q, k, v, lengths in parts
            ]

    return Call(compiled_call(attend, Problem((_dense_parts(shape, problem),))).run, _packed)


def _installed(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise NotApplicable(f"{name} cannot be imported: {error}") from None


def _torch() -> Any:
    torch = _installed("torch")
    if not on_cpu() and not torch.cuda.is_available():
        raise NotApplicable("this build of torch cannot use the GPU")
    return torch


def _to_torch(array: jax.Array) -> Any:
    """Shares the array's memory. The bytes travel as integers, since DLPack's float types differ between versions."""
    torch, bits = _torch(), jax.lax.bitcast_convert_type(array, f"int{8 * array.dtype.itemsize}")
    return torch.from_dlpack(bits.block_until_ready()).view(getattr(torch, array.dtype.name))


def _from_torch(tensor: Any, dtype: str) -> jax.Array:
    return jnp.asarray(tensor.float().cpu().numpy()).astype(dtype)


def _torch_call(launch: Callable[[], Any], convert: Callable[[Any], Any]) -> Call:
    wait = (lambda: None) if on_cpu() else _torch().cuda.synchronize

    def run() -> Any:
        result = launch()
        wait()
        return result

    return Call(run, convert)


def torch_attention(shape: Attention, problem: Problem) -> Call:
    """`scaled_dot_product_attention` on (sequence, head, token, channel), with the kernel that torch picks."""
    attend = _torch().nn.functional.scaled_dot_product_attention
    calls = []
    for q, k, v, lengths in _dense_parts(shape, problem):
        options = {"is_causal": q.shape[1] > 1, "enable_gqa": True}
        if lengths is not None:
            # Torch's fused kernels take a mask or grouped heads, not both. So a group's heads become its queries.
            visible = _to_torch((jnp.arange(k.shape[1]) < lengths[:, None, None, None]).astype(jnp.int8)).bool()
            q, options = q.reshape(len(q), shape.kv_heads, -1, shape.head_dim).swapaxes(1, 2), {"attn_mask": visible}
        calls.append(([_to_torch(array.swapaxes(1, 2)) for array in (q, k, v)], options))

    def convert(outputs: list[Any]) -> jax.Array:
        heads_first = (output.reshape(len(output), shape.heads, -1, shape.head_dim) for output in outputs)
        return _packed([_from_torch(output.transpose(1, 2), shape.dtype) for output in heads_first])

    return _torch_call(lambda: [attend(*tensors, **options) for tensors, options in calls], convert)


def flashinfer_attention(shape: Attention, problem: Problem) -> Call:
    """FlashInfer's paged wrappers on our pages, which are its HND layout. Its planning on the host is not timed."""
    if on_cpu() or shape.dtype == "float32" or shape.kv_dtype == "int8":
        raise NotApplicable("it needs a GPU, 16-bit queries and a floating-point cache")
    torch, flashinfer = _torch(), _installed("flashinfer")
    (q, pool, _), table, (new, keys) = problem.arguments, shape.block_table(), shape.lengths()
    queries, cache = _to_torch(q), (_to_torch(pool.k[0]), _to_torch(pool.v[0]))
    pages = -(-keys // shape.page_size)
    indices = table[np.arange(table.shape[1]) < pages[:, None]]
    lists = [np.cumsum([0, *pages]), indices, keys - (pages - 1) * shape.page_size]

    workspace = torch.zeros(2**29, dtype=torch.uint8, device="cuda")
    options = {"window_left": shape.window - 1, "q_data_type": queries.dtype, "kv_data_type": cache[0].dtype}
    if shape.prompts:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        lists, options = [np.cumsum([0, *new]), *lists], options | {"causal": True}
    else:
        grouped = shape.heads > shape.kv_heads
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=grouped)
    tensors = [torch.tensor(values, dtype=torch.int32, device="cuda") for values in lists]
    wrapper.plan(*tensors, shape.heads, shape.kv_heads, shape.head_dim, shape.page_size, **options)
    return _torch_call(lambda: wrapper.run(queries, cache), lambda output: _from_torch(output, shape.dtype))


def dense_product(shape: QuantisedProduct, problem: Problem) -> Call:
    """XLA's product with the weight widened beforehand: what quantisation is to beat."""
    x, codes, scales = problem.arguments
    blocks = (unpack(codes, shape.bits) - Quantized(codes, scales, None, shape.bits).zeros()[..., None]) * scales[
        ..., None
    ]
    weight = blocks.reshape(len(codes), -1)[:, : x.shape[1]].T.astype(x.dtype)
    return compiled_call(jnp.matmul, Problem((x, weight), options=(("precision", "highest"),)))


# By name: the kernel that it stands beside, the module that it needs, and how to set it up.
PEERS: dict[str, tuple[str, str, Callable[[Any, Problem], Call]]] = {
    "jax": ("paged_attention", "jax", jax_attention),
    "torch": ("paged_attention", "torch", torch_attention),
    "flashinfer": ("paged_attention", "flashinfer", flashinfer_attention),
    "dense": ("matmul_nbits", "jax", dense_product),
}
