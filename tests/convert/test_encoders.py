"""Each family with an encoder, saved by transformers and converted, against that model on onnxruntime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

from accel.convert import convert
from accel.convert.encoders import ENCODER_FAMILIES
from accel.convert.encoders.positions import Buckets
from tests.peers import require

pytestmark = pytest.mark.slow

BERT = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
BERT |= {"max_position_embeddings": 40, "num_labels": 3}
BART = {"vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 40}
BART |= {"decoder_ffn_dim": 24, "encoder_attention_heads": 4, "decoder_attention_heads": 2}
T5 = {"vocab_size": 96, "d_model": 32, "d_kv": 16, "num_heads": 3, "d_ff": 40, "num_layers": 1, "num_decoder_layers": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "head_dim": 16} | TOKENS
TEXT |= {"model_type": "llama", "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
IDEFICS = {"text_config": TEXT, "vision_config": VISION, "image_token_id": 95, "pad_token_id": 0}
SETTINGS = {
    "bart": BART | {"max_position_embeddings": 40},
    "bert": BERT,
    "distilbert": {"vocab_size": 96, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 40, "num_labels": 3},
    "idefics3": IDEFICS,
    "mpnet": BERT,
    "mt5": T5,
    "roberta": BERT | {"type_vocab_size": 1},
    "smolvlm": IDEFICS | {"scale_factor": 4, "tie_word_embeddings": True},
    "t5": T5,
    "whisper": BART | TOKENS | {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
    "xlm-roberta": BERT | {"hidden_act": "gelu_new", "layer_norm_eps": 1e-2},
}
IDS = np.random.default_rng(0).integers(3, 95, (2, 23))
MASK = (np.arange(23) < np.array([[23], [9]])).astype(np.int64)


def saved_model(folder, family, auto_class, **settings):
    torch, transformers = require("torch"), require("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SETTINGS[family] | settings)))
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager").eval()
    model.requires_grad_(False)
    for weight in (*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(0))):
        weight.add_(torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.12))
    model.save_pretrained(folder)
    return model


def tensors(**arrays):
    return {name: require("torch").tensor(array) for name, array in arrays.items()}


def run(path, **feed):
    """The outputs for those of `feed` that the graph takes. A cache that is not given is empty."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options)
    batch = len(next(iter(feed.values())))
    for port in session.get_inputs():
        if port.name.startswith("past"):
            feed.setdefault(port.name, np.zeros((batch, port.shape[1], 0, port.shape[3]), np.float32))
    outputs = session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})
    return dict(zip((port.name for port in session.get_outputs()), outputs, strict=True))


def decoded_logits(package, ids, **memory):
    """A prompt, then one token and then several from the cache."""
    onnx.checker.check_model(package / "model.onnx", full_check=True)
    rows, caches = [], {}
    for start, end in ((0, 14), (14, 15), (15, ids.shape[1])):
        positions = np.tile(np.arange(start, end), (len(ids), 1))
        outputs = run(package / "model.onnx", input_ids=ids[:, start:end], position_ids=positions, **memory, **caches)
        rows.append(outputs.pop("logits"))
        caches = {name.replace("present", "past_key_values"): cache for name, cache in outputs.items()}
    return np.concatenate(rows, 1)


def check_text_to_text(model, package):
    memory = run(package / "encoder_model.onnx", input_ids=IDS, attention_mask=MASK)["last_hidden_state"]
    expected = model(**tensors(input_ids=IDS, attention_mask=MASK, decoder_input_ids=IDS[::-1].copy()))
    np.testing.assert_allclose(memory[MASK > 0], expected.encoder_last_hidden_state.numpy()[MASK > 0], atol=2e-4)
    logits = decoded_logits(package, IDS[::-1], encoder_hidden_states=memory, encoder_attention_mask=MASK)
    np.testing.assert_allclose(logits, expected.logits, atol=2e-4)


