"""Mixtures of experts. Routing is in float32, and a token meets only the experts that it picks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import accel_kernels
from accel.tracer.ops.quantized import unpack_bytes
from accel.tracer.registry import MICROSOFT, operator
from accel.tracer.values import Array, convert, widen

Activation = Literal["relu", "gelu", "silu", "identity", "swiglu"]
_PLAIN: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "identity": jnp.asarray,
}
_HALVES = 2  # of `swiglu_fusion`; any other fused matrix has gate and up in alternate rows


class Gating(NamedTuple):
    """What happens between an expert's first product and its last."""

    activation_type: str = "relu"
    swiglu_fusion: int = 0
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_limit: float = math.inf

    def __call__(self, first: Array, third: Array = None) -> Array:
        gate, up = widen(first), None if third is None else widen(third)
        if self.activation_type != "swiglu":
            activated = _PLAIN[self.activation_type](gate)
            return convert(activated if up is None else activated * up, first.dtype)
        if up is None and self.swiglu_fusion == _HALVES:
            gate, up = jnp.split(gate, 2, -1)
        elif up is None:
            gate, up = jnp.unstack(gate.reshape(*gate.shape[:-1], -1, 2), axis=-1)
        if self.swiglu_limit < math.inf:
            gate, up = jnp.minimum(gate, self.swiglu_limit), jnp.clip(up, -self.swiglu_limit, self.swiglu_limit)
        return convert(gate * jax.nn.sigmoid(self.activation_alpha * gate) * (up + self.activation_beta), first.dtype)


def choose_experts(logits: Array, mixing: Array, k: int, normalise: bool) -> tuple[Array, Array]:
    """Each row's `k` experts and their float32 shares. A tie goes to the higher index, as in onnxruntime."""
    logits = jnp.asarray(widen(logits))
    ids = logits.shape[-1] - 1 - lax.top_k(logits[..., ::-1], k)[1]
    shares = jnp.take_along_axis(jax.nn.softmax(logits) if mixing is None else widen(mixing), ids, -1)
    if not normalise:
        return ids, shares
    total = shares.sum(-1, keepdims=True)
    return ids, shares / jnp.where(total == 0, 1, total)


@operator(domain=MICROSOFT, ranks={"w1": (3,), "w2": (3,), "w3": (3,)})
def MoE(
    x: Array,
    router_probs: Array,
    w1: Array,
    b1: Array,
    w2: Array,
    b2: Array = None,
    w3: Array = None,
    b3: Array = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: Activation = "relu",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Array:
    """`router_probs` holds logits."""
    gating = Gating(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    ids, shares = choose_experts(router_probs, None, k, bool(normalize_routing_weights))
    layers = [None if w is None else ({"weight": w}, b) for w, b in ((w1, b1), (w2, b2), (w3, b3))]
    return _mix(x, ids, shares, router_probs.shape[-1], gating, layers)


@operator(domain=MICROSOFT, ranks={"w1": (3,), "w2": (3,), "w3": (3,)})
def QMoE(
    x: Array,
    router_probs: Array,
    w1: Array,
    scales1: Array,
    b1: Array,
    w2: Array,
    scales2: Array,
    b2: Array = None,
    w3: Array = None,
    scales3: Array = None,
    b3: Array = None,
    zeros1: Array = None,
    zeros2: Array = None,
    zeros3: Array = None,
    router_weights: Array = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: Activation = "relu",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    block_size: int = 0,  # the scales' shape says the same
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    accuracy_level: int = 0,  # permission to round the activations, which we do not use
) -> Array:
    """Without `router_weights` the shares always add up to 1, as on onnxruntime's CPU."""
    gating = Gating(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    normalise = router_weights is None or bool(normalize_routing_weights)
    ids, shares = choose_experts(router_probs, router_weights, k, normalise)

    def layer(codes: Array, scales: Array, zeros: Array, bias: Array) -> Any:
        bits, blocks = expert_weight_bits, count_blocks(codes.shape, scales.shape, expert_weight_bits)
        parts = {"weight": blocked_codes(codes, blocks), "scales": blocked_scales(scales, blocks)}
        parts["zero_points"] = None if zeros is None else blocked_zeros(zeros, scales.shape, blocks, bits)
        return parts | {"bits": bits, "block_size": codes.shape[2] * 8 // bits // blocks}, bias

    given = (w1, scales1, zeros1, b1), (w2, scales2, zeros2, b2), (w3, scales3, zeros3, b3)
    layers = [None if parts[0] is None else layer(*parts) for parts in given]
    return _mix(x, ids, shares, router_probs.shape[-1], gating, layers)


def count_blocks(codes: tuple[int, ...], scales: tuple[int, ...], bits: int) -> int:
    """The blocks in a row of QMoE's `codes`, from the shapes. One scale for a whole row is repeated for each."""
    depth = codes[2] * 8 // bits
    blocks = scales[2] if len(scales) == 3 else depth // math.gcd(depth, 128)
    if scales[:2] != codes[:2]:
        raise ValueError("its weights are not [experts, N, K * bits / 8]; export with `-e cpu`, which leaves them so")
    if depth % blocks or depth // blocks < 16 or (depth // blocks).bit_count() != 1:
        raise ValueError(f"its rows of {depth} weights do not fall into blocks of 16, 32, 64 or a higher power of two")
    return blocks


def blocked_codes(codes: Array, blocks: int) -> Array:
    return codes.reshape(*codes.shape[:2], blocks, -1)


def blocked_scales(scales: Array, blocks: int) -> Array:
    return scales if scales.ndim == 3 else scales[..., None].repeat(blocks, -1)


def blocked_zeros(zeros: Array, scales: tuple[int, ...], blocks: int, bits: int) -> Array:
    """Those of whole rows are packed along the rows, and become floats."""
    if len(scales) == 3:
        return zeros
    return blocked_scales(unpack_bytes(zeros, bits)[:, : scales[1]].astype(np.float32), blocks)


def _mix(x: Array, ids: Array, shares: Array, experts: int, gating: Gating, layers: list[Any]) -> Array:
    """`layers` are the first, last and third products: arguments of `grouped_matmul` and a bias, or None."""
    rows, ids = jnp.asarray(x).reshape(-1, x.shape[-1]), ids.reshape(-1, ids.shape[-1])
    if not rows.size:
        return x
    routes = accel_kernels.route(ids, experts, backend="xla")

    def product(inputs: Array, layer: Any) -> Array:
        if layer is None:
            return None
        arguments, bias = layer
        y = accel_kernels.grouped_matmul(inputs, routes=routes, **arguments, backend="xla")
        return y if bias is None else y + jnp.asarray(bias)[ids]

    first, last, third = layers
    y = product(gating(product(rows, first), product(rows, third)), last)
    return convert((widen(y) * shares.reshape(*ids.shape, 1)).sum(1), x.dtype).reshape(x.shape)
