"""How much of a device's memory the KV pools get."""

from __future__ import annotations

import gc
import logging
import math
import os
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from accel.engine.pages import find_shortage
from accel.engine.sizes import Sizes, ceil_div
from accel.errors import RequestError
from accel.model import Model
from accel.options import EngineOptions

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU_POOL_BYTES = GIB
CPU_MEMORY_BYTES = 2 * GIB  # for an encoder's results
IMAGE_ROWS = 2048  # of a usual request, to size their pool
JAX_SHARE = 0.75  # of a card, unless the user sets another
WIDER_JAX_SHARES = 0.9, 0.95  # the command line's, and the most that leaves room for the CUDA context and graphs
SHARE_OF_REST = 0.9  # of what other models in the process have left
XLA_SHARE = 0.8  # XLA logs an error for a program whose arguments take more of the card than this
FEWEST_TOKENS = 1024  # a default pool that holds fewer is not worth starting with


class GpuMemory(NamedTuple):
    """Bytes of one GPU."""

    card: int
    capacity: int  # what JAX may use
    taken: int = 0  # the part of that which holds other arrays than this model's


class Footprint(NamedTuple):
    """Bytes that a model needs on each GPU beside its pools."""

    weights: int  # and the slots' states and an encoder's results, whose sizes are as fixed
    tables: int  # each slot's tokens and block table, and the queue
    temporaries: int  # of a step, and of XLA's autotuning


def size_pools(sizes: Sizes, model: Model, options: EngineOptions, gpu: GpuMemory | None) -> Sizes:
    """`sizes` with the pages that `options` give on this GPU, or on a CPU if there is none."""
    sizes = replace(sizes, width=model.max_len)
    devices = model.mesh.size if model.mesh else 1
    token_bytes = sum(model.token_bytes) // devices
    if sizes.memory is not None and model.memory is not None:
        pages_of_memory = options.num_memory_pages or _memory_pages(sizes, model, options, gpu)
        sizes = replace(sizes, memory=sizes.memory._replace(pages=pages_of_memory))
    if options.num_pages is not None:
        pages = (options.num_pages,) * len(model.groups)
        if gpu is not None:
            _check_pool_fits(gpu, _footprint(model, sizes), options.num_pages * sizes.page_size * token_bytes)
    elif gpu is None:
        pages = _fit_pages(sizes, model, _host_pool_bytes())
    else:
        pool_bytes = _gpu_pool_bytes(gpu, _footprint(model, sizes), options.gpu_memory_utilization, token_bytes)
        pages = _fit_pages(sizes, model, devices * pool_bytes)
    sizes = replace(sizes, pages=pages)
    shortage = find_shortage(sizes, [0] * len(pages), model.max_len)
    return sizes if shortage is None else replace(sizes, width=shortage.tokens)


