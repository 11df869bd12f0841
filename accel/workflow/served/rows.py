"""One row's copy of a generation loop, rotated to begin and end at the model call.

Logits are sampled in the step that makes them, so they are never carried, and a row that will stop skips its last pass.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.errors import AccelError
from accel.model import Model
from accel.package import Decoder
from accel.package import manifest as m
from accel.package.files import FileChangedError
from accel.package.graph import Graph, live_nodes
from accel.tracer import OperatorFault
from accel.workflow.served import check
from accel.workflow.served.cut import CutLoop, Operators, cut_loop, emitted_values
from accel.workflow.served.errors import NotServable
from accel.workflow.served.sampler import SAMPLE, likeliest, sample_op, standing_in
from accel.workflow.served.words import Field, Layout, from_words, to_words, word_count

MAX_STOP_IDS = 32
# Inputs that older manifests mark by their source's name alone.
ROLES_BY_NAME = {"prompt_lengths": "prompt_lengths", "eos_ids": "eos_token_ids", "eos_lengths": "eos_token_lengths"}
SUPPLIED = frozenset(
    {"prompt_tokens", "prompt_lengths", "max_iterations", "eos_token_ids", "eos_token_lengths", "seed"}
)


class RowState(NamedTuple):
    """What the rows hold while they wait for the model: (rows, words) arrays."""

    cells: dict[str, jax.Array]  # the manifest's cells by name, already at their values for the next trip
    held: dict[str, jax.Array]  # other values of this trip that are read once the logits are in
    trips: jax.Array  # (rows,) trips begun; 0 while the prompt runs


class Outcome(NamedTuple):
    fed: jax.Array  # the token for the model's next call
    goes_on: jax.Array  # whether that call is needed
    token: jax.Array  # the token emitted...
    emits: jax.Array  # ...if any


@dataclass(frozen=True)
class RowProgram:
    manifest: m.Manifest
    cut: CutLoop
    roles: dict[str, str]  # what a request says -> the input that takes it
    defaults: dict[str, np.ndarray]  # every input but the prompt, for one row
    logits: jax.ShapeDtypeStruct
    is_builtin: bool
    assumed: tuple[str, ...] = ()  # inputs behind the cut ports, which must keep their defaults

    @cached_property
    def layout(self) -> Layout:
        """The inputs that a request carries to the device."""
        live = (name for name in self.cut.inputs if name in self.defaults)
        return Layout({name: (self.defaults[name].shape, self.defaults[name].dtype) for name in live})

    @cached_property
    def uses_our_sampler(self) -> bool:
        return any((node.domain, node.op) == SAMPLE for node in self.cut.body.nodes)

    @cached_property
    def _late(self) -> set[str]:
        return self.cut.body.late()

    @cached_property
    def emits_late(self) -> bool:
        """Whether a trip emits after its model call. Then `setup` emits the first token, and no call can be skipped."""
        return not self._late.isdisjoint(emitted_values(self.cut.body.emits))

    @cached_property
    def cells(self) -> tuple[str, ...]:
        """The cells that the engine carries. The rest are dead, paged, or made from logits and used at once."""
        return tuple(cell for cell in self.cut.live_cells if self.cut.next[cell] not in self._late)

    @cached_property
    def _after_model(self) -> list[str]:
        late_cells = [self.cut.next[cell] for cell in self.cut.live_cells if cell not in self.cells]
        return late_cells + (emitted_values(self.cut.body.emits) if self.emits_late else [])

    @cached_property
    def _held(self) -> tuple[str, ...]:
        body = self.cut.body
        needed = live_nodes((node for node in body.nodes if node.outputs[0] in self._late), self._after_model)[1]
        return tuple(sorted(needed - self._late - {*body.constants, *self.cut.from_setup}))

    @cached_property
    def _fields(self) -> tuple[dict[str, Field], dict[str, Field]]:
        """Shapes and types of the carried cells and of the held values."""

        def first_trip(request: jax.Array, prompt: jax.Array, logits: jax.Array) -> Any:
            operators = {SAMPLE: likeliest}
            outside, cells = self._setup(request, prompt, logits, operators)
            scope = self._before_model(outside | cells, jnp.int32(0), operators)
            after = self.cut.body.run(self._after_model, scope | {self.cut.body.logits: logits}, operators)
            for cell in self.cut.live_cells:
                if np.shape(after[self.cut.next[cell]]) != cells[cell].shape:
                    raise NotServable(f"cell '{cell}' changes its shape")
            return {cell: cells[cell] for cell in self.cells}, {name: scope[name] for name in self._held}

        request, prompt = (jax.ShapeDtypeStruct((size,), jnp.int32) for size in (self.layout.size, check.PROMPT))
        with jax.enable_x64(not self.is_builtin):
            cells, held = jax.eval_shape(first_trip, request, prompt, self.logits)
        return {k: (x.shape, x.dtype) for k, x in cells.items()}, {k: (x.shape, x.dtype) for k, x in held.items()}

    def empty_state(self, rows: int) -> RowState:
        cells, held = (
            {name: np.zeros((rows, word_count(*field)), np.int32) for name, field in fields.items()}
            for fields in self._fields
        )
        return RowState(cells, held, np.zeros(rows, np.int32))  # type: ignore[arg-type]

    def advance(
        self, sampler: Callable[..., jax.Array], live: Any, requests: Any, prompts: Any, state: RowState, logits: Any
    ) -> tuple[RowState, Outcome]:
        """Takes each row from the logits of one model call to the next call. All arrays have a leading row axis."""

        def one_row(live: jax.Array, *row: Any) -> tuple[RowState, Outcome]:
            return self._advance({SAMPLE: sample_op(sampler, live)}, *row)

        with jax.enable_x64(not self.is_builtin):
            return jax.vmap(one_row)(live, requests, prompts, state, logits[:, None, None].astype(self.logits.dtype))

    def _setup(self, request: jax.Array, prompt: jax.Array, logits: jax.Array, operators: Operators) -> Any:
        """The values from before the loop, and the cells' first values. Cheap enough to recompute on every step."""
        cut, name = self.cut, self.roles["prompt_tokens"]
        dtype = self.manifest.workflow.inputs[name].contract.numpy_dtype
        inputs = self.layout.unpack(request) | {name: prompt[None].astype(dtype), cut.setup.logits: logits}
        wanted = [*cut.from_setup, *(cut.initial[cell] for cell in cut.live_cells), *emitted_values(cut.setup.emits)]
        scope = cut.setup.run(wanted, inputs, operators)
        return {name: scope[name] for name in wanted}, {cell: scope[cut.initial[cell]] for cell in cut.live_cells}

    def _before_model(self, scope: dict[str, Any], trip: jax.Array, operators: Operators) -> dict[str, Any]:
        cut = self.cut
        if iteration := cut.loop.iteration:
            shape = (1,) * (iteration.contract.rank or 0)
            scope = scope | {iteration.value: jnp.full(shape, trip, iteration.contract.numpy_dtype)}
        emitted = [] if self.emits_late else emitted_values(cut.body.emits)
        return cut.body.run([cut.token, *emitted, *self._held, *(cut.next[c] for c in self.cells)], scope, operators)

    def _advance(
        self, operators: Operators, request: jax.Array, prompt: jax.Array, state: RowState, logits: jax.Array
    ) -> tuple[RowState, Outcome]:
        cut, loop, first = self.cut, self.cut.loop, state.trips == 0
        carried, held = (
            {name: from_words(words[name], *field) for name, field in fields.items()}
            for words, fields in zip(state[:2], self._fields, strict=True)
        )
        outside, initial = self._setup(request, prompt, logits, operators)
        ended = cut.body.run(self._after_model, outside | held | {cut.body.logits: logits}, operators)
        cells = {
            cell: jnp.where(first, initial[cell], carried[cell] if cell in carried else ended[cut.next[cell]])
            for cell in cut.live_cells
        }
        scope = self._before_model(outside | cells, state.trips, operators)

        limit = outside[loop.max_iterations].reshape(())
        goes_on = live = jnp.all(scope[loop.continue_when]) & (state.trips < limit)
        if self.emits_late:
            pairs = zip(_emitted(cut.setup.emits, outside), _emitted(cut.body.emits, ended), strict=True)
            token, emits = (jnp.where(first, *pair) for pair in pairs)
        else:
            token, emits = _emitted(cut.body.emits, scope)
            emits &= live
            goes_on = live & (state.trips + 1 < limit)
            if loop.continue_when in self.cells:
                goes_on &= jnp.all(scope[cut.next[loop.continue_when]])

        words = {cell: to_words(scope[cut.next[cell]]) for cell in self.cells}
        state = RowState(words, {name: to_words(scope[name]) for name in self._held}, state.trips + live)
        return state, Outcome(jnp.asarray(scope[cut.token], jnp.int32).reshape(()), goes_on, token, emits)


