"""The engine's static sizes. They come from settings and never from data, so new prompts compile nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from accel.errors import PackageError, RequestError
from accel.model import Model
from accel.options import EngineOptions
from accel.speculation import Speculation
from accel_kernels.backend import on_cpu

MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 300
ROUND_STEPS = 16  # a round of the scheduler admits prompts for this many of the largest step
FREE_ROWS = 8  # on any device, a step of up to this many takes little longer than a step of one
MAX_IMAGE_ITEMS = 256  # images, or tiles of them, in one prompt
FEWEST_SAVED_STATES = 16  # by default
SMALL_STEP = 64  # rows; up to here a GPU treats every token as a decode token anyway


class MemorySizes(NamedTuple):
    """Of the pool that holds what an encoder makes."""

    is_attended: bool  # by cross attention; else its rows stand among the tokens
    items: int  # the most of one request
    rows: int  # of all those together
    columns: int  # and their pages
    pages: int = 0


@dataclass(frozen=True)
class Sizes:
    slots: int
    budgets: tuple[int, ...]  # token rows of a step, ascending; each is compiled once
    page_size: int
    pages: tuple[int, ...]  # for each cache group
    windows: tuple[int | None, ...]
    width: int  # the most tokens that one request can ever hold
    max_chunk: int
    steps: int  # of one device call, at most; returns keep progress and Ctrl-C live
    decode_budgets: tuple[int, ...] = ()  # those that take no prompt chunk, and so launch no prefill kernel
    guess_budgets: tuple[int, ...] = ()  # those whose spare rows take guesses
    speculation: Speculation | None = None
    saved_states: int = 0  # rows of each recurrent store beyond the slots' own
    memory: MemorySizes | None = None

    @property
    def memory_rows(self) -> int:
        return self.memory.rows if self.memory else 0

    @property
    def guesses(self) -> int:
        """The most for one request in one step."""
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def drafts(self) -> bool:
        return self.speculation is not None and self.speculation.drafts

    @property
    def guessing_requests(self) -> int:
        """The most requests that may be running in a step that guesses."""
        return min(self.guess_budgets[-1] // self.speculation.least_rows, self.slots) if self.speculation else 0

    @property
    def plain_budgets(self) -> tuple[int, ...]:
        """Those of the step that guesses nothing. A lookup is so cheap that its step also serves with no guess."""
        return tuple(rows for rows in self.budgets if self.drafts or rows not in self.guess_budgets)

    @property
    def headroom(self) -> int:
        """The most tokens that a request makes in one device call."""
        return self.steps * (1 + self.guesses)

    @property
    def columns(self) -> int:
        return ceil_div(self.width, self.page_size)

    @property
    def round_pages(self) -> int:
        """The most pages of prompts that a round of the scheduler handles. The longest request always fits."""
        return max(ceil_div(ROUND_STEPS * self.budgets[-1], self.page_size), 2 * self.slots, self.columns)

    @property
    def refill(self) -> int:
        """How many slots must be vacant before the loop stops stepping to fill them."""
        return max(self.slots // 32, 1)

    @property
    def queue_length(self) -> int:
        return max(16 * self.slots, 1024)


def ceil_div(a: Any, b: int) -> Any:
    return -(-a // b)


def choose_sizes(model: Model, options: EngineOptions) -> Sizes:
    """Fills in the sizes that `options` leave open, except for the pages, which `memory.size_pools` counts."""
    default_slots, default_rows, default_page, steps = (32, 256, 64, 48) if on_cpu() else (256, 4096, 16, 64)
    if model.max_chunk:
        default_slots = 8
    rows = options.max_num_batched_tokens
    slots = options.max_num_seqs or min(default_slots, rows or default_slots)
    if rows is not None and rows < slots:
        raise RequestError(f"max_num_batched_tokens ({rows}) must be at least max_num_seqs ({slots})")
    rows = rows or max(default_rows, slots)
    rows = min(rows, slots * (model.max_chunk or model.max_len))
    page_size = options.page_size or default_page
    if page_size & (page_size - 1):
        raise RequestError(f"page_size must be a power of two, not {page_size}")

    budgets = _budgets(model, slots, rows, options.deterministic)
    guessing: tuple[int, ...] = ()
    speculation = options.speculation
    if speculation and rows < (least := speculation.least_rows):
        raise RequestError(f"speculative_config needs max_num_batched_tokens of at least {least}, not {rows}")
    if speculation and speculation.drafts:
        guessing = (_draft_budget(slots, rows, speculation),)
    elif speculation:
        budgets, guessing = _with_guesses(budgets, speculation)
    chunk = min(budgets[-1], model.max_chunk or budgets[-1])
    windows = tuple(group.window for group in model.groups)
    decoding = () if on_cpu() else tuple(size for size in budgets[:-1] if SMALL_STEP < size <= slots)
    sizes = Sizes(slots, budgets, page_size, (), windows, model.max_len, chunk, steps, decoding, guessing, speculation)
    sizes = replace(sizes, memory=_memory_sizes(model, page_size))
    saved = options.num_saved_states or max(slots if on_cpu() else slots // 4, FEWEST_SAVED_STATES)
    return replace(sizes, saved_states=saved) if model.recurrent else sizes


def _memory_sizes(model: Model, page_size: int) -> MemorySizes | None:
    encoder = model.decoder.encoder
    if model.memory is None or encoder is None:
        return None
    items = min(MAX_IMAGE_ITEMS, model.max_len) if encoder.kind == "image" else 1
    rows = model.max_len if encoder.kind != "audio" else encoder.rows
    if rows is None:
        raise PackageError(
            f"{encoder.graph.source}: its output has no fixed length, and no config has max_source_positions"
        )
    return MemorySizes(model.cross_attends, items, rows, ceil_div(rows, page_size) + items - 1)


def _draft_budget(slots: int, most: int, speculation: Speculation) -> int:
    """The rows of a step that checks a draft model's tokens."""
    each = speculation.least_rows
    free = FREE_ROWS if on_cpu() else min(max(slots * each, FREE_ROWS), SMALL_STEP)
    return min(max(free, each), most)


def _with_guesses(budgets: tuple[int, ...], speculation: Speculation) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """All budgets, and those that guess: the ones so small that a row costs little beside reading the weights."""
    least = min(max(FREE_ROWS, 1 + speculation.num_speculative_tokens), budgets[-1])
    budgets = least, *(size for size in budgets if size > least)
    return budgets, tuple(size for size in budgets if size <= (least if on_cpu() else SMALL_STEP))


def _budgets(model: Model, slots: int, most: int, deterministic: bool) -> tuple[int, ...]:
    """The sizes of a step: small ones for the tail, a full batch of decode tokens, twice that, and `most` rows."""
    if deterministic or model.max_chunk:  # one shape for every product
        return (min(most, 2 * slots) if on_cpu() else most,)
    if model.backend == "native" and model.mesh is None:
        # Its products and attention skip the padding, so a few sizes do, and the program loads sooner.
        sizes = {8, slots, 2 * slots} if slots > 8 else {slots}
    else:
        # Up to eight rows cost about the same, except that XLA:CPU has a faster product for a single float32 row.
        sizes = {size for size in (slots // 4, slots // 2, slots, 2 * slots) if size >= 8}
        single_row = on_cpu() and model.dtype.itemsize == 4 and most > 8
        if single_row:
            sizes.add(1)
        if not on_cpu() or 1 < slots < 8 or (slots == 1 and not single_row):
            sizes.add(8)
    return *sorted(size for size in sizes if size < most), most
