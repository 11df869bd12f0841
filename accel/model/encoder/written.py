"""The path for any encoder: the graph as written, for one item, mapped over the items that have the same shapes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.model.encoder import ports
from accel.model.encoder.model import Call, EncoderModel, Inputs
from accel.model.model import Weights
from accel.package.graph import Graph, Port
from accel.tracer import evaluate, load_weights, shape_deciding, split_weights, static_inputs
from accel.tracer.analysis import sources
from accel.tracer.values import narrow

SHORTEST_BUCKET = 16  # tokens
CALL_TOKENS = 2048  # of texts in one call
CALL_ELEMENTS = 1 << 20  # of other inputs in one call
BATCH_STEP = 4  # from one batch size to the next
LARGEST_KEY = 256  # elements of an input that may be part of a program's key


class Frozen(NamedTuple):
    """An array that can be part of a key."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> Frozen:
        return cls(name, array.dtype, array.shape, array.tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Form(NamedTuple):
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of one item's run-time inputs
    known: tuple[Frozen, ...]  # the values that decide shapes
    batch: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class WrittenEncoder(EncoderModel):
    """Each item is a batch of one to the graph, so batching changes nothing. Only a text with a mask is padded."""

    path = "as written"

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return weight_shapes(self.graph)

    def load_weights(self) -> dict[str, jax.Array]:
        return load_weights(split_weights(self.graph))

    def calls(self, items: Sequence[Inputs]) -> Iterator[Call]:
        tokens = ports.token_port(self.graph)
        groups = defaultdict(list)
        for index, item in enumerate(items):
            inputs = ports.completed(self.graph, item, self.max_len)
            length = 0 if tokens is None else inputs[tokens.name].size
            inputs = inputs if tokens is None else self._padded(inputs, tokens, length)
            known = self._known(inputs)
            arrays = {name: narrow(array) for name, array in inputs.items() if name not in known}
            shapes = tuple((name, array.shape) for name, array in arrays.items())
            form = Form(shapes, tuple(Frozen.of(name, value) for name, value in known.items()))
            groups[form].append((index, length, arrays))
        for form, members in groups.items():
            size = max((math.prod(shape) for _, shape in form.shapes), default=CALL_ELEMENTS)
            most = _batch_size((CALL_ELEMENTS if tokens is None else CALL_TOKENS) // size + 1) // BATCH_STEP or 1
            for start in range(0, len(members), most):
                indices, lengths, rows = zip(*members[start : start + most], strict=True)
                batch = _batch_size(len(rows))
                rows += rows[:1] * (batch - len(rows))
                stacked = {name: np.stack([row[name] for row in rows]) for name, _ in form.shapes}
                yield Call(form._replace(batch=batch), stacked, list(indices), np.array(lengths))

    def forward(self, form: Form, weights: Weights, arrays: Any) -> dict[str, jax.Array]:
        known = {value.name: value.array() for value in form.known}
        nodes = tuple(node for node in self.graph.nodes if not known.keys() >= set(node.outputs))
        graph = replace(self.graph, nodes=nodes).pruned(self.outputs)

        def one_item(inputs: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
            values = evaluate(graph, {**weights, **known, **inputs})
            return {name: as_rows(jnp.asarray(values[name]), axis) for name, axis in self.outputs.items()}

        outputs = jax.vmap(one_item, axis_size=form.batch)(arrays)
        return {name: x.reshape(-1, x.shape[-1]).astype(self.dtype) for name, x in outputs.items()}

    def locate(self, call: Call, outputs: Mapping[str, jax.Array]) -> tuple[np.ndarray, np.ndarray]:
        form: Any = call.form
        with_tokens = [len(outputs[name]) for name, axis in self.outputs.items() if axis is not None]
        stride = with_tokens[0] // form.batch if with_tokens else 1
        lengths = np.where(call.lengths > 0, call.lengths, stride)
        return np.arange(len(lengths)) * stride, np.minimum(lengths, stride) if with_tokens else lengths

    def _padded(self, inputs: dict[str, np.ndarray], tokens: Port, length: int) -> dict[str, np.ndarray]:
        """A text's inputs, filled with masked tokens up to a power of two, or up to the graph's only length."""
        if not ports.has_mask(self.graph):
            return inputs
        bucket = max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())
        bucket = ports.fixed_length(tokens) or min(bucket, self.max_len or bucket)
        return {name: np.pad(array, ((0, 0), (0, bucket - length))) for name, array in inputs.items()}

    def _known(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """The small inputs whose values decide shapes, and what is computed from the large ones that do."""
        deciding = [name for name in inputs if name in self._deciding]
        known = {name: inputs[name] for name in deciding if inputs[name].size <= LARGEST_KEY}
        if len(known) < len(deciding):
            known |= {name: np.asarray(value) for name, value in evaluate(self._deciders, inputs).items()}
        return known

    @cached_property
    def _deciding(self) -> set[str]:
        return shape_deciding(self.graph)

    @cached_property
    def _deciders(self) -> Graph:
        """The part of the graph that computes shapes from its inputs' values, such as which images are blank."""
        graph = self.graph
        given = {port.name for port in graph.inputs}
        static = dict.fromkeys(node.inputs[position] for node in graph.nodes for position in static_inputs(node))
        return graph.pruned(name for name in static if not given.isdisjoint(sources(graph, [name])))


def as_rows(output: Any, token_axis: int | None) -> Any:
    """An output as (rows, width). Its rows are its batch axis and its token axis together."""
    if token_axis is None:
        return output.reshape(1, -1)
    axis = token_axis % output.ndim
    if axis == 0:
        return output.reshape(len(output), -1)
    return jnp.moveaxis(output, axis, 1).reshape(len(output) * output.shape[axis], -1)


def weight_shapes(graph: Graph) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))
        for name, tensor in split_weights(graph).items()
    }


def _batch_size(count: int) -> int:
    """The least power of `BATCH_STEP` that is at least `count`."""
    size = 1
    while size < count:
        size *= BATCH_STEP
    return size
