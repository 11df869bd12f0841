"""Takes out of a loop the steps that the engine stands in for: the encoder, its preprocessing and the embedding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from accel.package import Decoder
from accel.package import manifest as m
from accel.package.encoder import Encoder
from accel.package.flow import Flow
from accel.package.graph import Graph
from accel.tracer import evaluate
from accel.workflow.literal.media import prepares_media
from accel.workflow.served.errors import NotServable


@dataclass(frozen=True)
class EncoderCall:
    """How `setup` invokes the encoder."""

    encoder: Encoder
    values: dict[str, str]  # the workflow's value for each of its inputs, by transformers' name
    preprocessing: m.Invoke | None  # the adapter that makes some of those
    inputs: frozenset[str]  # the workflow's inputs behind them, which no other step reads
    cells: frozenset[str] = frozenset()  # those that only bring its results to the model
    image_token: int | None = None  # what stands in a prompt for each row of an image's features


class Parts(NamedTuple):
    setup: list[m.Step]
    body: list[m.Step]
    carried: tuple[m.Carry, ...]
    encoder: EncoderCall | None = None


def without_speech_rules(decoder: Decoder) -> Decoder:
    """`decoder` with none of the rules for its logits that config files imply. A workflow has only its own steps."""
    encoder = decoder.encoder and dataclasses.replace(decoder.encoder, speech=None)
    return dataclasses.replace(decoder, encoder=encoder)


def without_encoder(parts: Parts, workflow: m.Workflow, decoder: Decoder, graph_of: Callable[[str], Graph]) -> Parts:
    """`parts` as if the decoder took tokens and had no encoder."""
    if decoder.embedding is not None:
        setup, body = (_with_embedding_joined(steps, decoder) for steps in (parts.setup, parts.body))
        parts = parts._replace(setup=setup, body=body)
    encoder = decoder.encoder
    if encoder is None or encoder.component not in workflow.components:
        return parts
    invokes = _invokes(parts.setup, encoder.component)
    if len(invokes) != 1 or _invokes(parts.body, encoder.component):
        raise NotServable(f"'{encoder.component}' does not run exactly once, before the loop")
    calls = [_invokes(steps, decoder.component) for steps in (parts.setup, parts.body)]
    if any(len(found) != 1 for found in calls):
        raise NotServable("it does not call the model exactly once before the loop, and once in it")
    (invoke,), (first,), (later,) = invokes, *calls
    call = _encoder_call(encoder, invoke, parts.setup, workflow)
    cells = _memory_cells(first, later, invoke, parts.carried, workflow, decoder)

    def rest(steps: Sequence[m.Step]) -> list[m.Step]:
        kept = (step for step in steps if step is not invoke and step is not call.preprocessing)
        return [_without_ports(step, encoder.feeds) if step in (first, later) else step for step in kept]

    token = _image_token(graph_of(decoder.embedding or ""), encoder.feeds) if encoder.kind == "image" else None
    call = dataclasses.replace(call, cells=frozenset(cells), image_token=token)
    carried = tuple(carry for carry in parts.carried if carry.cell not in cells)
    parts = Parts(rest(parts.setup), rest(parts.body), carried, call)
    prepared = call.preprocessing.outputs.values() if call.preprocessing else ()
    removed = {*call.inputs, *prepared, *invoke.outputs.values(), *cells}
    if read := sorted(removed.intersection(_reads(parts, workflow))):
        raise NotServable(f"'{read[0]}' belongs to the encoder, and another step reads it too")
    return parts


def _invokes(steps: Sequence[m.Step], component: str | None) -> list[m.Invoke]:
    return [step for step in steps if isinstance(step, m.Invoke) and step.component == component]


def _without_ports(step: m.Step, ports: Sequence[str]) -> m.Step:
    assert isinstance(step, m.Invoke)
    return replace(step, inputs={port: value for port, value in step.inputs.items() if port not in ports})


def _reads(parts: Parts, workflow: m.Workflow) -> Iterator[str | None]:
    for step in (*parts.setup, *parts.body):
        if isinstance(step, m.Invoke):
            yield from step.inputs.values()
        elif isinstance(step, m.Emit):
            yield from (step.value, step.when, step.valid_length)
    for carry in parts.carried:
        yield from (carry.next, carry.initial or workflow.state[carry.cell].initializer)


def _with_embedding_joined(steps: list[m.Step], decoder: Decoder) -> list[m.Step]:
    """`steps` with one call in place of the embedding's and the decoder's, as `decoder.graph` has them."""
    embeddings, calls = _invokes(steps, decoder.embedding), _invokes(steps, decoder.component)
    if len(calls) != 1 or (decoder.tokens in calls[0].inputs and not embeddings):
        return steps
    call = calls[0]
    made = set(embeddings[0].outputs.values()) if len(embeddings) == 1 else set()
    kept = {port: value for port, value in call.inputs.items() if value not in made}
    ports = {port.name for port in decoder.graph.inputs} | set(decoder.encoder.feeds if decoder.encoder else ())
    others = [step for step in steps if isinstance(step, m.Invoke) and step is not call]
    if not made or not ports.issuperset(kept) or any(made.intersection(step.inputs.values()) for step in others):
        raise NotServable(f"the results of '{decoder.embedding}' do not go to the model, and to it alone")
    joined = replace(call, inputs={port: x for port, x in embeddings[0].inputs.items() if port in ports} | kept)
    if decoder.tokens not in joined.inputs:
        raise NotServable(f"it does not bind the model's input '{decoder.tokens}'")
    return [joined if step is call else step for step in steps if step is not embeddings[0]]


def _encoder_call(encoder: Encoder, invoke: m.Invoke, setup: Sequence[m.Step], workflow: m.Workflow) -> EncoderCall:
    adapters = [step for step in setup if isinstance(step, m.Invoke) and prepares_media(workflow, step)]
    preprocessing = adapters[0] if len(adapters) == 1 else None
    prepared = set(preprocessing.outputs.values()) if preprocessing else set()
    inputs = {*invoke.inputs.values(), *(preprocessing.inputs.values() if preprocessing else ())} - prepared
    for name in sorted(inputs):
        if (declared := workflow.inputs.get(name)) is None:
            raise NotServable(f"the encoder reads '{name}', which is neither an input nor made by preprocessing")
        if not declared.required and declared.default is None:
            raise NotServable(f"the encoder's input '{name}' may be absent")
    values = {name: invoke.inputs[port.name.removeprefix("encoder/")] for name, port in encoder.ports.items()}
    return EncoderCall(encoder, values, preprocessing, frozenset(inputs))


def _memory_cells(
    first: m.Invoke,
    later: m.Invoke,
    encode: m.Invoke,
    carried: Sequence[m.Carry],
    workflow: m.Workflow,
    decoder: Decoder,
) -> set[str]:
    """The cells that only bring the encoder's results to the model. Raises unless every call gets the same results."""
    assert decoder.encoder is not None
    carries = {carry.cell: carry for carry in carried}
    mask = encode.inputs.get("attention_mask")
    cells = set()
    for port in decoder.encoder.feeds:
        value = later.inputs.get(port, "")
        if (carry := carries.get(value)) and carry.next in (value, *later.outputs.values()):
            cells.add(value)
            value = carry.initial or workflow.state[value].initializer
        if decoder.encoder.kind == "image":  # only the prompt has places for features
            sound = first.inputs.get(port) in encode.outputs.values()
        elif port == decoder.memory_mask:
            sound = value == first.inputs.get(port) == mask
        elif value in first.outputs.values():  # keys or values that the first call projects
            sound = True
        else:
            is_read = port in {memory.input for memory in decoder.memory}
            sound = value == first.inputs.get(port) and (value in encode.outputs.values() or not is_read)
        if not sound:
            raise NotServable(f"the model's input '{port}' does not come from the encoder unchanged on every call")
    return cells


