"""Appends the nodes of an ONNX graph, with a recipe for each of its weights. Nothing here reads a tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from accel.convert.architecture import Activation, Architecture
from accel.convert.weights import FLOAT32, LazyTensor, Tensors, joined

MICROSOFT = "com.microsoft"

# Recorded in each package and part of the cache key: raise it whenever the same input converts differently.
FORMAT_VERSION = 1


class Built(NamedTuple):
    model: onnx.ModelProto  # without its weights
    weights: dict[str, LazyTensor]  # by initializer name


class GraphBuilder:
    """Methods take and return value names; a node is named after its first output."""

    def __init__(self, tensors: Tensors, dtype: np.dtype | None, input_major: bool = False) -> None:
        """With no `dtype` the graph is float32, and each matrix keeps its own type behind a Cast."""
        self.tensors, self.input_major = tensors, input_major
        self.keep_stored_types = dtype is None
        self.dtype = FLOAT32 if dtype is None else dtype
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.external: dict[str, LazyTensor] = {}

    def node(self, op: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, outputs, name=outputs[0], **attributes))
        return outputs[0]

    def constant(self, value: int | list[int]) -> str:
        name = f"constant:{value}".replace(" ", "")
        self.constants[name] = numpy_helper.from_array(np.array(value, np.int64), name)
        return name

    def scaled(self, x: str, factor: float) -> str:
        if factor == 1:
            return x
        name = f"factor:{factor}"
        self.constants[name] = numpy_helper.from_array(np.array(factor, self.dtype), name)
        return self.node("Mul", [x, name], f"{x}.scaled")

    def split(self, x: str, sizes: Mapping[str, int]) -> list[str]:
        self.node("Split", [x, self.constant(list(sizes.values()))], *sizes, axis=-1)
        return list(sizes)

    def reshape(self, x: str, output: str, *sizes: int) -> str:
        """`x` with these sizes after its batch and sequence."""
        return self.node("Reshape", [x, self.constant([0, 0, *sizes])], output)

    def activated(self, scope: str, x: str, kind: Activation) -> str:
        match kind:
            case "silu":
                return self.node("Mul", [x, self.node("Sigmoid", [x], f"{scope}.sigmoid")], f"{scope}.silu")
            case "relu":
                return self.node("Relu", [x], f"{scope}.relu")
            case _:
                return self.node("Gelu", [x], f"{scope}.gelu", approximate="tanh" if kind == "gelu_tanh" else "none")

    def linear(
        self, scope: str, name: str, x: str, depth: int, widths: int | Mapping[str, int], bias: bool = False
    ) -> str:
        """One product for the projection `name`, or for several side by side if `widths` names them."""
        prefix = f"{scope}." if scope else ""
        parts = {f"{prefix}{part}": n for part, n in ({name: widths} if isinstance(widths, int) else widths).items()}
        name, is_ready = f"{prefix}{name}", self.input_major
        shapes = {f"{part}.weight": (depth, width) if is_ready else (width, depth) for part, width in parts.items()}
        y = self.node("MatMul", [x, self.matrix(f"{name}.weight", shapes, transposed=not is_ready)], name)
        if not bias:
            return y
        biases = {f"{part}.bias": self.tensors.take(f"{part}.bias", width) for part, width in parts.items()}
        return self.node("Add", [y, self.store(f"{name}.bias", biases)], f"{name}.biased")

    def matrix(self, name: str, shapes: Mapping[str, tuple[int, ...]], transposed: bool = True) -> str:
        parts = {part: self.tensors.take(part, *shape) for part, shape in shapes.items()}
        return self.store_narrow(name, parts, transposed)

    def store_narrow(self, name: str, parts: Mapping[str, LazyTensor], transposed: bool = False) -> str:
        """As `store`, but in the parts' own type if the package keeps those."""
        types = {tensor.dtype for tensor in parts.values()}
        stored = types.pop() if self.keep_stored_types and len(types) == 1 else self.dtype
        self.external[name] = joined(parts, stored, transposed)
        if stored == self.dtype:
            return name
        return self.node("Cast", [name], f"{name}.float32", to=TensorProto.FLOAT)

    def store(self, name: str, parts: Mapping[str, LazyTensor] | LazyTensor, dtype: np.dtype | None = None) -> str:
        """An initializer of `parts` one below the other, by default in the graph's type."""
        self.external[name] = joined(parts if isinstance(parts, Mapping) else {name: parts}, dtype or self.dtype)
        return name

    def parameter(self, name: str, *shape: int) -> str:
        return self.store(name, self.tensors.take(name, *shape))

    def lookup(self, name: str, indices: str, rows: int, width: int) -> str:
        """The rows of the embedding `name`."""
        weight = f"{name}.weight"
        return self.node("Gather", [self.matrix(weight, {weight: (rows, width)}, transposed=False), indices], name)

    def table_and_head(self, embedding: str, head: str, size: tuple[int, int], tied: bool) -> tuple[str, str]:
        """The token embedding and the matrix of the logits, which are stored once if they are the same."""
        weight = f"{embedding}.weight"
        if not tied or head in self.tensors:
            return self.matrix(weight, {weight: size}, transposed=False), self.matrix(head, {head: size})
        both = self.matrix(head, {weight: size})
        return self.node("Transpose", [both], f"{embedding}.table", perm=[1, 0]), both

    def float_port(self, name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)

    def finish(
        self,
        name: str,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        opsets: Mapping[str, int] | None = None,
    ) -> Built:
        """The model of the nodes so far, by default in the first standard opset that has `Attention`."""
        imports = [helper.make_opsetid(*entry) for entry in (opsets or {"": 23}).items()]
        model = helper.make_model(
            helper.make_graph(self.nodes, name, inputs, outputs, list(self.constants.values())),
            opset_imports=imports,
            ir_version=helper.find_min_ir_version_for(imports, ignore_unknown=True),
            producer_name="accel",
        )
        helper.set_model_props(model, {"accel.format_version": str(FORMAT_VERSION)})
        return Built(model, self.external)


