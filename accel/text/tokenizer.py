"""A `tokenizer.json` behind the part of the transformers interface that generation scripts use."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from accel.errors import PackageError, RequestError, UnsupportedError
from accel.text.chat import Message, render_chat
from accel.text.vocabulary import spelled_bytes

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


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

    def __init__(self, path: Path, special_tokens: dict[str, str], chat_template: str | dict[str, str] | None) -> None:
        self._path = path
        self._backend = _load_backend(path)
        self.special_tokens_map = special_tokens
        self.chat_template = chat_template  # one template, or several by name
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")
        self._token_bytes: dict[int, bytes] = {}

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True, **options: Any) -> Encoded:
        _refuse_options(options)
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        rows = self.encode_batch(text, add_special_tokens)
        return Encoded(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_text(text, "the text")
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_batch(self, texts: Iterable[str], add_special_tokens: bool = True) -> list[list[int]]:
        """Encodes on all cores."""
        texts = list(texts)
        for index, text in enumerate(texts):
            _check_text(text, f"text {index}")
        # Before tokenizers 1.0, the plain method also works out character offsets.
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        return [list(encoding.ids) for encoding in encode(texts, add_special_tokens=add_special_tokens)]

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        """The text of one id or several. Ids in the padding of a model's vocabulary have no text."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            ids = [ids] if isinstance(ids, int) else list(ids)
            return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        except (TypeError, OverflowError, ValueError):
            raise RequestError(f"token ids are non-negative integers, got {ids!r:.80}") from None

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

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

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return self._backend.id_to_token(ids) if isinstance(ids, int) else [self.convert_ids_to_tokens(i) for i in ids]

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
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "add_generation_prompt starts a new message and continue_final_message does not: set one"
            )
        if tools is not None and not all(isinstance(tool, Mapping) for tool in tools):
            raise RequestError("tools is a list of dicts, each the JSON schema of a function")
        _refuse_options({name: variables.pop(name, None) for name in ("return_tensors", "padding", "truncation")})
        as_dict = variables.pop("return_dict", False)
        template, origin = self._template(chat_template, with_tools=tools is not None)
        variables = {**self.special_tokens_map, "documents": None, **variables}
        variables.update(tools=tools, add_generation_prompt=add_generation_prompt)

        def render(conversation: Sequence[Message]) -> str:
            return render_chat(template, origin, conversation, continue_final_message, variables)

        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prompt = [render(conversation) for conversation in messages] if several else render(messages)
        if not tokenize:
            return prompt
        encoded = self(prompt, add_special_tokens=False)  # the template has written its own BOS
        return encoded if as_dict else encoded.input_ids

    def _template(self, given: str | None, with_tools: bool) -> tuple[str, str]:
        """The template to use, and what to call it in errors."""
        own = {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}
        if given is not None and given not in own:
            return given, "the given chat template"
        name = given or ("tool_use" if with_tools and "tool_use" in own else "default")
        if name in own:
            return own[name], f"the chat template of {self._path.parent}"
        if own:
            raise RequestError(f"{self._path.parent} has no default chat template; choose one of {', '.join(own)}")
        raise RequestError(f"{self._path.parent} has no chat template; pass chat_template, or use plain prompts")

    def _special(self, role: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(role)
        return token, None if token is None else self._backend.token_to_id(token)


def load_tokenizer(folder_or_file: str | Path) -> Tokenizer:
    """Reads `tokenizer.json`, with the special tokens and chat template that lie beside it."""
    path = Path(folder_or_file)
    if path.is_dir():
        path = path / "tokenizer.json"
    if not path.is_file():
        raise PackageError(f"{path}: no such file")
    config = _read_object(path.with_name("tokenizer_config.json"))
    special = {}
    for fields in (_read_object(path.with_name("special_tokens_map.json")), config):
        for name in (f"{role}_token" for role in _ROLES):
            token = fields.get(name)
            if isinstance(content := token.get("content") if isinstance(token, dict) else token, str):
                special[name] = content
    return Tokenizer(path, special, _read_templates(path.parent, config))


def _load_backend(path: Path) -> Any:
    try:
        backend: Any = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(backend, "compile"):  # from tokenizers 1.0, what is loaded is only a description
            backend.truncation = backend.padding = None
            return backend.compile()
    except Exception as error:  # the library raises nothing narrower
        raise PackageError(f"{path}: not a tokenizer that tokenizers {tokenizers.__version__} reads: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_templates(folder: Path, config: dict[str, Any]) -> str | dict[str, str] | None:
    if (path := folder / "chat_template.jinja").is_file():
        named = {other.stem: _read_text(other) for other in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        return {"default": _read_text(path), **named} if named else _read_text(path)
    found = _read_object(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
    if found is None or isinstance(found, str):
        return found
    try:
        return {entry["name"]: str(entry["template"]) for entry in found}
    except (KeyError, TypeError):
        raise PackageError(f"{folder}: chat_template is neither a string nor a list of named templates") from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise PackageError(f"{path}: cannot be read: {error}") from None


def _read_object(path: Path) -> dict[str, Any]:
    """An optional JSON file."""
    try:
        fields = json.loads(_read_text(path)) if path.is_file() else {}
    except ValueError as error:
        raise PackageError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise PackageError(f"{path}: holds a {type(fields).__name__}, not a JSON object")
    return fields


def _check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode: character {error.start} is a lone surrogate") from None


def _refuse_options(options: Mapping[str, Any]) -> None:
    if used := [name for name, value in options.items() if value]:
        raise UnsupportedError(f"this tokenizer gives plain lists of ids, and has no option {', '.join(used)}")
