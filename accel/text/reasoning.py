"""The markers round a thinking model's reasoning, and an output's text taken apart at them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from accel.text.detokenizer import Detokenizer
from accel.text.dialect import mark
from accel.text.probes import ANSWER, TAG, after_question, token_of
from accel.text.tokenizer import Tokenizer

GAP_TOKENS = 2  # the most tokens of line breaks that belong to the end marker, and not to the answer
USUAL_MARKERS = "<think>", "</think>"
_THOUGHT = mark(12)
_ANY_CALL = {"name": "look_up", "arguments": {}}

# Before the start marker, which need not come; between the markers; and after them.
Phase = Literal["opening", "thinking", "answer"]


@dataclass(frozen=True)
class Markers:
    start: str
    end: str
    turn: str = ""  # what the template writes between a question and the reply

    @property
    def openings(self) -> tuple[bytes, ...]:
        """The ways in which an output may begin its reasoning."""
        return self.start.encode(), f"\n{self.start}".encode()

    def phase_after(self, prompt: str) -> Phase:
        """A template may open the reasoning itself, or close it to switch thinking off."""
        if prompt.rstrip().endswith(self.end):
            return "answer"
        reply = prompt.rpartition(self.turn)[2] if self.turn and self.turn in prompt else ""
        is_begun = reply.lstrip().startswith(self.start) and self.end not in reply
        return "thinking" if is_begun or prompt.rstrip().endswith(self.start) else "opening"


def find_markers(tokenizer: Tokenizer, template: str | None) -> Markers | None:
    """The markers that the template writes round a reply's reasoning; else the usual ones, if the model has them."""
    prompts = []
    for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        prompts.append(after_question(tokenizer, template, None, **variables))
        reply = after_question(tokenizer, template, {"content": ANSWER, "reasoning": _THOUGHT}, **variables)
        if markers := _markers_in(reply, prompts[-1]):
            return markers
    calling = {"content": "", "reasoning": _THOUGHT, "tool_calls": [{"type": "function", "function": _ANY_CALL}]}
    before, thought, rest = after_question(tokenizer, template, calling).partition(_THOUGHT)
    if (tag := TAG.search(rest)) and (markers := _markers_in(before + thought + tag[0] + ANSWER, prompts[0])):
        return markers  # some templates show reasoning only before a call
    start, end = USUAL_MARKERS
    are_tokens = all(token_of(tokenizer, marker) is not None for marker in USUAL_MARKERS)
    if are_tokens or any(start in prompt or end in prompt for prompt in prompts):
        return Markers(start, end, prompts[0].partition(start)[0].partition(end)[0])
    return None


def _markers_in(reply: str, prompt: str) -> Markers | None:
    before, _, rest = reply.partition(_THOUGHT)
    end, answer, _ = rest.partition(ANSWER)
    tags = list(TAG.finditer(before))
    if not (answer and tags and TAG.search(end)):
        return None
    is_left_to_the_model = prompt and before.startswith(prompt) and tags[-1].start() >= len(prompt)
    turn = prompt if is_left_to_the_model else before[: tags[-1].start()]
    return Markers(before.removeprefix(turn).strip(), end.strip(), turn)


def is_gap(spelling: bytes) -> bool:
    return not spelling.strip(b"\n")


class ReasoningDetokenizer:
    """A `Detokenizer` whose text is the answer alone, so that no stop string ends the reasoning.

    `make` gives the answer's own detokenizer, from the output's tokens before it. The markers are found in the tokens'
    spellings, as `ReasoningGate` finds them.
    """

    def __init__(
        self, tokenizer: Tokenizer, markers: Markers, phase: Phase, make: Callable[[Sequence[int]], Detokenizer]
    ) -> None:
        self._tokenizer, self._make = tokenizer, make
        self._openings, self._end = markers.openings, markers.end.encode()
        self.phase = phase
        self._ids: list[int] = []
        self._seen = b""  # of the opening
        self._thought = bytearray() if phase == "thinking" else None
        self._gap = 0  # tokens that may yet be skipped
        self._answer = make(())
        self.head = ""  # of the answer, from the token that ended the marker
        self.answer_start = 0  # the index of the first token after the reasoning and its markers

    def extend(self, token_ids: Iterable[int]) -> int | None:
        """Adds tokens. If a stop string completes, returns how many of these it took."""
        for count, token in enumerate(token_ids, start=1):
            self._ids.append(token)
            if not self._is_reasoning(token) and self._answer.extend([token]) is not None:
                return count
        return None

    @property
    def text(self) -> str:
        return self.head + self._answer.text

    @property
    def stop_reason(self) -> str | None:
        return self._answer.stop_reason

    @property
    def reasoning(self) -> str | None:
        return None if self._thought is None else self._thought.decode(errors="replace").strip("\n")

    def _is_reasoning(self, token: int) -> bool:
        """Takes a token, and tells whether it belongs to the reasoning or its markers."""
        spelling = self._tokenizer.token_bytes(token)
        if self.phase == "opening":
            self._open(spelling)
            if self._thought is None:
                return False
        elif self.phase == "thinking":
            self._think(spelling)
        elif self._gap and spelling and is_gap(spelling):
            self._gap -= 1
        else:
            self._gap = 0
            return False
        if self.phase == "answer" or not self.answer_start:  # the first time, to drop the start marker's text
            self._answer = self._make(self._ids)
        self.answer_start = len(self._ids)
        return True

    def _open(self, spelling: bytes) -> None:
        self._seen += spelling
        for opening in self._openings:
            if self._seen.startswith(opening):
                self.phase, self._thought = "thinking", bytearray(self._seen.removeprefix(opening))
                return
        if not any(opening.startswith(self._seen) for opening in self._openings):
            self.phase = "answer"

    def _think(self, spelling: bytes) -> None:
        assert self._thought is not None
        searched = max(len(self._thought) - len(self._end) + 1, 0)
        self._thought += spelling
        if (at := self._thought.find(self._end, searched)) >= 0:
            self.head = self._thought[at + len(self._end) :].decode(errors="replace").lstrip("\n")
            del self._thought[at:]
            self.phase, self._gap = "answer", GAP_TOKENS
