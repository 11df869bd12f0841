"""The blocks that take each token by itself: an MLP, or a mixture of experts."""

from __future__ import annotations

from typing import Any

import numpy as np

from accel.convert.architecture import Experts, Names
from accel.convert.builder import MICROSOFT, Builder
from accel.convert.weights import BYTE, FLOAT32, LazyTensor

MXFP4_BLOCK = 32
# Twice each MXFP4 value is a small integer, so 8-bit codes with half the scale hold it exactly.
_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_MXFP4_CODES = (128 + np.concatenate([_DOUBLED, -_DOUBLED])).astype(BYTE)


def mlp(b: Builder, scope: str, x: str, width: int) -> str:
    shape = b.architecture
    first, bias = shape.names.first, shape.mlp_bias
    if not shape.is_gated:
        hidden = b.activated(scope, b.linear(scope, first[0], x, shape.hidden, width, bias), shape.activation)
        return b.linear(scope, shape.names.last, hidden, width, shape.hidden, bias)
    if len(first) == 1 or first == Names().first:
        parts = 2 * width if len(first) == 1 else dict.fromkeys(first, width)
        both = b.linear(scope, "gate_up_proj", x, shape.hidden, parts, bias)
        gate, up = b.split(both, dict.fromkeys([f"{scope}.gate", f"{scope}.up"], width))
    else:  # under their own names, by which an adapter finds them
        gate, up = (b.linear(scope, name, x, shape.hidden, width, bias) for name in first)
    hidden = b.node("Mul", [b.activated(scope, gate, shape.activation), up], f"{scope}.gated")
    return b.linear(scope, shape.names.last, hidden, width, shape.hidden, bias)


def mixture(b: Builder, scope: str, x: str) -> str:
    """`MoE` with gate and up in alternate rows, the one gated form that onnxruntime runs on a CPU."""
    experts, hidden = b.architecture.experts, b.architecture.hidden
    assert experts is not None
    logits = b.linear(scope, "router" if experts.clamp else "gate", x, hidden, experts.total, bool(experts.clamp))
    logits = b.node("Reshape", [logits, b.constant([-1, experts.total])], f"{scope}.logits")
    name, op, settings = f"{scope}.experts", "MoE", dict[str, Any]()
    if experts.clamp:
        alpha, limit = experts.clamp
        settings = {"activation_alpha": alpha, "activation_beta": 1.0, "swiglu_limit": limit}
        if is_quantised := f"{name}.down_proj_blocks" in b.tensors:
            op, settings = "QMoE", settings | {"expert_weight_bits": 8, "block_size": MXFP4_BLOCK}
        weights = []
        for part, size in (("gate_up_proj", (2 * experts.width, hidden)), ("down_proj", (hidden, experts.width))):
            weights += (_mxfp4 if is_quantised else _input_major)(b, f"{name}.{part}", experts.total, *size)
            weights.append(b.parameter(f"{name}.{part}_bias", experts.total, size[0]))
    else:
        first, last = _stacks(b, name, experts)
        weights = [
            b.store_narrow(f"{name}.gate_up_proj", {name: first}),
            "",
            b.store_narrow(f"{name}.down_proj", {name: last}),
        ]
    settings |= {"k": experts.chosen, "normalize_routing_weights": int(experts.normalise)}
    y = b.node(op, [x, logits, *weights], name, domain=MICROSOFT, activation_type="swiglu", swiglu_fusion=1, **settings)
    if not experts.shared_width:
        return y
    shared = mlp(b, f"{scope}.shared_expert", x, experts.shared_width)
    gate = b.node("Sigmoid", [b.linear(scope, "shared_expert_gate", x, hidden, 1)], f"{scope}.shared_share")
    return b.node("Add", [y, b.node("Mul", [shared, gate], f"{scope}.shared")], scope)


def _stacks(b: Builder, name: str, experts: Experts) -> tuple[LazyTensor, LazyTensor]:
    """The two stacks of `MoE`, from a tensor for each expert or from two for all."""
    count, width, hidden = experts.total, experts.width, b.architecture.hidden
    if f"{name}.down_proj" in b.tensors:
        halves = b.tensors.take(f"{name}.gate_up_proj", count, 2 * width, hidden)
        alternate = np.arange(2 * width).reshape(2, width).T.reshape(-1)
        first = LazyTensor(halves.shape, halves.dtype, lambda: halves.load()[:, alternate])
        return first, b.tensors.take(f"{name}.down_proj", count, hidden, width)

    def stack(parts: tuple[str, ...], rows: int, depth: int) -> LazyTensor:
        own = [
            [b.tensors.take(f"{name}.{index}.{part}.weight", rows, depth) for part in parts] for index in range(count)
        ]
        dtype, *others = {tensor.dtype for tensors in own for tensor in tensors}
        shape, dtype = (count, rows * len(parts), depth), FLOAT32 if others else dtype

        def load() -> np.ndarray:
            stacked = np.empty(shape, dtype)
            for matrix, tensors in zip(stacked, own, strict=True):
                for offset, tensor in enumerate(tensors):
                    matrix[offset :: len(parts)] = tensor.load()
            return stacked

        return LazyTensor(shape, dtype, load)

    return stack(("gate_proj", "up_proj"), width, hidden), stack(("down_proj",), hidden, width)


def _input_major(b: Builder, name: str, count: int, rows: int, depth: int) -> list[str]:
    stack = b.tensors.take(name, count, depth, rows)
    turned = LazyTensor((count, rows, depth), stack.dtype, lambda: stack.load().swapaxes(1, 2))
    return [b.store_narrow(name, {name: turned})]


def _mxfp4(b: Builder, name: str, count: int, rows: int, depth: int) -> list[str]:
    """The codes and the scales."""
    shape = count, rows, depth // MXFP4_BLOCK
    blocks = b.tensors.take(f"{name}_blocks", *shape, MXFP4_BLOCK // 2, is_codes=True)
    exponents = b.tensors.take(f"{name}_scales", *shape, is_codes=True)
    byte = np.arange(256)
    pairs = np.stack([_MXFP4_CODES[byte & 15], _MXFP4_CODES[byte >> 4]], 1)
    codes = LazyTensor((count, rows, depth), BYTE, lambda: pairs[blocks.load()].reshape(count, rows, depth))
    return [b.store(name, codes, BYTE), b.store(f"{name}_scales", exponents.mapped(lambda x: np.exp2(x - 128)))]
