"""The `inference_metadata.yaml` of a converted model, in schema v1.

A decoder alone has a workflow of one forward pass, with its caches left to the runtime. A model with an encoder has
no workflow: the runtime finds its graphs by their names.
"""

from __future__ import annotations

from typing import Any

import onnx
import yaml

from accel.convert.architecture import Architecture
from accel.convert.mixers import CachePort, cache_ports
from accel.convert.recipe import GRAPH, Recipe

MANIFEST = "inference_metadata.yaml"
_COMPONENT = "decoder"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def manifest_text(recipe: Recipe, graph: onnx.GraphProto, tokenizer: dict[str, Any] | None) -> str:
    model: dict[str, Any] = {"vocab_size": recipe.vocabulary, "max_sequence_length": recipe.context}
    manifest: dict[str, Any] = {"schema_version": "v1", "model": model}
    if tokenizer:
        manifest["package"] = {"tokenizer": tokenizer}
    if recipe.decoder:
        model["attention"] = _attention(recipe.decoder)
        manifest["pipeline"] = {"workflow": _workflow(recipe.decoder, graph)}
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)


def _attention(architecture: Architecture) -> dict[str, Any]:
    attention = {
        "type": "grouped_query",
        "num_attention_heads": architecture.heads,
        "num_kv_heads": architecture.kv_heads,
        "head_dim": architecture.head_size,
    }
    if window := next((layer.window for layer in architecture.layers if layer.window), None):
        attention["sliding_window"] = window
    return attention


def _workflow(architecture: Architecture, graph: onnx.GraphProto) -> dict[str, Any]:
    ports = {port.name: _port_contract(port) for port in graph.input}
    serving = {"active": "bool", "done": "bool", "accepted_len": "int64"}
    contracts = ports | {name: _contract(dtype, ["batch"]) for name, dtype in serving.items()}
    inputs = {
        f"request.{name}": {
            "contract": contract,
            "role": {"kind": "opaque"},
            "source": {"kind": "application", "name": name},
            "required": True,
        }
        for name, contract in contracts.items()
    }
    inputs["request.input_ids"] |= {
        "role": {"kind": "runtime", "version": "1.0", "role": "prompt_tokens"},
        "source": {"kind": "request"},
    }

    state: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    for port in cache_ports(architecture):
        name, group = _group(port, sliding=architecture.layers[port.layer].window is not None)
        cell = f"{port.role}_{port.layer}"
        state[cell] = {
            "contract": ports[port.past],
            "scope": "invocation",
            "initializer": f"request.{port.past}",
            "recurrence": {"kind": "invariant"},
            "management": "runtime",
            "release_boundary": "invocation",
            "service_group": name,
        }
        role = {"role": port.role} if None in port.shape else {}
        alias = {"input": port.past, "output": port.present, **role, "layer": port.layer}
        groups.setdefault(name, group | {"ports": {_COMPONENT: {}}})["ports"][_COMPONENT][cell] = alias

    return {
        "manifest": {"capabilities": ["workflow_ssa", "typed_emit", "serving_service_contract"]},
        "inputs": inputs,
        "outputs": {"logits": {"contract": _port_contract(graph.output[0]), "role": "tensor", "stage": "pre_adapter"}},
        "components": {
            _COMPONENT: {
                "implementation": {"kind": "onnx", "artifact": GRAPH},
                "ports": {"roles": {"input_ids": "token_ids", "attention_mask": "attention_mask", "logits": "logits"}},
            }
        },
        "state": state,
        "steps": [
            {
                "kind": "invoke",
                "component": _COMPONENT,
                "inputs": {name: f"request.{name}" for name in ports},
                "outputs": {port.name: f"{_COMPONENT}.{port.name}" for port in graph.output},
            },
            {"kind": "emit", "value": f"{_COMPONENT}.logits", "output": "logits", "mode": "replace"},
        ],
        "serving": {**{name: f"request.{name}" for name in serving}, "state_service": {"groups": groups}},
    }


def _group(port: CachePort, sliding: bool) -> tuple[str, dict[str, Any]]:
    """The name of the port's state group, and the group without its ports."""
    if None not in port.shape:
        reuse = {"prefix_reusable": True, "evictable_prefix": False}
        return port.role, {"kind": "recurrent", "update": {"kind": "replace"}, "aliasing": "permitted", "reuse": reuse}
    kind = "sliding_attention" if sliding else "full_attention"
    return kind, {
        "kind": kind,
        "sequence_axis": 2,
        "layout": "bnsh",
        "update": {"kind": "append"},
        "aliasing": "permitted",
        "reuse": {"prefix_reusable": True, "evictable_prefix": sliding},
    }


def _port_contract(port: onnx.ValueInfoProto) -> dict[str, Any]:
    tensor = port.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return _contract(dtype, [dim.dim_param or dim.dim_value for dim in tensor.shape.dim])


def _contract(dtype: str, shape: list[str | int]) -> dict[str, Any]:
    return {"dtype": dtype, "rank": len(shape), "shape": shape, "batch_layout": {"kind": "request_aligned", "axis": 0}}
