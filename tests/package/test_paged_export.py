"""A graph with `PagedAttention`, wired as onnxruntime-genai's builder does it, against NumPy."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from accel import LLM, UnsupportedError
from accel.convert import convert
from tests.convert.checkpoints import BASE, make_weights, reference_logits, write_checkpoint
from tests.engine.checks import greedy, ids, random_prompts

TABLES = {
    "cumulative_sequence_lengths": ["batch + 1"],
    "past_sequence_lengths": ["batch"],
    "block_table": ["batch", "n"],
}


def paged_export(folder, slot_mapping=""):
    """A converted Llama with its tokens in one axis, its caches in blocks, and logits for chosen rows."""
    package = convert(write_checkpoint(folder / "checkpoint"), folder / "package")
    (package / "inference_metadata.yaml").unlink()
    model = onnx.load(package / "model.onnx", load_external_data=False)
    graph = model.graph
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        node.op_type = "PagedAttention"
        node.input[5:] = [*TABLES, *node.input[7:9], slot_mapping]
    *body, head = (node for node in graph.node if not {"attention_mask", "lengths", "mask_shape"} & set(node.input))
    body = [node for node in body if node.output[0] not in ("seqlens_k", "total_sequence_length")]
    chosen = helper.make_node("Gather", [head.input[0], "logits_indices"], ["chosen"], axis=0)
    head.input[0] = "chosen"

    port, blocks = helper.make_tensor_value_info, ["blocks", 256, 2, 16]
    inputs = [port("input_ids", TensorProto.INT64, ["tokens"]), port("logits_indices", TensorProto.INT32, ["rows"])]
    inputs += [port(name, TensorProto.INT32, shape) for name, shape in TABLES.items()]
    inputs += [port(x.name, TensorProto.FLOAT, blocks) for x in graph.input[2:]]
    outputs = [port("logits", TensorProto.FLOAT, ["rows", 50]), *(port(x.name, 1, blocks) for x in graph.output[1:])]
    graph.CopyFrom(helper.make_graph([*body, chosen, head], "paged", inputs, outputs, graph.initializer))
    onnx.save(model, package / "model.onnx")
    return package


def test_it_takes_the_served_path(tmp_path):
    llm, prompts = LLM(paged_export(tmp_path), max_num_seqs=4, max_num_batched_tokens=8), random_prompts(0, [1, 13], 50)
    assert llm._engine.model.path == "served"
    for prompt, tokens in zip(prompts, ids(llm.generate(prompts, greedy(5))), strict=True):
        logits = reference_logits(BASE, make_weights(BASE), prompt + tokens[:-1])
        np.testing.assert_array_equal(logits[-5:].argmax(1), tokens)


def test_a_slot_mapping_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="slot_mapping"):
        LLM(paged_export(tmp_path, slot_mapping="past_sequence_lengths"))
