"""The ONNX graph of a decoder, with a recipe for each of its weights. Nothing here reads a tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from accel.convert.architecture import EMBEDDING, HEAD, Architecture
from accel.convert.weights import LazyTensor
from accel.errors import UnsupportedError

# Recorded in each package and part of the cache key: raise it whenever the same input converts differently.
FORMAT_VERSION = 1

_MICROSOFT = "com.microsoft"
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class CachePort:
    layer: int
    role: str  # "key" or "value"

    @property
    def past(self) -> str:
        return f"past_key_values.{self.layer}.{self.role}"

    @property
    def present(self) -> str:
        return f"present.{self.layer}.{self.role}"


def cache_ports(*layers: int) -> list[CachePort]:
    return [CachePort(layer, role) for layer in layers for role in ("key", "value")]


def build_model(
    architecture: Architecture, weights: Mapping[str, LazyTensor], dtype: np.dtype | None
) -> tuple[onnx.ModelProto, dict[str, LazyTensor]]:
    """The model without its weights, and those weights by initializer name.

    With no `dtype` the graph is float32, and each matrix keeps its own type behind a Cast.
    """
    builder = _Builder(architecture, weights, dtype)
    builder.decoder()
    element = helper.np_dtype_to_tensor_dtype(builder.dtype)
    caches = cache_ports(*range(len(architecture.windows)))

    def cache(name: str, length: str) -> onnx.ValueInfoProto:
        shape: list[str | int] = ["batch", architecture.kv_heads, length, architecture.head_size]
        return helper.make_tensor_value_info(name, element, shape)

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total_sequence"]),
        *(cache(port.past, "past_sequence") for port in caches),
    ]
    outputs = [
        helper.make_tensor_value_info("logits", element, ["batch", "sequence", architecture.vocabulary]),
        *(cache(port.present, "total_sequence") for port in caches),
    ]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "decoder", inputs, outputs, list(builder.constants.values())),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)],
        ir_version=10,
        producer_name="accel",
    )
    helper.set_model_props(model, {"accel.format_version": str(FORMAT_VERSION)})
    return model, builder.external


class _Builder:
    """Appends nodes. Methods take and return value names; a node is named after its first output."""

    def __init__(self, architecture: Architecture, weights: Mapping[str, LazyTensor], dtype: np.dtype | None) -> None:
        self.architecture = architecture
        self.weights = weights
        self.keep_stored_types = dtype is None
        self.dtype = _FLOAT32 if dtype is None else dtype
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.external: dict[str, LazyTensor] = {}

    def decoder(self) -> None:
        self.lengths_and_tables()
        if HEAD in self.weights:
            table = self.matrix(EMBEDDING, [EMBEDDING], transposed=False)
            head = self.matrix(HEAD, [HEAD])
        else:
            head = self.matrix(HEAD, [EMBEDDING])
            table = self.node("Transpose", [head], "model.embed_tokens.table", perm=[1, 0])
        residual = self.node("Gather", [table, "input_ids"], "model.embed_tokens")
        update = None
        for layer in range(len(self.architecture.windows)):
            scope = f"model.layers.{layer}"
            x, residual = self.add_and_norm(f"{scope}.input_layernorm", residual, update)
            update = self.attention(f"{scope}.self_attn", x, layer)
            x, residual = self.add_and_norm(f"{scope}.post_attention_layernorm", residual, update)
            update = self.mlp(f"{scope}.mlp", x)
        x, _ = self.add_and_norm("model.norm", residual, update, keep_sum=False)
        self.node("MatMul", [x, head], "logits")

    def lengths_and_tables(self) -> None:
        """The inputs that all attention nodes share."""
        lengths = self.node("ReduceSum", ["attention_mask", self.constant([1])], "lengths", keepdims=0)
        last = self.node("Sub", [lengths, self.constant([1])], "last_positions")
        self.node("Cast", [last], "seqlens_k", to=TensorProto.INT32)
        shape = self.node("Shape", ["attention_mask"], "mask_shape")
        width = self.node("Gather", [shape, self.constant(1)], "mask_width", axis=0)
        self.node("Cast", [width], "total_sequence_length", to=TensorProto.INT32)
        rotary = self.architecture.rotary
        for name, function in (("cos_cache", np.cos), ("sin_cache", np.sin)):
            table = LazyTensor((rotary.positions, len(rotary.frequencies)), _FLOAT32, partial(rotary.table, function))
            self.external[name] = _joined({name: table}, self.dtype)

    def attention(self, scope: str, x: str, layer: int) -> str:
        shape = self.architecture
        packed = self.linear(scope, "qkv_proj", x, ["q_proj", "k_proj", "v_proj"])
        qkv = [packed, "", ""]
        if shape.qk_norm:  # apart from the attention node, whose own norm inputs onnxruntime refuses on a CPU
            sizes = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
            q, k, v = self.split(packed, {f"{scope}.{name}": size for name, size in zip("qkv", sizes, strict=True)})
            qkv = [self.head_norm(q, shape.heads), self.head_norm(k, shape.kv_heads), v]
        key, value = cache_ports(layer)
        attended = self.node(
            "GroupQueryAttention",
            [*qkv, key.past, value.past, "seqlens_k", "total_sequence_length", "cos_cache", "sin_cache"],
            scope,
            key.present,
            value.present,
            domain=_MICROSOFT,
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            scale=shape.head_size**-0.5,
            local_window_size=shape.windows[layer] or -1,
            do_rotary=1,
        )
        return self.linear(scope, "o_proj", attended)

    def mlp(self, scope: str, x: str) -> str:
        both = self.linear(scope, "gate_up_proj", x, ["gate_proj", "up_proj"])
        gate, up = self.split(both, dict.fromkeys([f"{scope}.gate", f"{scope}.up"], self.architecture.intermediate))
        silu = self.node("Mul", [gate, self.node("Sigmoid", [gate], f"{scope}.sigmoid")], f"{scope}.silu")
        return self.linear(scope, "down_proj", self.node("Mul", [silu, up], f"{scope}.gated"))

    def linear(self, scope: str, name: str, x: str, parts: Sequence[str] = ()) -> str:
        """One product for the projection `name`, or for several `parts` side by side."""
        name, parts = f"{scope}.{name}", [f"{scope}.{part}" for part in parts or [name]]
        y = self.node("MatMul", [x, self.matrix(f"{name}.weight", [f"{part}.weight" for part in parts])], name)
        if f"{parts[0]}.bias" not in self.weights:
            return y
        return self.node("Add", [y, self.vector(f"{name}.bias", [f"{part}.bias" for part in parts])], f"{name}.biased")

    def norm(self, name: str, x: str) -> str:
        inputs = [x, self.vector(f"{name}.weight")]
        epsilon = self.architecture.epsilon
        return self.node("SimplifiedLayerNormalization", inputs, name, epsilon=epsilon, axis=-1, stash_type=1)

    def head_norm(self, x: str, heads: int) -> str:
        size = self.architecture.head_size
        normed = self.norm(f"{x}_norm", self.node("Reshape", [x, self.constant([0, 0, heads, size])], f"{x}.heads"))
        return self.node("Reshape", [normed, self.constant([0, 0, heads * size])], f"{x}.normed")

    def add_and_norm(self, name: str, residual: str, update: str | None, keep_sum: bool = True) -> tuple[str, str]:
        """The norm of `residual + update`, and that sum."""
        if update is None:
            return self.norm(name, residual), residual
        total = f"{name}.residual"
        self.node(
            "SkipSimplifiedLayerNormalization",
            [residual, update, self.vector(f"{name}.weight")],
            *([name, "", "", total] if keep_sum else [name]),
            domain=_MICROSOFT,
            epsilon=self.architecture.epsilon,
        )
        return name, total

    def split(self, x: str, sizes: Mapping[str, int]) -> list[str]:
        self.node("Split", [x, self.constant(list(sizes.values()))], *sizes, axis=-1)
        return list(sizes)

    def matrix(self, name: str, parts: Sequence[str], transposed: bool = True) -> str:
        tensors = {part: self.weights[part] for part in parts}
        types = {tensor.dtype for tensor in tensors.values()}
        stored = types.pop() if self.keep_stored_types and len(types) == 1 else self.dtype
        self.external[name] = _joined(tensors, stored, transposed)
        if stored == self.dtype:
            return name
        return self.node("Cast", [name], f"{name}.float32", to=TensorProto.FLOAT)

    def vector(self, name: str, parts: Sequence[str] = ()) -> str:
        self.external[name] = _joined({part: self.weights[part] for part in parts or [name]}, self.dtype)
        return name

    def constant(self, value: int | list[int]) -> str:
        name = f"constant:{value}".replace(" ", "")
        self.constants[name] = numpy_helper.from_array(np.array(value, np.int64), name)
        return name

    def node(self, op: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, outputs, name=outputs[0], **attributes))
        return outputs[0]


def _joined(parts: Mapping[str, LazyTensor], dtype: np.dtype, transposed: bool = False) -> LazyTensor:
    """`parts` one below the other, in `dtype`."""
    shapes = [part.shape for part in parts.values()]
    shape = (sum(rows for rows, *_ in shapes), *shapes[0][1:])

    def load() -> np.ndarray:
        joined = np.empty(shape, dtype, order="F" if transposed else "C")
        row = 0
        for name, part in parts.items():
            source = part.load()
            for start in range(0, len(source), 128):  # in bands, so that a transposition stays in the CPU's cache
                band = _rounded(name, source[start : start + 128], dtype)
                joined[row : row + len(band)] = band
                row += len(band)
        return joined.T if transposed else joined

    return LazyTensor(shape[::-1] if transposed else shape, dtype, load)


def _rounded(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype:
        return values
    values = values.astype(np.float32, copy=False)
    if dtype == np.float16 and (largest := np.abs(values).max()) > np.finfo(np.float16).max:
        raise UnsupportedError(f"'{name}' holds {largest:.3g}, which overflows float16; choose another dtype")
    return values.astype(dtype, copy=False)
