"""Builds the `tokenizer.json` of a model with an encoder that was saved with only its vocabulary."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accel.convert.bpe import build_bpe_tokenizer
from accel.errors import PackageError
from accel.package.side_files import WORD_PIECES

_BERT = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_ROBERTA = {"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}


def build_encoder_tokenizer(folder: Path, config: dict[str, Any], family: str) -> dict[str, Any] | None:
    """The contents of tokenizer.json, or None for another kind of tokenizer. `config` is tokenizer_config.json."""
    kind = str(config.get("tokenizer_class") or family).lower().removesuffix("fast").removesuffix("tokenizer")
    if kind in ("bert", "distilbert"):
        return _word_pieces(folder / WORD_PIECES, config) if (folder / WORD_PIECES).is_file() else None
    if kind not in ("roberta", "bart", "whisper", "gpt2"):
        return None
    plain = build_bpe_tokenizer(folder, config | {"tokenizer_class": "GPT2Tokenizer"}, family)
    if plain is None or kind in ("whisper", "gpt2"):
        return plain
    vocabulary = plain["model"]["vocab"]
    special = _special_tokens(_ROBERTA, config, vocabulary, folder / "vocab.json")
    framing = {"type": "RobertaProcessing", "sep": special["sep"], "cls": special["cls"], "trim_offsets": True}
    framing["add_prefix_space"] = bool(config.get("add_prefix_space"))
    return plain | {"added_tokens": special_token_entries(special.values()), "post_processor": framing}


def _word_pieces(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    try:
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except (OSError, UnicodeError) as error:
        raise PackageError(f"{path}: cannot be read: {error}") from None
    vocabulary = {piece: index for index, piece in enumerate(lines)}
    special = _special_tokens(_BERT, config, vocabulary, path)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": bool(config.get("tokenize_chinese_chars", True)),
        "strip_accents": None if config.get("strip_accents") is None else bool(config["strip_accents"]),
        "lowercase": bool(config.get("do_lower_case", True)),
    }
    splitting = {"unk_token": special["unk"][0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": special_token_entries(special.values()),
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": special["sep"], "cls": special["cls"]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **splitting, "vocab": vocabulary},
    }


def special_token_entries(tokens: Iterable[tuple[str, int]]) -> list[dict[str, Any]]:
    """The `added_tokens` of tokenizer.json for special tokens, each given as its text and its id."""
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    ids = dict(tokens)  # two roles may share a token
    return [{"id": ids[text], "content": text, **flags} for text in sorted(ids, key=ids.__getitem__)]


def _special_tokens(
    usual: dict[str, str], config: dict[str, Any], vocabulary: dict[str, int], path: Path
) -> dict[str, tuple[str, int]]:
    """The text and the id for each role."""
    special = {}
    for role, default in usual.items():
        token = config.get(f"{role}_token") or default
        text = str(token.get("content") if isinstance(token, dict) else token)
        if text in vocabulary:
            special[role] = text, vocabulary[text]
        elif role in ("cls", "sep", "unk"):
            raise PackageError(f"{path}: lacks the {role} token '{text}'")
    return special
