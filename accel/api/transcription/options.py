"""The settings of one transcription, and their checks."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from accel.api.requests import RequestMaker, token_array
from accel.errors import RequestError
from accel.media.languages import language_code
from accel.options import check_number, refuse_options
from accel.package.speech import SpeechTokens

TASKS = ("transcribe", "translate")
ONLY_LANGUAGE = "en"  # of a model that has no language tokens


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions:
    """See docs/audio.md. The defaults are greedy, with no second try and no window skipped."""

    language: str | None = None  # a code or an English name; None detects it
    task: str = "transcribe"
    timestamps: bool = False  # audio longer than a window always has them
    max_tokens: int | None = None  # of each window
    prompt: str | Sequence[int] | None = None  # what the first window takes to have been said before it
    temperature: float | Sequence[float] = 0.0  # several are tried in turn, while a window fails the thresholds
    seed: int | None = None  # 0 if none is given
    condition_on_previous_text: bool = False
    compression_ratio_threshold: float = 2.4
    logprob_threshold: float = -1.0
    no_speech_threshold: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> TranscribeOptions:
        """The options with these values. One that does not exist is refused by name."""
        refuse_options("transcribe", options.keys() - {field.name for field in fields(cls)})
        return cls(**options)

    def __post_init__(self) -> None:
        if not isinstance(self.language, str | None):
            raise RequestError(f"language must be a code such as 'en', or an English name, not {self.language!r:.60}")
        if not isinstance(self.task, str) or self.task not in TASKS:
            raise RequestError(f"task must be {' or '.join(map(repr, TASKS))}, not {self.task!r:.60}")
        for name in ("timestamps", "condition_on_previous_text"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.60}")
        for temperature in self.temperatures:
            check_number("temperature", temperature, 0, 1e30)
        check_number("compression_ratio_threshold", self.compression_ratio_threshold, 0)
        check_number("logprob_threshold", self.logprob_threshold, -math.inf, 0)
        if self.no_speech_threshold is not None:
            check_number("no_speech_threshold", self.no_speech_threshold, 0, 1)
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, 1, integer=True)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, integer=True)

    @property
    def temperatures(self) -> tuple[Any, ...]:
        are_several = isinstance(self.temperature, list | tuple) and len(self.temperature) > 0
        return tuple(self.temperature) if are_several else (self.temperature,)  # type: ignore[arg-type]


def checked_language(options: TranscribeOptions, speech: SpeechTokens) -> str | None:
    """The code of the language, or None to detect it. Raises if the model lacks that language or the task."""
    if options.task != "transcribe" and options.task not in speech.tasks:
        raise RequestError(f"the model cannot {options.task}: it has no token for that task")
    if options.language is None:
        return None if speech.languages else ONLY_LANGUAGE
    known = sorted(speech.languages) or [ONLY_LANGUAGE]
    code = language_code(options.language)
    if code not in known:
        raise RequestError(f"the model has no language {options.language!r:.60}; it has {', '.join(known)}")
    return code


def earlier_ids(options: TranscribeOptions, maker: RequestMaker) -> list[int]:
    """The tokens of the prompt. Text that spells a special token stays text."""
    prompt = options.prompt
    if not isinstance(prompt, str):
        return [] if prompt is None else token_array(prompt, maker.engine.model.vocab_size).tolist()
    if not prompt.strip():
        return []
    pieces = re.split(r"(?<=<\|)", " " + prompt.strip())
    tokenizer = maker.need_tokenizer("a prompt")
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
