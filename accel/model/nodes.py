"""The operators that accel adds to ONNX's. The probe and the passes make such nodes, and `ops` runs them."""

from __future__ import annotations

from typing import Any

from accel.package.graph import Node

DOMAIN = "accel"

ATTENTION = DOMAIN, "Attention"  # `Operands` -> the attended values; it appends to its cache first
POSITION = DOMAIN, "Position"  # () -> the token's position plus `offset`
LINEAR = DOMAIN, "Linear"  # (x, matrix, bias or "") -> a run of the product's columns for each of `widths`
EMBED = DOMAIN, "Embed"  # (ids, table) -> the table's entries along `axis`
ADD_NORM = DOMAIN, "AddNorm"  # (x, residual, weight) -> (the RMS norm of the sum, the sum)
GATE = DOMAIN, "Gate"  # (gate, up), or (both side by side, "") -> activation(gate) * up
REPEAT = DOMAIN, "Repeat"  # a run of identical layers as a loop
QUANTISED_LINEAR = "com.microsoft", "MatMulNBits"


def make_node(
    kind: tuple[str, str], name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], **attributes: Any
) -> Node:
    domain, op = kind
    return Node(op, inputs, outputs, attributes, domain, 1, name)


def linear(like: Node, inputs: tuple[str, ...], outputs: tuple[str, ...], widths: tuple[int, ...]) -> Node:
    """A Linear in the place of `like`, whose matrix has the same layout if that is a Linear too."""
    kept = like.attributes if is_linear(like) else {}
    return make_node(LINEAR, like.name, inputs, outputs, **{**kept, "widths": widths})


def is_attention(node: Node) -> bool:
    return node.kind == ATTENTION


def is_linear(node: Node | None) -> bool:
    return node is not None and node.kind == LINEAR


def is_repeat(node: Node) -> bool:
    return node.kind == REPEAT
