"""Finds a package's decoder and explains each of its ports: from the manifest, a config, or the graph alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from accel.errors import PackageError, UnsupportedError
from accel.package import bare, caches, roles
from accel.package.caches import CachePort, Declared, StatePort
from accel.package.cross import memory_ports, with_memory
from accel.package.encoder import Encoder, image_encoder
from accel.package.flow import Flow
from accel.package.forms import with_float_activations, without_empty_adapters, without_features
from accel.package.graph import Graph, Port
from accel.package.inputs import filled
from accel.package.manifest import Builtin, Invoke, Onnx, Workflow, walk
from accel.package.package import Package
from accel.package.speech import SpeechTokens
from accel.package.splice import joined, with_branch_taken, with_plain_concats

_ATTENTION = ("full_attention", "sliding_attention", "multi_latent_attention")
_KEPT = (*_ATTENTION, "recurrent")
_ROLES = {"token_ids": "tokens", "attention_mask": "mask", "position_ids": "positions", "logits": "logits"}


@dataclass(frozen=True)
class Decoder:
    """A graph from token ids and caches to logits and caches. Each of its inputs is one of the ports named here."""

    component: str
    graph: Graph
    tokens: str
    logits: str
    caches: tuple[CachePort, ...]
    mask: str | None = None
    positions: str | None = None
    write_indices: str | None = None  # where a fixed cache is written: the number of past tokens
    kv_lengths: str | None = None  # how much of a fixed cache is valid, the new tokens included
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    embedding: str | None = None  # the component that has been joined in ahead of `component`
    states: tuple[StatePort, ...] = ()
    encoder: Encoder | None = None
    memory: tuple[CachePort, ...] = ()  # what it only attends to; each `output` is one of the encoder's
    memory_mask: str | None = None
    embeddings: str | None = None  # the value in which an image's features take the place of its tokens' rows

    @property
    def speech(self) -> SpeechTokens | None:
        return self.encoder.speech if self.encoder else None

    @property
    def carried(self) -> tuple[CachePort | StatePort, ...]:
        """Every input that an output continues."""
        return *self.caches, *self.states


class _Embedding(NamedTuple):
    component: str
    value: str | None  # its result, in the joined graph; None if it has several
    features: tuple[str, ...]  # the inputs that it has been cut off from


def find_decoder(package: Package, component: str | None = None) -> Decoder:
    """Raises `UnsupportedError`, with the reason, unless the package has one decoder with no unknown input.

    `component` chooses among several.
    """
    workflow = package.manifest.workflow
    component = component or _component(package)
    graph, embedding, values = _assembled(package, component)
    graph, constants, first_call = _without_first_call(graph)
    graph = without_empty_adapters(with_float_activations(with_plain_concats(graph)))
    own = _updated_inputs(workflow, component)
    graph, memory, memory_mask, encoder = with_memory(package, component, graph, first_call, own)
    flow = Flow(graph)
    caches.check_wiring(flow)
    ports, declared = _declared(package, component, encoder.feeds if encoder else ())
    from_encoder = {memory_mask, *(port.input for port in memory)}
    inputs, outputs = ({port.name: port for port in side} for side in (graph.inputs, graph.outputs))
    for names, known, side in (
        ([*declared, *(name for role, name in ports.items() if role != "logits")], inputs, "input"),
        ([*(cache.output for cache in declared.values()), *filter(None, [ports.get("logits")])], outputs, "output"),
    ):
        for name in (name for name in names if name not in known):
            raise PackageError(f"{package.manifest.source} names the {side} '{name}', which {graph.source} lacks")

    def unexplained() -> list[Port]:
        known = {*ports.values(), *declared, *constants, *from_encoder}
        return [port for port in graph.inputs if port.name not in known]

    def assign(role: str, port: Port | None) -> None:
        if port is not None:
            ports[role] = port.name

    taken = {cache.output for cache in declared.values()} | {ports.get("logits", "")}
    declared |= caches.pair_caches(flow, unexplained(), taken)
    if "logits" not in ports:
        taken = {cache.output for cache in declared.values()}
        assign("logits", roles.find_logits(flow, [port for port in graph.outputs if port.name not in taken]))
    if not declared or "logits" not in ports:
        lacking = "returns no logits" if declared else "has no KV cache: no input is continued by an output"
        raise UnsupportedError(f"{graph.source} {lacking}; generation needs a decoder exported with its past")
    if "tokens" not in ports and (embedding or not any(map(roles.is_embedding, unexplained()))):
        assign("tokens", roles.find_tokens(flow, unexplained(), outputs[ports["logits"]]))
    if "tokens" not in ports:
        raise UnsupportedError(f"{graph.source} takes embeddings or no token ids, and no embedding graph feeds it")
    for role, find in (("positions", roles.find_positions), ("mask", roles.find_mask)):
        if role not in ports:
            assign(role, find(flow, unexplained(), inputs[ports["tokens"]]))
    for role, op, index in (("write_indices", "TensorScatter", 2), ("kv_lengths", "Attention", 6)):
        if role not in ports:
            assign(role, roles.find_row_input(flow, unexplained(), role, op, index))
    for port in unexplained():
        constants[port.name] = _constant(flow, port, workflow, values.get(port.name, ""))
    described = tuple(
        caches.describe(flow, port, declared[port.name], package.configs.head_size, package.max_model_len)
        for port in graph.inputs
        if port.name in declared
    )
    pages = tuple(port for port in described if isinstance(port, CachePort))
    states = tuple(port for port in described if isinstance(port, StatePort))
    if memory_mask is not None:
        ports["memory_mask"] = memory_mask
    decoder = Decoder(
        component, graph, caches=pages, constants=constants, states=states, encoder=encoder, memory=memory, **ports
    )
    if embedding is None:
        return decoder
    takes_images = encoder is None and embedding.value is not None
    if images := takes_images and image_encoder(package, embedding.component, embedding.features):
        decoder = replace(decoder, encoder=images, embeddings=embedding.value)
    return replace(decoder, embedding=embedding.component)


def _component(package: Package) -> str:
    workflow, source = package.manifest.workflow, package.manifest.source
    graphs = {name: c for name, c in workflow.components.items() if isinstance(c.implementation, Onnx | Builtin)}
    found = []
    for name, component in graphs.items():
        tagged = set(component.ports.roles.values())
        attends = any(name in group.ports and group.kind in _KEPT for group in workflow.groups.values())
        if tagged & {"token_ids", "inputs_embeds"} and ("logits" in tagged or attends):
            found.append(name)
    is_export = bare.DECODER in graphs and (bare.EMBEDDING in graphs or not workflow.state)
    if not found and (len(graphs) == 1 or is_export):
        return bare.DECODER if bare.DECODER in graphs else next(iter(graphs))
    if (speculative := package.manifest.speculative) and set(found) == {speculative.proposer, speculative.target}:
        return speculative.target
    if len(found) > 1:
        raise UnsupportedError(f"{source} has several decoders: {', '.join(found)}")
    if not found:
        raise UnsupportedError(f"{source} has no decoder: no component has roles for both tokens and logits")
    return found[0]


def _assembled(package: Package, component: str) -> tuple[Graph, _Embedding | None, dict[str, str]]:
    """The decoder with any embedding graph joined in, what is known of that, and the value bound to each input."""
    workflow, graph = package.manifest.workflow, package.graph(component)
    invokes = [step for _, step in walk(workflow.steps) if isinstance(step, Invoke)]
    bound = next((step.inputs for step in invokes if step.component == component), {})
    tagged = workflow.components[component].ports.roles
    takes_tokens = "token_ids" in tagged.values()
    attended = {port.name for port in memory_ports(Flow(_without_first_call(graph)[0]))}
    for step in invokes:
        made = {value: port for port, value in step.outputs.items()}
        fed = {port: made[value] for port, value in bound.items() if value in made and port not in attended}
        embeds = any(tagged.get(port) == "inputs_embeds" for port in fed) or (fed and not package.has_loop)
        if embeds and not takes_tokens and step.component != component:
            by_value = {value: port for port, value in bound.items()}
            shared = {port: by_value[value] for port, value in step.inputs.items() if value in by_value}
            embedding, features = without_features(package.graph(step.component))
            graph = joined(embedding, graph, fed, shared, f"{step.component}/")
            value = next(iter(fed)) if len(fed) == 1 else None
            return graph, _Embedding(step.component, value, features), step.inputs | bound
    return graph, None, dict(bound)


def _without_first_call(graph: Graph) -> tuple[Graph, dict[str, np.ndarray], Graph | None]:
    """Flattens a merged decoder to the branch that takes a past, which serves for an empty past too.

    Also returns the flag that chooses it, and the decoder with the other branch.
    """
    constants: dict[str, np.ndarray] = {}
    first_call = None
    pasts = {port.name for port in graph.inputs if roles.is_float(port) and roles.has_rank(port, 3, 4, 5)}
    for port in (port for port in graph.inputs if port.dtype == np.bool_ and port.shape in ((), (1,))):
        for node in [node for node, index in Flow(graph).uses(port.name) if (node.op, index) == ("If", 0)]:
            branches = [node.attributes.get(name) for name in ("else_branch", "then_branch")]
            read = [len(pasts.intersection(b.captures)) if isinstance(b, Graph) else -1 for b in branches]
            if min(read) >= 0 and read[0] != read[1]:
                value = constants.setdefault(port.name, np.full(len(port.shape or ()) * (1,), read[1] > read[0]))
                first_call = with_branch_taken(graph, node, node.attributes["else_branch" if value else "then_branch"])
                graph = with_branch_taken(graph, node, node.attributes["then_branch" if value else "else_branch"])
    return graph, constants, first_call


def _updated_inputs(workflow: Workflow, component: str) -> set[str]:
    """The inputs that the manifest calls the component's own caches and states."""
    kept = (group for group in workflow.groups.values() if group.kind in _KEPT)
    ports = (port for group in kept for port in group.ports.get(component, {}).values())
    return {port.input for port in ports if port.output is not None and port.access != "read_only"}


