"""The bytes that each token adds to a text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from accel.errors import UnsupportedError

# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_FALLBACK = re.compile("<0x[0-9A-Fa-f]{2}>")


def spelled_bytes(piece: str) -> bytes:
    """The bytes that a vocabulary entry spells, in the notation of byte fallback or of a byte-level vocabulary."""
    if _BYTE_FALLBACK.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    if all(character in _BYTE_OF for character in piece):
        return bytes(map(_BYTE_OF.__getitem__, piece))
    return piece.replace("▁", " ").encode()


def token_bytes(path: Path, special_tokens: Iterable[str], vocab_size: int) -> list[bytes]:
    """The bytes of each id; empty for special tokens and for ids without one.

    They are read from `tokenizer.json` at `path`, which all releases of tokenizers share.
    """
    description = json.loads(path.read_bytes())
    steps = list(_steps(description.get("decoder") or {"type": "none"}))
    kinds = [step["type"] for step in steps]
    for index, step in enumerate(steps):
        # Once the tokens are fused, Strip acts on the text's ends, and an output follows its prompt.
        known = step["type"] in ("ByteLevel", "ByteFallback", "Metaspace", "Fuse")
        known |= step["type"] == "Replace" and "String" in step["pattern"] and "ByteLevel" not in kinds
        known |= step["type"] == "Strip" and "Fuse" in kinds[:index] and not step.get("stop")
        if not known:
            raise UnsupportedError(
                f"{path}: structured output needs a byte-level or SentencePiece vocabulary, and this one's "
                f"decoder is {step['type']}"
            )

    model, vocab = description["model"], description["model"]["vocab"]
    pieces = {i: x for x, i in vocab.items()} if isinstance(vocab, dict) else dict(enumerate(x for x, _ in vocab))
    pieces |= {x["id"]: "" if x["special"] else x["content"] for x in description.get("added_tokens", ())}
    silent = {model.get("unk_token"), *special_tokens}
    pieces = {i: piece for i, piece in pieces.items() if piece not in silent and i != model.get("unk_id")}
    return [_decoded(pieces.get(token, ""), steps) for token in range(vocab_size)]


def _steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        yield decoder
    for inner in decoder.get("decoders", ()):
        yield from _steps(inner)


def _decoded(piece: str, steps: list[dict[str, Any]]) -> bytes:
    for step in steps:
        if step["type"] == "ByteLevel" and all(character in _BYTE_OF for character in piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if step["type"] == "ByteFallback" and _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if step["type"] == "Metaspace":
            piece = piece.replace(step["replacement"], " ")
        elif step["type"] == "Replace":
            piece = piece.replace(step["pattern"]["String"], step["content"])
    return piece.encode()
