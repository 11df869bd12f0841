"""Tiny Hugging Face checkpoints, and their forward pass in plain NumPy. Nothing here uses accel."""

import json
import math

import numpy as np
import onnxruntime
from safetensors.numpy import save_file

BASE = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "eos_token_id": 2,
}
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}
_LONGROPE = {"short_factor": [1 + i / 4 for i in range(8)], "long_factor": [9.0] * 8, **_ORIGINAL}
_QWEN_WINDOW = {"sliding_window": 5, "max_window_layers": 1}
VARIANTS = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "rope_theta": 500},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-multi-head": {"num_key_value_heads": None, "head_dim": None, "hidden_size": 64},
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
    "llama3": {"rope_theta": 100.0, "rope_scaling": _LLAMA3},
    "llama3-new-spelling": {"rope_parameters": {"rope_theta": 100.0, **_LLAMA3}},
    "yarn": {"rope_theta": 100.0, "rope_scaling": {"type": "yarn", **_ORIGINAL}},
    "yarn-tuned": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "beta_fast": 3, "truncate": False, **_ORIGINAL}
        | {"mscale": 2.0, "mscale_all_dim": 0.5}
    },
    "longrope": {"rope_scaling": {"rope_type": "longrope", **_LONGROPE}},
    "llama3-outer-context": {"rope_theta": 100.0, "rope_scaling": _LLAMA3, "original_max_position_embeddings": 16},
    "yarn-outer-context": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **_ORIGINAL}}
    | {"rope_theta": 7.0, "original_max_position_embeddings": 16},
    "longrope-outer-context": {"rope_scaling": {"rope_type": "longrope", **_LONGROPE}}
    | {"original_max_position_embeddings": 48},
    "mistral": {"model_type": "mistral", "sliding_window": 4},
    "mistral-no-window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", **_QWEN_WINDOW},
    "qwen2-window": {"model_type": "qwen2", "use_sliding_window": True, **_QWEN_WINDOW},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-layer-types": {"model_type": "qwen3", "use_sliding_window": True, "attention_bias": True, **_QWEN_WINDOW}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}


def _heads(config):
    heads = config["num_attention_heads"]
    return heads, config["num_key_value_heads"] or heads, config["head_dim"] or config["hidden_size"] // heads


def make_weights(config, dtype=np.float32):
    rng = np.random.default_rng(0)
    hidden, inner, (heads, kv_heads, size) = config["hidden_size"], config["intermediate_size"], _heads(config)
    weights = {}

    def linear(name, rows, columns, bias=False):
        weights[f"{name}.weight"] = rng.normal(size=(rows, columns)) * 1.5 / math.sqrt(columns)
        if bias:
            weights[f"{name}.bias"] = rng.normal(size=rows) / 2

    def norm(name, width):
        weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)

    linear("model.embed_tokens", config["vocab_size"], hidden)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        biased = config.get("attention_bias") or config["model_type"] == "qwen2"
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            linear(f"{layer}.self_attn.{name}_proj", count * size, hidden, biased)
        linear(f"{layer}.self_attn.o_proj", hidden, heads * size, config.get("attention_bias"))
        for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if config["model_type"] == "qwen3":
            norm(f"{layer}.self_attn.q_norm", size)
            norm(f"{layer}.self_attn.k_norm", size)
    norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
    return {name: array.astype(np.float32).astype(dtype) for name, array in weights.items()}