def test_every_family_is_tested():
    assert set(SETTINGS) == set(ENCODER_FAMILIES)


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "scale_embedding": True}], ids=str)
def test_whisper(tmp_path, settings):
    model = saved_model(tmp_path / "checkpoint", "whisper", "AutoModelForSpeechSeq2Seq", **settings)
    package = convert(tmp_path / "checkpoint", tmp_path / "package")
    features = np.random.default_rng(0).normal(size=(2, 8, 20)).astype(np.float32)
    expected = model(**tensors(input_features=features, decoder_input_ids=IDS))
    memory = run(package / "encoder_model.onnx", input_features=features)["last_hidden_state"]
    np.testing.assert_allclose(memory, expected.encoder_last_hidden_state, atol=2e-4)
    np.testing.assert_allclose(decoded_logits(package, IDS, encoder_hidden_states=memory), expected.logits, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("mt5", {}),
        ("bart", {}),
        ("bart", {"scale_embedding": True, "activation_function": "relu", "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_text_to_text(tmp_path, family, settings):
    model = saved_model(tmp_path / "checkpoint", family, "AutoModelForSeq2SeqLM", **settings)
    check_text_to_text(model, convert(tmp_path / "checkpoint", tmp_path / "package"))


def test_flan_t5_as_transformers_4_saved_it(tmp_path):
    saved_model(folder := tmp_path / "checkpoint", "t5", "AutoModelForSeq2SeqLM", feed_forward_proj="gated-gelu")
    config = T5 | {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["shared.weight"][::-1] / 4
    weights["encoder.embed_tokens.weight"] = weights["decoder.embed_tokens.weight"] = weights["shared.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    model = require("transformers").AutoModelForSeq2SeqLM.from_pretrained(folder).requires_grad_(False)
    check_text_to_text(model, convert(folder, tmp_path / "package"))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("total", "distance"), [(32, 128), (16, 20), (64, 256), (128, 4096), (32, 64), (10, 50)])
def test_each_distance_has_the_bucket_of_transformers(total, distance, is_causal):
    bucket = require("transformers.models.t5.modeling_t5").T5Attention._relative_position_bucket
    offsets = np.arange(-2 * distance, 2 * distance)
    found = Buckets(total, distance).by_offset(is_causal)[offsets.clip(-distance, distance) + distance]
    assert found.tolist() == bucket(require("torch").tensor(offsets), not is_causal, total, distance).tolist()


@pytest.mark.parametrize(
    ("family", "auto_class"),
    [
        *((family, "AutoModelForSequenceClassification") for family in ("bert", "roberta", "distilbert", "mpnet")),
        *((family, "AutoModelForMaskedLM") for family in ("bert", "xlm-roberta", "distilbert")),
        *((family, "AutoModel") for family in ("bert", "mpnet")),
        ("t5", "AutoModelForTextEncoding"),
    ],
)
def test_an_encoder_alone(tmp_path, family, auto_class):
    model = saved_model(tmp_path / "checkpoint", family, auto_class)
    graph = convert(tmp_path / "checkpoint", tmp_path / "package") / "model.onnx"
    onnx.checker.check_model(graph, full_check=True)
    feed = {"input_ids": IDS, "attention_mask": MASK} | ({"token_type_ids": IDS % 2} if family == "bert" else {})
    outputs = run(graph, **{"token_type_ids": 0 * IDS} | feed)
    if "Classification" in auto_class:
        np.testing.assert_allclose(outputs["logits"], model(**tensors(**feed)).logits, atol=2e-4)
    else:
        expected = (model.base_model if "LM" in auto_class else model)(**tensors(**feed)).last_hidden_state.numpy()
        np.testing.assert_allclose(outputs["last_hidden_state"][MASK > 0], expected[MASK > 0], atol=2e-4)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_images_among_tokens(tmp_path, family):
    model = saved_model(tmp_path / "checkpoint", family, "AutoModelForImageTextToText")
    package = convert(tmp_path / "checkpoint", tmp_path / "package")
    onnx.checker.check_model(package / "vision_encoder.onnx", full_check=True)
    pixels = np.random.default_rng(0).normal(size=(1, 3, 3, 16, 16)).astype(np.float32)
    features = run(package / "vision_encoder.onnx", pixel_values=pixels)["image_features"].reshape(-1, 32)
    ids = IDS[:1].copy()
    ids[0, 2 : 2 + len(features)] = 95
    embeddings = run(package / "embed_tokens.onnx", input_ids=ids)["inputs_embeds"]
    embeddings[ids == 95] = features
    logits = run(package / "model.onnx", inputs_embeds=embeddings, attention_mask=MASK[:1])["logits"]
    np.testing.assert_allclose(logits, model(**tensors(input_ids=ids, pixel_values=pixels)).logits, atol=2e-4)
