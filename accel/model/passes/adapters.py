"""Gives each projection of a layer a low-rank update, which every row takes from an adapter of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from accel.errors import RequestError
from accel.model.adapters import PACKED, AdapterSlots, Site
from accel.model.nodes import ADAPTERS, LOW_RANK, QUANTISED_LINEAR, is_attention, is_linear, make_node
from accel.model.probe.values import Traced
from accel.model.program import Program
from accel.model.weights import Weight
from accel.package.adapters import module_of
from accel.package.graph import Node

Parts = dict[str, list[tuple[str, int]]]  # a product's name -> the module and the width of each run of its columns


def name_projections(program: Program) -> tuple[Program, Parts]:
    """Gives each product a name of its own, by which `add_updates` knows it once products have been merged."""
    renamed, parts, spec = {}, {}, None
    for index, node in reversed(list(enumerate(program.nodes))):
        spec = node.attributes["spec"] if is_attention(node) else spec
        if not _is_product(node):
            continue
        width = sum(node.attributes["widths"]) if is_linear(node) else node.attributes["N"]
        module = "" if node.attributes.get("routes") else module_of(node.name) or module_of(node.inputs[1]) or ""
        scope, _, name = module.rpartition(".")
        widths = [width // 2] * 2 if name == "gate_up_proj" else [width]
        if name == "qkv_proj" and spec is not None:  # the queries may have a gate beside them
            keys, values = spec.kv_heads * spec.head_dim, spec.kv_heads * spec.v_head_dim
            widths = [width - keys - values, keys, values]
        modules = [f"{scope}.{part}" for part in PACKED[name]] if len(widths) > 1 else [module]
        renamed[node] = replace(node, name=f"{module or 'product'}#{index}")
        parts[renamed[node].name] = list(zip(modules, widths, strict=True))

    uses = Counter(module for own in parts.values() for module, _ in own)
    parts = {name: [(module * (uses[module] == 1), width) for module, width in own] for name, own in parts.items()}
    if not any(module for own in parts.values() for module, _ in own):
        raise RequestError("enable_lora needs a graph whose products are named after their modules, and this is not")
    return program.replacing(renamed), parts


def _is_product(node: Node) -> bool:
    return is_linear(node) or node.kind == QUANTISED_LINEAR


def add_updates(program: Program, parts: Parts, count: int, rank: int, dtype: np.dtype) -> tuple[Program, AdapterSlots]:
    """Products of one shape share a pair of stacks, and a layer's place in them is a weight, so layers stay alike."""
    shapes = program.shapes | {ADAPTERS: Traced((), np.dtype(np.int32))}
    sites: dict[str, Site] = {}
    added: dict[str, Weight] = {}

    def updated(node: Node) -> Iterator[Node]:
        own = [part for name in node.name.split("+") for part in parts[name]] if _is_product(node) else []
        x = node.inputs[0] if own else ""
        if not any(module for module, _ in own) or x not in shapes or set(shapes[x].shape[:-1]) - {1}:
            yield node
            return
        depth, widths = shapes[x].shape[-1], tuple(width for _, width in own)
        down, up = (f"adapters/{depth}x{'+'.join(map(str, widths))}/{factor}" for factor in ("down", "up"))
        layer = added[down].shape[0] if down in added else 0
        for name, shape in ((down, (len(widths) * rank, depth)), (up, (rank, sum(widths)))):
            added[name] = Weight.made_by(np.zeros, (layer + 1, count, *shape), dtype, (layer + 1, count, *shape), dtype)
        added[place := f"{down}/{layer}"] = Weight.of(np.array(layer, np.int32))
        for part, (module, width) in enumerate(own):
            sites[module] = Site(down, up, layer, part, depth, sum(widths[:part]), width)

        base = f"{node.outputs[0]}/base"
        shapes[base] = replace(shapes[node.outputs[0]], shape=(*shapes[x].shape[:-1], sum(widths)))
        yield replace(node, outputs=(base,))
        attributes = {"parts": widths, "widths": node.attributes.get("widths", ())}
        yield make_node(LOW_RANK, node.name, (base, x, down, up, place, ADAPTERS), node.outputs, **attributes)

    nodes = [part for node in program.nodes for part in updated(node)]
    sites.pop("", None)
    return program.rewritten(nodes, added, shapes=shapes), AdapterSlots(count, rank, sites)
