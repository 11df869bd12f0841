"""Attention spelled out in primitives: what each operator does to a cache or to scores."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from accel.model.probe import latent
from accel.model.probe.attention_call import (
    MASKED,
    AttentionSpec,
    Operands,
    append,
    check_layout,
    mask_and_bias,
    record,
)
from accel.model.probe.record import Probe
from accel.model.probe.values import Cache, NotPageable, Scores, Traced, apply_to_reads
from accel.package.graph import Node

LAYOUT = frozenset({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Slice", "Gather"})
UNDERFLOWS = MASKED / 16  # a mask that is then scaled, by the root of a head size of up to 256, still hides a key
TRANSPARENT = frozenset({"Identity", "Cast", "CastLike", "Dropout"})


def step(probe: Probe, node: Node) -> list[Any]:
    """The outputs of a node that reads a cache or scores."""
    inputs: list[Any] = [probe.values[name] if name else None for name in node.inputs]
    subject: Any = next((value for value in inputs if isinstance(value, Scores)), None)
    subject = subject or next((value for value in inputs if isinstance(value, Cache)), None)
    if node.op == "CastLike" and inputs[0] is not subject:  # only the type is read
        probe.values[like := f"{node.outputs[0]}/like"] = np.zeros((), inputs[1].dtype)
        cast = replace(node, inputs=(node.inputs[0], like))
        return apply_to_reads(cast, [probe.known(name, node) for name in cast.reads])
    joins_caches = node.op == "Concat" and all(isinstance(value, Cache) for value in inputs)
    if isinstance(subject, Cache) and (joins_caches or node.op in ("Split", "ScatterND")):
        is_latent = subject.expansion or node.op != "Split"
        if is_latent and (results := latent.rearrange(probe, node, inputs)):
            return results
    if subject is None:
        result = None
    elif node.op in TRANSPARENT:
        (output, *_) = probe.infer(node, [_shape_only(probe.values[name]) for name in node.reads])
        is_float = output.dtype.kind in "fV" and output.dtype.itemsize > 1
        result = replace(subject, dtype=output.dtype) if is_float else None
    elif isinstance(subject, Scores):
        result = _on_scores(probe, node, subject, inputs)
    else:
        result = _on_cache(probe, node, subject, inputs)
    if result is None:
        what = "attention scores" if isinstance(subject, Scores) else "a cache"
        raise NotPageable(f"{node} uses {what} in a way that paged attention cannot")
    return [result]


def _shape_only(value: Any) -> Any:
    return Traced(value.shape, value.dtype) if isinstance(value, Cache | Scores) else value


def _moved_shape(probe: Probe, node: Node) -> tuple[int, ...]:
    """The result's shape for a layout operator, all of whose other inputs must be known."""
    rest = [probe.known(name, node) for name in node.reads[1:]]
    return probe.infer(node, [_shape_only(probe.values[node.reads[0]]), *rest])[0].shape


def _factor(probe: Probe, node: Node, inputs: list[Any], subject: Any) -> float | None:
    """What a Mul or Div multiplies `subject` by, if that is one positive number."""
    side = [value is subject for value in inputs].index(True)
    other = probe.known(node.inputs[1 - side], node)
    if other.size != 1 or other.ndim > len(subject.shape) or (node.op == "Div" and side == 1):
        return None
    factor = float(other.item())
    return None if factor <= 0 else 1 / factor if node.op == "Div" else factor


