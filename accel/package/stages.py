"""The older form of a pipeline, which lists `models`, a `dataflow` between them and a `strategy`, and has no steps."""

# ruff: noqa: RUF012  (msgspec gives each instance its own copy of an empty default)

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from accel.errors import PackageError, UnsupportedError
from accel.package.bare import DECODER, port_contract
from accel.package.facts import ModelIo, Record
from accel.package.graph import Graph
from accel.package.manifest import (
    Component,
    Emit,
    Input,
    InputSource,
    Invoke,
    Manifest,
    Onnx,
    Output,
    Pipeline,
    PortRole,
    Ports,
    Workflow,
)

RunOn = Literal["prompt_only", "every_step"]

_KINDS = ("composite", "single_pass", "autoregressive")


class StageModel(Record):
    filename: str
    type: str | None = None
    tokenizer: str | None = None
    io: ModelIo | None = None


class Edge(Record):
    source: str = field(name="from")  # both are `model.port`
    target: str = field(name="to")
    dtype: str | None = None
    device_transfer: bool = False


class Stage(Record):
    strategy: Strategy
    name: str | None = None
    run_on: RunOn | None = None


class Strategy(Record):
    kind: str
    model: str | None = None
    decoder: str | None = None
    stages: tuple[Stage, ...] = ()


class Phase(Record):
    run_on: RunOn
    when_present: str | None = None


class Stages(Record):
    models: dict[str, StageModel]
    strategy: Strategy
    dataflow: tuple[Edge, ...] = ()
    phases: dict[str, Phase] = {}
    vision: dict[str, Any] = {}  # repeats the processor's settings, beside the id of the image token
    positions: dict[str, Any] = {}  # repeats what the decoder's graph shows


class OpenPipeline(Pipeline):
    """A single pass in which only the ports between models are bound. The others are known once the graphs are read."""


def check_strategy(strategy: Any, source: str, path: str = "pipeline.strategy") -> None:
    """Refuses a strategy by its kind, before the fields that only that kind has are found unknown."""
    if not isinstance(strategy, dict):
        return
    if (kind := strategy.get("kind")) is not None and kind not in _KINDS:
        raise UnsupportedError(f"{source}: {path}.kind: accel runs the strategies {', '.join(_KINDS)}, not '{kind}'")
    stages = strategy.get("stages")
    for index, stage in enumerate(stages if isinstance(stages, list) else ()):
        if isinstance(stage, dict):
            check_strategy(stage.get("strategy"), source, f"{path}.stages[{index}].strategy")


def with_stages(manifest: Manifest, stages: Stages) -> Manifest:
    """`manifest` with a pass that invokes each model in turn. The one that generates is named `DECODER`."""
    order, decoder = _order(stages, manifest.source)
    names = {name: DECODER if name == decoder else name for name in order}
    if len(set(names.values())) < len(names):
        raise UnsupportedError(f"{manifest.source}: pipeline.models.{DECODER}: is not the model that generates")
    bound = _bindings(stages, names, manifest.source)
    io = stages.models[decoder].io or manifest.model.io if decoder else None
    components = {}
    for name in order:
        model = stages.models[name]
        roles = _decoder_roles(io) if name == decoder else _encoder_roles(model.io, bound[name])
        components[names[name]] = Component(Onnx(model.filename), Ports(roles=roles))
    steps = tuple(Invoke(names[name], bound[name]) for name in order)
    manifest = replace(
        manifest, pipeline=OpenPipeline(Workflow(components, steps)), model=replace(manifest.model, io=io)
    )
    return _with_image_token(manifest, stages.vision.get("image_token_id"))


def bound_to_graphs(workflow: Workflow, graphs: dict[str, Graph], source: str) -> Workflow:
    """Completes an `OpenPipeline`. An unbound input is the request's, and the outputs are those of the last model."""
    inputs: dict[str, Input] = {}
    invokes: list[Invoke] = []
    for step in (step for step in workflow.steps if isinstance(step, Invoke)):
        name, graph = step.component, graphs[step.component]
        made = {value for invoke in invokes for value in invoke.outputs.values()}
        bound = {
            port: _only_output(value, made) if value.endswith(f".{port}") else value
            for port, value in step.inputs.items()
        }
        for port, value in bound.items():
            if value not in made:
                raise PackageError(f"{source}: pipeline.dataflow: no graph has the output '{value}'")
            if port not in {known.name for known in graph.inputs}:
                raise PackageError(f"{source}: pipeline.dataflow: {graph.source} has no input '{port}'")
        for free in (port for port in graph.inputs if port.name not in step.inputs):
            # The mask and ids of an encoder that the decoder attends to are not the decoder's own of the same name.
            apart = _is_attended(name, workflow) and _is_taken_later(free.name, name, graphs)
            alias = f"{name}.{free.name}" if apart else free.name
            bound[free.name] = f"request.{alias}"
            inputs[f"request.{alias}"] = Input(port_contract(free, graph), source=InputSource("application", alias))
        invokes.append(Invoke(name, bound, {port.name: f"{name}.{port.name}" for port in graph.outputs}))
    last = invokes[-1]
    graph = graphs[last.component]
    emits = [Emit(value, port, "replace") for port, value in last.outputs.items()]
    outputs = {port.name: Output(port_contract(port, graph)) for port in graph.outputs}
    return replace(workflow, steps=(*invokes, *emits), inputs=inputs, outputs=outputs)


