import json

import pytest

from accel.convert import convert
from accel.text import load_tokenizer

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "a", "b", "▁a", "▁b", "DEF", "G", "HI", "J"]


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return load_tokenizer(convert("tiny", tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def piece_folder(tmp_path):
    """A tokenizer built like Llama 2's: it adds BOS, falls back to bytes, and strips the first space when decoding."""
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spaces_in = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    spaces_out = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    description = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<unk>",
        },
        "added_tokens": [{"id": i, "content": token, **flags} for i, token in enumerate(PIECES[:3])],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces_in]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [spaces_out, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(PIECES)},
            "merges": [["▁", "a"], ["▁", "b"]],
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    config = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "pad_token": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>", "unk_token": "<unk>"}))
    return tmp_path


@pytest.fixture
def pieces(piece_folder):
    return load_tokenizer(piece_folder)