def _on_cache(probe: Probe, node: Node, cache: Cache, inputs: list[Any]) -> Cache | Scores | None:
    if node.op in LAYOUT and inputs[0] is cache:
        if cache.labels is None:
            shape, labels = _moved_shape(probe, node), None
        else:
            (labels,) = apply_to_reads(node, [cache.labels, *(probe.known(name, node) for name in node.reads[1:])])
            shape = labels.shape
        unmoved = shape == cache.shape and node.op in ("Reshape", "Expand", "Slice")
        unmoved = unmoved and (labels is None or np.array_equal(labels, cache.labels))  # type: ignore[arg-type]
        return replace(cache, shape=shape, labels=labels, axis=cache.axis if unmoved else None)

    if node.op in ("Mul", "Div") and (factor := _factor(probe, node, inputs, cache)):
        return replace(cache, scale=cache.scale * factor)

    if node.op in ("Concat", "TensorScatter") and inputs[0] is cache and isinstance(inputs[1:2] and inputs[1], Traced):
        axis = node.attributes.get("axis", -2) % len(cache.shape)
        if node.op == "Concat":
            start = cache.shape[axis] if len(inputs) == 2 else -1
        else:
            start = probe.known(node.inputs[2], node).item() if any(node.inputs[2:]) else 0
        fits = inputs[1].shape == (*cache.shape[:axis], probe.chunk, *cache.shape[axis + 1 :])
        if axis == cache.axis and start == probe.past and fits:
            return append(probe, node, cache, node.inputs[1], math.prod(cache.shape[axis + 1 :]))

    if node.op == "MatMul" and inputs[0] is cache:
        return latent.expand(probe, node, cache)

    if node.op == "MatMul" and isinstance(query := inputs[0], Traced) and len(query.shape) > 1:
        batch = np.broadcast_shapes(query.shape[:-2], cache.shape[:-2])
        if query.shape == (*batch, probe.chunk, cache.shape[-2]):
            return Scores(node.inputs[0], cache, (*query.shape[:-1], cache.shape[-1]), query.dtype, cache.scale)
    return None


def _on_scores(probe: Probe, node: Node, scores: Scores, inputs: list[Any]) -> Any:
    def hide(visible: np.ndarray, fill: np.ndarray) -> Scores | None:
        if np.broadcast_shapes(visible.shape, scores.shape) != scores.shape:
            return None
        hidden_at = float(np.where(visible, -np.inf, fill.astype(np.float32)).max(initial=scores.hidden_at))
        visible = visible if scores.visible is None else visible & scores.visible
        return replace(scores, visible=visible, hidden_at=hidden_at) if hidden_at <= MASKED else None

    def other(*sides: int) -> np.ndarray:
        return probe.known(next(node.inputs[side] for side in sides if inputs[side] is not scores), node)

    if scores.is_peak:
        return None
    if not scores.normalised and (scores.sinks or scores.shifted or node.op in ("Concat", "ReduceMax", "Sub")):
        return _before_softmax(probe, node, scores, inputs)
    if node.op == "Expand" and inputs[0] is scores:
        return scores if _moved_shape(probe, node) == scores.shape else None
    if node.op in ("Reshape", "Squeeze", "Unsqueeze", "Flatten") and inputs[0] is scores:
        shape = _moved_shape(probe, node)
        if scores.shape[-1] != scores.keys.shape[-1]:  # the sinks' column is still there
            return None
        visible = None if scores.visible is None else np.broadcast_to(scores.visible, scores.shape).reshape(shape)
        bias = None if scores.bias is None else np.broadcast_to(scores.bias, scores.shape).reshape(shape)
        return replace(scores, shape=shape, visible=visible, bias=bias) if shape[-2:] == scores.shape[-2:] else None
    if sum(isinstance(value, Scores) for value in inputs) > 1:
        return None
    if node.op == "Where" and inputs[0] is not scores:
        keep = probe.known(node.inputs[0], node) == (inputs[1] is scores)
        if keep.all() and scores.normalised:
            return scores
        return None if scores.normalised else hide(keep, other(1, 2))

    if scores.normalised:
        if node.op == "IsNaN":  # a guard against fully masked rows; a query always sees its own key
            return np.broadcast_to(np.False_, scores.shape)
        if node.op == "Slice" and scores.sinks:
            return _without_sinks(probe, node, scores)
        return _weigh_values(probe, node, scores, inputs[1]) if node.op == "MatMul" else None

    if node.op == "Add":
        mask = other(0, 1)
        visible, bias = mask_and_bias(probe, node, mask)
        masked = hide(visible, mask)
        if masked is None or bias is None:
            return masked
        return replace(masked, bias=bias if scores.bias is None else bias + scores.bias)
    if node.op in ("Max", "Clip") and any(node.inputs[1:2]) and not any(node.inputs[2:]):  # keeps two masks finite
        floor = float(other(0, 1).astype(np.float32).max())
        return replace(scores, hidden_at=max(floor, scores.hidden_at)) if floor <= MASKED else None
    if node.op == "Softmax":
        return _before_softmax(probe, node, scores, inputs)
    if scores.bias is not None:
        return None
    if node.op == "Tanh" and scores.softcap is None and scores.visible is None:
        return replace(scores, softcap=1.0)  # after a mask it would bring hidden keys back
    if node.op in ("Mul", "Div") and (factor := _factor(probe, node, inputs, scores)):
        # f * c * tanh(s x / c) = (f c) * tanh((f s) x / (f c))
        scale, softcap, hidden_at = (
            scores.scale * factor,
            scores.softcap and scores.softcap * factor,
            scores.hidden_at * factor,
        )
        return replace(scores, scale=scale, softcap=softcap, hidden_at=hidden_at) if hidden_at <= UNDERFLOWS else None
    return None


