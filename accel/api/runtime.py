"""Loads a model and chooses its path. `LLM`, `Workflow` and `accel inspect` all ask here, so they cannot disagree."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from accel.api import loading, machine
from accel.api.drafts import with_draft
from accel.api.lora import AdapterFiles
from accel.api.prompts import PromptReader
from accel.api.requests import RequestMaker
from accel.engine import Engine
from accel.engine.planned.runner import Runner
from accel.engine.planned.sequences import Sequences
from accel.errors import UnsupportedError
from accel.model import Model
from accel.options import EngineOptions
from accel.package import Decoder, Package, find_decoder
from accel.package.speech import SpeechTokens
from accel.text import load_tokenizer
from accel.workflow.served import NotServable, RowProgram, cut_loop, without_speech_rules

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Runtime:
    """What stands behind an `LLM`, for the modules that score, drive sequences and run jobs on it."""

    options: EngineOptions
    package: Package
    decoder: Decoder
    engine: Engine
    maker: RequestMaker
    sequences: Sequences | None = None  # the store behind the handles, once one is opened

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.engine)

    @cached_property
    def prompts(self) -> PromptReader:
        return PromptReader(self.package, self.maker, self.options)

    @property
    def media_kind(self) -> str | None:
        """What the model's encoder takes, if it has one: text, audio or an image."""
        return self.decoder.encoder.kind if self.decoder.encoder else None

    @property
    def speech(self) -> SpeechTokens | None:
        return self.decoder.speech

    @property
    def memory_rows(self) -> int:
        return self.engine.sizes.memory_rows

    def need_decoder_only(self, purpose: str) -> None:
        if self.engine.model.cross_attends:
            raise UnsupportedError(f"{purpose} is for a decoder alone, and {self.package.root} is an encoder-decoder")

    @cached_property
    def adapters(self) -> AdapterFiles:
        return AdapterFiles(self.engine.model.adapters)

    @cached_property
    def plain_engine(self) -> Engine:
        """The engine, or its twin over plain matrices if its own are laid out in panels."""
        engine = self.engine
        model = engine.model.without_panels()
        return engine if model is engine.model else Engine(model, engine.program, engine.sizes, self.options)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The engine for this thread alone, with its free pages settled."""
        with self.engine.turn:
            self.settle_pages()
            yield

    def close(self) -> None:
        """Frees the device's memory, even while a stream or a sequence still refers to this."""
        self.engine.close()
        self.forget("plain_engine")
        if "runner" in vars(self):
            self.runner.program.cache_clear()

    def forget(self, *names: str) -> None:
        """Has these cached properties made again at their next use."""
        for name in names:
            vars(self).pop(name, None)

    def settle_pages(self) -> None:
        """Allocates the pools, and frees the pages of dropped sequences, before requests are checked against them."""
        self.engine.claim_memory()
        if self.sequences is not None:
            self.sequences.pin_pages()


def open_for_running(model: str | os.PathLike[str], file: str | None, revision: str | None) -> Package:
    """Opens a package, having made this process ready to compile and run it."""
    machine.keep_compiled_programs()
    machine.warn_of_unused_gpu()
    return loading.open_model(model, file, revision)


def load_runtime(package: Package, options: EngineOptions, tokenizer: str | os.PathLike[str] | None) -> Runtime:
    """`tokenizer` stands in for the package's own."""
    decoder = find_decoder(package)
    text_folder = package.text_folder if tokenizer is None else loading.tokenizer_folder(tokenizer)
    loaded = None if text_folder is None else load_tokenizer(text_folder)
    engine = llm_engine(package, decoder, options)
    engine.claim_weights()
    _warn_of_search(package)
    eos_ids = package.eos_token_ids or loading.tokenizer_eos(loaded, engine.model.vocab_size)
    shares_prefixes = options.enable_prefix_caching and engine.model.prefix_reusable
    runtime = Runtime(options, package, decoder, engine, RequestMaker(engine, loaded, eos_ids, shares_prefixes))
    runtime.prompts.check_options()
    return runtime


def _warn_of_search(package: Package) -> None:
    stated = package.generation
    unmet = {"num_beams": (stated.num_beams or 1) > 1, "no_repeat_ngram_size": stated.no_repeat_ngram_size}
    if names := [name for name, is_set in unmet.items() if is_set]:
        log.warning(
            "%s: its generation config sets %s, which `generate` does not do", package.root, " and ".join(names)
        )


def llm_engine(package: Package, decoder: Decoder, options: EngineOptions, dense: bool = True) -> Engine:
    """The engine of an `LLM`: paged if the decoder allows, else dense. Without `dense`, it is paged or raises."""
    model = with_draft(package, loading.plan(package, decoder, options, dense), options)
    return loading.build_engine(model, _generation_loop(package, decoder, model, options), options)


def workflow_engine(package: Package, options: EngineOptions) -> tuple[Engine | None, str]:
    """The engine of a `Workflow`, or None if the package must run literally; and the reason either way."""
    if not package.has_loop:
        return None, "the manifest has no loop"
    if not package.manifest.workflow.groups:
        return None, "the manifest has no KV service group"
    try:
        decoder = without_speech_rules(find_decoder(package))
        cut_loop(package.manifest.workflow, decoder, package.graph)  # refuses sooner than planning would
        model = with_draft(package, loading.plan(package, decoder, options, dense=False), options)
        return loading.build_engine(model, loading.own_loop(package, decoder, model, options), options), model.reason
    except UnsupportedError as error:
        return None, str(error)


def _generation_loop(package: Package, decoder: Decoder, model: Model, options: EngineOptions) -> RowProgram:
    """The package's own loop if it has one that can be served, else the built-in one."""
    if package.has_loop:
        try:
            return loading.own_loop(package, decoder, model, options)
        except NotServable as reason:
            source = package.manifest.source
            log.warning("%s: using the built-in loop; accel.Workflow runs the package's own, but %s", source, reason)
    return loading.builtin_loop(package, decoder, model)
