"""Small random decoders in the forms that exporters write, and onnxruntime as the reference for them.

    folder = tiny_model(tmp_path, "gqa", window=8)
    expected = reference_generate(folder, [5, 9, 3], 12)

A weight depends only on its name, shape and the seed, so every form of one configuration is the same model.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.package.builder import Builder

VOCAB = 96
FORMS = ("gqa", "attention", "primitives")
QUIRKS = ("prefix", "bidirectional", "pooling", "alibi")
END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Config:
    form: str = "gqa"  # GroupQueryAttention, ONNX Attention with a past, or primitives with Concat
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int | tuple = 16  # a tuple gives each layer its own, as for `window`
    window: int | tuple | None = None
    hidden: int = 32
    vocab: int = VOCAB
    max_positions: int = 256
    dtype: type = np.float32
    seed: int = 0
    rope_switch: int | None = None  # LongRoPE: other rotary tables once the total length exceeds this
    embeds: bool = False  # takes `inputs_embeds`; see `embedding_model`
    logits_to_keep: bool = False
    head: str = "float"  # or "int8", "bnb4": quantizations found on the hub
    quantised: bool = False  # the feed-forward matrices are 4-bit MatMulNBits
    # For the primitives form only:
    merged: bool = False  # both a first-call and a with-past graph, under `If(use_cache_branch)`
    tokens_only: bool = False  # no mask or position inputs; positions come from the cache's shape
    shares: tuple = ()  # pairs (layer, earlier layer whose keys and values it uses)
    quirk: str | None = None  # one of QUIRKS: looks pageable and is not

    def of(self, name, layer):
        value = getattr(self, name)
        return value[layer] if isinstance(value, tuple) else value


def decoder_model(form="gqa", **options):
    """A decoder with the usual port names. `options` are the fields of `Config`."""
    c = Config(form, **options)
    g = Builder(c.dtype, c.seed)
    rows = ["batch", "sequence"]
    inputs = [g.port("inputs_embeds", [*rows, c.hidden]) if c.embeds else g.port("input_ids", rows, np.int64)]
    if not c.tokens_only:
        inputs.append(g.port("attention_mask", ["batch", "total"], np.int64))
        inputs += [] if form == "gqa" else [g.port("position_ids", rows, np.int64)]
    outputs = [g.port("logits", ["batch", "kept" if c.logits_to_keep else "sequence", c.vocab])]
    for layer in (layer for layer in range(c.layers) if layer not in dict(c.shares)):
        for part in ("key", "value"):
            size = c.of("head_size", layer)
            inputs.append(g.port(f"past_key_values.{layer}.{part}", ["batch", c.kv_heads, "past", size]))
            outputs.append(g.port(f"present.{layer}.{part}", ["batch", c.kv_heads, "total", size]))
    if c.logits_to_keep:
        inputs.append(g.port("num_logits_to_keep", [], np.int64))
    if c.merged:
        inputs.append(g.port("use_cache_branch", [1], np.bool_))
        first, later = (g.subgraph(lambda past=past: _forward(g, c, past), outputs) for past in (False, True))
        g.If("use_cache_branch", out=[port.name for port in outputs], then_branch=later, else_branch=first)
    else:
        _forward(g, c, True)
    return g.model(inputs, outputs)


def embedding_model(**options):
    """The graph that goes before `decoder_model(embeds=True)`."""
    c = Config(**options)
    g = Builder(c.dtype, c.seed)
    g.Gather(g.weight("embedding", c.vocab, c.hidden, scale=1), "input_ids", out="inputs_embeds")
    rows = ["batch", "sequence"]
    return g.model([g.port("input_ids", rows, np.int64)], [g.port("inputs_embeds", [*rows, c.hidden])])


def _forward(g, c, past):
    def norm(x, name):
        return g.RMSNormalization(x, g.weight(name, c.hidden, scale=0.1, mean=1), epsilon=1e-5)

    x = "inputs_embeds" if c.embeds else g.Gather(g.weight("embedding", c.vocab, c.hidden, scale=1), "input_ids")
    if c.quirk == "pooling":
        x = g.Add(x, g.ReduceMean(x, [1]))
    for layer in range(c.layers):
        size, h = c.of("head_size", layer), norm(x, f"{layer}.norm")
        counts = {"q": c.heads} if layer in dict(c.shares) else {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        qkv = [g.MatMul(h, g.weight(f"{layer}.{name}", c.hidden, n * size, scale=0.25)) for name, n in counts.items()]
        attended = {"gqa": _fused, "attention": _standard, "primitives": _spelled}[c.form](g, c, layer, past, *qkv)
        x = g.Add(x, g.MatMul(attended, g.weight(f"{layer}.o", c.heads * size, c.hidden, scale=0.11)))
        h = norm(x, f"{layer}.mlp_norm")
        gate, up = (_product(g, c, h, f"{layer}.{name}", c.hidden, 2 * c.hidden) for name in ("gate", "up"))
        gated = g.Mul(g.Mul(gate, g.Sigmoid(gate)), up)
        x = g.Add(x, _product(g, c, gated, f"{layer}.down", 2 * c.hidden, c.hidden))
    if c.logits_to_keep:
        x = g.Slice(x, g.Unsqueeze(g.Neg("num_logits_to_keep"), [0]), [END], [1])
    _head(g, c, norm(x, "norm"))


def _product(g, c, x, name, depth, width):
    if not c.quantised:
        return g.MatMul(x, g.weight(name, depth, width))
    blocks = depth // 32
    codes = np.random.default_rng([c.seed, zlib.crc32(name.encode())]).integers(0, 256, (width, blocks, 16), np.uint8)
    scales = g.weight(f"{name}.scales", width, blocks, scale=0.03)
    return g.MatMulNBits(x, codes, scales, K=depth, N=width, block_size=32, domain="com.microsoft")


def _head(g, c, x):
    codes = np.random.default_rng(c.seed).integers(-127, 128, (c.hidden, c.vocab)).astype(np.int8)
    if c.head == "int8":
        g.DynamicQuantizeLinear(x, out=["codes", "scale", "zero"])
        g.Mul(g.Cast(g.MatMulInteger("codes", codes, "zero"), to=TensorProto.FLOAT), "scale", out="logits")
    elif c.head == "bnb4":
        packed, scales = codes.view(np.uint8).ravel()[::2], np.ones(codes.size // 16)
        sizes = {"K": c.hidden, "N": c.vocab, "block_size": 16, "quant_type": 1}
        g.MatMulBnb4(x, packed, scales, out="logits", domain="com.microsoft", **sizes)
    else:
        g.MatMul(x, g.weight("head", c.hidden, c.vocab, scale=0.7), out="logits")


def _tables(g, c, layer):
    """Cosines and sines, each [positions, head size / 2]."""
    size = c.of("head_size", layer)

    def tables(factor):
        angles = np.outer(np.arange(c.max_positions), 10000.0 ** (-np.arange(0, size, 2) / size) / factor)
        return [f(angles).astype(c.dtype) for f in (np.cos, np.sin)]

    if c.rope_switch is None:
        return [g.constant(table, f"{name}.{size}") for name, table in zip(("cos", "sin"), tables(1), strict=True)]

    def branch(factor):
        pairs = [(g.fresh(), table) for table in tables(factor)]
        nodes = [helper.make_node("Constant", [], [name], value=numpy_helper.from_array(t)) for name, t in pairs]
        return helper.make_graph(nodes, g.fresh(), [], [g.port(name, table.shape) for name, table in pairs])

    names = [g.fresh(), g.fresh()]
    g.If(g.Greater(g.size("attention_mask", 1), c.rope_switch), out=names, then_branch=branch(4), else_branch=branch(1))
    return names


def _cache_ports(layer):
    return ([f"{side}.{layer}.{part}" for part in ("key", "value")] for side in ("past_key_values", "present"))


def _fused(g, c, layer, past, q, k, v):
    pasts, presents = _cache_ports(layer)
    last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    total = g.Cast(g.size("attention_mask", 1), to=TensorProto.INT32)
    settings = {"num_heads": c.heads, "kv_num_heads": c.kv_heads, "local_window_size": c.of("window", layer) or -1}
    arguments = q, k, v, *pasts, last, total, *_tables(g, c, layer)
    return g.GroupQueryAttention(
        *arguments, out=[g.fresh(), *presents], domain="com.microsoft", do_rotary=1, **settings
    )


def _indices(g, layer, past, q):
    """Where in the cache the new tokens go, [sequence], and every index of it, [total]."""
    start = g.size(f"past_key_values.{layer}.key", 2) if past else g.constant(0)
    total = g.Add(start, g.size(q, 1))
    return g.Range(start, total, 1), g.Range(0, total, 1)


def _allowed(g, c, layer, queries, keys):
    """Which keys each query sees: [batch, 1, sequence, total], or the last two of those without a mask."""
    column = g.Unsqueeze(queries, [1])
    allowed = g.LessOrEqual(keys, g.ReduceMax(column) if c.quirk == "bidirectional" else column)
    if c.quirk == "bidirectional":
        allowed = g.And(allowed, g.GreaterOrEqual(column, 0))
    if c.quirk == "prefix":
        allowed = g.Or(allowed, g.Less(keys, 4))
    if window := c.of("window", layer):
        allowed = g.And(allowed, g.Greater(keys, g.Sub(column, window)))
    return (
        allowed if c.tokens_only else g.And(allowed, g.Unsqueeze(g.Cast("attention_mask", to=TensorProto.BOOL), [1, 2]))
    )


def _standard(g, c, layer, past, q, k, v):
    (pasts, presents), tables = _cache_ports(layer), _tables(g, c, layer)
    allowed = _allowed(g, c, layer, *_indices(g, layer, past, q))
    q, k = (g.RotaryEmbedding(x, *tables, "position_ids", num_heads=n) for x, n in ((q, c.heads), (k, c.kv_heads)))
    return g.Attention(
        q, k, v, allowed, *pasts, out=[g.fresh(), *presents], q_num_heads=c.heads, kv_num_heads=c.kv_heads
    )


def _spelled(g, c, layer, past, q, k=None, v=None):
    size, owner = c.of("head_size", layer), dict(c.shares).get(layer, layer)
    pasts, presents = _cache_ports(owner)
    queries, keys = _indices(g, owner, past, q)
    positions = g.Unsqueeze(queries, [0]) if c.tokens_only else "position_ids"
    cos, sin = (g.Unsqueeze(g.Gather(table, positions), [1]) for table in _tables(g, c, layer))

    def split(x):
        return g.Transpose(g.Reshape(x, [0, 0, -1, size]), perm=[0, 2, 1, 3])

    def rotated(x):
        a, b = g.Slice(x, [0], [size // 2], [3]), g.Slice(x, [size // 2], [END], [3])
        return g.Concat(g.Sub(g.Mul(a, cos), g.Mul(b, sin)), g.Add(g.Mul(b, cos), g.Mul(a, sin)), axis=3)

    def repeated(x):
        wide = g.Expand(g.Unsqueeze(x, [2]), [1, 1, c.heads // c.kv_heads, 1, 1])
        return g.Reshape(wide, [0, c.heads, -1, size])

    if owner == layer:
        for old, new, name in zip(pasts, (rotated(split(k)), split(v)), presents, strict=True):
            g.Concat(old, new, axis=2, out=name) if past else g.Identity(new, out=name)
    k, v = map(repeated, presents)
    scores = g.Mul(g.MatMul(rotated(split(q)), g.Transpose(k, perm=[0, 1, 3, 2])), size**-0.5)
    if c.quirk == "alibi":
        distance = g.CastLike(g.Sub(keys, g.Unsqueeze(queries, [1])), scores)
        scores = g.Add(scores, g.Mul(distance, 2.0 ** -np.arange(c.heads).reshape(-1, 1, 1)))
    bias = g.Where(_allowed(g, c, layer, queries, keys), 0.0, float(np.finfo(c.dtype).min) / 2)
    attended = g.MatMul(g.Softmax(g.Add(scores, bias), axis=-1), v)
    return g.Reshape(g.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, c.heads * size])


def with_port_names(model, names=None):
    """`model` with its ports renamed by `names`; by default, shuffled and given names that tell nothing."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph = model.graph
    if names is None:
        order = sorted(
            (port.name for port in (*graph.input, *graph.output)), key=lambda name: zlib.crc32(name.encode())
        )
        names = {name: f"arg_{index}" for index, name in enumerate(order)}
        for ports in (graph.input, graph.output):
            ports.sort(key=lambda port: order.index(port.name))

    def rename(graph):
        for port in (*graph.input, *graph.output):
            port.name = names.get(port.name, port.name)
        for node in graph.node:
            node.input[:], node.output[:] = ([names.get(n, n) for n in side] for side in (node.input, node.output))
            for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
                rename(attribute.g)

    rename(graph)
    helper.set_model_props(model, names)  # for `Reference` alone
    return model


