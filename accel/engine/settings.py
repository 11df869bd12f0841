"""The engine's static sizes. They come from settings and never from data, so new prompts compile nothing."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from accel.decoder import CacheGroup, Model
from accel.engine import memory
from accel.engine.memory import GpuMemory
from accel.errors import RequestError
from accel_kernels.backend import on_cpu

MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 300
KEY_WORDS = 4  # a page of a prompt is known by 128 bits of a hash chained over all pages up to it
SMALL_STEP = 64  # rows; up to here a GPU treats every token as a decode token anyway


class PoolSettings(NamedTuple):
    """What the caller said of the pools' size."""

    num_pages: int | None = None
    gpu_memory_utilization: float = 0.9


@dataclass(frozen=True)
class Sizes:
    slots: int
    budgets: tuple[int, ...]  # token rows of a step, ascending; each is compiled once
    page_size: int
    pages: tuple[int, ...]  # for each cache group
    windows: tuple[int | None, ...]
    width: int  # the most tokens that one request can ever hold
    max_chunk: int
    steps: int = 48  # of one device call, at most; returns keep progress and Ctrl-C live
    decode_budgets: tuple[int, ...] = ()  # those that take no prompt chunk, and so launch no prefill kernel
    pool: PoolSettings = field(default_factory=PoolSettings)

    @property
    def columns(self) -> int:
        return ceil_div(self.width, self.page_size)

    @property
    def queue_length(self) -> int:
        return max(16 * self.slots, 1024)

    def pages_needed(self, window: int | None, tokens: int) -> int:
        """The most pages that a request of `tokens` holds in a group at one time."""
        whole = ceil_div(tokens, self.page_size)
        return whole if window is None else min(whole, ceil_div(window + self.max_chunk, self.page_size) + 2)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def check_fit(sizes: Sizes, pinned: tuple[int, ...], prompt_len: int, limit: int) -> None:
    """Refuses a request that would need more pages than a pool has, even with the pool to itself."""
    for window, pages, held in zip(sizes.windows, sizes.pages, pinned, strict=True):
        if (needed := sizes.pages_needed(window, limit)) > pages - held:
            sequences = f", of which open sequences hold {held}" if held else ""
            raise RequestError(
                f"{prompt_len} prompt tokens and the output after them need {needed} pages of {sizes.page_size} "
                f"tokens, but the pool has {pages}{sequences}; raise num_pages or lower max_tokens"
            )


def choose_sizes(
    model: Model,
    *,
    slots: int | None,
    max_tokens: int | None,
    page_size: int | None,
    pages: int | None,
    memory_share: float,
    deterministic: bool,
    gpu: GpuMemory | None = None,
) -> Sizes:
    """Fills in what the caller left open. `gpu` stands in for the default device's memory."""
    cpu = on_cpu()
    default_slots, default_tokens, default_page = (32, 256, 64) if cpu else (256, 4096, 16)
    if model.max_chunk:
        default_slots = 8
    slots = slots or min(default_slots, max_tokens or default_slots)
    if max_tokens is not None and max_tokens < slots:
        raise RequestError(f"max_num_batched_tokens ({max_tokens}) must be at least max_num_seqs ({slots})")
    max_tokens = min(max_tokens or max(default_tokens, slots), slots * (model.max_chunk or model.max_len))
    page_size = page_size or default_page
    if page_size & (page_size - 1):
        raise RequestError(f"page_size must be a power of two, not {page_size}")

    budgets: tuple[int, ...]
    if deterministic or model.max_chunk:
        budgets = (min(max_tokens, 2 * slots) if cpu else max_tokens,)  # one shape for every product
    elif model.backend == "native" and model.mesh is None:
        # Its products and attention skip the padding, so a few sizes do, and the program loads sooner.
        budgets = tuple(
            sorted(
                {
                    min(rows, max_tokens)
                    for rows in (min(slots, 8), slots, 2 * slots if slots > 8 else slots, max_tokens)
                }
            )
        )
    else:
        budgets = _budgets(slots, max_tokens, cpu, one_row=cpu and model.dtype.itemsize == 4)
    chunk = min(budgets[-1], model.max_chunk or budgets[-1])
    windows = tuple(group.window for group in model.groups)
    decoding = () if cpu else tuple(rows for rows in budgets[:-1] if SMALL_STEP < rows <= slots)
    pool = PoolSettings(pages, memory_share)
    sizes = Sizes(slots, budgets, page_size, (), windows, model.max_len, chunk, decode_budgets=decoding, pool=pool)
    return size_pools(sizes, model, gpu or memory.gpu_memory())


def size_pools(sizes: Sizes, model: Model, gpu: GpuMemory | None) -> Sizes:
    """`sizes` with the pages that its pool settings give on this GPU, or on a CPU if there is none."""
    sizes = replace(sizes, width=model.max_len)
    pages, share = sizes.pool
    devices = model.mesh.size if model.mesh else 1
    token_bytes = sum(group.token_bytes for group in model.groups) // devices
    needs = None if gpu is None else memory.footprint(model, sizes.slots, sizes.budgets[-1])
    if pages is not None:
        if gpu and needs:
            memory.check_pool_fits(gpu, needs, pages * sizes.page_size * token_bytes)
        counts = (pages,) * len(model.groups)
    elif gpu and needs:
        counts = _fit_pages(sizes, model.groups, devices * memory.gpu_pool_bytes(gpu, needs, share, token_bytes))
    else:
        counts = _fit_pages(sizes, model.groups, memory.host_pool_bytes())
    limits = [
        count * sizes.page_size
        for count, window in zip(counts, sizes.windows, strict=True)
        if count < sizes.pages_needed(window, model.max_len)
    ]
    return replace(sizes, pages=counts, width=min([model.max_len, *limits]))


def _budgets(slots: int, max_tokens: int, cpu: bool, one_row: bool) -> tuple[int, ...]:
    """A small one for the tail, one for a full batch of decode tokens, one just above that, and one for prompts."""
    sizes = {slots // 4, slots // 2, slots, 2 * slots} | (set() if cpu else {8})
    # Up to eight rows cost about the same, except that XLA:CPU has a faster product for a single float32 row.
    sizes = {size for size in sizes if size >= 8} | ({max(slots, 8)} if slots > 1 else set())
    sizes |= {1} if one_row and max_tokens > 8 else {8} if slots == 1 else set()
    return tuple(sorted({size for size in sizes if size < max_tokens} | {max_tokens}))


def _fit_pages(sizes: Sizes, groups: tuple[CacheGroup, ...], pool_bytes: int) -> tuple[int, ...]:
    """Pools for the longest length that every slot can reach within `pool_bytes`."""

    def pages_at(length: int) -> tuple[int, ...]:
        whole, size = ceil_div(sizes.slots * length, sizes.page_size), sizes.page_size
        return tuple(
            min(whole, sizes.slots * (ceil_div(group.window, size) + 2) + 2 * ceil_div(sizes.max_chunk, size))
            if group.window
            else whole
            for group in groups
        )

    low, high = 1, sizes.columns * sizes.page_size
    while low < high:
        middle = (low + high + 1) // 2
        used = sum(n * group.token_bytes for n, group in zip(pages_at(middle), groups, strict=True)) * sizes.page_size
        low, high = (middle, high) if used <= pool_bytes else (low, middle - 1)
    return pages_at(low)
