"""A small model with the structure of a TorchDynamo export of Llama 2 after a faulty attention fusion.

Its first layer is spelled out with sequence operators, its later ones are GroupQueryAttention, and its ports are named
after Python variables. `variant` is one of:

- "dumped": the fused nodes' arguments are shifted by one, and the mask ignores the past;
- "rewired": the arguments are right, so a prompt runs, and the mask still ignores the past;
- "past_aware": the mask counts the past too.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.package.builder import Builder
from tests.tiny_models import END, VOCAB

LAYERS, HEADS, SIZE, POSITIONS = 3, 2, 16, 128
HIDDEN = HEADS * SIZE
LOWEST = float(np.finfo(np.float32).min)
TOKENS, MASK, POSITION_IDS = "l_input_ids_", "l_attention_mask_", "l_position_ids_"
FREQUENCIES = 10000.0 ** (-np.arange(0, SIZE, 2) / SIZE)


def llama2_model(variant):
    g = _Export()
    batch, length = g.dim(TOKENS, 0), g.dim(TOKENS, 1)
    mask = _mask(g, batch, length, g.dim("key_states", 2) if variant == "past_aware" else [0])
    x = g.Gather(g.weight("embed_tokens", VOCAB, HIDDEN, scale=1), TOKENS)
    for layer in range(LAYERS):
        h = g.norm(x, f"{layer}.input_layernorm")
        attended = _fused(g, layer, h, mask, variant) if layer else _spelled(g, h, mask, batch, length)
        x = g.Add(x, g.times_one(g.MatMul(attended, g.transposed(f"{layer}.o_proj"))))
        h = g.norm(x, f"{layer}.post_attention_layernorm")
        gated = g.Sigmoid(g.Mul(*(g.MatMul(h, g.transposed(f"{layer}.{name}")) for name in ("gate_proj", "up_proj"))))
        x = g.Add(x, g.times_one(g.MatMul(gated, g.transposed(f"{layer}.down_proj", scale=0.05))))
    g.linear(g.norm(x, "norm"), "lm_head", batch, length, VOCAB, out="lm_head_1")

    past, total = ("s2", "s3") if variant == "past_aware" else (0, "s1")
    lengths = {TOKENS: "s1", MASK: total, POSITION_IDS: "s1"}
    inputs = [g.port(name, ["s0", size], np.int64) for name, size in lengths.items()]
    outputs = [g.port("lm_head_1", ["s0", "s1", VOCAB])]
    usual = {"input_ids": TOKENS, "attention_mask": MASK, "position_ids": POSITION_IDS, "logits": "lm_head_1"}
    for layer in range(LAYERS):
        for part, old, new in zip(("key", "value"), *_cache_ports(layer), strict=True):
            inputs.append(g.port(old, ["s0", HEADS, past, SIZE]))
            outputs.append(g.port(new, ["s0", HEADS, total, SIZE]))
            usual |= {f"past_key_values.{layer}.{part}": old, f"present.{layer}.{part}": new}
    model = g.model(inputs, outputs, opset=18)
    helper.set_model_props(model, usual)  # for `Reference` alone
    return model


class _Export(Builder):
    """The exporter's idioms."""

    def dim(self, value, axis):
        return self.Slice(self.Shape(value), [axis], [axis + 1])

    def sizes(self, *sizes):
        return self.Cast(self.Concat(*(s if isinstance(s, str) else [s] for s in sizes), axis=0), to=TensorProto.INT64)

    def expand(self, value, *sizes):
        return self.Expand(value, self.Abs(self.sizes(*sizes)))

    def whole(self, value, axis):
        return self.Slice(value, [0], [END], [axis], [1])

    def cat(self, a, b, axis, out=None):
        return self.ConcatFromSequence(self.SequenceConstruct(a, b), axis=axis, out=out)

    def times_one(self, value):
        return self.Mul(value, self.CastLike(1.0, value))

    def norm(self, value, name):
        scale = self.weight(name, HIDDEN, scale=0.1, mean=1)
        return self.SimplifiedLayerNormalization(value, scale, axis=-1, epsilon=1e-5, stash_type=1)

    def transposed(self, name, width=HIDDEN, scale=0.2):
        return self.Transpose(self.weight(name, width, HIDDEN, scale=scale), perm=[1, 0])

    def linear(self, value, name, batch, length, width=HIDDEN, out=None):
        flat = self.Reshape(value, self.sizes(self.Mul(batch, length), HIDDEN))
        return self.Reshape(self.MatMul(flat, self.transposed(name, width)), self.sizes(batch, length, width), out=out)

    def assign(self, target, value, perm):
        """`target[:] = value`, along the axis that `perm` brings to the front."""
        target, value = (self.Transpose(x, perm=perm) for x in (target, value))
        indices = self.Unsqueeze(self.whole(self.Range(0, self.size(target, 0), 1), 0), [-1])
        return self.Transpose(self.ScatterND(target, indices, value, reduction="none"), perm=perm)