def gemma4_model(window=8):
    """A graph for the ports of a hybrid manifest: tokens and three caches in, with two layers that own no cache."""
    sizes, windows = (16, 32, 16, 32, 32), (window, None, window, None, None)
    options = {"kv_heads": 1, "head_size": sizes, "window": windows, "shares": ((2, 0), (4, 3)), "dtype": np.float16}
    names = {}
    for layer, cell in {0: "sliding_{}_0", 1: "full_{}_0", 3: "full_{}_1"}.items():
        for part in ("key", "value"):
            names[f"past_key_values.{layer}.{part}"] = cell.format(part)
            names[f"present.{layer}.{part}"] = f"next_{cell.format(part)}"
    return with_port_names(decoder_model("primitives", layers=5, tokens_only=True, **options), names)


def save(model, path, *, external=False):
    """Writes a graph, as protobuf text if `path` says so; `external` puts the weights in `<name>_data`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}_data")
    return path


def save_tokenizer(folder, vocab=VOCAB, eos=None):
    """A tokenizer in which token n is the word `tn`. With `eos`, a config that names that token as the stop token."""
    model = {"type": "WordLevel", "vocab": {f"t{n}": n for n in range(vocab)}, "unk_token": "t0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if eos is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": f"t{eos}"}))


def tiny_model(folder, form="gqa", *, tokenizer=False, eos=None, **options):
    """Writes a bare export and returns its folder. It has no stop token unless `eos` gives one."""
    folder = Path(folder)
    save(decoder_model(form, **options), folder / "model.onnx")
    if options.get("embeds"):
        save(embedding_model(**options), folder / "embed_tokens.onnx")
    if tokenizer or eos is not None:
        save_tokenizer(folder, options.get("vocab", VOCAB), eos)
    return folder


class Reference:
    """A model of this module on onnxruntime, one unpadded row at a time. `model` is a folder, a file or a proto."""

    def __init__(self, model):
        path = None if isinstance(model, onnx.ModelProto) else Path(model)
        path = path / "model.onnx" if path and path.is_dir() else path
        self.session = self._open(str(path) if path else model.SerializeToString())
        usual = {new: old for old, new in self.session.get_modelmeta().custom_metadata_map.items()}
        self.inputs = {usual.get(port.name, port.name): port for port in self.session.get_inputs()}
        self.outputs = [usual.get(port.name, port.name) for port in self.session.get_outputs()]
        self.embedding = (
            self._open(str(path.with_name("embed_tokens.onnx"))) if "inputs_embeds" in self.inputs else None
        )

    @staticmethod
    def _open(model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def feeds(self, ids, caches=None):
        """The inputs for `ids` after `caches`, by the graph's own port names."""
        past = next(iter(caches.values())).shape[2] if caches else 0
        values = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, past + len(ids)), np.int64),
            "position_ids": past + np.arange(len(ids))[None],
            "use_cache_branch": np.array([past > 0]),
            "num_logits_to_keep": np.array(0),
        }
        if self.embedding:
            values["inputs_embeds"] = self.embedding.run(None, {"input_ids": values["input_ids"]})[0]
        for name, port in self.inputs.items():
            if name.startswith("past_key_values"):
                empty = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float16 if "16" in port.type else np.float32)
                values[name] = caches[name] if caches else empty
        return {port.name: values[name] for name, port in self.inputs.items()}

    def __call__(self, ids, caches=None):
        """The logits [len(ids), vocab] of `ids` after `caches`, and the caches that follow."""
        results = dict(zip(self.outputs, self.session.run(None, self.feeds(ids, caches)), strict=True))
        logits = results.pop("logits")[0].astype(np.float32)
        return logits, {name.replace("present", "past_key_values"): cache for name, cache in results.items()}

    def generate(self, prompt, n, *, cached=True):
        """Greedy tokens, and the smallest gap between the two best logits on the way."""
        tokens, caches, margin = [], None, np.inf
        for _ in range(n):
            logits, caches = self(tokens[-1:] or prompt, caches) if cached else self([*prompt, *tokens])
            second, best = np.sort(logits[-1])[-2:]
            tokens, margin = [*tokens, int(logits[-1].argmax())], min(margin, best - second)
        return tokens, margin


def reference_generate(model, prompt, n):
    """`n` greedy tokens from onnxruntime, stop tokens ignored."""
    return Reference(model).generate(list(prompt), n)[0]


def reference_logits(model, ids):
    """The logits [len(ids), vocab] of one uncached pass on onnxruntime."""
    return Reference(model)(list(ids))[0]
