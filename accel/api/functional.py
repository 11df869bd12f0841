"""Scoring and generation as pure functions of weights and arrays, for use inside a caller's own JAX program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from accel.api.params import HOST_FIELDS, SamplingParams
from accel.api.requests import RequestMaker
from accel.engine import Engine
from accel.engine.loop.automata import Automata
from accel.engine.loop.state import HEADER, Counters, Log, Queue, empty_state
from accel.engine.planned.heads import score_rows
from accel.engine.request import encode
from accel.engine.sizes import Sizes, ceil_div
from accel.engine.step import run_model
from accel.errors import RequestError, UnsupportedError
from accel.model import Batch, Model
from accel.model.constants import constant_weights

if TYPE_CHECKING:
    from accel.api.llm import LLM

Weights = Mapping[str, jax.Array]


class Functional(NamedTuple):
    """See docs/evaluation.md. Rows of tokens are padded on the right with -1."""

    weights: dict[str, jax.Array]
    score: Callable[..., jax.Array]
    generate: Callable[..., jax.Array]


def functional(llm: LLM) -> Functional:
    """The model of `llm` as its weights and two pure functions. They have pools of their own, sized by their inputs."""
    llm.runtime.need_decoder_only("accel.functional")
    engine = llm.runtime.plain_engine
    # Constants stay out of `weights`, where weight decay would change them even without a gradient.
    fixed = constant_weights(llm.runtime.decoder, engine.model, engine.weights)
    constants = {name: x for name, x in engine.weights.items() if name in fixed}
    parameters = {name: x for name, x in engine.weights.items() if name not in fixed}
    pure = _Pure(replace(llm.runtime.maker, engine=engine), constants)
    return Functional(parameters, pure.score, pure.generate)


@dataclass(frozen=True, eq=False)
class _Pure:
    maker: RequestMaker
    constants: Weights

    def score(self, weights: Weights, tokens: Any) -> jax.Array:
        """(batch, length - 1) log-probabilities of each token after the first; 0 for padding."""
        engine = self.maker.engine
        tokens, live, valid = self._check(weights, tokens, least=2, most=engine.model.max_len + 1)

        def run(model: Model, weights: Weights, tokens: jax.Array) -> jax.Array:
            with jax.enable_x64(False):
                return _score(model, engine.sizes.budgets[-1], engine.sizes.page_size, self._all(weights), tokens)

        def backward(inputs: Any, cotangent: jax.Array) -> Any:
            # The kernels loop for as long as there is work, which has no transpose. Their plain definitions do.
            if engine.model.dtype != np.float32:
                raise UnsupportedError("the gradient of score needs an LLM with dtype='float32'")
            if any(group.narrow_dtype is not None for group in engine.model.groups):
                raise UnsupportedError("the gradient of score needs kv_cache_dtype='auto': rounding has none")
            plain = replace(engine.model, backend="reference")
            return *jax.vjp(partial(run, plain, tokens=inputs[1]), inputs[0])[1](cotangent), None

        fast = jax.custom_vjp(sequential_vmap(partial(run, engine.model)))
        fast.defvjp(lambda *inputs: (fast(*inputs), inputs), backward)
        return jnp.where(valid[:, None], jnp.where(live[:, 1:], fast(dict(weights), tokens), 0), jnp.nan)

    def generate(self, weights: Weights, prompts: Any, sampling_params: SamplingParams, seeds: Any = None) -> jax.Array:
        """(batch, max_tokens) new tokens, with -1 after a stop token. `sampling_params` is static; `seeds` is not."""
        maker, params, engine = self.maker, sampling_params, self.maker.engine
        maker.check_params(params)
        unmet = {"stop": params.stop, "structured_outputs": params.structured_outputs, "n": params.n > 1}
        unmet |= {"logprobs": params.logprobs is not None, "max_tokens=None": params.max_tokens is None}
        unmet |= {name: getattr(params, name) not in (None, []) for name in HOST_FIELDS}
        if names := [name for name, value in unmet.items() if value]:
            raise UnsupportedError(f"the pure generate has no option {', '.join(names)}")
        prompts, live, valid = self._check(weights, prompts, 1, engine.model.max_len - (params.max_tokens or 0))
        if seeds is None:
            seeds = ((params.seed or 0) + np.arange(len(prompts))).astype(np.uint32)
        seeds = _row_seeds(jnp.asarray(seeds), len(prompts))

        @sequential_vmap  # a mapped `while_loop` would select between whole pools on every turn
        def run(weights: Weights, *rows: jax.Array) -> jax.Array:
            with jax.enable_x64(False):
                return _generate(maker, params, self._all(weights), *rows)

        tokens = run(dict(weights), prompts, jnp.maximum(live.sum(1, dtype=jnp.int32), 1), seeds.astype(jnp.int32))
        return jnp.where((valid & live[:, 0])[:, None], tokens, -1)

    def _all(self, weights: Weights) -> Weights:
        """`weights` and the constants. One that the caller gives takes the place of ours, and has no gradient."""
        return {**weights, **{name: lax.stop_gradient(weights.get(name, x)) for name, x in self.constants.items()}}

    def _check(self, weights: Weights, tokens: Any, least: int, most: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns ids that are safe to look up, which of them come before any padding, and the well-formed rows."""
        model, tokens = self.maker.engine.model, jnp.asarray(tokens)
        for name, like in model.weight_shapes().items():
            found = weights.get(name, self.constants.get(name))
            if found is None or (found.shape, found.dtype) != (like.shape, like.dtype):
                have = "missing" if found is None else f"{found.dtype}{list(found.shape)}"
                raise RequestError(f"weight '{name}' must be {like.dtype}{list(like.shape)}, and is {have}")
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not len(tokens) or not least <= tokens.shape[1] <= most:
            raise RequestError(
                f"tokens must be integers of shape (batch, {least} to {most}) under max_model_len {model.max_len}, "
                f"not {tokens.dtype}{list(tokens.shape)}"
            )
        tokens = tokens.astype(jnp.int32)
        live = jnp.cumsum(tokens < 0, axis=1) == 0
        valid = jnp.where(live, tokens < model.vocab_size, tokens < 0).all(1)
        return jnp.clip(tokens, 0, model.vocab_size - 1), live, valid


