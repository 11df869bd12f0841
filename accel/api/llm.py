"""`LLM`: generation from text or ids, with vLLM's offline interface."""

from __future__ import annotations

import inspect
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from accel.api import scoring, sequences
from accel.api.beams import BeamSearchOutput, BeamSearchParams, beam_search
from accel.api.descriptor import Descriptor, describe, describe_encoder
from accel.api.generation import Generation
from accel.api.labels import LabelOutput, label
from accel.api.lora import LoRARequest
from accel.api.machine import release_memory
from accel.api.outputs import RequestOutput
from accel.api.params import SamplingParams, from_config
from accel.api.pooling.params import ClassificationOutput, EmbeddingOutput, PoolingRequestOutput, ScoringOutput
from accel.api.pooling.pooler import Pooler, is_encoder_only, load_pooler
from accel.api.prompts import Parts, as_batch, parts_of
from accel.api.requests import RequestMaker
from accel.api.runtime import Runtime, load_runtime, open_for_running
from accel.api.transcription.stream import Transcription, transcribe
from accel.api.weights import load_weights, save
from accel.engine import Engine, Stats
from accel.engine.turns import CLOSED, refuse_fork
from accel.errors import RequestError, UnsupportedError, naming
from accel.options import EngineOptions, refuse_options, with_engine_options
from accel.package import Package
from accel.text import Tokenizer
from accel.text.messages import is_conversation