def _declared(package: Package, component: str, encoded: tuple[str, ...]) -> tuple[dict[str, str], dict[str, Declared]]:
    """The port of each role, and the cache behind each input, as far as the package's files state them."""
    workflow, io, static = package.manifest.workflow, package.io, package.io.static_cache
    ports = {
        "tokens": io.token_input,
        "mask": io.attention_mask_input,
        "positions": io.position_ids_input,
        "logits": io.logits_output,
    }
    pairs = list(zip(io.kv_inputs, io.kv_outputs, strict=True))
    if static is not None:
        ports |= {"write_indices": static.write_indices_input, "kv_lengths": static.kv_sequence_length_input}
        pairs += zip(static.key_cache_inputs, static.key_cache_outputs, strict=True)
        pairs += zip(static.value_cache_inputs, static.value_cache_outputs, strict=True)
    declared = {past: Declared(past, present) for past, present in pairs if past not in encoded}
    declared |= {pair.input: Declared(pair.input, pair.output, is_state=True) for pair in io.state_pairs}
    ports |= {_ROLES[role]: port for port, role in workflow.components[component].ports.roles.items() if role in _ROLES}
    for name, group in workflow.groups.items():
        bound = workflow.inputs.get(group.update.capacity or "")
        capacity = bound.default if bound and isinstance(bound.default, int) else None
        reuse = group.reuse.prefix_reusable, group.reuse.evictable_prefix
        for cell, port in group.ports.get(component, {}).items():
            if port.input in encoded:
                continue
            if group.kind not in _KEPT or port.output is None or port.access == "read_only":
                what = f"{group.kind} state" if group.kind not in _KEPT else "a cache that it only reads"
                raise UnsupportedError(f"{package.manifest.source}: the decoder has {what} ('{cell}' in '{name}')")
            shape, is_state = workflow.state[cell].contract.shape, group.kind == "recurrent"
            declared[port.input] = Declared(cell, port.output, group.sequence_axis, shape, capacity, *reuse, is_state)
        for role, named in (("write_indices", "write_indices_ports"), ("kv_lengths", "kv_length_ports")):
            ports[role] = getattr(group.update, named).get(component, ports.get(role))
    return {role: port for role, port in ports.items() if port is not None}, declared


def _constant(flow: Flow, port: Port, workflow: Workflow, value: str) -> np.ndarray:
    """The value of an input that has no role, if it is one that never changes."""
    declared = workflow.inputs.get(value)
    if declared is not None and declared.source.kind == "literal":
        return filled(value, declared.default, declared.contract, {})
    if roles.counts_last_positions(flow, port):
        return np.zeros(len(port.shape or ()) * (1,), port.dtype)
    raise UnsupportedError(
        f"{flow.graph.source}: the input '{port.name}' ({port.dtype}{list(port.shape or ())}) is not token ids, "
        "a mask, positions or a cache, so accel cannot supply it"
    )
