"""The loop's carry, what the host feeds it, and what it reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from accel.engine.branching import MAX_SAVES
from accel.engine.loop.allocator import Group
from accel.engine.loop.media import media_words
from accel.engine.pages import KEY_WORDS, Pages
from accel.engine.sizes import MAX_LOGIT_BIAS, MAX_LOGPROBS, Sizes
from accel.model import Array, Model
from accel.workflow.served import MAX_STOP_IDS, Layout, RowProgram, RowState
from accel_kernels import Constraints

NOT_FINITE = -2  # in place of a token: the request failed
OPENING, ANY_LANGUAGE = 3, -2  # the most tokens that open a transcript, and one of them that the model chooses
_INT, _FLOAT = ((), np.dtype(np.int32)), ((), np.dtype(np.float32))
# What the engine itself knows of a request. The workflow's inputs follow it.
HEADER = Layout(
    {
        "prompt_len": _INT,
        "limit": _INT,  # the most tokens that the request will ever feed the model
        "shareable": _INT,  # leading pages of the prompt that have keys
        "bias_len": _INT,
        "logprobs": _INT,  # how many alternatives to report; -1 for not even the chosen token's
        "min_tokens": _INT,
        "stop_ids": ((MAX_STOP_IDS,), np.dtype(np.int32)),  # held back until `min_tokens`; padded with -1
        "constraint": _INT,  # its row of `Constraints`; -1 for free text
        "start_state": _INT,  # of that automaton
        "thinking_states": _INT,  # its first states, which give way to the next after them...
        "thinking_end": _INT,  # ...once the request has this many tokens
        "adapter": _INT,  # its slot in the model; -1 for none
        "save_after": ((MAX_SAVES,), np.dtype(np.int32)),  # pages, for a recurrent state; padded with 0
        "items": _INT,  # of its encoder's; with any, `Slots.media` is the end of its words
        "opening": ((OPENING,), np.dtype(np.int32)),  # the tokens that a speech model must begin with; padded with -1
        "timestamps": _INT,  # whether it must write them
        "repetition_penalty": _FLOAT,
        "presence_penalty": _FLOAT,
        "frequency_penalty": _FLOAT,
    }
)
# The fields of `TopLogprobs`, as the log holds them.
SCORES = Layout(
    {
        "rank": _INT,
        "ids": ((MAX_LOGPROBS,), np.dtype(np.int32)),
        "logprobs": ((1 + MAX_LOGPROBS,), np.dtype(np.float32)),
    }
)


class Saves(NamedTuple):
    """(slots,) how each uses the rows for saved states."""

    source: Array  # the row that holds the state after its `shared` pages
    row: Array  # the row that gets its state, or -1...
    at: Array  # ...once it has this many tokens


class Slots(NamedTuple):
    """A slot is empty (no id), waiting (no pages: new or preempted), running, or done (not yet retired)."""

    request_id: Array  # requests are numbered as they arrive, so a lower id is older; -1 if empty
    running: Array
    done: Array
    failed: Array  # its prompt gave values that are not finite; it shares no page, and ends at its first logits
    unguessable: Array  # a step with guesses has failed for it
    num_tokens: Array  # of the prompt and the output so far
    cached: Array  # tokens whose keys and values are in the pools
    capacity: Array  # tokens that the slot's pages can hold
    shared: Array  # leading pages that it found in the prefix cache...
    published: Array  # ...and that are there now
    request: Array  # (slots, words): HEADER, then the workflow's inputs
    tokens: Array  # (slots, width)
    keys: Array  # (slots, columns, KEY_WORDS)
    bias: Array  # (slots, MAX_LOGIT_BIAS, 2): a token and the bits of a float
    constraint_state: Array
    row: RowState
    drafted: Array = None  # tokens whose keys and values are in the draft model's pools, if there is one
    saves: Any = None  # `Saves`, for a recurrent model
    media: Array = None  # (slots, words) where its encodings lie, for a model with an encoder

    @property
    def header(self) -> dict[str, Array]:
        return HEADER.unpack(self.request)

    @property
    def waiting(self) -> Array:
        return (self.request_id >= 0) & ~self.running & ~self.done

    @property
    def active(self) -> Array:
        return self.running & ~self.done

    @property
    def older(self) -> Array:
        """(slots, slots) whether the column's request came before the row's."""
        return self.request_id < self.request_id[:, None]

    def cleared(self) -> Slots:
        """With every slot empty. What a slot held is overwritten when the next request comes."""
        no = np.zeros(len(self.running), bool)
        return self._replace(request_id=np.full(len(no), -1, np.int32), running=no, done=no)


class State(NamedTuple):
    cache: Any  # the arrays of the model's stores
    groups: tuple[Group, ...]
    slots: Slots
    clock: Array  # counts the times that a scheduler has run
    draft: Any = ()  # the draft model's cache
    saved: Pages | None = None  # the records of the saved recurrent states

    @property
    def pages(self) -> tuple[Pages, ...]:
        """The records of each group, and then any of saved states."""
        return *(group.records for group in self.groups), *filter(None, [self.saved])

    def with_pages(self, pages: Sequence[Pages]) -> State:
        """The state after someone else has used what `pages` records."""
        groups = tuple(group.with_records(records) for group, records in zip(self.groups, pages, strict=False))
        return self._replace(groups=groups, saved=self.saved and pages[-1])


class Queue(NamedTuple):
    """Waiting requests, each as its words: request, prompt, page keys, logit bias, media."""

    words: Array
    starts: Array  # (queue_length,)
    count: Array
    first_id: Array
    more: Array  # whether the host has others behind these
    aborted: Array  # (slots,) ids of requests to drop; padded with -1
    max_steps: Array
    constraints: Constraints
    forced: Array = None  # for guessing: each automaton's `Constraint.forced`


class Counters(NamedTuple):
    steps: Array = 0
    computed_rows: Array = 0
    live_rows: Array = 0
    sampled_rows: Array = 0
    busy_slots: Array = 0  # summed over the steps
    admitted: Array = 0  # requests taken from the queue
    prefix_hit_tokens: Array = 0
    preemptions: Array = 0
    peak_pages: Array = 0  # of all groups together
    rounds: Array = 0  # of the scheduler
    guessed_tokens: Array = 0
    accepted_tokens: Array = 0  # of those
    unfinished: Array = 0  # requests that are left in the slots


class Log(NamedTuple):
    """What each step's sampled rows did: (steps, rows, ...) arrays."""

    # (..., 3): the request id, or -1 where no row was sampled; the token, or -1 if it emitted none, or NOT_FINITE;
    # and the trips that its loop made if that has ended, else -1
    events: Array
    scores: Array  # (..., SCORES.size), for the rows that asked for log-probabilities

    @property
    def request_id(self) -> Array:
        return self.events[..., 0]

    @property
    def token(self) -> Array:
        return self.events[..., 1]

    @property
    def trips(self) -> Array:
        return self.events[..., 2]


