"""The logit processors in Triton: a launch before the sampler and one after it, each with a program for each row.

A row that asks for nothing costs a few scalar loads. Penalties and bias touch only the tokens that they name.
A constraint, `min_tokens` and log-probabilities share one pass over the row, which leaves the maximum of each group of
128 tokens. The second launch then reads only the groups that hold an alternative or outrank the chosen token.
"""

# ruff: noqa: ANN001, ANN201, ANN202
import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.processors.options import Constraints, Processors, RawLogits, TopLogprobs
from accel_kernels.sampling import reference
from accel_kernels.settings import lookup

GROUP = tl.constexpr(128)  # tokens
TILE = tl.constexpr(64)  # groups in one step along a row
HISTORY = tl.constexpr(1024)  # tokens in one step along a request's history; no fewer than a program's threads
INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(reference.LARGEST)


@triton.jit
def _ordering_key(values):
    """As `options.ordering_key`."""
    return tl.where(values > -LARGEST, values, -LARGEST)


@triton.jit
def _scan(
    logits_ptr, raw_ptr, maxima_ptr, logsumexp_ptr, token_class_ptr, transitions_ptr, keeps_raw, is_constrained,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """The one pass over a row: keeps it as it is, and then masks it. Returns how many tokens are still possible."""
    peaks, totals = tl.full([TILE], -LARGEST, tl.float32), tl.zeros([TILE], tl.float32)
    possible = tl.zeros([TILE, GROUP], tl.int32)
    for first in range(0, GROUPS, TILE):
        groups = first + tl.arange(0, TILE)
        ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        known = ids < VOCABULARY
        values = tl.load(logits_ptr + ids, mask=known, other=-INF)
        token_class = tl.load(token_class_ptr + ids, mask=known & is_constrained, other=0).to(tl.int32)
        if keeps_raw:
            tl.store(raw_ptr + ids, values, mask=known)
            maxima = tl.max(_ordering_key(values), 1)
            tl.store(maxima_ptr + groups, maxima, mask=groups < GROUPS)
            top = tl.maximum(peaks, maxima)
            peaks, totals = top, totals * tl.exp(peaks - top) + tl.sum(tl.exp(values - top[:, None]), 1)
        if is_constrained:
            values = tl.where(tl.load(transitions_ptr + token_class) >= 0, values, -INF)
            tl.store(logits_ptr + ids, values, mask=known)
        possible += (values > -INF).to(tl.int32)
    peak = tl.max(peaks)
    shares = tl.exp(peaks - peak)
    # The `where` keeps the product out of the sum's first addition, so that every lane reaches the same total.
    tl.store(logsumexp_ptr, peak + tl.log(tl.sum(tl.where(totals == 0, 0.0, totals * shares))))
    return tl.sum(possible)


@triton.jit
def _load_ids(ids_ptr, index, count, VOCABULARY: tl.constexpr):
    """The entries at `index` of a list of `count` ids, and which of them are tokens."""
    ids = tl.load(ids_ptr + index, mask=index < count, other=-1)
    return ids, (ids >= 0) & (ids < VOCABULARY)


@triton.jit
def _penalise(
    logits_ptr, tally_ptr, tokens_ptr, length, prompt_length, repetition, presence, frequency, VOCABULARY: tl.constexpr
):  # fmt: skip
    """Penalises each distinct token of the history once. `tally_ptr` is a row of scratch, touched only at those."""
    first = tl.where(repetition != 1, 0, prompt_length)
    for start in range(first, length, HISTORY):
        ids, known = _load_ids(tokens_ptr, start + tl.arange(0, HISTORY), length, VOCABULARY)
        tl.atomic_xchg(tally_ptr + ids, 1, mask=known, sem="relaxed")
    tl.debug_barrier()
    for start in range(tl.where((presence != 0) | (frequency != 0), prompt_length, length), length, HISTORY):
        ids, known = _load_ids(tokens_ptr, start + tl.arange(0, HISTORY), length, VOCABULARY)
        tl.atomic_add(tally_ptr + ids, 1, mask=known, sem="relaxed")
    tl.debug_barrier()
    for start in range(first, length, HISTORY):
        ids, known = _load_ids(tokens_ptr, start + tl.arange(0, HISTORY), length, VOCABULARY)
        tally = tl.atomic_xchg(tally_ptr + ids, 0, mask=known, sem="relaxed")
        is_first = known & (tally > 0)  # a token's other occurrences find the zero
        generated = (tally - 1).to(tl.float32)
        values = tl.load(logits_ptr + ids, mask=is_first, other=0.0)
        result = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        result = result - frequency * generated - tl.where(generated > 0, presence, 0.0)
        result = tl.minimum(tl.maximum(result, -LARGEST), LARGEST)
        tl.store(logits_ptr + ids, result, mask=is_first & (tl.abs(values) < INF))


@triton.jit
def process_row(
    logits_ptr, requests_ptr,
    tokens_ptr, lengths_ptr, prompt_lengths_ptr, repetition_penalty_ptr, presence_penalty_ptr, frequency_penalty_ptr,
    bias_ids_ptr, bias_ptr, min_tokens_ptr, stop_ids_ptr, automaton_ptr, state_ptr, alternatives_ptr,
    token_class_ptr, classes_ptr, start_ptr, next_state_ptr,
    raw_ptr, wanted_ptr, maxima_ptr, logsumexp_ptr, tally_ptr, width,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, BIASES: tl.constexpr, STOPS: tl.constexpr,
    BLOCK_STOPS: tl.constexpr,
):  # fmt: skip
    """Grid: rows. Barriers part the stages, since one thread reads what another has written."""
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests_ptr + row).to(tl.int64)
    alternatives = tl.load(alternatives_ptr + request, mask=request >= 0, other=-1)
    tl.store(wanted_ptr + row, alternatives)
    if request >= 0:
        logits_ptr += row * VOCABULARY
        length, prompt_length = tl.load(lengths_ptr + request), tl.load(prompt_lengths_ptr + request)
        automaton = tl.load(automaton_ptr + request)
        repetition = tl.load(repetition_penalty_ptr + request)
        presence, frequency = tl.load(presence_penalty_ptr + request), tl.load(frequency_penalty_ptr + request)
        is_early = length - prompt_length < tl.load(min_tokens_ptr + request)

        if (alternatives >= 0) | (automaton >= 0) | is_early:
            table = tl.maximum(automaton, 0).to(tl.int64)
            transitions = tl.load(start_ptr + table) + tl.load(state_ptr + request) * tl.load(classes_ptr + table)
            possible = _scan(
                logits_ptr, raw_ptr + row * VOCABULARY, maxima_ptr + row * GROUPS, logsumexp_ptr + row,
                token_class_ptr + table * VOCABULARY, next_state_ptr + transitions, alternatives >= 0, automaton >= 0,
                VOCABULARY, GROUPS,
            )  # fmt: skip
            tl.debug_barrier()
            stops, is_stop = _load_ids(stop_ids_ptr + request * STOPS, tl.arange(0, BLOCK_STOPS), STOPS, VOCABULARY)
            is_stop &= tl.load(logits_ptr + stops, mask=is_stop, other=-INF) > -INF
            holds_back = is_early & (possible > tl.sum(is_stop.to(tl.int32)))
            tl.debug_barrier()
            tl.store(logits_ptr + stops, -INF, mask=is_stop & holds_back)
            tl.debug_barrier()

        for start in tl.static_range(0, BIASES, HISTORY):
            index = start + tl.arange(0, HISTORY)
            ids, known = _load_ids(bias_ids_ptr + request * BIASES, index, BIASES, VOCABULARY)
            bias = tl.load(bias_ptr + request * BIASES + index, mask=known, other=0.0)
            tl.atomic_add(logits_ptr + ids, bias, mask=known, sem="relaxed")

        if (repetition != 1) | (presence != 0) | (frequency != 0):
            _penalise(
                logits_ptr, tally_ptr + row * VOCABULARY, tokens_ptr + request * width, tl.minimum(length, width),
                prompt_length, repetition, presence, frequency, VOCABULARY,
            )  # fmt: skip


