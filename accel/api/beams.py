"""`LLM.beam_search`, with vLLM's settings and results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accel.api.outputs import Logprob, warn_of_errors
from accel.api.prompts import parts_of
from accel.api.runtime import Runtime
from accel.api.scoring import counting_bar
from accel.engine.planned.beams import check_search_fit, run_searches
from accel.engine.planned.search import Beam, Choice, Search
from accel.engine.step import not_finite_message
from accel.errors import RequestError, UnsupportedError, naming
from accel.options import check_number
from accel.text import Detokenizer, Tokenizer

MAX_BEAM_WIDTH = 1024


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # divides the logits, unless it is 0; nothing is sampled
    length_penalty: float = 1.0  # beams are ranked by their log-probability over this power of their length
    include_stop_str_in_output: bool = False  # whether `text` ends with the stop token's

    def __post_init__(self) -> None:
        """Also run when a search begins, since the fields may be assigned to."""
        check_number("beam_width", self.beam_width, 1, MAX_BEAM_WIDTH, integer=True)
        check_number("max_tokens", self.max_tokens, 1, integer=True)
        check_number("temperature", self.temperature, 0, 1e30)
        if 0 < self.temperature < 1e-6:
            raise RequestError(f"temperature must be 0 or at least 1e-6, not {self.temperature!r}")
        check_number("length_penalty", self.length_penalty, -20, 20)
        for name in ("ignore_eos", "include_stop_str_in_output"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.60}")


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, then the new ones, a final stop token included
    logprobs: list[dict[int, Logprob]]  # for each new token: itself first, then the likeliest in its place
    cum_logprob: float
    text: str | None  # the prompt's too; None if the model has no tokenizer
    finish_reason: str  # "stop" or "length"
    stop_reason: int | str | None = None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
    error: str | None = None  # why there are none


def beam_search(
    runtime: Runtime, prompts: Sequence[Any], params: BeamSearchParams, use_tqdm: bool, concurrency_limit: int | None
) -> list[BeamSearchOutput]:
    """A result for each prompt, in order. All prompts are checked first, so a bad one costs no work."""
    if not isinstance(params, BeamSearchParams):
        raise RequestError(f"params must be BeamSearchParams, not {type(params).__name__}")
    params.__post_init__()
    if concurrency_limit is not None:
        check_number("concurrency_limit", concurrency_limit, 1, integer=True)
    model = runtime.engine.model
    if not model.can_share:
        raise UnsupportedError(f"beam search needs pages, and this model takes the {model.path} path: {model.reason}")
    with runtime.turn():
        searches, texts = [], []
        for index, prompt in enumerate(prompts):
            with naming(f"prompt {index}"):
                search, text = _search(runtime, prompt, params)
                check_search_fit(runtime.engine, search)
            searches.append(search)
            texts.append(text)
        most = concurrency_limit or max(runtime.engine.sizes.slots // params.beam_width, 1)
        temperature = params.temperature or 1.0
        with counting_bar("Beam search", use_tqdm) as progress:
            run_searches(runtime.runner, searches, temperature, most, runtime.maker.shares_prefixes, progress)
    outputs = []
    for search, text in zip(searches, texts, strict=True):
        sequences = [_sequence(search, beam, text, params, runtime.maker.tokenizer) for beam in search.finished]
        outputs.append(BeamSearchOutput(sequences, not_finite_message(model) if search.failed else None))
    warn_of_errors("prompt", [output.error for output in outputs])
    return outputs


def _search(runtime: Runtime, prompt: Any, params: BeamSearchParams) -> tuple[Search, str | None]:
    """A prompt's search, and the text of the decoder's prompt if that was given as text."""
    parts = parts_of(prompt)
    if parts.media or runtime.media_kind == "audio":
        raise UnsupportedError("beam_search takes text, and no images or audio")
    read = runtime.prompts.read(parts)
    memory = read.media[0][1] if read.media else None
    max_tokens = min(params.max_tokens, runtime.engine.model.max_len - len(read.ids))
    stop_ids = () if params.ignore_eos else runtime.maker.eos_ids
    search = Search(read.ids, memory, int(params.beam_width), int(max_tokens), stop_ids, float(params.length_penalty))
    content = parts.content if memory is None else parts.decoder_content
    return search, content if isinstance(content, str) else None


def _sequence(
    search: Search, beam: Beam, prompt: str | None, params: BeamSearchParams, tokenizer: Tokenizer | None
) -> BeamSearchSequence:
    prompt_ids = search.prompt.tolist()
    new_ids = [choice.token for choice in beam.choices]
    has_stopped = new_ids[-1] in search.stop_ids
    text = None
    if tokenizer is not None:
        continuation = Detokenizer(tokenizer, prompt_ids)
        continuation.extend(new_ids[:-1] if has_stopped else new_ids)
        text = tokenizer.decode(prompt_ids, skip_special_tokens=True) if prompt is None else prompt
        text += continuation.text
        if has_stopped and params.include_stop_str_in_output:
            text += _token_text(new_ids[-1], tokenizer)
    logprobs = [_logprobs(choice, 2 * search.width, tokenizer) for choice in beam.choices]
    return BeamSearchSequence(prompt_ids + new_ids, logprobs, beam.logprob, text, "stop" if has_stopped else "length")


def _logprobs(choice: Choice, count: int, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    ids, values = choice.ids.tolist(), choice.logprobs.tolist()
    entries = {}
    for column in (choice.column, *range(min(count, len(ids)))):
        text = None if tokenizer is None else _token_text(ids[column], tokenizer)
        entries[ids[column]] = Logprob(values[column], column + 1, text)
    return entries


def _token_text(token: int, tokenizer: Tokenizer) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace")
