"""What goes into the package of a model with an encoder besides its arithmetic, and what is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from accel.cache import PACKAGE_RECORD
from accel.convert import cached_conversion, convert
from accel.convert.config import Config
from accel.convert.encoders import encoder_recipe
from accel.convert.weights import FLOAT32, random_tensors
from accel.errors import PackageError, UnsupportedError
from accel.text import load_tokenizer
from tests.convert.checkpoints import BASE, make_weights, write_checkpoint
from tests.convert.test_encoders import IDS, MASK, SETTINGS, run
from tests.peers import require
from tests.text.bpe_files import BYTES

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "Café", "##s", "!", "中", "文", "the"]
TEXTS = "Cafés! the 中文 zebra", " the [MASK] <mask> the"


def checkpoint_of(folder, family, **fields):
    config = {"model_type": family, **SETTINGS[family]}
    drawn = encoder_recipe(Config(config, folder)).used_weights(random_tensors(FLOAT32, 0))
    weights = {name: tensor.load() for name, tensor in drawn.items()}
    return write_checkpoint(folder, config | fields, weights)


def dump(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))


def files_of(package):
    return {path.name: path.read_bytes() for path in package.rglob("*") if path.is_file() and path.name[0] != "."}


def left_out(caplog):
    return [text.split("converts without ")[1] for text in caplog.messages if "converts without " in text]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE", str(tmp_path / "cache"))


def test_the_files_for_pooling_are_copied_and_followed(tmp_path):
    folder = checkpoint_of(tmp_path / "checkpoint", "bert")
    names = "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"
    for name in names:
        dump(folder / name, {"name": name})
    dump(folder / "modules.json", [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")])
    package = cached_conversion(folder)
    for name in (*names, "modules.json", "config.json"):
        assert (package / name).read_bytes() == (folder / name).read_bytes()
    dump(folder / "1_Pooling/config.json", {"pooling_mode": "cls"})
    assert (cached_conversion(folder) / "1_Pooling/config.json").read_text() == '{"pooling_mode": "cls"}'


@pytest.mark.parametrize(
    ("modules", "message"), [([{"path": "../other"}], "outside the package"), ({"path": ""}, "list of modules")]
)
def test_modules_that_cannot_be_followed_are_refused(tmp_path, modules, message):
    dump(checkpoint_of(tmp_path / "checkpoint", "bert") / "modules.json", modules)
    with pytest.raises(PackageError, match=f"modules.json.*{message}"):
        convert(tmp_path / "checkpoint", tmp_path / "out")


def test_an_encoder_in_the_cache_is_kept_if_whole_and_else_converted_again(tmp_path):
    package = cached_conversion(folder := checkpoint_of(tmp_path / "checkpoint", "whisper"))
    whole, weights = files_of(package), package / "encoder_model.onnx.data"
    written = weights.stat().st_ctime_ns
    (package / PACKAGE_RECORD).unlink()
    assert cached_conversion(folder) == package and weights.stat().st_ctime_ns == written
    weights.write_bytes(bytes(weights.stat().st_size))
    assert files_of(cached_conversion(folder)) == whole


@pytest.mark.parametrize(("generation", "forced"), [(None, 7), ({"eos_token_id": 2}, None)])
def test_config_json_says_how_the_decoder_starts(tmp_path, generation, forced):
    folder = checkpoint_of(tmp_path / "checkpoint", "bart", decoder_start_token_id=2, forced_bos_token_id=7)
    if generation:
        dump(folder / "generation_config.json", generation)
    written = json.loads((convert(folder, tmp_path / "out") / "generation_config.json").read_text())
    assert (written["decoder_start_token_id"], written.get("forced_bos_token_id")) == (2, forced)


def test_an_old_bert_converts_as_a_new_one_and_names_what_it_leaves_out(tmp_path, caplog):
    new = checkpoint_of(tmp_path / "new", "bert")
    weights = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for name, weight in load_file(new / "model.safetensors").items()
    }
    weights |= {name: np.ones(3, np.float32) for name in ("bert.pooler.dense.bias", "cls.predictions.bias")}
    old = checkpoint_of(tmp_path / "old", "bert")
    save_file(weights | {"bert.embeddings.position_ids": np.arange(40)[None]}, old / "model.safetensors")
    assert files_of(convert(old, tmp_path / "a")) == files_of(convert(new, tmp_path / "b"))
    assert [text.split("such as ")[1] for text in left_out(caplog)] == ["'pooler.dense.bias'", "'cls.predictions.bias'"]


def test_a_decoder_without_its_vision_encoder_says_so(tmp_path, caplog):
    weights = make_weights(BASE) | {"vision_tower.patch.weight": np.ones(3, np.float32)}
    convert(write_checkpoint(tmp_path / "checkpoint", BASE, weights), tmp_path / "out")
    (text,) = left_out(caplog)
    assert text == "the vision encoder, so it takes no images: 1 tensor(s), such as 'vision_tower.patch.weight'"


@pytest.mark.parametrize(
    ("family", "fields", "error", "message"),
    [
        ("bert", {"architectures": ["BertForTokenClassification"]}, UnsupportedError, "is BertForTokenClassification"),
        ("bert", {"architectures": ["BertForSequenceClassification"]}, PackageError, "pooler.dense.weight.*lacks"),
        ("bert", {"position_embedding_type": "relative_key"}, UnsupportedError, "is 'relative_key'"),
        ("bert", {"is_decoder": True}, UnsupportedError, "is_decoder is True"),
        ("bert", {"num_attention_heads": 3}, PackageError, "hidden_size is no multiple of num_attention_heads"),
        ("bert", {"num_hidden_layers": 1}, UnsupportedError, "no place for 16 tensor"),
        ("bart", {"architectures": ["BartForSequenceClassification"]}, UnsupportedError, "is BartForSequence"),
        ("t5", {"tie_word_embeddings": False}, PackageError, "lm_head.weight.*lacks"),
        ("t5", {"relative_attention_max_distance": 2}, PackageError, "8 relative attention buckets"),
        ("t5", {"feed_forward_proj": "gated-mish"}, UnsupportedError, "is 'mish'"),
        ("whisper", {"quantization_config": {"bits": 4}}, UnsupportedError, "quantization_config"),
        ("whisper", {"num_mel_bins": 9}, PackageError, r"conv1.weight' has shape \(32, 8, 3\)"),
        ("idefics3", {"scale_factor": 3}, PackageError, "no multiple of scale_factor"),
        ("idefics3", {"vision_config": None}, PackageError, "vision_config"),
    ],
    ids=str,
)
def test_what_does_not_convert_is_named(tmp_path, family, fields, error, message):
    with pytest.raises(error, match=message):
        convert(checkpoint_of(tmp_path / "checkpoint", family, **fields), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_random_weights_are_for_decoders(tmp_path):
    with pytest.raises(UnsupportedError, match="pass the checkpoint's folder"):
        convert(checkpoint_of(tmp_path / "checkpoint", "bert") / "config.json", tmp_path / "out")


def test_a_float16_encoder_is_near_the_float32_one(tmp_path):
    folder = checkpoint_of(tmp_path / "checkpoint", "mpnet")
    graphs = (convert(folder, tmp_path / dtype, dtype=dtype) / "model.onnx" for dtype in ("float16", "float32"))
    narrow, wide = (run(graph, input_ids=IDS, attention_mask=MASK)["last_hidden_state"] for graph in graphs)
    assert narrow.dtype == np.float16
    np.testing.assert_allclose(narrow, wide, atol=2e-2)


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_vocabulary_of_word_pieces_becomes_a_tokenizer(tmp_path, start, newline):
    folder = checkpoint_of(tmp_path / "checkpoint", "bert")
    (folder / "vocab.txt").write_bytes((start + newline.join(PIECES) + newline).encode())
    (encoded,) = load_tokenizer(convert(folder, tmp_path / "out")).encode_inputs([("Cafés!", "[PAD] zebra")])
    assert encoded == ([2, 5, 7, 8, 3, 0, 1, 3], [0, 0, 0, 0, 0, 1, 1, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("distilbert", {"do_lower_case": False, "tokenize_chinese_chars": False}),
        ("roberta", {}),
        ("bart", {}),
    ],
    ids=str,
)
def test_a_built_tokenizer_is_that_of_transformers(tmp_path, family, settings):
    folder = checkpoint_of(tmp_path / "checkpoint", family)
    (folder / "vocab.txt").write_text("\n".join(PIECES), encoding="utf-8")
    symbols = ["<s>", "<pad>", "</s>", "<unk>", *BYTES, "th", "the", "<mask>"]
    dump(folder / "vocab.json", {symbol: index for index, symbol in enumerate(symbols)})
    (folder / "merges.txt").write_text("#version: 0.2\nt h\nth e\n")
    dump(folder / "tokenizer_config.json", settings)
    expected = require("transformers").AutoTokenizer.from_pretrained(folder)
    package = convert(folder, tmp_path / "out")
    assert load_tokenizer(package).encode(TEXTS[0]) == expected(TEXTS[0]).input_ids
    assert load_tokenizer(package).encode_inputs([TEXTS])[0][0] == expected(*TEXTS).input_ids
