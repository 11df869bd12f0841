"""The text side of a package: a checkpoint's own files, or a small byte-level tokenizer for random weights."""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel.convert.bpe import build_bpe_tokenizer
from accel.convert.config import read_json
from accel.convert.vocabularies import build_encoder_tokenizer, special_token_entries
from accel.errors import PackageError
from accel.package import layout
from accel.package.side_files import SIDE_FILES, WORD_PIECES, module_files

log = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
_VOCABULARIES = (*layout.BPE_FILES, WORD_PIECES)
TEXT_FILES = (*layout.TOKENIZER_FILES, *_VOCABULARIES, GENERATION_CONFIG)

_SPECIAL = {"pad": "<pad>", "bos": "<s>", "eos": "</s>"}
_OPENING = "decoder_start_token_id", "forced_bos_token_id", "forced_decoder_ids"
_TokenizerBuilder = Callable[[Path, dict[str, Any], str], dict[str, Any] | None]
_MERGES = 61  # which makes 320 tokens
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)


def text_sources(folder: Path) -> list[Path]:
    """The files of a checkpoint that the text side of its package is made from."""
    templates = sorted(folder.glob(f"{layout.TEMPLATE_FOLDER}/*.jinja"))
    return [path for path in (*(folder / name for name in TEXT_FILES), *templates) if path.is_file()]


def side_sources(folder: Path) -> list[Path]:
    """The files of a checkpoint that say how media is prepared, how states are pooled and what the labels are."""
    names = "config.json", *SIDE_FILES, *module_files(folder)
    return [folder / name for name in names if (folder / name).is_file()]


def encoder_text_files(folder: Path, config: dict[str, Any]) -> dict[str, bytes]:
    """The files to write for a model with an encoder, whose package needs the side files too."""
    files = checkpoint_text_files(folder, config, build_encoder_tokenizer)
    generation = json.loads(files[GENERATION_CONFIG])
    # As in transformers, config.json speaks for generation only where there is no file for that.
    keys = _OPENING[:1] if (folder / GENERATION_CONFIG).is_file() else _OPENING
    generation |= {key: config[key] for key in keys if generation.get(key) is None and config.get(key) is not None}
    side = {path.relative_to(folder).as_posix(): path.read_bytes() for path in side_sources(folder)}
    return files | {GENERATION_CONFIG: _json(generation)} | side


def checkpoint_text_files(
    folder: Path, config: dict[str, Any], build_tokenizer: _TokenizerBuilder = build_bpe_tokenizer
) -> dict[str, bytes]:
    """The files to write. The generation config is given the special token ids that only `config` has."""
    copied = [path for path in text_sources(folder) if path.name not in _VOCABULARIES]
    parsed = {path.name: read_json(path) for path in copied if path.suffix == ".json"}
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in copied}
    if "tokenizer.json" not in files:
        built = build_tokenizer(folder, parsed.get("tokenizer_config.json", {}), config["model_type"])
        if built is not None:
            files["tokenizer.json"] = _json(built)
        else:
            advice = layout.why_no_tokenizer([path.name for path in folder.iterdir()])
            log.warning("%s has no tokenizer.json, so the package will take and give token ids only%s", folder, advice)
    generation = parsed.get(GENERATION_CONFIG, {})
    for key in (f"{role}_token_id" for role in _SPECIAL):
        if generation.get(key) is None and config.get(key) is not None:
            generation[key] = config[key]
    return files | {GENERATION_CONFIG: _json(generation)}


def byte_level_text_files(vocabulary: int) -> dict[str, bytes]:
    """Three special tokens, the 256 bytes and some pairs of letters; no files if the vocabulary is smaller."""
    tokens = [*_SPECIAL.values(), *_byte_symbols()]
    if vocabulary < len(tokens):
        return {}
    merges = list(itertools.product("Ġetaoins", "etaoinsr"))[: min(_MERGES, vocabulary - len(tokens))]
    tokens += map("".join, merges)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": special_token_entries((token, i) for i, token in enumerate(_SPECIAL.values())),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    }
    return {
        "tokenizer.json": _json(tokenizer),
        "tokenizer_config.json": _json({f"{role}_token": token for role, token in _SPECIAL.items()}),
        "chat_template.jinja": _CHAT_TEMPLATE.encode(),
        GENERATION_CONFIG: _json({f"{role}_token_id": i for i, role in enumerate(_SPECIAL)}),
    }


def tokenizer_facts(files: dict[str, bytes], vocabulary: int, origin: Path) -> dict[str, Any] | None:
    """The manifest's `package.tokenizer`. Schema v1 has one id a role; the generation config has all stop tokens."""
    if "tokenizer.json" not in files:
        return None
    tokenizer, generation = json.loads(files["tokenizer.json"]), json.loads(files[GENERATION_CONFIG])
    try:
        model = tokenizer["model"]
        if isinstance(model["vocab"], dict):
            spellings = {i: token for token, i in model["vocab"].items()}
        else:
            spellings = {i: token for i, (token, _score) in enumerate(model["vocab"])}
        spellings |= {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
    except (KeyError, TypeError, ValueError):
        raise PackageError(f"{origin / 'tokenizer.json'}: has no vocabulary in the form of `tokenizers`") from None
    special = {}
    for role in _SPECIAL:
        ids = generation.get(f"{role}_token_id")
        first = ids[0] if isinstance(ids, list) and ids else ids
        if isinstance(first, int) and spellings.get(first):
            special[role] = {"id": first, "content": spellings[first]}
    return {
        "algorithm": str(model.get("type", "bpe")).lower(),
        "vocab_size": vocabulary,
        "byte_level": '"ByteLevel"' in json.dumps(tokenizer.get("decoder")),
        "artifacts": [{"location": name} for name in files if _is_of_the_tokenizer(name)],
        "special_tokens": special,
    }


def _is_of_the_tokenizer(name: str) -> bool:
    return name in layout.TOKENIZER_FILES or name.startswith(f"{layout.TEMPLATE_FOLDER}/")


def _byte_symbols() -> list[str]:
    """The byte-level alphabet: a visible Latin-1 character stands for itself, and the others count up from U+0100."""
    spare = map(chr, itertools.count(256))
    return [char if char.isprintable() and char != " " else next(spare) for char in map(chr, range(256))]


def _json(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
