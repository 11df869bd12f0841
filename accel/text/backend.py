"""A tokenizer of the `tokenizers` library, whose interface changed at its release 1.0."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from accel.errors import PackageError
from accel.text.tokenizer_files import AddedToken, TokenizerFiles


def load_backend(path: Path, files: TokenizerFiles) -> tuple[Any, dict[str, bool]]:
    """The tokenizer in `path` with the tokens that `files` add, and the options to encode with."""
    try:
        loaded: Any = tokenizers.Tokenizer.from_file(str(path))
        backend = _ready(loaded)
        missing = _tokens_to_add(backend, files)
        if missing:
            loaded.add_tokens([_library_token(token) for token in missing])
            backend = _ready(loaded)
    except Exception as error:  # the library raises nothing narrower
        raise PackageError(f"{path}: not a tokenizer that tokenizers {tokenizers.__version__} reads: {error}") from None
    if not files.split_special_tokens:
        return backend, {}
    if backend is not loaded:
        return backend, {"encode_special_tokens": True}
    backend.encode_special_tokens = True
    return backend, {}


def added_tokens(backend: Any) -> dict[int, Any]:
    """The library's `AddedToken` for each id that has one."""
    return dict(backend.added_tokens) if hasattr(backend, "added_tokens") else backend.get_added_tokens_decoder()


def _ready(loaded: Any) -> Any:
    if hasattr(loaded, "compile"):  # from 1.0, what is loaded is only a description
        loaded.truncation = loaded.padding = None
        return loaded.compile()
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def _tokens_to_add(backend: Any, files: TokenizerFiles) -> list[AddedToken]:
    """What the files list and tokenizer.json lacks or flags otherwise, in the order in which transformers adds it."""
    present = {token.content: token for token in added_tokens(backend).values()}
    named = {token.content for token in files.named_tokens.values()}
    tokens = {}
    for token in files.declared_tokens:
        if repr(_library_token(token)) != repr(present.get(token.content)):
            tokens[token.content] = msgspec.structs.replace(token, special=token.special or token.content in named)
    for token in (*files.legacy_tokens, *files.named_tokens.values(), *files.unnamed_tokens):
        if token.content and token.content not in present:
            tokens.setdefault(token.content, token)
    return list(tokens.values())


def _library_token(token: AddedToken) -> Any:
    flags = msgspec.structs.asdict(token)
    if token.normalized is None:
        flags["normalized"] = not token.special
    return tokenizers.AddedToken(flags.pop("content"), **flags)
