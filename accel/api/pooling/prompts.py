"""Checks an encoder's prompts, and turns them into the inputs of its graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from accel.api.pooling.params import check_truncation
from accel.api.requests import token_array
from accel.errors import AccelError, RequestError
from accel.model.encoder import Inputs, ports
from accel.options import check_number, refuse_options
from accel.package.flow import Flow
from accel.package.graph import Graph, Port
from accel.package.pooling import TextRules
from accel.text import Tokenizer
from accel.text.tokenizer import check_text
from accel.text.truncation import STRATEGIES, Truncation, Truncator

UNBOUNDED = 2**31
_LOOKUPS = ("Gather", "GatherBlockQuantized")
_KEYWORDS = {"add_special_tokens", "truncation", "max_length", "truncation_side", "truncate_prompt_tokens"}


class Tokenization(NamedTuple):
    """How a prompt becomes tokens."""

    add_special_tokens: bool
    max_tokens: int
    truncation: Truncation | None
    cuts_ids: bool  # ids are cut only when the caller asks for it


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    types: tuple[int, ...] | None


class Prompt(NamedTuple):
    """A checked prompt. Equal ones give equal inputs."""

    content: str | tuple[str, str] | Tokens
    tokenization: Tokenization

    @property
    def size(self) -> int:
        """Its characters or ids."""
        if isinstance(self.content, Tokens):
            return len(self.content.ids)
        return len(self.content) if isinstance(self.content, str) else sum(map(len, self.content))


class Tokenized(NamedTuple):
    ids: np.ndarray
    inputs: Inputs


class Table(NamedTuple):
    """An input of the graph that holds indices, and how many rows they choose from."""

    port: str
    rows: int

    @classmethod
    def of(cls, flow: Flow, port: Port) -> Table:
        lookups = (node for node, index in flow.uses(port.name) if node.op in _LOOKUPS and index == 1)
        shapes = (flow.weight_shape(node.inputs[0]) for node in lookups)
        return cls(port.name, min((shape[0] for shape in shapes if shape and len(shape) == 2), default=UNBOUNDED))


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer | None
    rules: TextRules
    max_len: int
    tokens: Table
    types: Table | None

    @classmethod
    def of(cls, graph: Graph, tokenizer: Tokenizer | None, rules: TextRules, max_len: int) -> Prompter:
        flow, tokens = Flow(graph), ports.token_port(graph)
        assert tokens is not None
        types = [Table.of(flow, port) for port in graph.inputs if ports.ROLES.get(port.name) == ports.TYPES]
        return cls(tokenizer, rules, max_len, Table.of(flow, tokens), types[0] if types else None)

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("the model has no tokenizer.json, so it cannot take text; pass tokenizer= or ids")
        return self.tokenizer

    def tokenization(self, keywords: Any, truncate_prompt_tokens: int | None) -> Tokenization:
        """What `tokenization_kwargs` and `truncate_prompt_tokens` ask for, over what the model's files say."""
        keywords = {} if keywords is None else keywords
        if not isinstance(keywords, Mapping):
            raise RequestError(f"tokenization_kwargs must be a dict, not {keywords!r:.60}")
        refuse_options("tokenization_kwargs", map(str, keywords.keys() - _KEYWORDS))
        strategy, length = keywords.get("truncation"), keywords.get("max_length")
        side = keywords.get("truncation_side") or self.rules.truncation_side
        add_special_tokens = keywords.get("add_special_tokens", True)
        if strategy not in (None, True, False, "do_not_truncate", *STRATEGIES):
            raise RequestError(
                f"truncation must be True, False or one of {', '.join(STRATEGIES)}, not {strategy!r:.60}"
            )
        if side not in ("left", "right"):
            raise RequestError(f"truncation_side must be left or right, not {side!r:.60}")
        if not isinstance(add_special_tokens, bool):
            raise RequestError(f"add_special_tokens must be True or False, not {add_special_tokens!r:.60}")
        if length is not None:
            check_number("max_length", length, 1, integer=True)
        cut = keywords.get("truncate_prompt_tokens", truncate_prompt_tokens)
        check_truncation(cut)
        name, length = ("max_length", length) if cut is None else ("truncate_prompt_tokens", cut)
        limit = self.max_len if length in (None, -1) else int(length)
        if limit > self.max_len:
            raise RequestError(f"{name} is {limit}, but max_model_len is {self.max_len}")

        is_off = strategy in (False, "do_not_truncate")
        is_asked = cut is not None or (not is_off and (strategy is not None or length is not None))
        if not is_asked and (is_off or not self.rules.truncates):
            return Tokenization(add_special_tokens, limit, None, False)
        truncation = Truncation(strategy if strategy in STRATEGIES else "longest_first", side)
        return Tokenization(add_special_tokens, limit, truncation, is_asked)

    def check(self, prompt: Any, tokenization: Tokenization) -> Prompt:
        """A prompt is text, a pair of texts, token ids, or vLLM's dict of text or of ids and their types."""
        types = None
        if isinstance(prompt, Mapping):
            refuse_options("a prompt", map(str, prompt.keys() - {"prompt", "prompt_token_ids", "token_type_ids"}))
            if (types := prompt.get("token_type_ids")) is not None and "prompt_token_ids" not in prompt:
                raise RequestError("token_type_ids needs prompt_token_ids")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if isinstance(prompt, str):
            return Prompt(self._text(prompt, self.rules.prefix), tokenization)
        if isinstance(prompt, tuple | list) and len(prompt) == 2 and all(isinstance(part, str) for part in prompt):
            return Prompt((self._text(prompt[0], self.rules.prefix), self._text(prompt[1], "")), tokenization)
        return Prompt(self._tokens(prompt, types, tokenization), tokenization)

    def tokenize(self, prompts: Iterable[Prompt]) -> dict[Prompt, Tokenized | AccelError]:
        """The inputs of each distinct prompt, or why it has none."""
        results: dict[Prompt, Tokenized | AccelError] = {}
        for prompt, (ids, types) in self._encode(dict.fromkeys(prompts)):
            try:
                results[prompt] = self._inputs(*self._fitted(prompt, ids, types))
            except AccelError as error:
                results[prompt] = error.with_traceback(None)  # which would keep all the tokens
        return results

    def _text(self, text: str, prefix: str) -> str:
        self.need_tokenizer()
        check_text(text, "the text")
        return (prefix + text).lower() if self.rules.lower_case else prefix + text

    def _tokens(self, given: Any, types: Any, tokenization: Tokenization) -> Tokens:
        ids = token_array(given, self.tokens.rows)
        kept = slice(None)
        if tokenization.truncation is not None and tokenization.cuts_ids:
            count = tokenization.max_tokens
            kept = slice(count) if tokenization.truncation.side == "right" else slice(-count, None)
        if types is None:
            return Tokens(tuple(ids[kept].tolist()), None)
        types = token_array(types, self.types.rows if self.types else 1, "token_type_ids")
        if len(types) != len(ids):
            raise RequestError(f"there are {len(ids)} prompt_token_ids but {len(types)} token_type_ids")
        return Tokens(tuple(ids[kept].tolist()), tuple(types[kept].tolist()))

    def _encode(self, prompts: Iterable[Prompt]) -> Iterator[tuple[Prompt, tuple[Any, Any]]]:
        """Each prompt with all its ids and types, in any order."""
        groups: dict[bool, list[Prompt]] = defaultdict(list)
        for prompt in prompts:
            if isinstance(prompt.content, Tokens):
                yield prompt, prompt.content
            else:
                groups[prompt.tokenization.add_special_tokens].append(prompt)
        for add_special_tokens, group in groups.items():
            texts: list[Any] = [prompt.content for prompt in group]
            yield from zip(group, self.need_tokenizer().encode_inputs(texts, add_special_tokens), strict=True)

    @cached_property
    def _truncator(self) -> Truncator:
        return Truncator(self.need_tokenizer())

    def _fitted(self, prompt: Prompt, ids: Any, types: Any) -> tuple[Any, Any]:
        """The ids and types within the prompt's limit, or an error if they may not be cut."""
        add_special_tokens, limit, truncation, _ = prompt.tokenization
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) <= limit:
            return ids, types
        if truncation is None or isinstance(prompt.content, Tokens):
            name = "max_model_len" if limit == self.max_len else "max_length"
            raise RequestError(
                f"the prompt has {len(ids)} tokens, but {name} is {limit}; truncate_prompt_tokens=-1 cuts it"
            )
        kept = self._truncator.kept(prompt.content, len(ids), limit, truncation, add_special_tokens)
        return [ids[place] for place in kept], [types[place] for place in kept]

    def _inputs(self, ids: Any, types: Any) -> Tokenized:
        inputs = {}
        for table, values, what in ((self.tokens, ids, "token id"), (self.types, types, "token type")):
            if table is None or values is None:
                continue
            if max(values) >= table.rows:
                raise RequestError(f"the tokenizer gave the {what} {max(values)}, but the model has only {table.rows}")
            inputs[table.port] = np.array([values], np.int32)
        return Tokenized(inputs[self.tokens.port][0], inputs)