def _before_softmax(probe: Probe, node: Node, scores: Scores, inputs: list[Any]) -> Scores | None:
    """The last steps, after which nothing may scale or mask: adding sinks, taking off the peak, softmax."""
    *rows, keys = scores.shape
    if inputs[0] is not scores:
        return None
    if node.op == "Sub":
        is_peak = isinstance(inputs[1], Scores) and inputs[1].is_peak and inputs[1].shape == (*rows, 1)
        return replace(scores, shifted=True) if is_peak else None
    if node.op == "ReduceMax":
        return replace(scores, shape=_moved_shape(probe, node), is_peak=True)
    if node.attributes.get("axis", -1 if node.opset >= 13 else 1) not in (-1, len(rows)):
        return None
    if node.op == "Softmax":
        return replace(scores, normalised=True)
    if node.op != "Concat" or len(inputs) != 2 or scores.sinks or scores.shifted:
        return None
    column = probe.known(node.inputs[1], node)
    if column.shape != (*rows, 1) or (column != column[..., :1, :]).any():
        return None
    probe.values[sinks := f"{node.outputs[0]}/sinks"] = column[..., 0, 0].reshape(-1).astype(np.float32)
    visible = None if scores.visible is None else np.broadcast_to(scores.visible, scores.shape)
    return replace(scores, shape=(*rows, keys + 1), visible=visible, sinks=sinks)


def _without_sinks(probe: Probe, node: Node, scores: Scores) -> Scores | None:
    keys = scores.keys.shape[-1]
    columns = np.broadcast_to(np.arange(scores.shape[-1]), scores.shape)
    (kept,) = apply_to_reads(node, [columns, *(probe.known(name, node) for name in node.reads[1:])])
    return replace(scores, shape=kept.shape) if np.array_equal(kept, columns[..., :keys]) else None


def _weigh_values(probe: Probe, node: Node, scores: Scores, values: Any) -> Traced | None:
    batch, extent = scores.shape[:-2], scores.shape[-1]
    if not isinstance(values, Cache) or values.shape[-2] != extent:
        return None
    if np.broadcast_shapes(batch, values.shape[:-2]) != batch:
        return None
    keys, heads = scores.keys, math.prod(batch)

    def per_head(cache: Cache, batch: tuple[int, ...]) -> np.ndarray | None:
        if cache.labels is None:
            return None
        return np.broadcast_to(cache.labels, batch + cache.shape[-2:]).reshape(heads, *cache.shape[-2:])

    key_labels, dim, v_dim = per_head(keys, probe.values[scores.query].shape[:-2]), keys.shape[-2], values.shape[-1]
    kv_heads = check_layout(node, keys, None if key_labels is None else key_labels.swapaxes(1, 2), dim)
    if check_layout(node, values, per_head(values, batch), v_dim) != kv_heads:
        return None
    if key_labels is not None:  # as the fused operators have them
        keys, values = replace(keys, labels=key_labels.swapaxes(1, 2)), replace(values, labels=per_head(values, batch))
    visible = np.ones((1, extent), bool) & (True if scores.visible is None else scores.visible)
    spec = AttentionSpec(heads, kv_heads, dim, v_dim, scores.scale, scores.softcap)
    shape = (*batch, probe.chunk, v_dim)
    operands = Operands(scores.query, sinks=scores.sinks)
    bias = None if scores.bias is None else np.broadcast_to(scores.bias, (*batch, probe.chunk, extent))
    return record(probe, node, spec, operands, keys, values, visible, shape, heads_first=True, bias=bias)
