"""Reduces every form of self-attention in a probe to one call, whose inputs are (tokens, heads, head size) in order."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.model.encoder.probe import NotPackable, from_tokens, run_node, scalar
from accel.model.encoder.scores import as_bias, by_distance, for_kernel, only_moves, read_scores
from accel.model.nodes import PACKED_ATTENTION, make_node
from accel.model.probe.record import Probe
from accel.model.probe.values import Traced
from accel.package.graph import Node
from accel.tracer.registry import MICROSOFT
from accel_kernels.packed import MAX_HEAD_DIM

RESHAPES = frozenset({"Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten"})
HEADS_FIRST, KEYS_LAST = (0, 2, 1, 3), (0, 3, 1, 2)  # from (B, N, T, H), and from (B, N, H, T), to (B, T, N, H)

Sizes = tuple[int, int, int, int]  # sequences B, tokens T, heads N, head size H


@dataclass
class _Rewriter:
    probe: Probe
    tables: dict[Hashable, Any] = field(default_factory=dict)

    def add(self, op: str, inputs: tuple[str, ...], *outputs: str, **attributes: Any) -> str:
        """Appends a standard node to the probe's steps, and returns its first output."""
        run_node(self.probe, Node(op, inputs, outputs, attributes, name=outputs[0]))
        return outputs[0]

    def reshape(self, name: str, shape: tuple[int, ...], output: str) -> str:
        self.probe.values[f"{output}/shape"] = np.array(shape, np.int64)
        return self.add("Reshape", (name, f"{output}/shape"), output)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.probe.values[name].shape


def restate_attention(probe: Probe) -> list[str]:
    """Rewrites the probe's steps. Returns why, for each attention that has to stay as it is."""
    rewriter, objections = _Rewriter(probe), []
    steps, probe.steps = probe.steps, []
    for node in steps:
        form, before = _FORMS.get(node.kind), len(probe.steps)
        try:
            if form is not None and form(rewriter, node):
                continue
        except NotPackable as error:
            objections.append(str(error))
        probe.steps[before:] = [node]
    return objections


def _spelled(rewriter: _Rewriter, node: Node) -> bool:
    """A product of a softmax and values."""
    probe = rewriter.probe
    softmax = _softmax_behind(probe, node.inputs[0])
    if softmax is None or not all(from_tokens(probe.values[name]) for name in node.inputs):
        return False
    rank = len(rewriter.shape(softmax.outputs[0]))
    if softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) % rank != rank - 1:
        raise NotPackable(f"{softmax} is not over the keys")
    product, scale, bias = read_scores(probe, softmax.inputs[0], rewriter.tables)
    (q, k), v = product.inputs, node.inputs[1]
    *leading, length, head_dim = rewriter.shape(q)
    sizes = math.prod(leading[:-1]), length, (1, *leading)[-1], head_dim
    expected = (*leading, head_dim, length), (length, head_dim), rewriter.shape(v)[:-2]
    if (rewriter.shape(k), rewriter.shape(v)[-2:], rewriter.shape(node.inputs[0])[:-2]) != expected:
        raise NotPackable(f"{node}: its queries, keys and values differ in their heads or their size")
    _call(rewriter, node, (q, k, v), (HEADS_FIRST, KEYS_LAST, HEADS_FIRST), sizes, scale, bias)
    return True


def _softmax_behind(probe: Probe, name: str) -> Node | None:
    while (node := probe.producers.get(name)) is not None and node.op != "Softmax":
        if node.op == "Where":  # an exporter's guard for a query that sees no key, and each sees its own
            test = probe.producers.get(node.inputs[0])
            if test is None or test.op != "IsNaN" or test.inputs != node.inputs[2:]:
                return None
            name = node.inputs[2]
        elif only_moves(probe, node):
            name = node.inputs[0]
        else:
            return None
    return node


