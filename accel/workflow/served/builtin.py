"""The workflow for a package that brings no loop of its own, in the same typed form as one that does."""

from __future__ import annotations

from typing import Any

import numpy as np

from accel.package import Decoder
from accel.package import manifest as m
from accel.package.graph import Graph, Node, Port
from accel.workflow.served.sampler import SAMPLE


def _component(inputs: str, outputs: str, *nodes: Node, **constants: np.ndarray) -> m.Component:
    ports = (tuple(map(Port, names.split())) for names in (inputs, outputs))
    return m.Component(m.Builtin(Graph(nodes, next(ports), next(ports), constants, "the built-in workflow")))


def _node(op: str, inputs: str, output: str, domain: str = "", **attributes: Any) -> Node:
    return Node(op, tuple(inputs.split()), (output,), attributes, domain)


def _rows(dtype: str, *shape: int | str | None) -> m.Contract:
    return m.Contract(dtype, ("batch", *shape), m.BatchLayout("request_aligned", 0))


def _request(role: m.RuntimeRole, contract: m.Contract, default: m.Scalar | None = None) -> m.Input:
    return m.Input(contract, m.Role("runtime", role), required=default is None, default=default)


def builtin_manifest(manifest: m.Manifest, decoder: Decoder) -> m.Manifest:
    """Sample, emit, test for a stop, run the model. The engine supplies the model's mask and positions."""
    sampler_ports = "logits temperature top_k top_p min_p seed iteration"
    components = {
        decoder.component: manifest.workflow.components[decoder.component],
        "last_token": _component("logits", "last", _node("Gather", "logits end", "last", axis=1), end=np.array(-1)),
        "sampler": _component(
            sampler_ports,
            "token",
            _node(SAMPLE[1], sampler_ports, "id", SAMPLE[0]),
            _node("Unsqueeze", "id column", "token"),
            column=np.array([1]),
        ),
        "termination": _component(
            "token eos_ids",
            "active",
            _node("Equal", "token eos_ids", "matches"),
            _node("ReduceMax", "matches column", "stops", keepdims=0),
            _node("Not", "stops", "active"),
            column=np.array([1]),
        ),
    }
    inputs = {
        "prompt": _request("prompt_tokens", _rows("int32", "prompt")),
        "max_tokens": _request("max_output_tokens", m.Contract("int32", (1,))),
        "temperature": _request("sampling_temperature", _rows("float32"), 1.0),
        "top_k": _request("sampling_top_k", _rows("int32"), 0),
        "top_p": _request("sampling_top_p", _rows("float32"), 1.0),
        "min_p": _request("sampling_min_p", _rows("float32"), 0.0),
        "seed": _request("seed", _rows("uint32", 2), 0),  # low word first
        "eos_ids": _request("eos_token_ids", _rows("int32", "eos"), -1),
        "true": m.Input(_rows("bool"), source=m.InputSource("literal"), required=False, default=True),
    }
    state = {"logits": m.Cell(_rows("float32", "vocabulary"), "setup.last"), "active": m.Cell(_rows("bool"), "true")}
    caches = {f"cache.{port.cell}": port for port in decoder.carried}
    for cell, port in caches.items():
        contract = _rows(port.dtype.name, *port.shape[1:])
        state[cell] = m.Cell(contract, f"setup.{cell}", management="runtime", release_boundary="row")

    def run_model(stage: str, tokens: str, past: dict[str, str]) -> tuple[m.Step, ...]:
        outputs = {decoder.logits: f"{stage}.logits"} | {
            port.output: f"{stage}.{cell}" for cell, port in caches.items()
        }
        return (
            m.Invoke(decoder.component, {decoder.tokens: tokens} | past, outputs),
            m.Invoke("last_token", {"logits": f"{stage}.logits"}, {"last": f"{stage}.last"}),
        )

    loop = m.Loop(
        setup=run_model("setup", "prompt", {}),
        steps=(
            m.Invoke("sampler", {port: port for port in sampler_ports.split()}, {"token": "token"}),
            m.Emit("token", "tokens", "append", when="active"),
            m.Invoke("termination", {"token": "token", "eos_ids": "eos_ids"}, {"active": "body.active"}),
            *run_model("body", "token", {port.input: cell for cell, port in caches.items()}),
        ),
        continue_when="active",
        max_iterations="max_tokens",
        iteration=m.Iteration("iteration", m.Contract("int32", (1,))),
        carried=(m.Carry("logits", "body.last"), *(m.Carry(cell, f"body.{cell}") for cell in ("active", *caches))),
        termination="generation_eos",
    )
    outputs = {"tokens": m.Output(_rows("int32", "generated"), "tokens")}
    return manifest.with_workflow(m.Workflow(components, (loop,), inputs, outputs, state))
