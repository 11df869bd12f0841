"""The text of one request's output, and its stop strings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from accel.errors import RequestError
from accel.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to
_CONTEXT = 16  # the most earlier tokens that new ones are decoded after
_FIRST_STAND_IN = 0xD800  # lone surrogates, which no decoded text holds
_STAND_INS = re.compile("[\ud800-\udfff]")


class Detokenizer:
    """Collects output tokens. Without stop strings it decodes only when `text` is read.

    A token has no text of its own: a character may span tokens, and a leading space shows only after other text. So
    new tokens are always decoded after some earlier ones, whose own text is then taken off the front.

    A skipped special token still counts towards a stop string that spells it out. In the text that is searched, one
    character stands in for it, so that no other stop string matches a piece of its spelling.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: str | Iterable[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
    ) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stops):
            raise RequestError(f"stop strings must be non-empty strings, got {self._stops!r:.80}")
        self._tokenizer = tokenizer
        self._include_stop = include_stop
        self._skip_special_tokens = skip_special_tokens
        self._min_tokens = min_tokens
        self._context, self._context_text = self._end_of(list(map(int, prompt_ids[-_CONTEXT:])))
        self._ids: list[int] = []
        self.stop_reason: str | None = None  # the stop string that ended the output

        # The search for stop strings. `_settled` is the text of all output tokens but `_pending`.
        self._settled = ""
        self._pending: list[int] = []
        self._anchor, self._anchor_text = self._context, self._context_text  # what comes just before `_pending`
        self._stand_ins, self._patterns = _stop_patterns(tokenizer, self._stops, skip_special_tokens)
        self._searched = 0  # no stop string that counts ends within this many characters

    def extend(self, token_ids: Iterable[int]) -> int | None:
        """Adds tokens. If a stop string completes, returns how many of these it took, and ignores the rest."""
        if not self._stops:
            self._ids.extend(map(int, token_ids))
            return None
        if self.stop_reason is not None:
            return 0
        for count, token in enumerate(map(int, token_ids), start=1):
            self._ids.append(token)
            text = self._advance(token)
            if len(self._ids) > self._min_tokens and self._cut_at_stop(text):
                return count
            self._searched = max(self._searched, len(text))
        return None

    @property
    def text(self) -> str:
        """The output so far, cut at the stop string if there was one."""
        if self.stop_reason is not None:
            return self._settled
        return _after(self._context_text, self._decode(self._context + self._ids))

    def _advance(self, token: int) -> str:
        """The whole characters of the output, with `token` added."""
        self._pending.append(token)
        new = _after(self._anchor_text, self._decode(self._anchor + self._pending))
        new += self._stand_ins.get(token, "")
        if not new or new.endswith(_INCOMPLETE):
            return self._settled + new.rstrip(_INCOMPLETE)
        self._settled += new
        self._anchor, self._anchor_text = self._end_of(self._anchor + self._pending)
        self._pending = []
        return self._settled

    def _cut_at_stop(self, text: str) -> bool:
        """Looks for the stop string that ends first, so that the result does not depend on where tokens are split."""
        matches = []
        for pattern, stop in self._patterns.items():
            start = text.find(pattern, max(self._searched - len(pattern) + 1, 0))
            if start >= 0:
                matches.append((start + len(pattern), start, stop))
        if matches:
            _, start, stop = min(matches)
            self.stop_reason = stop
            self._settled = _STAND_INS.sub("", text[:start]) + (stop if self._include_stop else "")
        return bool(matches)

    def _end_of(self, ids: list[int]) -> tuple[list[int], str]:
        """The shortest end of `ids` that has text and begins at a whole character, and that text."""
        ids, text = ids[-_CONTEXT:], ""
        for start in reversed(range(len(ids))):
            text = self._decode(ids[start:])
            if text[:1] not in ("", _INCOMPLETE):
                return ids[start:], text
        return ids, text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, self._skip_special_tokens)


def _stop_patterns(
    tokenizer: Tokenizer, stops: tuple[str, ...], skip_special_tokens: bool
) -> tuple[dict[int, str], dict[str, str]]:
    """The stand-in for each skipped token that a stop string spells, and the stop string for each text to look for."""
    stand_ins: dict[int, str] = {}
    patterns = {stop: stop for stop in stops}  # ordinary tokens can spell any of them
    for stop in stops if skip_special_tokens else ():
        pattern = stop
        for token, spelling in tokenizer.skipped_tokens_in(stop):
            stand_in = stand_ins.setdefault(token, chr(_FIRST_STAND_IN + len(stand_ins) % 2048))
            pattern = pattern.replace(spelling, stand_in)
        patterns[pattern] = stop
    return stand_ins, patterns


def _after(earlier: str, text: str) -> str:
    """What `text` adds to `earlier`, whose last character it may have completed."""
    while not text.startswith(earlier):
        earlier = earlier[:-1]
    return text[len(earlier) :]
