"""A one-layer text encoder with each kind of output, and the files that lie beside one."""

import json

import numpy as np
import onnx
import onnxruntime

from tests.package.builder import Builder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"the cat dog sat ran on a mat far query: nan".split()]  # noqa: SIM905
CLS, SEP, WIDTH, POSITIONS = 2, 3, 16, 24
INPUTS = "input_ids", "attention_mask", "token_type_ids"


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_encoder(folder, outputs=("last_hidden_state",), labels=1, **config):
    """The word `nan` has an embedding of NaNs."""
    g = Builder()
    table = np.random.default_rng(0).standard_normal((len(WORDS), WIDTH))
    table[WORDS.index("nan")] = np.nan
    places = g.Range(np.int64(0), g.size("input_ids", np.int64(1)), np.int64(1))
    x = g.Add(g.Gather(g.constant(table), "input_ids"), g.Gather(g.weight("types", 2, WIDTH), "token_type_ids"))
    x = g.Add(x, g.Gather(g.weight("positions", POSITIONS, WIDTH), places))
    q, k, v = (g.MatMul(x, g.weight(name, WIDTH, WIDTH)) for name in "qkv")
    q, k, v = (g.Transpose(g.Reshape(part, [0, 0, 1, WIDTH]), perm=[0, 2, 1, 3]) for part in (q, k, v))
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze("attention_mask", [1, 2]), to=onnx.TensorProto.FLOAT)), -1e9)
    scores = g.Add(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.25), bias)
    mixed = g.Reshape(g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    states = g.Add(x, mixed)
    first = g.Gather(states, np.int64(0), axis=1)
    made = {
        "last_hidden_state": (states, ["batch", "tokens", WIDTH]),
        "pooler_output": (g.Tanh(first), ["batch", WIDTH]),
        "sentence_embedding": (g.MatMul(first, g.weight("projection", WIDTH, 6)), ["batch", 6]),
        "logits": (g.MatMul(first, g.weight("classifier", WIDTH, labels)), ["batch", labels]),
        "token_logits": (g.MatMul(states, g.weight("tagger", WIDTH, 5)), ["batch", "tokens", 5]),
    }
    for name in outputs:
        g.Identity(made[name][0], out=name)
    inputs = [g.port(name, ["batch", "tokens"], np.int64) for name in INPUTS]
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(g.model(inputs, [g.port(name, made[name][1]) for name in outputs], opset=17), folder / "model.onnx")
    write_json(folder / "config.json", {"hidden_size": WIDTH, "max_position_embeddings": POSITIONS, **config})
    write_json(folder / "tokenizer.json", tokenizer())
    return folder


def tokenizer():
    """It stores padding and truncation, as those on the hub do, and both must be ignored."""

    def template(*pieces):
        return [
            {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": kind}} for name, kind in pieces
        ]

    single = template(("[CLS]", 0), ("A", 0), ("[SEP]", 0))
    special = {name: {"id": name, "ids": [WORDS.index(name)], "tokens": [name]} for name in ("[CLS]", "[SEP]")}
    padding = {"strategy": {"Fixed": 5}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": padding,
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single + template(("B", 1), ("[SEP]", 1)),
            "special_tokens": special,
        },
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    }


def write_modules(folder, pooling, *later):
    """`pooling` is that module's config, and `later` the classes of the modules after it."""
    kinds = ["Transformer", "Pooling", *later]
    modules = [{"path": f"{i}_{kind}" if i else "", "type": f"some.models.{kind}"} for i, kind in enumerate(kinds)]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", pooling)
    return folder


def expected(folder, output, first, second=None):
    """onnxruntime's output for one text or pair, without the batch axis."""
    ids = [CLS, *ids_of(first), SEP]
    types = [0] * len(ids)
    if second is not None:
        ids += [*ids_of(second), SEP]
        types += [1] * (len(ids) - len(types))
    feeds = dict(zip(INPUTS, np.array([[ids], [[1] * len(ids)], [types]], np.int64), strict=True))
    return onnxruntime.InferenceSession(folder / "model.onnx").run([output], feeds)[0][0]
