"""What the engine's tests share: a reference for greedy tokens, and the invariants of the page tables."""

import contextlib

import jax
import numpy as np

from accel import SamplingParams


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def ids(results):
    return [result.outputs[0].token_ids for result in results]


def random_prompts(seed, lengths, vocab=96):
    rng = np.random.default_rng(seed)
    return [rng.integers(vocab, size=length).tolist() for length in lengths]


def output_logits(reference, result, sample=0):
    """onnxruntime's logits for each output token, from one uncached pass."""
    prompt, tokens = result.prompt_token_ids, result.outputs[sample].token_ids
    return reference(prompt + tokens[:-1])[0][len(prompt) - 1 :]


def assert_greedy(reference, results):
    """Each token is onnxruntime's best, or tied with it to within float32 rounding."""
    for result in results:
        logits, tokens = output_logits(reference, result), result.outputs[0].token_ids
        assert (logits.max(-1) - logits[np.arange(len(tokens)), tokens]).max() < 1e-4, result


def held_columns(sizes, state, group, slot):
    window = sizes.windows[group]
    first = 0 if window is None else max(state.slots.cached[slot] + 1 - window, 0) // sizes.page_size
    return range(first, state.groups[group].end[slot])


def assert_pages_sound(sizes, state):
    """No page is missing, written by two slots, or on the free list while a slot or the prefix cache has it."""
    slots, size = state.slots, sizes.page_size
    for index, group in enumerate(state.groups):
        owners = {}
        for slot in np.flatnonzero(slots.running):
            assert group.end[slot] * size >= slots.cached[slot]
            for column in held_columns(sizes, state, index, slot):
                owners.setdefault(group.table[slot, column], []).append((slot, column))
        free = group.free[group.taken : group.listed]
        assert 0 <= group.taken <= group.listed and len(set(free)) == len(free)
        assert owners.keys() <= set(range(len(group.free))) - set(free)
        assert (group.records.depth[free] < 0).all() and not group.records.pinned[free].any()
        for places in (places for places in owners.values() if len(places) > 1):
            ends = {(column + 1) * size for _, column in places}
            assert len(ends) == 1
            end = ends.pop()
            assert all(slots.cached[slot] >= end for slot, _ in places)
            assert len({slots.tokens[slot, :end].tobytes() for slot, _ in places}) == 1


@contextlib.contextmanager
def watching(llm, steps):
    """Makes the device return every `steps` steps, and gives the list of its states then, each checked."""
    engine, states = llm._engine, []
    execute = engine._execute

    def checked(queue):
        result = execute(queue._replace(max_steps=np.int32(steps)))
        states.append(jax.tree.map(np.array, engine._state._replace(cache=None)))
        assert_pages_sound(engine.sizes, states[-1])
        return result

    engine._execute = checked
    try:
        yield states
    finally:
        del engine._execute


@contextlib.contextmanager
def counting_compiles():
    """Gives a list that gets an entry for each program that is lowered, whether or not a cache has it."""
    seen = []

    def listener(event, _, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