def _cache_ports(layer):
    suffix = f"_{layer}" if layer else ""
    return [f"key_states{suffix}", f"value_states{suffix}"], [f"model_1_{2 * layer + index}" for index in (2, 3)]


def _mask(g, batch, length, past):
    width = g.dim(MASK, 1)
    rows = g.Range(g.Squeeze(past), g.Squeeze(g.Add(past, length)), 1)
    later = g.Greater(g.Range(0, g.Squeeze(width), 1), g.Reshape(rows, [-1, 1]))
    causal = g.Mul(g.Trilu(g.Expand(LOWEST, g.sizes(length, width)), 1, upper=1), g.Cast(later, to=TensorProto.FLOAT))
    causal = g.Identity(g.expand(g.whole(g.Unsqueeze(causal, [0, 1]), 3), batch, -1, -1, -1))
    present = g.times_one(g.Cast(g.Unsqueeze(g.whole(MASK, 0), [1, 2]), to=TensorProto.FLOAT))
    mask = g.Where(g.Equal(g.Add(causal, present), 0.0), g.CastLike(LOWEST, causal), causal)
    for perm in ([2, 1, 0, 3], [1, 0, 2, 3], [0, 1, 2, 3]):
        mask = g.assign(causal, mask, perm)
    return mask


def _spelled(g, h, mask, batch, length):
    pasts, presents = _cache_ports(0)
    projected = (g.linear(h, f"0.{name}_proj", batch, length) for name in "qkv")
    q, k, v = (g.Transpose(g.Reshape(x, g.sizes(batch, length, HEADS, SIZE)), perm=[0, 2, 1, 3]) for x in projected)
    positions = g.Cast(g.Unsqueeze(g.whole(POSITION_IDS, 0), [1]), to=TensorProto.FLOAT)
    frequencies = g.expand(g.Unsqueeze(g.constant(FREQUENCIES, "inv_freq"), [0, 2]), batch, -1, 1)
    angles = g.Transpose(g.MatMul(frequencies, positions), perm=[0, 2, 1])
    angles = g.cat(angles, angles, -1)
    cos, sin = g.Unsqueeze(g.Cos(angles), [1]), g.Unsqueeze(g.Sin(angles), [1])

    def rotated(x):
        turned = g.cat(g.Neg(g.Slice(x, [SIZE // 2], [END], [3])), g.Slice(x, [0], [SIZE // 2], [3]), -1)
        return g.Add(g.Mul(x, cos), g.times_one(g.Mul(turned, sin)))

    def product(a, b, rows, inner, columns):
        flat = g.Mul(batch, HEADS)
        a = g.Reshape(g.expand(a, batch, HEADS, rows, inner), g.sizes(flat, rows, inner))
        b = g.Reshape(g.expand(b, batch, HEADS, inner, columns), g.sizes(flat, inner, columns))
        return g.Reshape(g.MatMul(a, b), g.sizes(batch, HEADS, rows, columns))

    k, v = (g.cat(old, new, -2, out) for old, new, out in zip(pasts, (rotated(k), v), presents, strict=True))
    total = g.dim(k, 2)
    scores = g.Div(product(rotated(q), g.Transpose(k, perm=[0, 1, 3, 2]), length, SIZE, total), SIZE**0.5)
    weights = g.Identity(g.Softmax(g.Add(scores, g.times_one(g.whole(mask, 3))), axis=-1))
    attended = g.Transpose(product(weights, v, length, total, SIZE), perm=[0, 2, 1, 3])
    return g.Reshape(g.Identity(attended), g.sizes(batch, length, HIDDEN))


def _fused(g, layer, h, mask, variant):
    pasts, presents = _cache_ports(layer)
    angles = np.tile(np.outer(np.arange(POSITIONS), FREQUENCIES), 2)[None, None]
    weights = [g.weight(f"{layer}.{name}_proj", HIDDEN, HIDDEN, scale=0.2) for name in "qkv"]
    tables, padding = [np.cos(angles), np.sin(angles)], MASK
    if variant == "dumped":
        weights, tables = [mask, *weights[:2]], [weights[2], "inv_freq"]
        pasts, padding, presents = [POSITION_IDS, pasts[0]], pasts[1], presents[::-1]
    qkv = [g.MatMul(h, g.Transpose(weight, perm=[1, 0])) for weight in weights]
    halves = [g.Slice(g.Squeeze(table, [0, 1]), [0], [SIZE // 2], [1]) for table in tables]
    count = g.ReduceSum(padding, [1])
    last = g.Cast(g.Sub(count, g.CastLike([1], count)), to=TensorProto.INT32)
    total = g.Cast(g.size(padding, 1), to=TensorProto.INT32)
    settings = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1, "rotary_interleaved": 0}
    arguments = *qkv, *pasts, last, total, *halves
    return g.GroupQueryAttention(*arguments, out=[g.fresh(), *presents], domain="com.microsoft", **settings)
