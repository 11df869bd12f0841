"""The paged key/value cache of a whole model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from accel_kernels import native
from accel_kernels.arguments import FLOATS, check_array, check_count
from accel_kernels.backend import TRITON, Backend, on_cpu, resolve

MAX_HEAD_DIM = 512
QUANTISED = {"int8": (-128.0, 127.0), "float8_e4m3fn": (-448.0, 448.0)}  # the range that values are clamped to
# XLA:CPU widens a whole array of these types to write one element, so there a pool holds their bits.
_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}
SMALLEST_SCALE = 1e-30  # of a token, so that a head of zeros is not divided by zero
_LARGE = 1 << 22  # elements
_MEANING = {bits: name for name, bits in _BITS.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVPool:
    """Keys and values of all layers. Carry and donate it whole: a slice of it is a copy."""

    k: jax.Array  # (layers, pages, kv_heads, page_size, head_dim), already rotated
    v: jax.Array  # (layers, pages, kv_heads, page_size, v_head_dim)
    # In an 8-bit pool, key = stored * scale. Float32: (layers, kv_heads, head size), or with `scales_each_token`
    # (layers, pages, kv_heads, page_size).
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements. On a CPU `k` and `v` hold bfloat16 as uint16, and fp8 as uint8."""
        return _meaning(self.k.dtype)

    @property
    def page_size(self) -> int:
        return self.k.shape[3]

    @property
    def scales_each_token(self) -> bool:
        """Whether `rope_append` chooses a scale for each head of each token, and keeps it beside the page."""
        return getattr(self.k_scale, "ndim", None) == 4

    @property
    def channel_scales(self) -> tuple[jax.Array | None, jax.Array | None]:
        return (None, None) if self.scales_each_token else (self.k_scale, self.v_scale)

    @property
    def token_scales(self) -> tuple[jax.Array | None, jax.Array | None]:
        return (self.k_scale, self.v_scale) if self.scales_each_token else (None, None)

    @property
    def paged(self) -> tuple[jax.Array, ...]:
        """The arrays that are divided into pages, along their second axis."""
        return self.k, self.v, *(scale for scale in self.token_scales if scale is not None)

    def with_paged(self, arrays: Sequence[jax.Array]) -> "KVPool":
        return dataclasses.replace(self, **dict(zip(("k", "v", "k_scale", "v_scale"), arrays, strict=False)))


def make_pool(
    layers: int,
    pages: int,
    kv_heads: int,
    page_size: int,
    head_dim: int,
    dtype: DTypeLike,
    *,
    v_head_dim: int | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    scales_each_token: bool = False,
    backend: Backend = "auto",
) -> KVPool:
    """A pool of zeros.

    Args:
        page_size: tokens in a page, 1 or more. 64 suits every backend.
        dtype: float32, float16, bfloat16, or with scales int8 or float8_e4m3fn.
        k_scale, v_scale: for an 8-bit pool, anything that broadcasts to (layers, kv_heads, head size).
            fp8 defaults to 1; int8 has no default.
        scales_each_token: for int8, in place of those. Each head of each token is scaled by its largest magnitude.
        backend: the one that will use the pool. It decides only how the elements are held (see `KVPool.dtype`).
            With `native` on Linux, a page takes memory once it is written.
    """
    sizes = {"layers": layers, "pages": pages, "kv_heads": kv_heads, "page_size": page_size}
    shape = tuple(check_count(name, size) for name, size in sizes.items())
    name = jnp.dtype(dtype).name
    if name not in (*FLOATS, *QUANTISED):
        raise TypeError(f"dtype must be one of {', '.join((*FLOATS, *QUANTISED))}; got {name}")
    if scales_each_token and (name != "int8" or k_scale is not None or v_scale is not None):
        raise ValueError("scales_each_token is for an int8 pool that is given no k_scale or v_scale")
    backend = resolve(backend)
    storage = _BITS.get(name, name) if backend not in TRITON and on_cpu() else name
    zeros = functools.partial(lazy_zeros, backend=backend)

    def half(size_name: str, size: int, scale_name: str, scale: Any) -> tuple[jax.Array, jax.Array | None]:
        if check_count(size_name, size) > MAX_HEAD_DIM:
            raise ValueError(f"{size_name} must be at most {MAX_HEAD_DIM}, got {size}")
        if scales_each_token:
            return zeros((*shape, size), storage), zeros(shape, "float32")
        scales = _scales(scale_name, scale, name, (layers, kv_heads, size))
        return zeros((*shape, size), storage), scales

    k, k_scales = half("head_dim", head_dim, "k_scale", k_scale)
    v, v_scales = half("v_head_dim", head_dim if v_head_dim is None else v_head_dim, "v_scale", v_scale)
    return KVPool(k, v, k_scales, v_scales)


