import json
from dataclasses import FrozenInstanceError, asdict
from pathlib import Path

import onnx
import pytest

from accel import LLM
from accel.api import loading
from accel.api.descriptor import describe
from tests.conftest import TINY_OPTIONS
from tests.tiny_models import VOCAB, save, tiny_model

TEXT = {"text_encode", "token_decode", "chat_format", "stop_tokens"}
PAGED = {"mixed_embedding_prefill", "named_activations", "xray_kv", "sequence_state_switch", "batch_decode"}
ANY_DECODER = {"init", "autoregressive_decode", "profile", "generation_policy"}


def descriptor_of(folder, **options):
    llm = LLM(folder, **TINY_OPTIONS | options)
    descriptor = describe(llm._package, llm._engine)
    assert not llm._engine.is_compiled
    return descriptor


def test_a_chat_model_has_every_capability_of_a_decoder(tiny):
    descriptor = descriptor_of(tiny)
    assert (descriptor.role, set(descriptor.capabilities)) == ("decoder", ANY_DECODER | TEXT | PAGED)
    assert json.loads(json.dumps(asdict(descriptor)))["context_length"] == 2048
    with pytest.raises(FrozenInstanceError):
        descriptor.role = "encoder"
    manual = (Path(__file__).parents[2] / "docs/sequences.md").read_text()
    assert all(f"`{name}`" in manual for name in descriptor.capabilities)


def test_sizes_follow_the_graph_and_the_options(tmp_path):
    folder = tiny_model(tmp_path, head_size=(16, 32))
    descriptor = descriptor_of(folder, dtype="bfloat16", max_model_len=100)
    assert (descriptor.role, set(descriptor.capabilities)) == ("decoder", ANY_DECODER | PAGED)
    assert (descriptor.context_length, descriptor.vocab_size, descriptor.embedding_size) == (100, VOCAB, 32)
    assert descriptor.state_bytes_per_token == 2 * 2 * (16 + 32) * 2  # keys and values, heads, sizes, bytes


def test_a_dense_model_has_no_sequences(tmp_path):
    descriptor = descriptor_of(tiny_model(tmp_path, "primitives", quirk="alibi"), max_model_len=32)
    assert (set(descriptor.capabilities), descriptor.embedding_size) == (ANY_DECODER, None)
    assert descriptor.state_bytes_per_token == 2 * 2 * (16 + 16) * 4


def test_a_graph_without_a_cache_is_an_encoder(tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }'
    descriptor = describe(loading.open_model(save(onnx.parser.parse_model(text), tmp_path / "model.onnx")), None)
    assert (descriptor.role, descriptor.vocab_size) == ("encoder", None)
    assert descriptor.capabilities == ("init", "encoder_output", "profile")


def test_a_vision_language_package_is_combined(shared):
    descriptor = describe(loading.open_model(shared / "conformance/vlm"), None)
    assert descriptor.role == "combined"
    assert {"raw_image_encoder", "autoregressive_decode"} <= set(descriptor.capabilities)
