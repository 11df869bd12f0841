"""An encoder as programs: one for all packed texts, and one for each form of any other item."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from accel.cache import keys
from accel.model.encoder import calls, ports
from accel.model.encoder.attention import restate_attention
from accel.model.encoder.calls import Call, Form, Member
from accel.model.encoder.passes import lower
from accel.model.encoder.ports import Inputs
from accel.model.encoder.probe import run_probe
from accel.model.forward import run_nodes
from accel.model.model import Model, Weights
from accel.model.ops.base import ForwardPass
from accel.model.ops.encoding import STARTS
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.saved import cached
from accel.package.graph import Graph
from accel.tracer import evaluate, shape_deciding, split_weights, static_inputs
from accel.tracer.analysis import sources
from accel_kernels.backend import Backend, on_cpu

log = logging.getLogger(__name__)

PACKED, WRITTEN = "packed", "as written"
SHORTEST_BUCKET = 16  # tokens of a padded text
LARGEST_KEY = 256  # elements of an input that decides shapes, for it to be part of a form itself


@dataclass(frozen=True, eq=False, kw_only=True)
class EncoderModel:
    """Every item is a batch of one to the graph, so what it is batched with changes nothing."""

    mesh: ClassVar[None] = None
    deterministic: ClassVar[bool] = False
    int8_activations: ClassVar[bool] = False

    graph: Graph
    outputs: Mapping[str, int | None]  # the token axis of each, or None if it has one row for an item
    backend: Backend
    dtype: np.dtype  # of its matrices
    key: str | None = None  # under which its plan is cached, and from which its programs' keys are made
    path: str = WRITTEN
    reason: str = ""  # why it takes its path
    max_len: int | None = None  # the most tokens of a text; None if it takes no text, or text of any length
    widths: Mapping[str, int] = field(default_factory=dict)  # of a row of each output, where planning can tell
    packed_len: int = 0  # the most tokens of a packed text
    programs: Mapping[Form | None, Program] = field(default_factory=dict)  # those that planning has made

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Those of its planned program, or else the graph's own."""
        weights: Any = next((program.weights for program in self.programs.values()), None) or split_weights(self.graph)
        return {
            name: jax.ShapeDtypeStruct(weight.shape, jax.dtypes.canonicalize_dtype(weight.dtype))
            for name, weight in weights.items()
        }

    @property
    def budgets(self) -> tuple[int, ...]:
        """The rows that a packed call may have."""
        usual = calls.CPU_BUDGETS if on_cpu() else calls.GPU_BUDGETS
        return usual if self.packed_len <= usual[-1] else (*usual, 1 << (self.packed_len - 1).bit_length())

    def calls(self, items: Sequence[Inputs], may_pad: Callable[[], bool], packs: bool = True) -> Iterator[Call]:
        """Deals the items into device calls. `may_pad` says whether masked tokens leave a text's results alone."""
        tokens = ports.token_port(self.graph)
        texts, others = [], []
        for index, item in enumerate(items):
            inputs = ports.completed(self.graph, item, self.max_len)
            length = 0 if tokens is None else inputs[tokens.name].size
            if packs and 0 < length <= self.packed_len and ports.is_plain(item):
                texts.append(Member(index, length, inputs))
            elif tokens is not None and ports.has_mask(self.graph) and (ports.fixed_length(tokens) or may_pad()):
                inputs = self._padded(inputs, ports.fixed_length(tokens), length)
                others.append((self.form_of(inputs), Member(index, length, inputs)))
            else:
                others.append((self.form_of(inputs), Member(index, 0, inputs)))
        if packs and others and self.packed_len:
            cause = f"each has over {self.packed_len} tokens, or a mask or positions of its own"
            log.warning("%s: %d text(s) run as written, which is slower: %s", self.graph.source, len(others), cause)
        yield from calls.packed_calls(texts, [port.name for port in ports.contents(self.graph)], self.budgets)
        elements = calls.CPU_ELEMENTS if on_cpu() else calls.GPU_ELEMENTS
        yield from calls.stacked_calls(others, elements if tokens is None else calls.CALL_TOKENS)

    def form_of(self, inputs: Inputs) -> Form:
        """Its known values are the small inputs that decide shapes, and what the graph makes of the large ones."""
        deciding = [name for name in inputs if name in self._deciding]
        known = {name: inputs[name] for name in deciding if inputs[name].size <= LARGEST_KEY}
        if ports.token_port(self.graph) is None:
            known |= {name: array for name, array in inputs.items() if ports.is_mask(name) and (array == 1).all()}
        if not known.keys() >= set(deciding):
            known |= {name: np.asarray(value) for name, value in evaluate(self._deciders, inputs).items()}
        return Form.of(inputs, known)

    def program(self, form: Form | None) -> Program:
        """The program for the items of a form, or with None for packed texts."""
        if form is None or form in self.programs:
            return self.programs[form]

        def plan() -> Program:
            program, objections = self.plan_form(form)
            if objections and self.path == PACKED and not self.packed_len:
                log.warning("%s: an item runs as written, which is slower: %s", self.graph.source, objections[0])
            return program

        with jax.enable_x64(False):
            return cached(self.key and keys.key_of(self.key, form), self.given, plan)

    def plan_form(self, form: Form) -> tuple[Program, list[str]]:
        """The program for one item, and why any of its attention stays as it is written."""
        inputs = {name: Traced(shape, jax.dtypes.canonicalize_dtype(dtype)) for name, dtype, shape in form.shapes}
        probe = run_probe(self.graph, inputs | {value.name: value.array() for value in form.known}, {})
        objections = restate_attention(probe)
        return lower(self.graph, probe, inputs, self.backend, self.dtype), objections

    @property
    def given(self) -> list[Any]:
        """What a cached plan only names, since the opened graph holds it."""
        return [self.graph, *(tensor for _, tensor in sorted(self.graph.initializers.items()))]

    def forward(self, program: Program, size: int, weights: Weights, arrays: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Each output of a call of `size` as (rows, width)."""
        rows = {name: x for name, x in arrays.items() if name != STARTS}
        rows = {name: x.astype(jax.dtypes.canonicalize_dtype(program.shapes[name].dtype)) for name, x in rows.items()}
        values = {**program.constants, **weights, **rows}
        state = ForwardPass(cast(Model, self), values, set(rows), jnp.arange(size), "", {}, inputs=arrays)
        if (starts := arrays.get(STARTS)) is not None:
            firsts = jnp.zeros(size, jnp.int32).at[starts].set(starts, mode="drop")
            state.live_rows = starts[-1]
            state.positions = jnp.where(state.positions < starts[-1], state.positions - jax.lax.cummax(firsts), 0)
        run_nodes(state, program.nodes)
        return {name: as_rows(state.rows_of(name), axis) for name, axis in self.outputs.items()}

    def locate(self, call: Call, outputs: Mapping[str, jax.Array]) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each item in the outputs that have a token axis, and how many rows it has."""
        if call.form is None:
            return np.cumsum(call.lengths) - call.lengths, call.lengths
        with_tokens = [len(outputs[name]) for name, axis in self.outputs.items() if axis is not None]
        stride = with_tokens[0] // call.size if with_tokens else 1
        lengths = np.where(call.lengths > 0, call.lengths, stride)
        return np.arange(call.size) * stride, np.minimum(lengths, stride) if with_tokens else lengths

    def _padded(self, inputs: Inputs, fixed: int | None, length: int) -> dict[str, np.ndarray]:
        """A text's inputs, filled with masked tokens up to a power of two, or up to the graph's only length."""
        bucket = max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())
        bucket = fixed or min(bucket, self.max_len or bucket)
        return {name: np.pad(array, ((0, 0), (0, bucket - length))) for name, array in inputs.items()}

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


def as_rows(outputs: jax.Array, token_axis: int | None) -> jax.Array:
    """The outputs of several items or tokens as (rows, width). The rows of one are its batch and token axes."""
    if token_axis is None:
        return outputs.reshape(len(outputs), -1)
    axis = 1 + token_axis % (outputs.ndim - 1)
    if axis == 1:
        return outputs.reshape(outputs.shape[0] * outputs.shape[1], -1)
    return jnp.moveaxis(outputs, axis, 2).reshape(outputs.shape[0] * outputs.shape[1] * outputs.shape[axis], -1)
