"""Seeded damage to each file of a package ends in a result or an `AccelError`, never in another exception."""

import contextlib
import json
import random

import onnx
import pytest
import yaml

from accel.errors import AccelError
from accel.package import bind_inputs, find_decoder, locate, missing_features, open_package, read_manifest
from tests.package.manifests import write
from tests.tiny_models import decoder_model, tiny_model

ROUNDS = 150
VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**40,
    10**30,
    0.5,
    "",
    "sum",
    "ids",
    "loop",
    "true",
    "..",
    [],
    [1],
    [[]],
    {},
    {"id": 1},
]
CONFIGS = {
    "genai_config.json": {
        "model": {
            "context_length": 64,
            "eos_token_id": [2],
            "decoder": {
                "filename": "model.onnx",
                "inputs": {"input_ids": "input_ids", "past_key_names": "past_key_values.%d.key"},
                "outputs": {"logits": "logits", "present_key_names": "present.%d.key"},
            },
        },
        "search": {"top_k": 1},
    },
    "tokenizer_config.json": {"eos_token": {"content": "e"}, "added_tokens_decoder": {"1": {"content": "e"}}},
    "inference_metadata.json": {
        "model": {"io": {"attention_mask_input": "attention_mask", "kv_inputs": [], "kv_outputs": []}},
        "package": {"tokenizer": {"special_tokens": {"eos": {"id": 2}}, "artifacts": [{"location": "tokenizer.json"}]}},
    },
}


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def damaged(document, rng):
    document = json.loads(json.dumps(document))
    parent, key = rng.choice(list(slots(document)))
    parent[key] = rng.choice(VALUES)
    return json.dumps(document)


def damage_graph(graph, rng):
    node, port = rng.choice(graph.node), rng.choice([*graph.input, *graph.output])
    names = ["", *(port.name for port in graph.input), *(tensor.name for tensor in graph.initializer)]
    match rng.randrange(8):
        case 0:
            node.input[:] = node.input[: rng.randrange(3)]
        case 1:
            node.input[:] = [rng.choice([name, rng.choice(names)]) for name in node.input]
        case 2:
            node.op_type = rng.choice(["Constant", "If", "Gather", "Concat", "Attention", "TensorScatter", "Mul"])
        case 3:
            for attribute in node.attribute:
                attribute.type = rng.randrange(15)
        case 4:
            del port.type.tensor_type.shape.dim[rng.randrange(4) :]
        case 5:
            port.type.tensor_type.ClearField(rng.choice(["shape", "elem_type"]))
        case 6:
            port.type.tensor_type.elem_type = rng.choice(graph.initializer).data_type = rng.randrange(40)
        case 7:
            rng.choice(graph.initializer).dims.append(rng.choice([-1, 0, 2, 2**62]))


def read(folder):
    with contextlib.suppress(AccelError):
        package = open_package(locate(folder))
        return find_decoder(package), package.eos_token_ids, package.generation, package.max_model_len


def test_manifests(tmp_path):
    path, rng, refused = write(tmp_path, {"schema_version": "v1.2"}), random.Random(0), 0
    document = yaml.safe_load(path.read_text())
    for _ in range(ROUNDS):
        path.write_text(damaged(document, rng))
        try:
            manifest = read_manifest(path)
            missing_features(manifest)
            bind_inputs(manifest, {"ids": [[1]]})
        except AccelError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_configs(tmp_path):
    folder, rng, results = tiny_model(tmp_path, layers=1), random.Random(0), []
    for _ in range(ROUNDS):
        victim = rng.choice(list(CONFIGS))
        for name, document in CONFIGS.items():
            (folder / name).write_text(damaged(document, rng) if name == victim else json.dumps(document))
        results.append(read(folder))
    assert any(results) and not all(results)


@pytest.mark.parametrize("options", [{"logits_to_keep": True}, {"form": "primitives", "merged": True}], ids=str)
def test_graphs(tmp_path, options):
    data, rng, results = decoder_model(layers=1, **options).SerializeToString(), random.Random(0), []
    for _ in range(ROUNDS):
        model = onnx.ModelProto.FromString(data)
        damage_graph(model.graph, rng)
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        results.append(read(tmp_path))
    assert any(results) and not all(results)