def write_checkpoint(folder, config=BASE, weights=None, shards=1):
    weights = make_weights(config) if weights is None else weights
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder
    places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def _frequency(rope, pair, size):
    """Of one pair of channels, case by case as the papers give it."""
    theta, kind = rope["rope_theta"], rope.get("rope_type", rope.get("type"))
    plain, factor = theta ** (-2 * pair / size), rope.get("factor")
    original = rope.get("original_max_position_embeddings")
    if kind == "linear":
        return plain / factor
    if kind == "longrope":
        return plain / rope["short_factor"][pair]
    if kind == "llama3":
        wavelength, low, high = 2 * math.pi / plain, rope["low_freq_factor"], rope["high_freq_factor"]
        if wavelength < original / high:
            return plain
        if wavelength > original / low:
            return plain / factor
        smooth = (original / wavelength - low) / (high - low)
        return (1 - smooth) * plain / factor + smooth * plain
    if kind == "yarn":
        betas = rope.get("beta_fast", 32), 1
        low, high = (size * math.log(original / (beta * 2 * math.pi)) / (2 * math.log(theta)) for beta in betas)
        if rope.get("truncate", True):
            low, high = max(math.floor(low), 0), math.ceil(high)
        return np.interp(pair, [low, high], [plain, plain / factor])
    return plain


def _rotations(config, length, size):
    """(length, 1, size / 2), complex."""
    rope = {
        "rope_theta": config.get("rope_theta", 1e4),
        **config.get("rope_scaling", config.get("rope_parameters", {})),
    }
    if "original_max_position_embeddings" in config:
        rope["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    kind, gain = rope.get("rope_type", rope.get("type")), 1
    if kind == "yarn":
        step = 0.1 * math.log(rope["factor"])
        gain = (1 + step * rope.get("mscale", 1)) / (1 + step * rope.get("mscale_all_dim", 0))
    if kind == "longrope":
        gain = math.sqrt(1 + math.log(rope["factor"]) / math.log(rope["original_max_position_embeddings"]))
    frequencies = [_frequency(rope, pair, size) for pair in range(size // 2)]
    return gain * np.exp(1j * np.outer(range(length), frequencies))[:, None]


def _window(config, layer):
    if "layer_types" in config:
        sliding = config["layer_types"][layer] == "sliding_attention"
    else:
        sliding = config["model_type"] == "mistral" or (config.get("use_sliding_window") and layer >= 1)
    return (sliding and config["sliding_window"]) or math.inf


def reference_logits(config, weights, ids):
    weights = {name: array.astype(np.float64) for name, array in weights.items()}
    heads, kv_heads, size = _heads(config)
    rotations = _rotations(config, len(ids), size)
    distance = np.subtract.outer(range(len(ids)), range(len(ids)))

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * rotations
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][ids]
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (linear(f"{layer}.self_attn.{name}_proj", h).reshape(len(ids), -1, size) for name in "qkv")
        if config["model_type"] == "qwen3":
            q, k = norm(f"{layer}.self_attn.q_norm", q), norm(f"{layer}.self_attn.k_norm", k)
        k, v = (np.repeat(array, heads // kv_heads, axis=1) for array in (rotate(k), v))
        odds = np.exp(np.einsum("qhd,khd->hqk", rotate(q), k) / math.sqrt(size))
        odds *= (distance >= 0) & (distance < _window(config, i))
        attended = np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), v)
        x = x + linear(f"{layer}.self_attn.o_proj", attended.reshape(len(ids), -1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(f"{layer}.mlp.gate_proj", h), linear(f"{layer}.mlp.up_proj", h)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear("lm_head" if "lm_head.weight" in weights else "model.embed_tokens", norm("model.norm", x))


def onnxruntime_logits(package, ids, decoded=3):
    """The logits of `ids`: a prefill, then the last `decoded` tokens one at a time from the cache."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(package / "model.onnx"), options)
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
    ports = session.get_inputs()[2:]
    sizes = [[size if isinstance(size, int) else 0 for size in port.shape[1:]] for port in ports]
    caches = [np.zeros((1, *shape), types[port.type]) for port, shape in zip(ports, sizes, strict=True)]
    rows, start = [], 0
    for end in range(len(ids) - decoded, len(ids) + 1):
        feed = {"input_ids": np.array([ids[start:end]]), "attention_mask": np.ones((1, end), np.int64)}
        logits, *caches = session.run(None, feed | {p.name: cache for p, cache in zip(ports, caches, strict=True)})
        rows.append(logits[0])
        start = end
    return np.concatenate(rows)