def _standard(rewriter: _Rewriter, node: Node) -> bool:
    q, k, v, mask, *cache = (*node.inputs, "")[: max(len(node.inputs), 4)]
    settings = node.attributes
    if any(cache) or any(node.outputs[1:]) or settings.get("softcap"):
        raise NotPackable(f"{node} has a cache or a cap, or gives its scores")
    sizes = _sizes(rewriter, node, (q, k, v), settings.get("q_num_heads", 0))
    distances = np.arange(1 - sizes[1], sizes[1])[None]  # query minus key
    ahead = 0 if settings.get("is_causal") else settings.get("right_window_size", -1)
    behind = settings.get("left_window_size", -1)
    bias = as_bias(((ahead < 0) | (-distances <= ahead)) & ((behind < 0) | (distances <= behind)))
    bias = bias + _term(rewriter, node, mask, sizes)
    order = HEADS_FIRST if len(rewriter.shape(q)) == 4 else None
    _call(rewriter, node, (q, k, v), (order,) * 3, sizes, settings.get("scale", sizes[3] ** -0.5), bias)
    return True


def _multi_head(rewriter: _Rewriter, node: Node) -> bool:
    q, k, v, biases, padding, added, *cache = (*node.inputs, *[""] * 6)
    if any(cache) or any(node.outputs[1:]) or not k or len(rewriter.shape(k)) != 3:
        raise NotPackable(f"{node} has a cache, or packed inputs")
    sizes = _sizes(rewriter, node, (q, k, v), node.attributes["num_heads"])
    if biases:
        parts = [f"{node.outputs[0]}/bias{index}" for index in range(3)]
        rewriter.add("Split", (biases,), *parts, num_outputs=3)
        q, k, v = (rewriter.add("Add", (x, part), f"{part}/added") for x, part in zip((q, k, v), parts, strict=True))
    _microsoft_call(rewriter, node, (q, k, v), sizes, padding, added)
    return True


