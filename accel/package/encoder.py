"""The encoder that runs ahead of a decoder: where a package keeps it, what it takes, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from accel.errors import PackageError, UnsupportedError
from accel.package import roles
from accel.package.facts import TokenId
from accel.package.graph import Graph, Port
from accel.package.manifest import Invoke, Onnx, walk
from accel.package.package import Package
from accel.package.speech import SpeechTokens, speech_tokens

Kind = Literal["text", "audio", "image"]
MAIN_INPUTS = {"text": "input_ids", "audio": "input_features", "image": "pixel_values"}


@dataclass(frozen=True)
class Encoder:
    """Text and audio become memory, which the decoder attends to. Images become embeddings among its tokens."""

    kind: Kind
    component: str | None  # None for a graph beside an export that has no manifest
    feeds: tuple[str, ...]  # the inputs of the decoder, or of its embedding graph, that it stands for
    open: Callable[[], Graph] = field(repr=False)  # a prompt of text alone needs no image encoder
    start_tokens: tuple[int, ...] = ()  # the decoder's prompt, unless a request has its own
    rows: int | None = None  # of its encoding, if that is always the same
    speech: SpeechTokens | None = None

    @cached_property
    def graph(self) -> Graph:
        return self.open()

    @cached_property
    def ports(self) -> dict[str, Port]:
        """The graph's inputs by transformers' names. The main one may have any name in the graph."""
        ports = {port.name: port for port in self.graph.inputs}
        main = MAIN_INPUTS[self.kind]
        fits = roles.is_integer if self.kind == "text" else roles.is_float
        found = ports.get(main) or next((x for x in ports.values() if fits(x) and "mask" not in x.name), None)
        if found is None:
            raise UnsupportedError(f"{self.graph.source} has no input that could be {main}")
        return {main if port is found else name: port for name, port in ports.items()}

    def bound(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """An item's inputs under the graph's names, in its types, and with as many leading axes of one as it has."""
        bound = {}
        for name, port in self.ports.items():
            if name in inputs:
                array = inputs[name].astype(port.dtype or inputs[name].dtype, copy=False)
                bound[port.name] = _with_rank(array, port, self.graph.source)
            elif self.kind != "text":  # a text's mask and positions follow from its ids
                raise UnsupportedError(f"{self.graph.source}: accel has no value for the input '{port.name}'")
        return bound


def _with_rank(array: np.ndarray, port: Port, source: str) -> np.ndarray:
    if port.shape is None:
        return array
    shape = (1,) * (len(port.shape) - array.ndim) + array.shape[-len(port.shape) :]
    differs = any(isinstance(size, int) and size not in (0, own) for size, own in zip(port.shape, shape, strict=True))
    if differs or np.prod(shape) != array.size:
        raise PackageError(
            f"{source}: the input '{port.name}' is {list(port.shape)}, but the package's preprocessing "
            f"gives {list(array.shape)}"
        )
    return array.reshape(shape)


def feeding_component(package: Package, reader: str, ports: tuple[str, ...]) -> tuple[str | None, dict[str, str]]:
    """The component that the manifest has compute these inputs of `reader`, and its output for each that it does."""
    workflow = package.manifest.workflow
    invokes = [step for _, step in walk(workflow.steps) if isinstance(step, Invoke)]
    makers = {value: (step, port) for step in invokes for port, value in step.outputs.items()}
    bound = next((step.inputs for step in invokes if step.component == reader), {})
    component, outputs = None, {}
    for port in ports:
        value = bound.get(port, "")
        value = workflow.state[value].initializer if value in workflow.state else value
        step, output = makers.get(value, (None, ""))
        if step is None or not isinstance(workflow.components[step.component].implementation, Onnx):
            continue
        if step.component != reader and component in (None, step.component):
            component, outputs[port] = step.component, output
    return component, outputs


def memory_encoder(
    package: Package, component: str | None, graph: Graph, feeds: tuple[str, ...], rows: int | None
) -> Encoder:
    """The encoder of an encoder-decoder. `graph` ends in the keys and values that the decoder attends to.

    `rows` is the length of its output, if its file declares one.
    """
    configs = package.configs

    def token(name: str) -> int | None:
        stated = configs.get("generation_config.json", name, TokenId)
        return configs.model_setting(name, TokenId) if stated is None else stated

    declared = package.manifest.special_tokens
    starts = [declared.decoder_start_token_id, token("decoder_start_token_id")]
    starts += [declared.bos_token_id, token("bos_token_id")]
    start = next((token for token in starts if token is not None), None)
    opening = () if start is None else tuple(x for x in (start, token("forced_bos_token_id")) if x is not None)
    if not any(map(roles.is_float, graph.inputs)):
        return Encoder("text", component, feeds, lambda: graph, opening)
    rows = configs.model_setting("max_source_positions", Annotated[int, Meta(ge=1)]) or rows
    return Encoder("audio", component, feeds, lambda: graph, opening, rows, speech_tokens(configs))


def image_encoder(package: Package, embedding: str, feeds: tuple[str, ...]) -> Encoder | None:
    """The encoder whose features join the tokens' embeddings, if the package has one."""
    component, outputs = feeding_component(package, embedding, feeds)
    if component is None and "vision" not in package.companions:
        return None

    def features() -> Graph:
        graph = package.companion("vision") if component is None else package.graph(component)
        names = [*outputs.values()] or [port.name for port in graph.outputs if roles.is_float(port)]
        names = [name for name in names if name == "image_features"] or names
        if len(names) != 1:
            raise UnsupportedError(f"{graph.source}: any of {', '.join(names)} could be the image's features")
        return graph.pruned(names)

    if component is not None and not _takes_pixels(package.graph(component)):
        raise UnsupportedError(f"{package.manifest.source}: '{component}' embeds something other than images")
    return Encoder("image", component, feeds, features)


def _takes_pixels(graph: Graph) -> bool:
    return any(roles.is_float(port) and (len(port.shape or ()) != 3 or "pixel" in port.name) for port in graph.inputs)