def lazy_zeros(shape: tuple[int, ...], dtype: str, backend: Backend) -> jax.Array:
    """Zeros that, with `native` on Linux, take memory only as they are written."""
    like = jax.ShapeDtypeStruct(shape, dtype)
    return native.call("zeros", like, []) if backend == "native" and like.size >= _LARGE else jnp.zeros(shape, dtype)


def _scales(name: str, scale: Any, dtype: str, shape: tuple[int, ...]) -> jax.Array | None:
    if dtype not in QUANTISED:
        if scale is not None:
            raise ValueError(f"{name} is for an 8-bit pool, and dtype is {dtype}")
        return None
    if scale is None and dtype == "int8":
        raise ValueError(f"{name} is required for an int8 pool")
    scale = 1.0 if scale is None else scale
    if not isinstance(scale, jax.core.Tracer) and not np.all(np.isfinite(scale) & (np.asarray(scale) > 0)):
        raise ValueError(f"{name} must be finite and above 0")
    try:
        return jnp.array(jnp.broadcast_to(jnp.asarray(scale, jnp.float32), shape))  # its own buffer, for donation
    except ValueError:
        raise ValueError(f"{name} must broadcast to {shape}, got shape {np.shape(scale)}") from None


def check_pool(pool: KVPool) -> None:
    """Refuses a pool, perhaps put together by hand, whose parts do not agree."""
    if not isinstance(pool, KVPool):
        raise TypeError(f"pool must be a KVPool, got {type(pool).__name__}")
    axes = ("layers", "pages", "kv_heads", "page_size", "head_dim")
    check_array("pool.k", pool.k, axes, (*FLOATS, *QUANTISED, *_MEANING))
    check_array("pool.v", pool.v, (*pool.k.shape[:4], "v_head_dim"), [pool.k.dtype.name])
    for name, array, scale in (("pool.k", pool.k, pool.k_scale), ("pool.v", pool.v, pool.v_scale)):
        if array.shape[4] > MAX_HEAD_DIM:
            raise ValueError(f"{name} must have a head size of at most {MAX_HEAD_DIM}, got {array.shape[4]}")
        if pool.scales_each_token and pool.dtype == jnp.int8:
            check_array(f"{name}_scale", scale, array.shape[:4], ["float32"])
        elif pool.dtype.name in QUANTISED:
            check_array(f"{name}_scale", scale, array.shape[::2], ["float32"])
        elif scale is not None:
            raise ValueError(f"{name}_scale is for an 8-bit pool, and this one is {pool.dtype.name}")


def _meaning(storage: np.dtype) -> np.dtype:
    return jnp.dtype(_MEANING.get(storage.name, storage.name))


def scale_of(values: jax.Array) -> jax.Array:
    """The scale at which the largest magnitude along the last axis becomes 127."""
    return jnp.maximum(jnp.abs(values.astype(jnp.float32)).max(-1) * np.float32(1 / 127), SMALLEST_SCALE)


def to_stored(values: jax.Array, scale: jax.Array | None, storage: np.dtype) -> jax.Array:
    """Keys or values as a pool of that storage type holds them."""
    dtype = _meaning(storage)
    if scale is not None:
        values = jnp.clip(values.astype(jnp.float32) / scale, *QUANTISED[dtype.name])
        values = jnp.rint(values) if dtype == jnp.int8 else values
    return values.astype(dtype).view(storage)


def from_stored(stored: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Elements taken from a pool as numbers of type `dtype`, not yet multiplied by their scale."""
    return stored.view(_meaning(stored.dtype)).astype(dtype)
