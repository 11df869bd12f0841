"""Builds the `tokenizer.json` of a checkpoint that was saved with only `vocab.json` and `merges.txt`.

Those files do not say how a text is split before merging. That comes with the tokenizer's class in transformers.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from accel.convert.config import read_json
from accel.errors import PackageError
from accel.package.layout import BPE_FILES

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FAMILY_CLASSES = {"qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}


def build_bpe_tokenizer(folder: Path, config: dict[str, Any], family: str) -> dict[str, Any] | None:
    """The contents of tokenizer.json, or None if the files, or `config` from tokenizer_config.json, are another kind's.

    Added tokens are left to the files that list them, which the package keeps.
    """
    vocab_path, merges_path = (folder / name for name in BPE_FILES)
    if not (vocab_path.is_file() and merges_path.is_file()):
        return None
    if config.get("add_bos_token") or config.get("add_eos_token"):
        return None
    kind = str(config.get("tokenizer_class") or _FAMILY_CLASSES.get(family)).removesuffix("Fast")
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "trim_offsets": True}
    steps: dict[str, Any]
    if kind == "GPT2Tokenizer":
        steps = {"pre_tokenizer": {**byte_level, "use_regex": True}}
    elif kind == "Qwen2Tokenizer":
        words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
        splitting = {"type": "Sequence", "pretokenizers": [words, {**byte_level, "use_regex": False}]}
        steps = {"normalizer": {"type": "NFC"}, "pre_tokenizer": splitting}
    else:
        return None
    model = {"type": "BPE", "vocab": read_json(vocab_path), "merges": read_merges(merges_path)}
    return {"version": "1.0", "added_tokens": [], **steps, "decoder": byte_level, "model": model}


def read_merges(path: Path) -> list[list[str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise PackageError(f"{path}: cannot be read: {error}") from None
    return [line.split(" ") for line in lines if line and not line.startswith("#version")]