def _emitted(emits: tuple[m.Emit, ...], scope: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
    if not emits:
        return jnp.int32(0), jnp.bool_(False)
    (emit,) = emits
    if scope[emit.value].shape != (1, 1):
        raise NotServable(f"it emits '{emit.value}' of shape {scope[emit.value].shape}, not one token a row")
    happens = jnp.bool_(True)
    for guard in filter(None, (emit.when, emit.valid_length)):
        happens &= jnp.all(scope[guard] > 0)
    return jnp.asarray(scope[emit.value], jnp.int32).reshape(()), happens


def compile_rows(
    manifest: m.Manifest,
    decoder: Decoder,
    graph_of: Callable[[str], Graph],
    model: Model,
    run_sampler_graph: bool = False,
) -> RowProgram:
    """Raises `NotServable` with the reason."""
    workflow = manifest.workflow
    if not run_sampler_graph:
        graph_of = standing_in(workflow, graph_of)
    cut = cut_loop(workflow, decoder, graph_of)
    own = {name: x for name, x in workflow.inputs.items() if not (cut.encoder and name in cut.encoder.inputs)}
    roles = {role: name for name, declared in own.items() if (role := _role(declared))}
    start = cut.setup.original(cut.setup.call.inputs[decoder.tokens])
    if cut.encoder and start in own and roles.keys().isdisjoint({"prompt_tokens", "prompt_lengths"}):
        roles["prompt_tokens"] = start  # the manifest's prompt is the encoder's, or there is none
    if "prompt_tokens" not in roles or roles.get("max_iterations") != cut.loop.max_iterations:
        raise NotServable("no inputs have the roles of the prompt and of the loop's limit")
    prompt = roles["prompt_tokens"]
    defaults = {name: _default(name, declared) for name, declared in own.items() if name != prompt}
    is_builtin = any(isinstance(part.implementation, m.Builtin) for part in workflow.components.values())
    port = next(port for port in decoder.graph.outputs if port.name == decoder.logits)
    logits = jax.ShapeDtypeStruct((1, 1, model.vocab_size), np.float32 if is_builtin else port.dtype)
    program = RowProgram(manifest, cut, roles, defaults, logits, is_builtin)

    emits = [*cut.setup.emits, *cut.body.emits]
    if len(cut.body.emits) != 1 or len(cut.setup.emits) > program.emits_late:
        raise NotServable("it does not emit once for each call of the model")
    if any(emit.mode != "append" or emit.output != emits[0].output or emit.axis not in (None, -1, 1) for emit in emits):
        raise NotServable("its emits do not append to one output")
    if is_builtin:
        return program

    stops = {cut.loop.continue_when, *((workflow.serving.active, workflow.serving.done) if workflow.serving else ())}
    assumed = check.inputs_behind_ports(cut, decoder, stops) - {roles.get("prompt_lengths"), roles["max_iterations"]}
    if varying := sorted(name for name in assumed if name not in defaults or name in roles.values()):
        raise NotServable(f"the model's mask or positions depend on '{varying[0]}'")
    try:
        for length in {check.PROMPT, max(min(model.max_len - check.TRIPS - 1, check.LONG_PROMPT), check.PROMPT)}:
            said = {"prompt_lengths": length, "max_iterations": check.TRIPS + 1, "eos_token_ids": -1}
            inputs = defaults | {roles[k]: np.full_like(defaults[roles[k]], v) for k, v in said.items() if k in roles}
            ids = np.arange(1, length + 1) % model.vocab_size
            inputs[prompt] = ids.astype(workflow.inputs[prompt].contract.numpy_dtype)[None]
            check.check_loop(cut, decoder, inputs, prompt, logits)
        program = replace(program, assumed=tuple(sorted(assumed)))
        program.empty_state(1)
    except (OperatorFault, FileChangedError):  # neither says anything about the loop
        raise
    except AccelError as error:
        raise NotServable(str(error)) from None
    return program


def _role(declared: m.Input) -> str | None:
    role = declared.role.role or ROLES_BY_NAME.get(declared.source.name or "")
    return "max_iterations" if role == "max_output_tokens" else role


def _default(name: str, declared: m.Input) -> np.ndarray:
    contract, role = declared.contract, _role(declared)
    if declared.present_as or contract.shape is None or contract.dtype == "string":
        raise NotServable(f"input '{name}' has no fixed form")
    if declared.default is None and role not in SUPPLIED and not (role or "").startswith("sampling_"):
        raise NotServable(f"input '{name}' has no default, and is nothing that a request for text supplies")
    values = np.array(0 if declared.default is None else declared.default, contract.numpy_dtype).reshape(-1)
    shape = [size if isinstance(size, int) else 1 for size in contract.shape]
    if role == "eos_token_ids":
        shape[-1] = contract.shape[-1] if isinstance(contract.shape[-1], int) else MAX_STOP_IDS
    elif len(values) > np.prod(shape):
        shape[-1] = len(values)
    return np.resize(values, shape)
