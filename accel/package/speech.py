"""The special tokens of a speech model, and the ones that it may not write, from its generation_config.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from accel.errors import PackageError
from accel.package.configs import Configs
from accel.package.facts import TokenId

_FILE = "generation_config.json"


@dataclass(frozen=True)
class SpeechTokens:
    """Text has the ids below `end`. Timestamp i is `no_timestamps + 1 + i`."""

    start: int
    end: int
    no_timestamps: int
    earlier_text: int  # before the text that a window goes on from
    languages: Mapping[str, int]  # by code, such as "en"; none if the model knows one language
    tasks: Mapping[str, int]
    suppressed: tuple[int, ...]
    suppressed_at_first: tuple[int, ...]
    latest_first_timestamp: int | None

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1


def speech_tokens(configs: Configs) -> SpeechTokens | None:
    """None for a model that writes no timestamps."""
    no_timestamps = configs.get(_FILE, "no_timestamps_token_id", TokenId)
    if no_timestamps is None:
        return None
    start, ends = configs.get(_FILE, "decoder_start_token_id", TokenId), configs.eos_token_ids()
    if start is None or not ends:
        raise PackageError(f"{configs.find(_FILE)}: decoder_start_token_id or eos_token_id is missing")
    is_multilingual = configs.get(_FILE, "is_multilingual", bool) is not False
    languages, tasks = (configs.get(_FILE, key, dict[str, TokenId]) or {} for key in ("lang_to_id", "task_to_id"))
    return SpeechTokens(
        start=start,
        end=ends[0],
        no_timestamps=no_timestamps,
        earlier_text=configs.get(_FILE, "prev_sot_token_id", TokenId) or no_timestamps - 2,
        languages={name.strip("<|>"): token for name, token in languages.items() if is_multilingual},
        tasks=tasks if is_multilingual else {},
        suppressed=tuple(configs.get(_FILE, "suppress_tokens", list[TokenId]) or ()),
        suppressed_at_first=tuple(configs.get(_FILE, "begin_suppress_tokens", list[TokenId]) or ()),
        latest_first_timestamp=configs.get(_FILE, "max_initial_timestamp_index", int),
    )