def _memory_pages(sizes: Sizes, model: Model, options: EngineOptions, gpu: GpuMemory | None) -> int:
    """The pages for an encoder's results: enough for the slots and as many waiting requests, if there is room.

    On a GPU the room is their share, by what the longest request takes, of all that the pools may have.
    """
    assert sizes.memory is not None and model.memory is not None
    longest, page_bytes = ceil_div(sizes.memory.rows, sizes.page_size), sizes.page_size * model.memory.token_bytes
    room = _host_pool_bytes(CPU_MEMORY_BYTES)
    if gpu is not None:
        needs = _footprint(model, replace(sizes, memory=None))
        own, others = longest * page_bytes, model.max_len * sum(model.token_bytes)
        room = (
            (_budget(gpu, options.gpu_memory_utilization) - needs.weights - needs.temporaries) * own // (own + others)
        )
        room = room * 3 // 4  # the encoder's weights and temporaries are yet to come
    wanted = 2 * sizes.slots * (longest if model.cross_attends else min(longest, ceil_div(IMAGE_ROWS, sizes.page_size)))
    return max(min(wanted, room // page_bytes), sizes.memory.columns)


def resize_pools(sizes: Sizes, model: Model, options: EngineOptions, weights_are_loaded: bool) -> Sizes:
    """Sizes the pools again just before they are allocated: another model may have taken memory meanwhile."""
    gpu = gpu_memory(own_bytes=weight_bytes(model) if weights_are_loaded else 0)
    if gpu is None:
        return sizes
    sizes = size_pools(sizes, model, options, gpu)
    alone = size_pools(sizes, model, options, gpu._replace(taken=0))
    if 2 * sum(sizes.pages) < sum(alone.pages):
        log.warning(
            "Other models or arrays hold %s of the GPU, so this one's cache has %s pages and not %s. "
            "To share more evenly, give each LLM a part of the card with gpu_memory_utilization",
            _gib(gpu.taken),
            f"{sum(sizes.pages):,}",
            f"{sum(alone.pages):,}",
        )
    return sizes


def _fit_pages(sizes: Sizes, model: Model, pool_bytes: int) -> tuple[int, ...]:
    """Pools for the longest length that every slot can reach within `pool_bytes`."""
    size = sizes.page_size

    def group_pages(window: int | None, length: int) -> int:
        whole = ceil_div(sizes.slots * length, size)
        if window is None:
            return whole
        return min(whole, sizes.slots * (ceil_div(window, size) + 2) + 2 * ceil_div(sizes.max_chunk, size))

    def bytes_at(length: int) -> int:
        pairs = zip(sizes.windows, model.token_bytes, strict=True)
        return sum(group_pages(window, length) * size * token_bytes for window, token_bytes in pairs)

    longest = bisect_right(range(1, sizes.columns * size + 1), pool_bytes, key=bytes_at)
    return tuple(group_pages(window, max(longest, 1)) for window in sizes.windows)


def _host_pool_bytes(most: int | None = None) -> int:
    """The pools' size on a CPU: modest, since the memory is not ours alone."""
    if not hasattr(os, "sysconf"):
        return most or CPU_POOL_BYTES
    return min(most or CPU_POOL_BYTES, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4)


def gpu_memory(own_bytes: int = 0) -> GpuMemory | None:
    """The default device's memory now, of which this model holds `own_bytes`. None on a CPU."""
    device = jax.device_put(np.zeros(1, np.int32)).device  # JAX reserves its arena at the first array
    if device.platform == "cpu":
        return None
    stats = device.memory_stats() or {}
    if stats.get("bytes_in_use", 0) > own_bytes + GIB:
        gc.collect()  # a model that was dropped may still hold its pools
        stats = device.memory_stats()
    card = getattr(device, "device_memory_bytes_limit", 0) or stats.get("bytes_limit", 0)
    if not card:
        return None
    limit = stats.get("bytes_limit") or int(JAX_SHARE * card)
    # An allocator may grow past its arena, but a pool is one array, and cannot lie partly in it and partly outside.
    arena = stats.get("pool_bytes", 0)
    capacity = arena if limit / 2 < arena < limit else limit
    return GpuMemory(card, capacity, max(stats.get("bytes_in_use", 0) - own_bytes, 0))


def weight_bytes(model: Model) -> int:
    """What the weights take on each device, with a draft model's. A weight that is not sharded counts whole."""
    total = weight_bytes(model.draft) if model.draft else 0
    for weight in model.weight_shapes().values():
        shape = weight.shape if weight.sharding is None else weight.sharding.shard_shape(weight.shape)
        total += math.prod(shape) * weight.dtype.itemsize
    return total


def _footprint(model: Model, sizes: Sizes) -> Footprint:
    """An upper bound."""
    slots, rows = sizes.slots, sizes.budgets[-1]
    tables = 8 * slots * model.max_len + GIB // 8
    trunk = 16 * rows * model.widest  # four float32 copies of the widest value
    logits = 32 * slots * model.vocab_size  # eight, with penalties and log-probabilities
    temporaries = max(trunk, logits) + GIB  # XLA gives the two the same memory in turn
    slot_stores = slots * sum(store.slot_bytes for store in model.slot_stores)
    states = (slots + sizes.saved_states) * model.state_bytes
    memory = sizes.memory.pages * sizes.page_size * model.memory.token_bytes if sizes.memory and model.memory else 0
    return Footprint(weight_bytes(model) + slot_stores + states + memory, tables, temporaries)


def _gpu_pool_bytes(memory: GpuMemory, needs: Footprint, share: float, token_bytes: int) -> int:
    """The pools' size on each GPU: what is left of the model's share after its weights and temporaries.

    `share` is `gpu_memory_utilization`, and `token_bytes` what one token takes on one GPU.
    """
    fixed = needs.weights + needs.temporaries
    least = FEWEST_TOKENS * token_bytes
    pool = _budget(memory, share) - fixed
    if pool < least:
        raise RequestError(
            f"the model needs {_gib(fixed + least)} on each GPU ({_gib(needs.weights)} of weights, and the rest for a "
            f"step and the smallest cache), but it has {_gib(_budget(memory, share))}: "
            f"{_shortage(memory, share, fixed + least)}"
        )
    within_xla_share = int(XLA_SHARE * memory.card) - needs.weights - needs.tables
    return min(pool, within_xla_share) if within_xla_share > max(pool // 2, least) else pool


def _check_pool_fits(memory: GpuMemory, needs: Footprint, pool: int) -> None:
    """Refuses pools of `pool` bytes on each GPU, set by `num_pages`, that could not even be allocated."""
    free = memory.capacity - memory.taken
    if needs.weights > free:
        raise RequestError(
            f"the weights take {_gib(needs.weights)} on each GPU, but {_gib(free)} are free: "
            f"{_shortage(memory, 1.0, needs.weights + pool)}"
        )
    if needs.weights + pool > free:
        raise RequestError(
            f"num_pages asks for {_gib(pool)} on each GPU, but the weights leave {_gib(free - needs.weights)}; "
            "lower it, or leave it unset"
        )


def _budget(memory: GpuMemory, share: float) -> int:
    """A model's share is of JAX's whole capacity. Where others hold too much for that, it gets most of the rest."""
    rest = memory.capacity - memory.taken
    return int(min(share * memory.capacity, max(share, SHARE_OF_REST) * rest))


def _shortage(memory: GpuMemory, share: float, needed: int) -> str:
    """Says why fewer than `needed` bytes are there, and names the least change of settings that gives enough."""
    alone = memory._replace(taken=0)
    if _budget(alone, share) >= needed:
        return (
            f"other models or arrays in this process hold {_gib(memory.taken)}. "
            "Delete them, or give each LLM a part of the card with gpu_memory_utilization"
        )
    cause = f"gpu_memory_utilization is {share}, of the {_gib(memory.capacity)} that JAX takes of {_gib(memory.card)}"
    variable = (
        "XLA_CLIENT_MEM_FRACTION" if os.environ.get("XLA_CLIENT_MEM_FRACTION") else "XLA_PYTHON_CLIENT_MEM_FRACTION"
    )
    wider = {
        f"{variable}={fraction} in the environment before JAX starts": GpuMemory(
            memory.card, int(fraction * memory.card)
        )
        for fraction in WIDER_JAX_SHARES
    }
    for setting, widened in wider.items():
        if _budget(widened, share) >= needed:
            return f"{cause}. Set {setting}"
    if _budget(alone, 1.0) >= needed:
        return f"{cause}. Set gpu_memory_utilization={_share_for(alone, needed)}"
    for setting, widened in wider.items():
        if _budget(widened, 1.0) >= needed:
            return f"{cause}. Set gpu_memory_utilization={_share_for(widened, needed)}, and {setting}"
    return f"{cause}. Lower max_num_seqs, raise tensor_parallel_size, or use a 16-bit dtype or 4-bit weights"


def _share_for(memory: GpuMemory, needed: int) -> float:
    """A round `gpu_memory_utilization` that gives `needed` bytes with a little to spare."""
    return min(math.ceil(20 * needed / memory.capacity + 0.2) / 20, 1.0)


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