def integer_port(name: str, length: str = "sequence") -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])


class Builder(GraphBuilder):
    """Builds a decoder of the given architecture, whose input `tokens` is (batch, sequence, ...)."""

    def __init__(self, architecture: Architecture, tensors: Tensors, dtype: np.dtype | None, tokens: str) -> None:
        super().__init__(tensors, dtype, architecture.input_major)
        self.architecture, self.tokens = architecture, tokens

    @cached_property
    def positions(self) -> str:
        """(batch, sequence), as `GroupQueryAttention` counts them."""
        shape = self.node("Shape", [self.tokens], "input_shape")
        new = self.node("Gather", [shape, self.constant(1)], "new_tokens", axis=0)
        past = self.node(
            "Max", [self.node("Sub", ["lengths", new], "past_or_padding"), self.constant(0)], "past_tokens"
        )
        offsets = self.node("Range", [self.constant(0), new, self.constant(1)], "offsets")
        return self.node("Add", [self.node("Unsqueeze", [past, self.constant([1])], "starts"), offsets], "positions")

    def norm(self, name: str, x: str, size: int) -> str:
        op = "LayerNormalization" if self.architecture.norm == "layer" else "SimplifiedLayerNormalization"
        inputs = [x, *self._norm_weights(name, size)]
        return self.node(op, inputs, name, epsilon=self.architecture.epsilon, axis=-1, stash_type=1)

    def add_and_norm(self, name: str, residual: str, update: str | None, keep_sum: bool = True) -> tuple[str, str]:
        """The norm of `residual + update`, and that sum."""
        if update is None:
            return self.norm(name, residual, self.architecture.hidden), residual
        total = f"{name}.residual"
        self.node(
            "SkipLayerNormalization" if self.architecture.norm == "layer" else "SkipSimplifiedLayerNormalization",
            [residual, update, *self._norm_weights(name, self.architecture.hidden)],
            *([name, "", "", total] if keep_sum else [name]),
            domain=MICROSOFT,
            epsilon=self.architecture.epsilon,
        )
        return name, total

    def _norm_weights(self, name: str, size: int) -> list[str]:
        weight, kind = self.tensors.take(f"{name}.weight", size), self.architecture.norm
        weight = weight.mapped(lambda values: 1 + values) if kind == "rms_plus_one" else weight
        return [
            self.store(f"{name}.weight", weight),
            *([self.parameter(f"{name}.bias", size)] if kind == "layer" else []),
        ]
