"""How much of a device's memory the KV pools get."""

from __future__ import annotations

import gc
import math
import os
from typing import NamedTuple

import jax
import numpy as np

from accel.decoder import Model
from accel.errors import RequestError

GIB = 1 << 30
CPU_POOL_BYTES = GIB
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

    weights: int
    tables: int  # each slot's tokens and block table, and the queue
    temporaries: int  # of a step, and of XLA's autotuning


def host_pool_bytes() -> int:
    """The pools' size on a CPU: modest, since the memory is not ours alone."""
    if not hasattr(os, "sysconf"):
        return CPU_POOL_BYTES
    return min(CPU_POOL_BYTES, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4)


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
    """What the weights take on each device. A weight that is not sharded counts whole."""
    total = 0
    for weight in model.weight_shapes().values():
        shape = weight.shape if weight.sharding is None else weight.sharding.shard_shape(weight.shape)
        total += math.prod(shape) * weight.dtype.itemsize
    return total


def footprint(model: Model, slots: int, rows: int) -> Footprint:
    """An upper bound for `slots` requests and steps of up to `rows` tokens."""
    tables = 8 * slots * model.max_len + GIB // 8
    trunk = 16 * rows * model.widest  # four float32 copies of the widest value
    logits = 32 * slots * model.vocab_size  # eight, with penalties and log-probabilities
    temporaries = max(trunk, logits) + GIB  # XLA gives the two the same memory in turn
    return Footprint(weight_bytes(model), tables, temporaries)


def gpu_pool_bytes(memory: GpuMemory, needs: Footprint, share: float, token_bytes: int) -> int:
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


def check_pool_fits(memory: GpuMemory, needs: Footprint, pool: int) -> None:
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