def empty_slots(sizes: Sizes, program: RowProgram) -> Slots:
    def zeros(*shape: int, dtype: Any = np.int32) -> Array:
        return np.zeros((sizes.slots, *shape), dtype)

    return Slots(
        request_id=zeros() - 1,
        running=zeros(dtype=bool),
        done=zeros(dtype=bool),
        failed=zeros(dtype=bool),
        unguessable=zeros(dtype=bool),
        num_tokens=zeros(),
        cached=zeros(),
        capacity=zeros(),
        shared=zeros(),
        published=zeros(),
        request=zeros(HEADER.size + program.layout.size),
        tokens=zeros(sizes.width),
        keys=zeros(sizes.columns, KEY_WORDS),
        bias=zeros(MAX_LOGIT_BIAS, 2),
        constraint_state=zeros(),
        row=program.empty_state(sizes.slots),
        drafted=zeros() if sizes.drafts else None,
        saves=Saves(zeros(), zeros() - 1, zeros()) if sizes.saved_states else None,
        media=zeros(media_words(sizes.memory)) if sizes.memory else None,
    )


def empty_state(model: Model, program: RowProgram, sizes: Sizes) -> State:
    memory_pages = sizes.memory.pages if sizes.memory else 0
    cache = model.make_cache(sizes.pages, sizes.page_size, sizes.slots, sizes.saved_states, memory_pages)
    groups = tuple(Group.empty(count, sizes.slots, sizes.columns) for count in sizes.pages)
    saved = Pages.empty(sizes.saved_states) if sizes.saved_states else None
    state = State(cache, groups, empty_slots(sizes, program), np.int32(0), saved=saved)
    if model.draft is None or not sizes.drafts:
        return state
    pages = (sizes.pages[model.widest_group],) * len(model.draft.groups)
    return state._replace(draft=model.draft.make_cache(pages, sizes.page_size, sizes.slots))


def empty_queue(sizes: Sizes, program: RowProgram, constraints: Constraints) -> Queue:
    words = np.zeros(queue_capacity(sizes, program), np.int32)
    starts = np.zeros(sizes.queue_length, np.int32)
    aborted = np.full(sizes.slots, -1, np.int32)
    return Queue(words, starts, np.int32(0), np.int32(0), np.bool_(False), aborted, np.int32(0), constraints)


def empty_log(sizes: Sizes) -> Log:
    rows = max((sizes.slots, *sizes.guess_budgets))
    return Log(*(jnp.full((sizes.steps, rows, words), -1, jnp.int32) for words in (3, SCORES.size)))


def queue_capacity(sizes: Sizes, program: RowProgram) -> int:
    """Words of requests that one call can be given: more than it can run, unless most of them hit the prefix cache."""
    longest = HEADER.size + program.layout.size + sizes.width + KEY_WORDS * sizes.columns + 2 * MAX_LOGIT_BIAS
    return max(longest + media_words(sizes.memory), 4 * sizes.steps * sizes.budgets[-1], 1 << 18)