def _projecting(rewriter: _Rewriter, node: Node) -> bool:
    """com.microsoft's Attention, which has the product that makes its queries, keys and values."""
    x, matrix, bias, padding, _, added = (*node.inputs, *[""] * 6)[:6]
    if len(set(node.attributes.get("qkv_hidden_sizes", ()))) > 1:
        raise NotPackable(f"{node}: its queries, keys and values differ in size")
    qkv = rewriter.add("MatMul", (x, matrix), f"{node.outputs[0]}/product")
    qkv = rewriter.add("Add", (qkv, bias), f"{node.outputs[0]}/qkv") if bias else qkv
    (batch, length, width), heads = rewriter.shape(qkv), node.attributes["num_heads"]
    _microsoft_call(rewriter, node, (qkv, "", ""), (batch, length, heads, width // 3 // heads), padding, added)
    return True


def _microsoft_call(
    rewriter: _Rewriter, node: Node, qkv: tuple[str, ...], sizes: Sizes, padding: str, added: str
) -> None:
    length = sizes[1]
    if padding:
        mask = None if from_tokens(rewriter.probe.values[padding]) else rewriter.probe.known(padding, node)
        if mask is None or not (mask > 0 if mask.ndim > 1 else mask == length).all():
            raise NotPackable(f"{node} has a padding mask that may hide some of an item's tokens")
    bias = as_bias((np.arange(1 - length, length)[None] >= 0) | (not node.attributes.get("unidirectional")))
    scale = node.attributes.get("scale") or sizes[3] ** -0.5
    _call(rewriter, node, qkv, (None,) * 3, sizes, scale, bias + _term(rewriter, node, added, sizes))


_FORMS = {
    ("", "MatMul"): _spelled,
    ("", "Attention"): _standard,
    (MICROSOFT, "MultiHeadAttention"): _multi_head,
    (MICROSOFT, "Attention"): _projecting,
}


def _sizes(rewriter: _Rewriter, node: Node, qkv: tuple[str, ...], heads: int) -> Sizes:
    shape, *others = set(map(rewriter.shape, qkv))
    if others:
        raise NotPackable(f"{node}: its queries, keys and values differ in their heads or their size")
    if len(shape) == 4:
        return shape[0], shape[2], shape[1], shape[3]
    return shape[0], shape[1], heads, shape[2] // heads


def _term(rewriter: _Rewriter, node: Node, name: str, sizes: Sizes) -> Any:
    """An operator's mask or bias, by distance. It pads one that is too short, and does not broadcast it."""
    batch, length, heads, _ = sizes
    if not name:
        return 0
    if rewriter.shape(name)[-1] != length:
        raise NotPackable(f"{node} has a mask for only some of the keys")
    return as_bias(by_distance(rewriter.probe, node, name, (batch, heads, length, length), rewriter.tables))


def _call(
    rewriter: _Rewriter,
    node: Node,
    qkv: tuple[str, ...],
    orders: tuple[Any, ...],
    sizes: Sizes,
    scale: float,
    bias: Any,
) -> None:
    """Puts the call in the node's place. `orders` take each input to (B, T, N, H); None says that it is so already."""
    probe, output = rewriter.probe, node.outputs[0]
    _, length, heads, head_dim = sizes
    if head_dim > MAX_HEAD_DIM or scale <= 0 or not all(from_tokens(probe.values[name]) for name in qkv if name):
        raise NotPackable(f"{node} has heads of over {MAX_HEAD_DIM}, a negative scale or a constant input")
    probe.values[f"{output}/bias"] = for_kernel(node, bias, heads)

    inputs = []
    for part, name, order in zip("qkv", qkv, orders, strict=True):
        name, factor = _source(rewriter, name, order, sizes, f"{output}/{part}", part != "v") if name else ("", 1)
        inputs.append(name)
        scale *= factor
    result = probe.values[output]
    attended, shape = (output, result.shape) if orders[0] is None else (f"{output}/attended", sizes)
    attributes = {"heads": heads, "head_dim": head_dim, "length": length, "scale": scale, "shape": shape}
    inputs.append(f"{output}/bias")
    probe.steps.append(make_node(PACKED_ATTENTION, node.name or output, tuple(inputs), (attended,), **attributes))
    probe.values[attended] = Traced(shape, result.dtype)
    if orders[0] is not None:
        turned = rewriter.add("Transpose", (attended,), f"{output}/turned", perm=HEADS_FIRST)
        rewriter.reshape(turned, result.shape, output)


def _source(rewriter: _Rewriter, name: str, order: Any, sizes: Sizes, own: str, scales: bool) -> tuple[str, float]:
    """A value that holds `name` in the order (B, T, N, H), and the factor between the two.

    It is the earliest from which the graph only moves elements, and if `scales` multiplies them; or else a new one.
    """
    order = order or (0, 1, 2, 3)
    split = tuple(sizes[axis] for axis in np.argsort(order))
    moves: tuple[Any, ...] = ((split, order),)
    source, factor, best = name, 1.0, None
    while True:
        key = "keeps order", moves
        if key not in rewriter.probe.memo:
            rewriter.probe.memo[key] = _keeps_order(moves, math.prod(sizes))
        best = (source, factor) if rewriter.probe.memo[key] else best
        node = rewriter.probe.producers.get(source)
        if node is None or (step := _step_back(rewriter.probe, node, scales)) is None:
            break
        source, factor = step[0], factor * step[1]
        if node.op == "Transpose":
            shape = rewriter.shape(source)
            moves = ((shape, tuple(node.attributes.get("perm") or range(len(shape))[::-1])), *moves)
    return best or (rewriter.add("Transpose", (rewriter.reshape(name, split, f"{own}/split"),), own, perm=order), 1.0)


def _step_back(probe: Probe, node: Node, scales: bool) -> tuple[str, float] | None:
    """The input whose elements the node gives in another shape or order, and by what it multiplies them."""
    if node.op in RESHAPES or node.op == "Transpose":
        return node.inputs[0], 1.0
    for x, other in {"Mul": (node.inputs, node.inputs[::-1]), "Div": (node.inputs,)}.get(node.op, ()) if scales else ():
        if (factor := scalar(probe, other)) and factor > 0:
            return x, factor if node.op == "Mul" else 1 / factor
    return None


def _keeps_order(moves: tuple[Any, ...], size: int) -> bool:
    """Whether these (shape, permutation) pairs, one after another, leave every element in its place."""
    labels = start = np.arange(size, dtype=np.int32)
    for shape, order in moves:
        labels = labels.reshape(shape).transpose(order)
    return np.array_equal(labels, start.reshape(labels.shape))
