"""Joins each prompt to each label in tokens, exactly as `LLM.score` joins a context to a continuation."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from accel.api.prompts import parts_of
from accel.api.replies import ChatParams
from accel.api.runtime import Runtime
from accel.api.scoring import Scorer
from accel.engine.planned.tree import Span, common_prefix
from accel.errors import AccelError, RequestError, UnsupportedError
from accel.text.messages import is_conversation

log = logging.getLogger(__name__)

SEAM = 4  # prompts that agree in this many last tokens and characters join a label in the same way
KEPT_SEAMS = 256


class Content(NamedTuple):
    """A prompt before it is tokenized."""

    value: Any  # text or ids
    is_templated: bool = False  # then it has its special tokens


class Ending(NamedTuple):
    """A label's tokens after some prompt."""

    replaced: int  # how many of the prompt's last tokens merge with it
    ids: np.ndarray


class Row(NamedTuple):
    ids: np.ndarray  # the prompt's
    endings: list[Ending]

    def spans(self) -> list[Span]:
        contexts = [self.ids[: len(self.ids) - ending.replaced] for ending in self.endings]
        pairs = zip(contexts, self.endings, strict=True)
        return [Span(np.concatenate([context, ending.ids]), len(context)) for context, ending in pairs]


def check_labels(labels: Any) -> list[str]:
    """Two or more distinct texts, none of them empty."""
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise RequestError(f"labels must be a list of texts, not {labels!r:.60}")
    labels = [label.value if isinstance(label, Enum) else label for label in labels]
    for index, label in enumerate(labels):
        if not isinstance(label, str) or not label:
            raise RequestError(f"label {index} must be text that is not empty, not {label!r:.60}")
    texts = [str.__str__(label) for label in labels]  # not a subclass, such as NumPy's
    if repeated := [label for label, count in Counter(texts).items() if count > 1]:
        raise RequestError(f"the label {repeated[0]!r:.60} is given more than once")
    if len(texts) < 2:
        raise RequestError(f"there must be at least two labels to choose from, not {len(texts)}")
    return texts


def is_message(value: Any) -> bool:
    return "role" in value if isinstance(value, Mapping) else hasattr(value, "role")


class RowMaker:
    """Tokenizes a prompt once. The labels are tokenized with it only if its last tokens are new."""

    def __init__(self, runtime: Runtime, labels: Any, template_options: Mapping[str, Any]) -> None:
        self.labels = check_labels(labels)
        self._runtime, self._template_options = runtime, template_options
        self._scorer = Scorer(runtime, "label")
        self._tokenizer = runtime.maker.need_tokenizer("labels")
        self._seams: dict[tuple[bytes, str], list[Ending]] = {}
        self._has_warned = self._has_seen_chat = False
        encode = self._scorer.encoder(self.labels)
        self._alone = [Ending(0, encode(label, f"label {index}")) for index, label in enumerate(self.labels)]

    def content(self, prompt: Any) -> Content:
        """A conversation goes through the chat template."""
        if is_conversation(prompt) and len(prompt) and is_message(next(iter(prompt))):
            conversation, media = self._runtime.prompts.split_images(prompt)
            content = Content(self._tokenizer.apply_chat_template(conversation, **self._template_options), True)
        else:
            parts = parts_of(prompt)
            if parts.decoder_content is not None or parts.processor_options:
                raise UnsupportedError("label takes no encoder_prompt or mm_processor_kwargs")
            content, media = Content(parts.content), list(parts.media)
        if media:
            raise UnsupportedError("label takes text, and this prompt has images or audio")
        return content

    def rows(self, contents: Sequence[Content | AccelError]) -> list[Row | AccelError]:
        """A row for each content, or why it has none."""
        encode = self._scorer.encoder(content.value for content in contents if isinstance(content, Content))
        limit = self._scorer.capacity
        rows: list[Row | AccelError] = []
        for content in contents:
            if isinstance(content, AccelError):
                rows.append(content)
                continue
            try:
                rows.append(self._row(content, encode(content.value, "the prompt"), *limit))
            except AccelError as error:
                rows.append(error)
        return rows

    def _row(self, content: Content, ids: np.ndarray, capacity: int, reason: str) -> Row:
        if not len(ids):
            raise RequestError("the prompt is empty")
        if content.is_templated and not self._has_seen_chat:
            self._has_seen_chat = True
            self._warn_of_reasoning(ids)
        is_text = isinstance(content.value, str)
        endings = self._endings(content.value, ids) if is_text else self._checked(self._alone)
        if is_text and not content.is_templated:
            ids = self._scorer.with_lead(ids)
        if any(ending.replaced == len(ids) for ending in endings):
            raise RequestError("the whole prompt merges with a label into one token; put a space between them")
        longest = len(ids) + max(len(ending.ids) - ending.replaced for ending in endings)
        if longest > capacity + 1:  # the last token is scored without being fed
            raise RequestError(f"the prompt and its longest label have {longest} tokens, but {reason}")
        return Row(ids, endings)

    def _warn_of_reasoning(self, ids: np.ndarray) -> None:
        params = ChatParams(chat_template=self._template_options.get("chat_template"))
        reasoning = self._runtime.maker.replies.reasoning(params, ids)
        if reasoning is not None and reasoning.phase == "thinking":
            log.warning(
                "The chat template opens the model's reasoning, so the labels are scored as its first words, and not "
                "as the answer. To let the model think first, generate with a choice and a thinking_token_budget"
            )

    def _endings(self, text: str, ids: np.ndarray) -> list[Ending]:
        seam = ids[-SEAM:].tobytes(), text[-SEAM:]
        if seam in self._seams:
            return self._seams[seam]
        texts = [text + label for label in self.labels]
        encode = self._scorer.encoder(texts)
        endings = []
        for joined in texts:
            whole = encode(joined, "the prompt and a label")
            cut = common_prefix(ids, whole)
            endings.append(Ending(len(ids) - cut, whole[cut:].copy()))
        self._checked(endings)
        if max(ending.replaced for ending in endings) <= SEAM // 2:  # else a merge might reach beyond the seam
            if len(self._seams) == KEPT_SEAMS:
                self._seams.clear()
            self._seams[seam] = endings
        return endings

    def _checked(self, endings: list[Ending]) -> list[Ending]:
        """Refuses a label that has no tokens, and warns once of one that can never win."""
        for label, ending in zip(self.labels, endings, strict=True):
            if not len(ending.ids):
                raise RequestError(f"the tokenizer makes no token of the label {label!r:.60}")
        if self._has_warned:
            return endings
        pairs = zip(endings, self.labels, strict=True)
        paths = sorted(([ending.replaced, *ending.ids.tolist()], label) for ending, label in pairs)
        for (short, short_label), (long, long_label) in pairwise(paths):
            if long[: len(short)] == short:
                log.warning(
                    "The label %r begins with the tokens of %r, so it can never be the likelier. "
                    "Reword one, or end every label with a full stop or a line break",
                    long_label,
                    short_label,
                )
                self._has_warned = True
                break
        return endings
