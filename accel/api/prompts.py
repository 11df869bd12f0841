"""Reads a prompt in any of vLLM's forms into the decoder's token ids, and the items that an encoder must make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accel.api.pictures import ImagePrompter, image_prompter, split_images
from accel.api.requests import Prompt, RequestMaker, text_or_ids, token_array
from accel.engine.pages import check_memory_fit
from accel.errors import RequestError, UnsupportedError
from accel.media.audio_program import front_end
from accel.media.item import Item
from accel.media.mel import audio_item
from accel.options import EngineOptions, refuse_options
from accel.package import Encoder, Package
from accel.text.messages import take_image_parts

_MEDIA_KEYS = "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids"  # equal media are found by their content


class Parts(NamedTuple):
    """A prompt taken apart."""

    content: Any  # text or ids: the encoder's, if there is one that reads text
    decoder_content: Any  # None for the model's own start
    media: Mapping[str, Any]
    processor_options: Any


def each_prompt(prompts: Any) -> Iterable[Any]:
    """One prompt or many, as many. A data frame is refused, since iterating over it gives its columns."""
    if hasattr(prompts, "columns"):
        raise RequestError("the prompts are a whole table; pass one of its columns, such as table['text']")
    is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    return [prompts] if is_one else prompts


def as_batch(prompts: Any) -> list[Any]:
    """As `each_prompt`, where a list of token ids is one prompt too."""
    batch = list(each_prompt(prompts))
    return [batch] if batch and isinstance(batch[0], Integral) and isinstance(prompts, Iterable) else batch


def parts_of(prompt: Any) -> Parts:
    if not isinstance(prompt, Mapping):
        return Parts(prompt, None, {}, None)
    if "encoder_prompt" in prompt:
        refuse_options("a prompt", prompt.keys() - {"encoder_prompt", "decoder_prompt", "mm_processor_kwargs"})
        parts = parts_of(prompt["encoder_prompt"])
        options = prompt.get("mm_processor_kwargs") or parts.processor_options
        given = text_or_ids(prompt.get("decoder_prompt"))
        return parts._replace(decoder_content=[] if given is None else given, processor_options=options)
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping):
        raise RequestError(f"multi_modal_data must be a dict such as {{'image': ...}}, not {media!r:.60}")
    media = {kind: x for kind, x in media.items() if not (x is None or (isinstance(x, list | tuple) and not x))}
    content = text_or_ids({key: value for key, value in prompt.items() if key not in _MEDIA_KEYS})
    return Parts(content, None, media, prompt.get("mm_processor_kwargs"))


@dataclass(frozen=True, eq=False)
class PromptReader:
    package: Package
    maker: RequestMaker
    options: EngineOptions

    @property
    def encoder(self) -> Encoder | None:
        return self.maker.engine.model.decoder.encoder

    @cached_property
    def folder(self) -> Path | None:
        """Where the files that a conversation names may lie."""
        path = self.options.allowed_local_media_path
        return Path(path).expanduser() if path else None

    def read(self, parts: Parts, add_special_tokens: bool = True) -> Prompt:
        kind = self.encoder.kind if self.encoder else None
        for name in parts.media.keys() - {kind} | parts.media.keys() & {"text"}:
            raise UnsupportedError(f"multi_modal_data has '{name}', and {self.package.root} has no encoder for that")
        if kind != "image":
            refuse_options("mm_processor_kwargs of this model", parts.processor_options or ())
        if kind in ("text", "audio"):
            prompt = self._source(parts, add_special_tokens) if kind == "text" else self._audio(parts)
        elif parts.decoder_content is not None:
            raise UnsupportedError(f"encoder_prompt is for an encoder-decoder, and {self.package.root} is not one")
        elif parts.media:
            prompt = self._pictured(parts, add_special_tokens)
        else:
            return Prompt(self.maker.prompt_ids(self._ids(parts.content, add_special_tokens)))
        check_memory_fit(self.maker.engine.sizes, [item for _, item in prompt.media])
        return prompt

    def split_images(self, conversation: Any) -> tuple[Any, list[Any]]:
        """The conversation as its template takes it, and its images."""
        if self.encoder is not None and self.encoder.kind == "image":
            return split_images(conversation, self.folder)
        for place, _ in take_image_parts(conversation)[1]:
            raise RequestError(f"{place} is an image, which is not text, and {self.package.root} has no image encoder")
        return conversation, []

    def check_options(self) -> None:
        """Refuses settings for images that the model has no use for, before any prompt comes."""
        if self.options.processor_options and self.encoder is not None and self.encoder.kind == "image":
            _ = self._prompter
        else:
            refuse_options("mm_processor_kwargs of this model", self.options.processor_options)

    def truncated(self, parts: Parts, kept: int | None, add_special_tokens: bool = True) -> Parts:
        """The prompt with only its last `kept` tokens."""
        if kept is None:
            return parts
        if parts.media:
            raise UnsupportedError("truncate_prompt_tokens could cut into a prompt's media, so it is for text alone")
        if isinstance(ids := self._ids(parts.content, add_special_tokens), str):
            return parts
        return parts._replace(content=token_array(ids, self.maker.engine.model.vocab_size)[-kept:])

    def memory(self, source: Any) -> Item | None:
        """What a sequence attends to, from a text, its ids, or audio."""
        if not self.maker.engine.model.cross_attends:
            if source is not None:
                raise UnsupportedError(f"memory is for an encoder-decoder, and {self.package.root} is not one")
            return None
        assert self.encoder is not None
        if source is None:
            raise RequestError(f"a sequence of an encoder-decoder needs memory=, the {self.encoder.kind} to encode")
        return self._audio_item(source) if self.encoder.kind == "audio" else self._source_item(source, True)[0]

    def _ids(self, content: Any, add_special_tokens: bool) -> Any:
        if isinstance(content, str) and content:
            return self.maker.need_tokenizer("text").encode(content, add_special_tokens)
        return content

    def _source(self, parts: Parts, add_special_tokens: bool) -> Prompt:
        item, ids = self._source_item(parts.content, add_special_tokens)
        return Prompt(self._decoder_ids(parts.decoder_content), ((0, item),), source_ids=ids)

    def _source_item(self, content: Any, add_special_tokens: bool) -> tuple[Item, np.ndarray]:
        engine = self.maker.engine
        content = self._ids(content, add_special_tokens)
        ids = token_array([] if isinstance(content, str) else content, engine.model.vocab_size)
        if not len(ids):
            raise RequestError("the prompt is empty")
        if len(ids) > (most := engine.memory.encoder.max_len or engine.model.max_len):
            cause = engine.model.max_len_reason if most == engine.model.max_len else "its graph takes no more"
            raise RequestError(f"the prompt has {len(ids)} tokens, but the encoder's limit is {most} ({cause})")
        return Item.of(len(ids), input_ids=ids[None]), ids

    def _audio(self, parts: Parts) -> Prompt:
        if "audio" not in parts.media:
            raise RequestError("this model listens: use `transcribe`, or a prompt with multi_modal_data={'audio': ...}")
        content = parts.content
        if parts.decoder_content is not None:
            if content is not None and np.size(content) and content != "":
                raise RequestError("the encoder takes audio alone, so its prompt must be empty")
            content = parts.decoder_content
        return Prompt(self._decoder_ids(content), ((0, self._audio_item(parts.media["audio"])),))

    def _audio_item(self, audio: Any) -> Item:
        audio = audio[0] if isinstance(audio, list) and len(audio) == 1 else audio
        return audio_item(audio, front_end(self.package), self.maker.engine.sizes.memory_rows)

    def _decoder_ids(self, content: Any) -> np.ndarray:
        content = self._ids(content, add_special_tokens=False)
        is_absent = content is None or isinstance(content, str)
        ids = token_array([] if is_absent else content, self.maker.engine.model.vocab_size)
        return self.maker.prompt_ids([*self.missing_start(ids), *ids])

    def missing_start(self, ids: np.ndarray) -> tuple[int, ...]:
        """The model's start tokens, unless the decoder's `ids` have the first: for speech, after any earlier text."""
        assert self.encoder is not None
        start = self.encoder.start_tokens
        if not len(ids) and not start:
            raise RequestError(f"{self.package.root} names no decoder_start_token_id, so give the decoder a prompt")
        return () if start and start[0] in (ids if self.encoder.speech else ids[:1]) else start

    def _pictured(self, parts: Parts, add_special_tokens: bool) -> Prompt:
        model = self.maker.engine.model
        if model.memory is None:
            raise UnsupportedError(
                f"images need the served path, and this model takes the {model.path}: {model.reason}"
            )
        ids, media = self._prompter.prompt(
            parts.content, parts.media["image"], parts.processor_options, add_special_tokens
        )
        return Prompt(self.maker.prompt_ids(ids), tuple(media))

    @cached_property
    def _prompter(self) -> ImagePrompter:
        options, tokenizer = self.options, self.maker.need_tokenizer("images")
        return image_prompter(self.package, tokenizer, options.image_limits, options.processor_options, self.folder)
