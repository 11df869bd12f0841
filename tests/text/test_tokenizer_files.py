"""A folder gives the tokens and prompts that it gives in transformers, before and after conversion."""

import json
import shutil

import pytest

from accel.convert import convert
from accel.errors import PackageError
from accel.text import load_tokenizer
from tests.convert.checkpoints import BASE, write_checkpoint
from tests.peers import require

CHAT, TOOLS = [{"role": "user", "content": "a"}], [{"name": "f"}]
TEXTS = ["the rain's 1234 e\u0301 in 日本\n\n  so", "<s> a <|tool|> b<|image|> in </s> a"]
SPECIAL = {"special": True, "normalized": False}
FILES = {
    "declared tokens": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "321": {"content": "<|image|>", "special": False},
                "320": {"content": "<|tool|>", **SPECIAL},
                "2": {"content": "</s>", "rstrip": True, **SPECIAL},
            },
            "eos_token": "</s>",
        }
    },
    "added_tokens.json": {
        "added_tokens.json": {"<|image|>": 321, "<|tool|>": 320},
        "tokenizer_config.json": {"additional_special_tokens": ["<|tool|>"]},
    },
    "a model's own names": {
        "tokenizer_config.json": {"tool_token": "<|tool|>", "extra_special_tokens": {"image_token": "<|image|>"}}
    },
    "names in a group": {"tokenizer_config.json": {"model_specific_special_tokens": {"image_token": "<|image|>"}}},
    "an ordinary token as EOS": {"tokenizer_config.json": {"eos_token": "in"}},
    "files that disagree": {
        "tokenizer_config.json": {"eos_token": "</s>"},
        "special_tokens_map.json": {"eos_token": {"content": "<pad>"}},
    },
    "split special tokens": {"tokenizer_config.json": {"split_special_tokens": True, "model_max_length": 77}},
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def checkpoint(tiny, tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint", BASE | {"vocab_size": 328})
    shutil.copy(tiny / "tokenizer.json", folder)
    return folder


def assert_same_tokens(ours, theirs):
    for name in ("vocab_size", "vocab", "model_max_length", "sep_token_id", "mask_token"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert sorted(ours.all_special_ids) == sorted(theirs.all_special_ids)
    assert ours.get_added_vocab() == theirs.get_added_vocab()
    assert (tokens := ours.tokenize(TEXTS[0])) == theirs.tokenize(TEXTS[0])
    assert ours.convert_tokens_to_string(tokens) == theirs.convert_tokens_to_string(tokens)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ours.encode_batch([text])[0] == ids
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("case", FILES)
def test_special_and_added_tokens_match_transformers(checkpoint, tmp_path, case):
    write(checkpoint, FILES[case])
    theirs = require("transformers").PreTrainedTokenizerFast.from_pretrained(checkpoint)
    options = {"chat_template": "{{ eos_token }}|{{ tool_token }}|{{ image_token }}", "tokenize": False}
    for folder in (checkpoint, convert(checkpoint, tmp_path / "package")):
        ours = load_tokenizer(folder)
        assert_same_tokens(ours, theirs)
        assert (ours.eos_token_id, len(ours)) == (theirs.eos_token_id, len(theirs))
        assert ours.apply_chat_template(CHAT, **options) == theirs.apply_chat_template(CHAT, **options)


def test_what_a_stopped_job_recorded_stays_the_same(checkpoint):
    config = {"eos_token": "</s>", "image_token": "<pad>", "chat_template": "plain"}
    token_map = {"eos_token": "<pad>", "bos_token": "<s>"}
    write(checkpoint, {"tokenizer_config.json": config, "special_tokens_map.json": token_map})
    write(checkpoint, {"additional_chat_templates/tool_use.jinja": "tools"})
    tokenizer = load_tokenizer(checkpoint)
    assert list(tokenizer.special_tokens_map.items()) == [("bos_token", "<s>"), ("eos_token", "</s>")]
    assert tokenizer.chat_template == "plain"


@pytest.mark.parametrize(
    "default", [{"chat_template.jinja": "plain"}, {"tokenizer_config.json": {"chat_template": "plain"}}], ids=list
)
def test_additional_templates_are_carried_through_conversion(checkpoint, tmp_path, default):
    named = {"tool_use": "{{ tools[0].name }}", "rag": "rag"}
    write(checkpoint, default | {f"additional_chat_templates/{name}.jinja": text for name, text in named.items()})
    tokenizer = load_tokenizer(convert(checkpoint, tmp_path / "package"))
    choices = {}, {"tools": TOOLS}, {"chat_template": "rag"}
    assert [tokenizer.apply_chat_template(CHAT, tokenize=False, **x) for x in choices] == ["plain", "f", "rag"]


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_with_merges_is_converted(checkpoint, tmp_path, kind):
    model = json.loads((checkpoint / "tokenizer.json").read_text())["model"]
    (checkpoint / "tokenizer.json").unlink()
    merges = ["#version: 0.2", "1 2", *map(" ".join, model["merges"]), ""]  # only one kind lets digits merge
    config = {"tokenizer_class": kind, **dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"], "</s>")}
    write(checkpoint, {"vocab.json": model["vocab"] | {"12": 320}, "merges.txt": "\n".join(merges)})
    write(checkpoint, {"tokenizer_config.json": config, "added_tokens.json": {"<|tool|>": 321}})
    theirs = getattr(require("transformers"), kind).from_pretrained(checkpoint)
    assert_same_tokens(load_tokenizer(convert(checkpoint, tmp_path / "package")), theirs)


def test_a_vocabulary_that_we_do_not_read_is_named(checkpoint, tmp_path, caplog):
    (checkpoint / "tokenizer.json").rename(checkpoint / "tokenizer.model")
    convert(checkpoint, tmp_path / "package")
    assert "does not read tokenizer.model" in caplog.text
    with pytest.raises(PackageError, match=r"does not read tokenizer\.model.*save_pretrained"):
        load_tokenizer(checkpoint)


def test_a_bad_added_token_is_named(checkpoint):
    write(checkpoint, {"tokenizer_config.json": {"added_tokens_decoder": {"3": {"special": True}}}})
    with pytest.raises(PackageError, match=r"tokenizer_config\.json: added_tokens_decoder: .*content"):
        load_tokenizer(checkpoint)
