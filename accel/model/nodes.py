"""The operators that accel adds to ONNX's. The probe and the passes make such nodes, and `ops` runs them."""

from __future__ import annotations

from typing import Any

from accel.package.graph import Node

DOMAIN = "accel"

ATTENTION = DOMAIN, "Attention"  # `Operands` -> the attended values; it appends to its cache first
CROSS_ATTENTION = DOMAIN, "CrossAttention"  # (queries, layer) -> the attended values of the encoder's memory
FEATURES = DOMAIN, "Features"  # (embeddings) -> the same, or for an image's token its features
POSITION = DOMAIN, "Position"  # () -> the token's position plus `offset`
LINEAR = DOMAIN, "Linear"  # (x, matrix, bias or "") -> a run of the product's columns for each of `widths`
EMBED = DOMAIN, "Embed"  # (ids, table) -> the table's entries along `axis`
ADD_NORM = DOMAIN, "AddNorm"  # (x, residual, weight) -> (the RMS norm of the sum, the sum)
GATE = DOMAIN, "Gate"  # (gate, up), or (both side by side, "") -> activation(gate) * up
CONVOLUTION = DOMAIN, "Convolution"  # (x, weight, bias or "") -> the causal convolution over its state and x
LINEAR_ATTENTION = DOMAIN, "LinearAttention"  # (q, k, v, decay or "", beta or "") -> what q reads from the state
ROUTER = DOMAIN, "Router"  # (logits, other shares or "") -> (the ids of `k` experts, their shares)
GROUPED = DOMAIN, "Grouped"  # (x, matrices, biases, ids, shares, scales, zero points) -> x times the ids' matrices
EXPERT_GATING = DOMAIN, "ExpertGating"  # (first, third or "") -> the input of an expert's last product
LOW_RANK = DOMAIN, "LowRank"  # (y, x, down, up, layer, adapters) -> y and its update, cut into `widths`
PACKED_ATTENTION = (
    DOMAIN,
    "PackedAttention",
)  # (q, k, v, bias or ""), or (all three, "", "", ...) -> an encoder's attention
LAYER_NORM = DOMAIN, "LayerNorm"  # (x, residual or "", weight, bias or "") -> (the norm of the sum, the sum or "")
FIRST_TOKEN = DOMAIN, "FirstToken"  # (x) -> the first row of each packed text
RUNNING_SUM = DOMAIN, "RunningSum"  # (x) -> its sum over the tokens of a packed text, up to each
PATCHES = DOMAIN, "Patches"  # (x) -> what a convolution reads at each place, with the channels last
REPEAT = DOMAIN, "Repeat"  # a run of identical layers as a loop
QUANTISED_LINEAR = "com.microsoft", "MatMulNBits"

ADAPTERS = "accel/adapters"  # the value that holds each token's adapter slot, or -1


def make_node(
    kind: tuple[str, str], name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], **attributes: Any
) -> Node:
    domain, op = kind
    return Node(op, inputs, outputs, attributes, domain, 1, name)


def linear(like: Node, inputs: tuple[str, ...], outputs: tuple[str, ...], widths: tuple[int, ...]) -> Node:
    """A Linear in the place of `like`, whose matrix has the same layout if that is a Linear too."""
    kept = like.attributes if is_linear(like) else {}
    return make_node(LINEAR, like.name, inputs, outputs, **{**kept, "widths": widths})


def grouped(
    name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], size: tuple[int, ...], shape: tuple[int, ...]
) -> Node:
    """A Grouped over (groups, N, K) matrices of that `size`, whose result for one token has that `shape`."""
    return make_node(GROUPED, name, (*inputs, "", "", "")[:7], outputs, depth=size[2], shape=shape)


def is_recurrent(node: Node) -> bool:
    return node.kind in (CONVOLUTION, LINEAR_ATTENTION)


def is_attention(node: Node) -> bool:
    return node.kind == ATTENTION


def is_cross_attention(node: Node) -> bool:
    return node.kind == CROSS_ATTENTION


def is_linear(node: Node | None) -> bool:
    return node is not None and node.kind == LINEAR


def is_repeat(node: Node) -> bool:
    return node.kind == REPEAT
