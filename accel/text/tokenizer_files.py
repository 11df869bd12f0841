"""What the files beside `tokenizer.json` say: special tokens, added tokens and chat templates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from accel.errors import PackageError
from accel.package.documents import read_json
from accel.package.layout import TEMPLATE_FOLDER

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


class AddedToken(msgspec.Struct):
    """A token that is matched whole, before the rest of a text is split."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None  # by default, unless it is special


@dataclass(frozen=True)
class TokenizerFiles:
    # Stopped batch jobs hold digests of these two, so the same files must always give the same values.
    special_tokens_map: dict[str, str]  # the usual roles; where the files disagree, as tokenizer_config.json has them
    chat_template: str | dict[str, str] | None  # one template, or several by name

    additional_templates: dict[str, str]
    named_tokens: dict[str, AddedToken]  # as transformers finds them, with a model's own names such as `image_token`
    unnamed_tokens: list[AddedToken]  # the other special tokens
    declared_tokens: list[AddedToken]  # in the order of their ids; their flags overrule those of tokenizer.json
    legacy_tokens: list[AddedToken]  # in the order of their ids; the flags of tokenizer.json overrule theirs
    split_special_tokens: bool
    model_max_length: int | None  # what the config advises; it limits nothing here


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    config = _read_optional(folder / "tokenizer_config.json")
    token_map = _read_optional(folder / "special_tokens_map.json")
    stated = _named_tokens(token_map, folder) | _named_tokens(config, folder)

    # transformers reads the two older files only beside a config from before `added_tokens_decoder`.
    is_legacy = "added_tokens_decoder" not in config
    named = stated | _named_tokens(token_map, folder) if is_legacy else stated
    unnamed = _unnamed_tokens(config, folder) + (_unnamed_tokens(token_map, folder) if is_legacy else [])
    special = {token.content for token in (*named.values(), *unnamed)}
    legacy_ids = _read_optional(folder / "added_tokens.json") if is_legacy else {}
    legacy_ids = _typed(legacy_ids, dict[str, int], folder / "added_tokens.json")
    declared = config.get("added_tokens_decoder") or {}
    declared = _typed(declared, dict[int, AddedToken], f"{folder / 'tokenizer_config.json'}: added_tokens_decoder")

    length = config.get("model_max_length")
    additional = {path.stem: _read_text(path) for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    return TokenizerFiles(
        special_tokens_map={name: token.content for name, token in stated.items() if name in _ROLES},
        chat_template=_chat_template(folder, config, additional),
        additional_templates=additional,
        named_tokens=named,
        unnamed_tokens=unnamed,
        declared_tokens=[declared[token_id] for token_id in sorted(declared)],
        legacy_tokens=[AddedToken(text, text in special) for text in sorted(legacy_ids, key=legacy_ids.__getitem__)],
        split_special_tokens=bool(config.get("split_special_tokens")),
        model_max_length=int(length) if isinstance(length, int | float) and 0 < length < math.inf else None,
    )


def _named_tokens(fields: dict[str, Any], folder: Path) -> dict[str, AddedToken]:
    names = [*_ROLES, *(name for name in fields if name.endswith("_token"))]
    found: dict[str, Any] = {name: fields.get(name) for name in names}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(fields.get(group), dict):
            found |= fields[group]
    return {name: _special_token(token, folder) for name, token in found.items() if _is_token(token)}


def _unnamed_tokens(fields: dict[str, Any], folder: Path) -> list[AddedToken]:
    lists = (fields.get(name) for name in ("extra_special_tokens", "additional_special_tokens"))
    tokens = [token for listed in lists if isinstance(listed, list) for token in listed]
    return [_special_token(token, folder) for token in tokens if _is_token(token)]


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _special_token(token: str | dict[str, Any], folder: Path) -> AddedToken:
    fields = token if isinstance(token, dict) else {"content": token}
    return _typed({**fields, "special": True}, AddedToken, f"{folder}: the special token {fields['content']}")


def _chat_template(folder: Path, config: dict[str, Any], additional: dict[str, str]) -> str | dict[str, str] | None:
    path = folder / "chat_template.jinja"
    if path.is_file():
        return {"default": _read_text(path), **additional} if additional else _read_text(path)
    found = _read_optional(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
    if found is None or isinstance(found, str):
        return found
    try:
        pairs = found.items() if isinstance(found, dict) else [(entry["name"], entry["template"]) for entry in found]
        return {name: str(template) for name, template in pairs}
    except (KeyError, TypeError):
        raise PackageError(f"{folder}: chat_template is neither a string nor a list of named templates") from None


def _typed(value: Any, kind: Any, place: str | Path) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise PackageError(f"{place}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise PackageError(f"{path}: cannot be read: {error}") from None


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