@triton.jit
def _count_over(raw_ptr, maxima_ptr, value, VOCABULARY: tl.constexpr, GROUPS: tl.constexpr):
    """How many logits exceed `value`. Groups that have none are not read."""
    counts = tl.zeros([TILE, GROUP], tl.int32)
    for first in range(0, GROUPS, TILE):
        groups = first + tl.arange(0, TILE)[:, None]
        has_some = tl.load(maxima_ptr + groups, mask=groups < GROUPS, other=-INF) > value
        ids = groups * GROUP + tl.arange(0, GROUP)[None, :]
        counts += (tl.load(raw_ptr + ids, mask=has_some & (ids < VOCABULARY), other=-INF) > value).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def rank_alternatives(
    raw_ptr, wanted_ptr, maxima_ptr, logsumexp_ptr, tokens_ptr, rank_ptr, ids_ptr, logprobs_ptr,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, MOST: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: rows. Each turn takes the best token that is left, and lowers its group's maximum to the next."""
    row = tl.program_id(0).to(tl.int64)
    wanted = tl.load(wanted_ptr + row)
    if wanted >= 0:
        raw_ptr += row * VOCABULARY
        maxima_ptr += row * GROUPS
        groups, place = tl.arange(0, PADDED_GROUPS), tl.arange(0, BLOCK)
        maxima = tl.load(maxima_ptr + groups, mask=groups < GROUPS, other=-INF)
        token = tl.minimum(tl.maximum(tl.load(tokens_ptr + row), 0), VOCABULARY - 1)
        chosen = tl.load(raw_ptr + token)
        rank = 1
        if chosen < tl.max(maxima):
            rank += _count_over(raw_ptr, maxima_ptr, chosen, VOCABULARY, GROUPS)

        found = tl.where(place == 0, token, 0)  # the chosen token, and then the alternatives
        last_id = tl.full([], -1, tl.int32)
        last = tl.full([], INF, tl.float32)
        for turn in range(tl.minimum(wanted, min(MOST, VOCABULARY))):
            best = tl.max(maxima)
            group = tl.min(tl.where(maxima == best, groups, GROUPS))
            ids = group * GROUP + tl.arange(0, GROUP)
            keys = _ordering_key(tl.load(raw_ptr + ids, mask=ids < VOCABULARY, other=-INF))
            last_id = tl.min(tl.where((keys == best) & (ids > tl.where(best < last, -1, last_id)), ids, VOCABULARY))
            last = best
            is_left = (ids < VOCABULARY) & ((keys < last) | ((keys == last) & (ids > last_id)))
            maxima = tl.where(groups == group, tl.max(tl.where(is_left, keys, -INF)), maxima)
            found = tl.where(place == turn + 1, last_id, found)

        logprobs = tl.load(raw_ptr + found) - tl.load(logsumexp_ptr + row)
        tl.store(rank_ptr + row, rank)
        tl.store(ids_ptr + row * MOST + place - 1, found, mask=(place > 0) & (place <= MOST))
        tl.store(logprobs_ptr + row * (1 + MOST) + place, logprobs, mask=place <= MOST)


@functools.partial(jax.jit, static_argnames="backend")
def process(
    logits: jax.Array, requests: jax.Array, processors: Processors, constraints: Constraints, *, backend: Backend
) -> tuple[jax.Array, RawLogits]:
    rows, vocabulary = logits.shape
    groups = triton.cdiv(vocabulary, GROUP.value)
    inputs = {f"{name}_ptr": array for name, array in (processors._asdict() | constraints._asdict()).items()}
    stops = processors.stop_ids.shape[1]
    logits, raw, wanted, maxima, logsumexp, _ = launch(
        process_row,
        (rows,),
        backend,
        lookup("process_logits"),
        in_place=["logits_ptr"],
        logits_ptr=logits,
        requests_ptr=requests,
        **inputs,
        raw_ptr=jax.ShapeDtypeStruct(logits.shape, jnp.float32),
        wanted_ptr=jax.ShapeDtypeStruct((rows,), jnp.int32),
        maxima_ptr=jax.ShapeDtypeStruct((rows, groups), jnp.float32),
        logsumexp_ptr=jax.ShapeDtypeStruct((rows,), jnp.float32),
        tally_ptr=jax.ShapeDtypeStruct(logits.shape, jnp.int32),
        width=processors.tokens.shape[1],
        VOCABULARY=vocabulary,
        GROUPS=groups,
        BIASES=processors.bias.shape[1],
        STOPS=stops,
        BLOCK_STOPS=triton.next_power_of_2(stops),
    )
    return logits, RawLogits(raw, wanted, maxima, logsumexp)


@functools.partial(jax.jit, static_argnames=("most", "backend"))
def top_logprobs(raw: RawLogits, tokens: jax.Array, most: int, *, backend: Backend) -> TopLogprobs:
    rows, vocabulary = raw.logits.shape
    groups = triton.cdiv(vocabulary, GROUP.value)
    results = launch(
        rank_alternatives,
        (rows,),
        backend,
        lookup("top_logprobs"),
        raw_ptr=raw.logits,
        wanted_ptr=raw.alternatives,
        maxima_ptr=raw.maxima,
        logsumexp_ptr=raw.logsumexp,
        tokens_ptr=tokens,
        rank_ptr=jax.ShapeDtypeStruct((rows,), jnp.int32),
        ids_ptr=jax.ShapeDtypeStruct((rows, most), jnp.int32),
        logprobs_ptr=jax.ShapeDtypeStruct((rows, 1 + most), jnp.float32),
        VOCABULARY=vocabulary,
        GROUPS=groups,
        MOST=most,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        BLOCK=triton.next_power_of_2(1 + most),
    )
    return TopLogprobs(*results)