def _image_token(embedding: Graph, feeds: Sequence[str]) -> int:
    """The id that the embedding graph compares its tokens with, and whose places it fills with features in order."""
    flow = Flow(embedding)
    for node in (node for node in embedding.nodes if node.op == "Equal"):
        for name in node.inputs:
            constant = embedding.pruned([name]) if name in flow.producer else None
            if constant is not None and not constant.inputs:
                value = np.asarray(evaluate(constant, {})[name])
            else:
                value = np.asarray(embedding.initializers.get(name, ()))
            if value.size == 1 and value.dtype.kind in "iu" and _places_features(embedding, feeds, value.item()):
                return int(value.item())
    raise NotServable(f"{embedding.source} does not put an image's features in the places of one token")


def _places_features(embedding: Graph, feeds: Sequence[str], token: int) -> bool:
    ports = {port.name: port for port in embedding.inputs}
    others = [port for name, port in ports.items() if name not in feeds]
    shape = ports[feeds[0]].shape or ()
    if len(feeds) != 1 or len(others) != 1 or len(shape) < 2 or not isinstance(shape[-1], int):
        return False
    rows = shape[-2] if isinstance(shape[-2], int) else 2
    features = np.random.default_rng(0).normal(size=(rows, shape[-1])).astype(ports[feeds[0]].dtype)
    ids = np.array([[int(not token), *[token] * rows]], others[0].dtype)
    inputs: Mapping[str, np.ndarray] = {others[0].name: ids, feeds[0]: features[(None,) * (len(shape) - 2)]}
    (embeddings,) = evaluate(embedding.pruned([embedding.outputs[0].name]), inputs).values()
    return np.array_equal(np.asarray(embeddings)[0, 1:], features)
