"""The workflow of an export that came without one: a single forward pass, with every port exposed."""

from __future__ import annotations

import numpy as np

from accel.errors import UnsupportedError
from accel.package.graph import Graph, Port
from accel.package.manifest import (
    Component,
    Contract,
    Emit,
    Input,
    InputSource,
    Invoke,
    Onnx,
    Output,
    Workflow,
)

DECODER, EMBEDDING = "decoder", "embedding"


def single_pass(graphs: dict[str, tuple[str, Graph]]) -> Workflow:
    """`graphs` gives the artifact and graph of `DECODER`, after those of `EMBEDDING` if that is a graph apart.

    An input is named `request.<port>` and answers to the port's name too. The outputs are the decoder's.
    """
    decoder = graphs[DECODER][1]
    fed = embedded_ports(graphs[EMBEDDING][1], decoder) if EMBEDDING in graphs else {}
    inputs, invokes = {}, []
    for component, (_, graph) in graphs.items():
        bound = {}
        for port in graph.inputs:
            if component == DECODER and port.name in fed:
                bound[port.name] = f"{EMBEDDING}.{fed[port.name]}"
            else:
                bound[port.name] = f"request.{port.name}"
                inputs[bound[port.name]] = Input(
                    port_contract(port, graph), source=InputSource("application", port.name)
                )
        invokes.append(Invoke(component, bound, {port.name: f"{component}.{port.name}" for port in graph.outputs}))
    return Workflow(
        components={component: Component(Onnx(artifact)) for component, (artifact, _) in graphs.items()},
        steps=(*invokes, *(Emit(f"{DECODER}.{port.name}", port.name, "replace") for port in decoder.outputs)),
        inputs=inputs,
        outputs={port.name: Output(port_contract(port, decoder)) for port in decoder.outputs},
    )


def embedded_ports(embedding: Graph, decoder: Graph) -> dict[str, str]:
    """The inputs of `decoder` that outputs of `embedding` feed: those of the same name, or the only one that fits."""
    fed = {}
    for output in embedding.outputs:
        fitting = [port.name for port in decoder.inputs if _fits(output, port)]
        if output.name in fitting or len(fitting) == 1:
            fed[output.name if output.name in fitting else fitting[0]] = output.name
    return fed if len(fed) == len(embedding.outputs) else {}


def _fits(output: Port, port: Port) -> bool:
    if output.shape is None or port.shape is None or len(output.shape) != len(port.shape) or len(port.shape) < 3:
        return False
    sizes = zip(output.shape, port.shape, strict=True)
    return all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))


def port_contract(port: Port, graph: Graph) -> Contract:
    """The type of a port of `graph`, with only its fixed sizes."""
    # Exporters reuse one symbol for different lengths, and write 0 for an empty past, so neither binds a caller.
    shape = port.shape and tuple(size if isinstance(size, int) and size else None for size in port.shape)
    try:
        return Contract("string" if port.dtype == np.dtype(object) else str(port.dtype), shape)
    except ValueError:
        problem = f"has the element type {port.dtype}" if port.dtype is not None else "is not a tensor of a known type"
        raise UnsupportedError(f"{graph.source}: the port '{port.name}' {problem}") from None