@with_engine_options
class LLM:
    """A model ready to generate. `model` is a package folder, an ONNX file, a checkpoint or a Hugging Face id.

    The options are those of `EngineOptions`; see docs/generation.md. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        file: str | None = None,
        *positional: Any,
        seed: int | None = 0,
        trust_remote_code: bool = False,  # either way: no code that comes with a model is ever run
        runner: str | None = "auto",
        pooler_config: Any = None,
        **options: Any,
    ) -> None:
        inspect.signature(LLM).bind(model, tokenizer, revision, file, *positional, **options)  # as Python would
        options.update(zip((option.name for option in fields(EngineOptions)), positional, strict=False))
        refuse_fork()  # before the options, whose check asks JAX for its devices
        checked = EngineOptions.of("LLM", options)
        if runner not in (None, "auto", "generate", "pooling"):
            raise RequestError(f"runner must be auto, generate or pooling, not {runner!r:.60}")
        package = open_for_running(model, file, revision)
        self._seeds = random.Random(seed)  # for requests that bring none
        # `pooler` and `runtime` are for accel's own modules. They are no part of the public interface.
        self.pooler: Pooler | None = None
        self._runtime: Runtime | None = None
        if runner != "generate" and is_encoder_only(package):
            self.pooler = load_pooler(package, checked, tokenizer, pooler_config)
        elif runner == "pooling" or pooler_config is not None:
            raise UnsupportedError(f"pooling is for an encoder alone, and {package.root} is not one")
        else:
            self._runtime = load_runtime(package, checked, tokenizer)

    def close(self) -> None:
        """Frees the pools, weights and threads, once a call in another thread has ended. Later calls are refused."""
        if loaded := self.pooler or self._runtime:
            loaded.close()
        self.pooler = self._runtime = loaded = None
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    @property
    def runtime(self) -> Runtime:
        if self.pooler is not None:
            raise UnsupportedError(f"{self._package.root} has no decoder; it can only embed, classify or rerank")
        if self._runtime is None:
            raise RequestError(CLOSED)
        return self._runtime

    @property
    def _package(self) -> Package:
        return (self.pooler or self.runtime).package

    @property
    def _engine(self) -> Engine:
        return self.runtime.engine

    @property
    def _maker(self) -> RequestMaker:
        return self.runtime.maker

    @property
    def _generation(self) -> Generation:
        return Generation(self.runtime, self._seeds)

    def _pooler_for(self, task: str) -> Pooler:
        if self.pooler is None:
            raise UnsupportedError(f"{task} is for an encoder alone, and {self._package.root} has a decoder")
        return self.pooler

    @property
    def max_model_len(self) -> int:
        return self.pooler.max_model_len if self.pooler else self._engine.model.max_len

    @property
    def stats(self) -> Stats:
        """What the engine did in the latest call."""
        return self._engine.stats

    @cached_property
    def descriptor(self) -> Descriptor:
        """The model's role, context length, vocabulary, state size and capabilities. See docs/sequences.md."""
        return describe_encoder(self.pooler) if self.pooler else describe(self._package, self._engine)

    def get_tokenizer(self) -> Tokenizer:
        if self.pooler and self.pooler.tokenizer:
            return self.pooler.tokenizer
        return self._maker.need_tokenizer("text")

    def reset_prefix_cache(self) -> None:
        """Forgets the pages of earlier prompts, and what an encoder has made."""
        if self.pooler is None:
            with self._engine.turn:
                self._engine.reset_prefix_cache()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Runs from now on with these weights, in the form that `accel.functional` gives. See docs/evaluation.md."""
        load_weights(self.runtime, weights)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the model, with any loaded weights, as an ONNX package in a new folder."""
        return save(self.runtime, folder)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's generation config. As in transformers, it is greedy unless it asks to sample."""
        return from_config(self._package.generation)

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **unknown: Any,
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. A prompt is text, ids, or one of vLLM's dicts, with any media.

        `lora_request` is one for all or one for each. All prompts are checked first, so a bad one costs no work.
        """
        refuse_options("generate", unknown)
        prompts = as_batch(prompts)
        contents = []
        for index, prompt in enumerate(prompts):
            with naming(f"prompt {index}"):
                contents.append(parts_of(prompt))
        with self.runtime.turn():
            return self._generation.generate(contents, sampling_params, lora_request, use_tqdm, add_special_tokens=True)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **unknown: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, through the model's chat template."""
        refuse_options("chat", unknown)
        tokenizer = self._maker.need_tokenizer("messages")
        if not is_conversation(messages):
            raise RequestError(f"messages must be a list of {{'role', 'content'}} dicts, not {messages!r:.60}")
        conversations = [messages] if len(messages) and not is_conversation(next(iter(messages))) else messages
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        settings = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
            "tools": tools,
            **(chat_template_kwargs or {}),
            "tokenize": False,
        }
        texts = []
        for index, conversation in enumerate(conversations):
            with naming(f"conversation {index}"):
                conversation, images = self.runtime.prompts.split_images(conversation)
                text = tokenizer.apply_chat_template(conversation, **settings)
                texts.append(Parts(text, None, {"image": images} if images else {}, mm_processor_kwargs))
        with self.runtime.turn():  # the template has added the special tokens
            params = self.get_default_sampling_params() if sampling_params is None else sampling_params
            uses = settings["tools"], tool_choice, parallel_tool_calls, settings["chat_template"]
            params = self._maker.replies.chat_params(params, *uses)
            return self._generation.generate(texts, params, lora_request, use_tqdm, add_special_tokens=False)

    def stream(
        self, prompts: Iterable[Any], sampling_params: SamplingParams | None = None, *, use_tqdm: bool = False
    ) -> Iterator[RequestOutput]:
        """Results as they finish, for any number of prompts, in bounded memory.

        An item may also be (prompt, params), or (prompt, params, lora_request).
        `request_id` is the prompt's index. One that cannot run gives a result with `error`, and the rest go on.
        Prompts are read ahead, so their source must not wait for results.
        """
        return self._engine.turn.each(self._generation.stream(prompts, sampling_params, use_tqdm))

    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        **unknown: Any,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt. See docs/beam-search.md."""
        refuse_options("beam_search", [name for name, value in unknown.items() if value is not None])
        return beam_search(self.runtime, as_batch(prompts), params, use_tqdm, concurrency_limit)

    def transcribe(
        self,
        audios: Any,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        max_tokens: int | None = None,
        **options: Any,
    ) -> list[Transcription]:
        """The text of each audio, of any length: a path, a file's bytes or (samples, rate). See docs/audio.md."""
        options |= {"language": language, "task": task, "timestamps": timestamps, "max_tokens": max_tokens}
        return transcribe(self.runtime, audios, **options)

    def embed(self, prompts: Any, **options: Any) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An embedding for each prompt, from an encoder. See docs/embeddings.md, as for the next two."""
        return self._pooler_for("embed").embed(prompts, **options)

    def classify(self, prompts: Any, **options: Any) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of every label, for each prompt."""
        return self._pooler_for("classify").classify(prompts, **options)

    def rerank(self, query: Any, documents: Any, **options: Any) -> list[PoolingRequestOutput[ScoringOutput]]:
        """A score for each document, in order, against one query or against one each."""
        return self._pooler_for("rerank").rerank(query, documents, **options)

    def score(
        self, pairs: Any, *documents: Any, truncate: bool = False, use_tqdm: bool = True, **unknown: Any
    ) -> list[scoring.ScoreOutput]:
        """The log-likelihood of each (context, continuation) pair, either side text or ids. See docs/evaluation.md."""
        if documents:
            raise RequestError("score takes one list of (context, continuation) pairs; vLLM's score is llm.rerank")
        refuse_options("score", unknown)
        with self.runtime.turn():
            scorer = scoring.Scorer(self.runtime)
            return scorer.outputs(scorer.pair_spans(pairs, truncate), use_tqdm)

    def label(self, prompts: Any, labels: Iterable[str], *, use_tqdm: bool = True, **options: Any) -> list[LabelOutput]:
        """The likeliest of `labels` after each prompt or conversation, with probabilities. See docs/evaluation.md."""
        return label(self.runtime, prompts, labels, use_tqdm, **options)

    def sequence(
        self, content: Any = None, *, load: str | os.PathLike[str] | None = None, memory: Any = None, **unknown: Any
    ) -> sequences.Sequence:
        """A handle on one sequence in the engine's pool, for stepwise use. See docs/sequences.md."""
        refuse_options("sequence", unknown)
        with self._engine.turn:
            return sequences.open_sequence(self.runtime, content, load, memory)


def advance(llm: LLM, rows: Any, *, activations: str | Iterable[str] = ()) -> np.ndarray:
    """Appends to many sequences in packed steps, and returns their (rows, vocabulary) logits.

    `rows` maps sequences to their content, or lists such pairs. If the call raises, no sequence has changed.
    """
    with llm.runtime.engine.turn:
        return sequences.advance_rows(llm.runtime, rows, activations)