def _only_output(value: str, made: set[str]) -> str:
    """`value`, or its model's only output: an exporter may name that after the input that it feeds."""
    outputs = [name for name in made if name.partition(".")[0] == value.partition(".")[0]]
    return outputs[0] if len(outputs) == 1 else value


def _is_attended(name: str, workflow: Workflow) -> bool:
    """Whether the decoder reads outputs of `name`, and not as the embeddings of its own tokens."""
    last = workflow.steps[-1]
    if not isinstance(last, Invoke) or last.component != DECODER:
        return False
    roles = workflow.components[DECODER].ports.roles
    fed = [port for port, value in last.inputs.items() if value.startswith(f"{name}.")]
    return any("encoder_hidden_states" in (port, roles.get(port)) for port in fed)


def _is_taken_later(port: str, name: str, graphs: dict[str, Graph]) -> bool:
    later = list(graphs.values())[list(graphs).index(name) + 1 :]
    return any(port == other.name for graph in later for other in graph.inputs)


def _order(stages: Stages, source: str) -> tuple[list[str], str | None]:
    """The models in the order in which they run, and the one that generates."""
    order: list[str] = []
    decoder = None
    for path, strategy in _leaves(stages.strategy, "pipeline.strategy"):
        generates = strategy.kind == "autoregressive"
        key, name = ("decoder", strategy.decoder) if generates else ("model", strategy.model)
        if name is None or name not in stages.models:
            raise PackageError(f"{source}: {path}.{key}: must be one of pipeline.models: {', '.join(stages.models)}")
        if decoder is not None:
            raise UnsupportedError(f"{source}: {path}: accel runs no stage after the autoregressive one")
        if name in order:
            raise UnsupportedError(f"{source}: {path}.{key}: '{name}' runs a second time")
        order.append(name)
        decoder = name if generates else None
    for name in (name for name in stages.models if name not in order):
        raise PackageError(f"{source}: pipeline.models.{name}: no stage of the strategy runs it")
    if not order:
        raise PackageError(f"{source}: pipeline.models: is empty")
    return order, decoder


def _leaves(strategy: Strategy, path: str) -> Iterator[tuple[str, Strategy]]:
    if strategy.kind != "composite":
        yield path, strategy
    for index, stage in enumerate(strategy.stages):
        yield from _leaves(stage.strategy, f"{path}.stages[{index}].strategy")


def _bindings(stages: Stages, names: dict[str, str], source: str) -> dict[str, dict[str, str]]:
    """For each model, the value that the dataflow brings to each port. `names` has the models' components, in order."""
    order = list(names)
    bound: dict[str, dict[str, str]] = {name: {} for name in order}
    for index, edge in enumerate(stages.dataflow):
        place = f"{source}: pipeline.dataflow[{index}]"
        producer, _, output = edge.source.partition(".")
        consumer, _, port = edge.target.partition(".")
        for key, model, name in (("from", producer, output), ("to", consumer, port)):
            if model not in names or not name:
                raise PackageError(f"{place}.{key}: must be MODEL.PORT, for one of: {', '.join(order)}")
        if order.index(producer) >= order.index(consumer):
            raise UnsupportedError(
                f"{place}: '{producer}' does not run before '{consumer}', and accel feeds nothing back"
            )
        if port in bound[consumer]:
            raise PackageError(f"{place}.to: '{edge.target}' is fed a second time")
        bound[consumer][port] = f"{names[producer]}.{output}"
    return bound


def _decoder_roles(io: ModelIo | None) -> dict[str, PortRole]:
    io = io or ModelIo()
    ports: dict[PortRole, str | None] = {
        "token_ids": io.token_input,
        "inputs_embeds": io.inputs_embeds_input,
        "logits": io.logits_output,
        "encoder_hidden_states": io.encoder_hidden_states_input,
    }
    return {port: role for role, port in ports.items() if port is not None}


def _encoder_roles(io: ModelIo | None, bound: dict[str, str]) -> dict[str, PortRole]:
    port = io.audio_features_input if io else None
    return {} if port is None or port in bound else {port: "audio_features"}


def _with_image_token(manifest: Manifest, token: Any) -> Manifest:
    if not isinstance(token, int):
        return manifest
    tokens = replace(manifest.special_tokens, image_token_id=token)
    tokenizer = replace(manifest.package.tokenizer, special_tokens=tokens)
    return replace(manifest, package=replace(manifest.package, tokenizer=tokenizer))
