"""A `tokenizer.json` behind the part of the transformers interface that generation scripts use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from accel.errors import PackageError, RequestError, UnsupportedError
from accel.package.layout import why_no_tokenizer
from accel.text.backend import added_tokens, load_backend
from accel.text.chat import ChatTemplate
from accel.text.messages import is_conversation, normalize_tools
from accel.text.tokenizer_files import TokenizerFiles, read_tokenizer_files
from accel.text.vocabulary import spelled_bytes, token_bytes

_MAX_TEMPLATES = 64
NO_LIMIT = int(1e30)  # as transformers spells it


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as items and as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class Tokenizer:
    """Made by `load_tokenizer`. It never truncates or pads, whatever its file says."""

    is_fast = True

    def __init__(self, path: Path, files: TokenizerFiles) -> None:
        self._path = path
        self._backend, self._encode_options = load_backend(path, files)
        self._named_tokens = {name: token.content for name, token in files.named_tokens.items()}
        self._additional_templates = files.additional_templates
        self._templates: dict[str, ChatTemplate] = {}  # those used so far, by source
        self.special_tokens_map = files.special_tokens_map
        self.chat_template = files.chat_template  # one template, or several by name
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")
        self.sep_token, self.sep_token_id = self._special("sep_token")
        self.cls_token, self.cls_token_id = self._special("cls_token")
        self.mask_token, self.mask_token_id = self._special("mask_token")
        self.additional_special_tokens = list(dict.fromkeys(token.content for token in files.unnamed_tokens))
        self.all_special_tokens = list(dict.fromkeys([*self._named_tokens.values(), *self.additional_special_tokens]))
        self.name_or_path = str(path.parent)
        self.model_max_length = files.model_max_length or NO_LIMIT
        self._token_bytes: dict[int, bytes] = {}

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary before tokens were added to it. `len` counts those too."""
        return self._backend.get_vocab_size(with_added_tokens=False)

    @property
    def vocab(self) -> dict[str, int]:
        return self.get_vocab()

    @property
    def all_special_ids(self) -> list[int]:
        return self.convert_tokens_to_ids(self.all_special_tokens)

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return dict(sorted(added_tokens(self._backend).items()))

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in self.added_tokens_decoder.items()}

    @cached_property
    def skipped_tokens(self) -> dict[int, str]:
        """The special tokens, which `skip_special_tokens` leaves out, by id."""
        return {token_id: token.content for token_id, token in added_tokens(self._backend).items() if token.special}

    def vocabulary_bytes(self, vocab_size: int) -> list[bytes]:
        """The bytes that each id below `vocab_size` adds to a text; empty for special tokens."""
        special_tokens = [*self.special_tokens_map.values(), *self.skipped_tokens.values()]
        return token_bytes(self._path, special_tokens, vocab_size)

    def skipped_tokens_in(self, text: str) -> list[tuple[int, str]]:
        """The id and spelling of each special token that `text` spells."""
        ids, pattern = self._skipped_spellings
        return [(ids[spelling], spelling) for spelling in pattern.findall(text)] if ids else []

    @cached_property
    def _skipped_spellings(self) -> tuple[dict[str, int], re.Pattern[str]]:
        ids = {spelling: token_id for token_id, spelling in self.skipped_tokens.items()}
        longest_first = sorted(ids, key=len, reverse=True)
        return ids, re.compile("|".join(map(re.escape, longest_first)))

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True, **options: Any) -> Encoded:
        _refuse_options(options)
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        rows = self.encode_batch(text, add_special_tokens)
        return Encoded(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> list[int]:
        _refuse_options(options)
        check_text(text, "the text")
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens, **self._encode_options).ids)

    def encode_batch(self, texts: Iterable[str], add_special_tokens: bool = True) -> list[list[int]]:
        """Encodes on all cores."""
        texts = list(texts)
        for index, text in enumerate(texts):
            check_text(text, f"text {index}")
        # Before tokenizers 1.0, the plain method also works out character offsets.
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        encodings = encode(texts, add_special_tokens=add_special_tokens, **self._encode_options)
        return [list(encoding.ids) for encoding in encodings]

    def encode_inputs(
        self, inputs: list[str | tuple[str, str]], add_special_tokens: bool = True
    ) -> list[tuple[list[int], list[int]]]:
        """The ids and token types of each text or pair of texts, all of which have passed `check_text`."""
        # Not `encode_batch_fast`, which loses the second text's type where there is no post-processor.
        encodings = self._backend.encode_batch(inputs, add_special_tokens=add_special_tokens, **self._encode_options)
        return [(encoding.ids, encoding.type_ids) for encoding in encodings]

    def decode(self, ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        """The text of one id or several. Ids in the padding of a model's vocabulary have no text."""
        _refuse_options(options)
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            ids = [ids] if isinstance(ids, int) else list(ids)
            return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        except (TypeError, OverflowError, ValueError):
            raise RequestError(f"token ids are non-negative integers, got {ids!r:.80}") from None

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False, **options: Any) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **options) for ids in sequences]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds to running text: with its leading space, and even if they are half a character.

        A special token gives its spelling, and an id in the padding of a model's vocabulary gives nothing.
        """
        if token_id not in self._token_bytes:
            word = self.encode("a", add_special_tokens=False)  # a decoder may strip the space that opens a text
            text = self.decode([*word, token_id]).removeprefix(self.decode(word))
            is_whole = "\ufffd" not in text
            found = text.encode() if is_whole else spelled_bytes(self.convert_ids_to_tokens(token_id))
            self._token_bytes[token_id] = found
        return self._token_bytes[token_id]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of a token, or a list of them. One outside the vocabulary gives `unk_token_id`, which may be None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        found = self._backend.token_to_id(tokens)
        return self.unk_token_id if found is None else found

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, int):
            return self._backend.id_to_token(ids)
        skipped = self.all_special_ids if skip_special_tokens else ()
        return [self.convert_ids_to_tokens(token_id) for token_id in ids if token_id not in skipped]

    def get_vocab(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def apply_chat_template(
        self,
        messages: Sequence[Any],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """The prompt for a conversation, as ids or as text; for a list of conversations, a list of prompts.

        `chat_template` is a template, or the name of one of the tokenizer's. Other keywords go to the template.
        docs/conversations.md says what messages may hold.
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "add_generation_prompt starts a new message and continue_final_message does not: set one"
            )
        _refuse_options({name: variables.pop(name, None) for name in ("return_tensors", "padding", "truncation")})
        as_dict = variables.pop("return_dict", False)
        variables["add_generation_prompt"] = add_generation_prompt
        variables["tools"] = normalize_tools(tools)
        template = self._template(chat_template, with_tools=variables["tools"] is not None)

        prompt: str | list[str]
        if is_conversation(messages) and is_conversation(next(iter(messages), None)):
            prompt = [template.render(conversation, continue_final_message, variables) for conversation in messages]
        else:
            prompt = template.render(messages, continue_final_message, variables)
        if not tokenize:
            return prompt
        encoded = self(prompt, add_special_tokens=False)  # the template has written its own BOS
        return encoded if as_dict else encoded.input_ids

    def _template(self, given: str | None, with_tools: bool) -> ChatTemplate:
        own = {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}
        own = self._additional_templates | own
        if given is None:
            given = "tool_use" if with_tools and "tool_use" in own else "default"
        if not isinstance(given, str):
            raise RequestError(f"chat_template must be a template or the name of one, not {given!r:.60}")
        is_name = given in own or (given != "" and "{" not in given)
        if is_name and given not in own:
            advice = f"choose one of {', '.join(own)}" if own else "pass chat_template, or use plain prompts"
            which = "" if given == "default" and not own else f" named {given!r:.60}"
            raise RequestError(f"{self._path.parent} has no chat template{which}; {advice}")

        source = own[given] if is_name else given
        if source not in self._templates:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            origin = f"the chat template of {self._path.parent}" if is_name else "the given chat template"
            self._templates[source] = ChatTemplate(source, origin, self._named_tokens)
        return self._templates[source]

    def _special(self, role: str) -> tuple[str | None, int | None]:
        token = self._named_tokens.get(role)
        return token, None if token is None else self._backend.token_to_id(token)


def load_tokenizer(folder_or_file: str | Path) -> Tokenizer:
    """Reads `tokenizer.json`, with the special tokens, added tokens and chat templates that lie beside it."""
    path = Path(folder_or_file)
    if path.is_dir():
        path = path / "tokenizer.json"
    if not path.is_file():
        names = [other.name for other in path.parent.glob("*")]
        raise PackageError(f"{path}: no such file{why_no_tokenizer(names)}")
    return Tokenizer(path, read_tokenizer_files(path.parent))


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode: character {error.start} is a lone surrogate") from None


def _refuse_options(options: Mapping[str, Any]) -> None:
    if used := [name for name, value in options.items() if value]:
        raise UnsupportedError(f"this tokenizer gives plain lists of ids or text, and has no option {', '.join(used)}")
