"""Which launches make up one call of `paged_attention`. Only static sizes decide; lengths stay on the device.

1. Prefill: tall tiles over `batch.spans`. Left out when the batch is small or promises pure decoding.
2. Shared prefixes: tall tiles over `batch.shared.groups`, if the batch went through `share_prefixes`.
3. Decode: short tiles over `batch.singles`, or over every token when the batch is small.
4. Merge: only if the decode launch is too small to fill the GPU, and so may split its keys.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels import settings
from accel_kernels.attention import kernel
from accel_kernels.attention.options import Options, product_dtype
from accel_kernels.backend import Backend, target
from accel_kernels.eight_bit import pool_view
from accel_kernels.launch import launch
from accel_kernels.pool import KVPool
from accel_kernels.ragged import SPAN, RaggedBatch, SharedPrefixes

# With Triton 3.6, ptxas makes each of the overlapped loop's products wait for the one before.
CAN_OVERLAP = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
MAX_SHARED_SPLITS = 8  # a row's pieces of a shared prefix, which its decode program reads one after another


def attend(
    q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options, backend: Backend
) -> tuple[jax.Array, jax.Array | None]:
    """The output, and its log-sum-exp if asked for."""
    (tokens, heads, _), (kv_heads, v_dim) = q.shape, pool.v.shape[2::2]
    group, multiprocessors = heads // kv_heads, target().multiprocessors
    arguments = _arguments(q, pool, batch, layer, options) | {"PTX": backend == "triton"}
    decode, prefill = _tile_settings(q, pool, batch, options)
    results: dict[str, Any] = {"out_ptr": jax.ShapeDtypeStruct((tokens, heads, v_dim), q.dtype)}
    if options.return_lse:
        results["lse_ptr"] = jax.ShapeDtypeStruct((tokens, heads), jnp.float32)

    def run(function: Any, grid: tuple[int, ...], tiles: settings.Settings, **own: Any) -> tuple[jax.Array, ...]:
        """Launches on `results`, of which each launch writes its own rows, and returns any other outputs."""
        given = {name: value for name, value in (arguments | results | own).items() if name in function.arg_names}
        in_place = [name for name, value in results.items() if isinstance(value, jax.Array)]
        written = launch(function, grid, backend, tiles, in_place=in_place, view=pool_view(pool), **given)
        results.update(zip(results, written, strict=False))
        return written[len(results) :]

    large = tokens > decode["max_tokens"]
    work = batch.singles if large else batch.tokens
    if batch.max_query_len > 1 and large:
        # A program for each task of one long prompt, and a wave more for the ragged ends of many.
        programs = (
            triton.cdiv(tokens, SPAN) * triton.cdiv(SPAN * group, prefill["block_rows"]) * kv_heads + multiprocessors
        )
        run(kernel.paged_attention, (programs,), prefill, work_ptr=batch.spans, **_tall(q, pool, options, prefill))

    if batch.shared is not None:
        _, tiles = _tile_settings(q, pool, batch, options, gathers_rows=True)
        arguments |= _attend_to_shared(batch.shared, pool, arguments | _tall(q, pool, options, tiles), tiles, backend)

    lanes = triton.cdiv(group, decode["block_rows"]) * kv_heads  # tasks for one token
    sizes: dict[str, Any] = {"SPAN": 1, "BLOCK_ROWS": decode["block_rows"], "BLOCK_KEYS": decode["block_keys"]}
    sizes["work_ptr"] = work
    most_keys = options.window if options.window and options.causal else batch.block_table.shape[1] * batch.page_size
    splits = 1
    if not options.deterministic:
        room = decode["split_programs"] * multiprocessors // (len(work) * lanes)
        splits = min(room, decode["max_splits"], most_keys // decode["block_keys"])
    if splits <= 1:
        run(kernel.paged_attention, (len(work) * lanes,), decode, **sizes)
    else:
        sizes |= {"splits": splits, "shares": max(1, decode["busy_programs"] * multiprocessors // lanes)}
        partial, stats = (jax.ShapeDtypeStruct((len(work), heads, splits, size), jnp.float32) for size in (v_dim, 2))
        grid = len(work) * lanes, splits
        pieces = run(kernel.paged_attention, grid, decode, partial_ptr=partial, stats_ptr=stats, **sizes)
        block_splits = triton.next_power_of_2(splits)
        merge = settings.lookup("attention_merge", elements=block_splits * arguments["BLOCK_V"])
        sizes |= {"partial_ptr": pieces[0], "stats_ptr": pieces[1], "BLOCK_SPLITS": block_splits}
        run(kernel.merge_splits, (len(work), heads), merge, **sizes)
    return results["out_ptr"], results.get("lse_ptr")


def _tall(q: jax.Array, pool: KVPool, options: Options, tiles: settings.Settings) -> dict[str, Any]:
    """The constants of a launch whose tiles hold many tokens."""
    is_16_bit = pool.dtype.itemsize == product_dtype(q, pool).itemsize == 2
    is_unpadded = all(x.shape[4] == _padded(x.shape[4]) for x in (pool.k, pool.v))  # else its masks would spill
    overlap = CAN_OVERLAP and is_16_bit and is_unpadded and not options.deterministic and tiles["overlap"] > 0
    return {"SPAN": SPAN, "BLOCK_ROWS": tiles["block_rows"], "BLOCK_KEYS": tiles["block_keys"], "OVERLAP": overlap}


def _attend_to_shared(
    shared: SharedPrefixes, pool: KVPool, arguments: dict[str, Any], tiles: settings.Settings, backend: Backend
) -> dict[str, Any]:
    """Launches on the shared prefixes. Returns the arguments with which the decode launch continues from them."""
    rows, multiprocessors = arguments["q_ptr"].shape[:2], target().multiprocessors
    tasks = triton.cdiv(len(shared.rows) * arguments["GROUP"], tiles["block_rows"]) * arguments["KV_HEADS"]
    splits = min(max(multiprocessors // tasks, 1), MAX_SHARED_SPLITS)  # enough to fill the GPU with one group
    own: dict[str, Any] = {"work_ptr": shared.groups, "members_ptr": shared.rows, "splits": splits, "out_ptr": None}
    own["partial_ptr"] = jax.ShapeDtypeStruct((*rows, splits, arguments["V_DIM"]), jnp.float32)
    own["stats_ptr"] = jax.ShapeDtypeStruct((*rows, splits, 2), jnp.float32)
    grid = max(tasks, multiprocessors // splits), splits
    partial, stats = launch(kernel.paged_attention, grid, backend, tiles, view=pool_view(pool), **(arguments | own))
    return {
        "shared_keys_ptr": shared.keys,
        "shared_partial_ptr": partial,
        "shared_stats_ptr": stats,
        "shared_splits": splits,
    }


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # a tensor core's smallest side


def _tile_settings(
    q: jax.Array, pool: KVPool, batch: RaggedBatch, options: Options, gathers_rows: bool = False
) -> tuple[settings.Settings, settings.Settings]:
    """For the decode launch and for the prefill launch."""
    # These need more registers or shared memory for each score, so the largest tiles do not fit.
    extras = any(option is not None for option in (options.bias, options.softcap, options.query_scale))
    extras |= pool.page_size.bit_count() > 1
    extras |= gathers_rows and target().arch < 90  # there the operands of a product take registers too
    shape = {
        "head_dim": _padded(max(pool.k.shape[4], pool.v.shape[4])),
        "itemsize": product_dtype(q, pool).itemsize,
        "pool_itemsize": pool.dtype.itemsize,
        "extras": int(extras),
    }
    if options.deterministic:
        same = settings.lookup("attention_deterministic", **shape)
        return same, same
    group, tokens = (triton.next_power_of_2(size) for size in (q.shape[1] // pool.k.shape[2], batch.num_tokens))
    decode = settings.lookup("attention_decode", group=group, tokens=tokens, **shape)
    return decode, settings.lookup("attention_prefill", **shape)


def _arguments(q: jax.Array, pool: KVPool, batch: RaggedBatch, layer: jax.Array, options: Options) -> dict[str, Any]:
    """What all launches of a call have in common. No size that follows the batch is compiled in."""
    (layers, pages, kv_heads, page_size, head_dim), bias = pool.k.shape, options.bias
    bias_rows, bias_heads, bias_keys = (1, 1, 0) if bias is None else bias.shape
    dtype = product_dtype(q, pool)
    if pool.dtype.itemsize == 1 and dtype == jnp.bfloat16:
        dtype = jnp.dtype(jnp.float16)  # several times cheaper to convert to; the kernel scales the queries into range
    return {
        "q_ptr": q,
        "k_pool_ptr": pool.k,
        "v_pool_ptr": pool.v,
        **dict(zip(("k_scale_ptr", "v_scale_ptr"), pool.channel_scales, strict=True)),
        **dict(zip(("k_token_scale_ptr", "v_token_scale_ptr"), pool.token_scales, strict=True)),
        "layer_ptr": layer,
        "table_ptr": batch.block_table,
        "sinks_ptr": options.sinks,
        "bias_ptr": bias,
        "query_scale_ptr": options.query_scale,
        **dict.fromkeys(("lse_ptr", "partial_ptr", "stats_ptr", "splits", "shares", "members_ptr")),
        **dict.fromkeys(("shared_keys_ptr", "shared_partial_ptr", "shared_stats_ptr", "shared_splits")),
        "layers": layers,
        "pages": pages,
        "columns": batch.block_table.shape[1],
        "scale": options.scale,
        "softcap": options.softcap,
        "window": options.window,
        "bias_keys": bias_keys or None,
        "bias_row_stride": bias_heads * bias_keys * (bias_rows > 1),
        "bias_head_stride": bias_keys * (bias_heads > 1),
        "KV_HEADS": kv_heads,
        "GROUP": q.shape[1] // kv_heads,
        "HEAD_DIM": head_dim,
        "V_DIM": pool.v.shape[4],
        "PAGE": page_size,
        "OVERLAP": False,
        "CAUSAL": options.causal,
        "DTYPE": getattr(tl, dtype.name),
        "PRECISION": "tf32" if options.allow_tf32 else "ieee",
        "BLOCK_HEAD": _padded(head_dim),
        "BLOCK_V": _padded(pool.v.shape[4]),
    }