def _row_seeds(seeds: jax.Array, batch: int) -> jax.Array:
    """An integer for each row, from those integers, from a JAX key for each row, or from one key for all."""
    keys = seeds
    if seeds.shape == (batch,) and jnp.issubdtype(seeds.dtype, jnp.integer):
        return seeds
    if seeds.dtype == np.uint32 and seeds.shape[-1:] == jax.random.PRNGKey(0).shape:
        keys = jax.random.wrap_key_data(seeds)
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) or keys.shape not in ((), (batch,)):
        raise RequestError(
            f"seeds must be {batch} integers, {batch} JAX keys or one key, not {seeds.dtype}{list(seeds.shape)}"
        )
    if keys.ndim == 0:
        keys = jax.random.split(keys, batch)
    return jax.vmap(partial(jax.random.bits, dtype=jnp.uint32))(keys)


def _score(model: Model, budget: int, page_size: int, weights: Weights, tokens: jax.Array) -> jax.Array:
    """Scores `tokens` in a scan. Each step takes the same few columns of every row."""
    batch, length = len(tokens), tokens.shape[1] - 1
    steps = ceil_div(length, min(max(budget // batch, 1), model.max_chunk or length))
    chunk = ceil_div(length, steps)
    columns = ceil_div(steps * chunk, page_size)
    tables = (jnp.arange(batch * columns).reshape(batch, columns),) * len(model.groups)

    def step(cache: Any, start: jax.Array) -> tuple[Any, jax.Array]:
        places = jnp.minimum(start + jnp.arange(chunk), length - 1)
        counts = jnp.full(batch, chunk, jnp.int32)
        rows = Batch(tokens[:, places].reshape(-1), jnp.tile(places, batch), counts, jnp.full(batch, start), tables)
        output = run_model(model, weights, cache, rows)
        scored = score_rows(model, weights, output.hidden, tokens[:, places + 1].reshape(-1))
        return output.cache, scored.logprob.reshape(batch, chunk)

    cache = model.make_cache((batch * columns,) * len(model.groups), page_size, batch)
    _, logprobs = lax.scan(jax.checkpoint(step), cache, jnp.arange(steps) * chunk)
    return logprobs.swapaxes(0, 1).reshape(batch, -1)[:, :length]


def _generate(maker: RequestMaker, params: SamplingParams, weights: Weights, *rows: jax.Array) -> jax.Array:
    """Runs the engine's own loop, with the queue filled and the log read on the device."""
    batch, length = rows[0].shape
    max_tokens = params.max_tokens or 0
    model, program = maker.engine.model, maker.engine.program
    engine = Engine(model, program, _sizes_for(maker.engine.sizes, batch, length, max_tokens), maker.engine.options)
    queue = _queue(replace(maker, engine=engine, shares_prefixes=False), params, *rows)

    def record(output: tuple[jax.Array, jax.Array], step: Log) -> Any:
        tokens, counts = output
        row = jnp.where((step.request_id >= 0) & (step.token >= 0), step.request_id, batch)
        return (tokens.at[row, counts[row]].set(step.token, mode="drop"), counts.at[row].add(1, mode="drop")), None

    def call(carry: Any) -> Any:
        _, admitted, state, output = carry
        rest = queue._replace(starts=jnp.roll(queue.starts, -admitted), count=batch - admitted, first_id=admitted)
        state, totals, log = engine.loop(weights, state, rest)
        counters = Counters(*totals)
        goes_on = (counters.steps > 0) & ((counters.admitted < rest.count) | (counters.unfinished > 0))
        return goes_on, admitted + counters.admitted, state, lax.scan(record, output, log)[0]

    output = jnp.full((batch, max_tokens), -1, jnp.int32), jnp.zeros(batch, jnp.int32)
    start = True, jnp.int32(0), empty_state(model, program, engine.sizes), output
    *_, (tokens, _) = lax.while_loop(lambda carry: carry[0], call, start)
    return tokens


def _sizes_for(sizes: Sizes, batch: int, length: int, max_tokens: int) -> Sizes:
    """`sizes` cut down to `batch` prompts of `length`, with two budgets at most."""
    slots = min(batch, sizes.slots)
    largest = min(sizes.budgets[-1], slots * min(length, sizes.max_chunk))
    smaller = [size for size in sizes.budgets if slots <= size < largest][:1]
    return replace(
        sizes,
        slots=slots,
        budgets=(*smaller, largest),
        decode_budgets=tuple(size for size in sizes.decode_budgets if size < largest),
        guess_budgets=(),
        speculation=None,
        saved_states=0,
        pages=(slots * ceil_div(length + max_tokens, sizes.page_size),) * len(sizes.pages),
        width=length + max_tokens,
        max_chunk=min(sizes.max_chunk, largest),
    )


def _queue(maker: RequestMaker, params: SamplingParams, prompts: jax.Array, lengths: jax.Array, seeds: Any) -> Queue:
    """The host encodes a request with no prompt, and each row's own words are written into a copy of that."""
    sizes, program = maker.engine.sizes, maker.engine.program
    new = params.max_tokens or 0
    (request,) = maker.requests(np.empty(0, np.int32), params, new, 0)
    front, bias = np.split(encode(request, sizes, program), [HEADER.size + program.layout.size])

    def record(prompt: jax.Array, length: jax.Array, seed: jax.Array) -> jax.Array:
        own = {HEADER.offset("prompt_len"): length, HEADER.offset("limit"): length + new - 1}
        for role, value in (("prompt_lengths", length), ("seed", seed)):
            if program.roles.get(role) in program.layout.fields:
                own[HEADER.size + program.layout.offset(program.roles[role])] = value  # the low word
        words = jnp.concatenate([front, prompt, bias]).at[np.array(list(own))].set(jnp.stack(list(own.values())))
        return lax.dynamic_update_slice(words, bias, (len(front) + length,))

    records = jax.vmap(record)(prompts, lengths, seeds)
    words = records.reshape(-1)
    starts = jnp.arange(len(records)) * records.shape[1]
    no_one = jnp.full(sizes.slots, -1)
    constraints = jax.tree.map(jnp.zeros_like, Automata(maker.engine.model.vocab_size).tables(lambda tables: tables))
    return Queue(words, starts, len(records), 0, jnp.bool_(False), no_one, jnp.int32(sizes.steps), constraints)
