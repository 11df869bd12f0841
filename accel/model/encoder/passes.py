"""From a probe's steps to the program that the device runs: its products found, joined and laid out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np

from accel.model.encoder.probe import live_steps
from accel.model.encoder.spelled import restate_spelled
from accel.model.nodes import EMBED, LAYER_NORM, PACKED_ATTENTION, PATCHES, is_linear, linear, make_node
from accel.model.ops import batched_op
from accel.model.passes import fuse, pointwise, precision, repack
from accel.model.passes.quantised import restate_quantised
from accel.model.probe.record import Probe
from accel.model.probe.tape import Tape
from accel.model.probe.values import Traced, is_static
from accel.model.program import Program, from_tape
from accel.model.weights import FLOAT, HALVES, Weight, joined
from accel.package.graph import Graph, Node
from accel_kernels.backend import TRITON, Backend

LARGEST_WINDOW = 9  # elements of a convolution whose windows overlap, for it to become a product
ACTIVATIONS = {("Gelu", "none"): "gelu", ("Gelu", "tanh"): "gelu_tanh", ("Relu", None): "relu", ("Swish", 1): "silu"}


def lower(graph: Graph, probe: Probe, inputs: Iterable[str], backend: Backend, dtype: np.dtype) -> Program:
    """The program that computes the graph's outputs from `inputs`, as the probe's steps do."""
    program = from_tape(_tape(graph, probe, inputs))
    if dtype == FLOAT or dtype not in {x.dtype for x in jax.tree.leaves(program.shapes)}:
        program = precision.widened(program)
    program = fuse.find_matrices(restate_spelled(restate_quantised(program)))
    if backend in TRITON and dtype in HALVES:
        program = repack.repack_quantised(program, dtype)
    program = _convolutions_as_products(_join_qkv(program))
    if backend == "native":
        program = _fuse_norms(pointwise.fuse_gates(program))
    elif backend in TRITON:
        program = pointwise.fuse_norms(program)
    if dtype in HALVES:
        program = precision.narrowed(program, dtype)
    return _fuse_activations(_in_panels(program)) if backend == "native" else program


def _tape(graph: Graph, probe: Probe, inputs: Iterable[str]) -> Tape:
    nodes = tuple(_without_even_bias(probe, node) for node in live_steps(probe.steps, graph))
    first, *others = outputs = [port.name for port in graph.outputs]
    constants = {}
    for name in (*outputs, *(name for node in nodes for name in node.reads)):
        if name in probe.initializers or is_static(probe.values[name]):
            constants[name] = probe.initializers.get(name, probe.values[name])
    computed = [*inputs, *(name for node in nodes for name in node.outputs if name)]
    shapes = {name: probe.values[name] for name in computed if name not in constants}
    return Tape(nodes, constants, shapes, "", first, tuple(others), 0, "")


def _without_even_bias(probe: Probe, node: Node) -> Node:
    """A bias that is the same at every distance changes no softmax."""
    if node.kind == PACKED_ATTENTION and probe.values[node.inputs[3]].shape[1] == 1:
        return replace(node, inputs=(*node.inputs[:3], ""))
    return node


def _join_qkv(program: Program) -> Program:
    """Has one product make the queries, keys and values of an attention, side by side as its kernel takes them."""
    producers, readers = program.producers(), program.readers()
    changed: dict[Node, Node | None] = {}
    added, shapes = {}, dict(program.shapes)
    for node in program.nodes:
        qkv = node.inputs[:3] if node.kind == PACKED_ATTENTION else ()
        products = [producers[name] for name in qkv if is_linear(producers.get(name)) and readers[name] == [node]]
        width = node.attributes.get("heads", 0) * node.attributes.get("head_dim", 0)
        if len(products) != 3 or len({product.inputs[0] for product in products}) != 1:
            continue
        if any(product.attributes != {"widths": (width,)} for product in products):
            continue
        matrices = [program.weights[product.inputs[1]] for product in products]
        zeros = Weight.of(np.zeros(width, matrices[0].dtype))
        name = "+".join(qkv)
        added[f"{name}/matrix"] = joined("concatenate", matrices, (matrices[0].shape[0], 3 * width))
        biases = [program.weights.get(product.inputs[2], zeros) for product in products]
        bias = f"{name}/bias" if any(product.inputs[2] for product in products) else ""
        added[bias] = joined("concatenate", biases, (3 * width,))
        shapes[name] = replace(shapes[qkv[0]], shape=(*shapes[qkv[0]].shape[:-1], 3 * width))
        first = min(products, key=program.nodes.index)
        changed[first] = linear(first, (first.inputs[0], f"{name}/matrix", bias), (name,), (3 * width,))
        changed[node] = replace(node, inputs=(name, "", "", node.inputs[3]))
    return program.replacing(changed, added, shapes=shapes)


def _convolutions_as_products(program: Program) -> Program:
    """A convolution becomes its windows times a matrix. The activation after it moves up, next to the product."""
    readers = program.readers()
    nodes, moved, added, shapes = [], set(), {}, dict(program.shapes)
    for node in program.nodes:
        geometry = _geometry(program, node) if node.op == "Conv" else None
        if geometry is None:
            nodes += [] if node in moved else [node]
            continue
        (x, weight, bias), output = (*node.inputs, "")[:3], node.outputs[0]
        (batch, width, *places), rank = shapes[output].shape, len(geometry["kernel"])
        depth = math.prod(program.weights[weight].shape[1:])
        added[f"{weight}/matrix"] = program.weights[weight].through(_window_matrix, (depth, width))
        windows, last = f"{output}/windows", f"{output}/product"
        shapes[windows] = replace(shapes[output], shape=(batch, *places, depth))
        shapes[last] = replace(shapes[output], shape=(batch, *places, width))
        nodes.append(make_node(PATCHES, node.name, (x,), (windows,), places=tuple(places), **geometry))
        nodes.append(linear(node, (windows, f"{weight}/matrix", bias), (last,), (width,)))
        after, *others = readers[output]
        if _activation(after) and not others:
            moved.add(after)
            nodes.append(replace(after, inputs=(last,), outputs=(f"{last}/activated",)))
            shapes[f"{last}/activated"] = shapes[last]
            last, output = f"{last}/activated", after.outputs[0]
        nodes.append(Node("Transpose", (last,), (output,), {"perm": (0, rank + 1, *range(1, rank + 1))}))
    return program.rewritten(nodes, added, shapes=shapes)


def _geometry(program: Program, node: Node) -> dict[str, tuple[int, ...]] | None:
    """The attributes of a Patches node, for a plain convolution whose windows are not many times its input."""
    settings, weight, x = node.attributes, program.weights.get(node.inputs[1]), program.shapes.get(node.inputs[0])
    if weight is None or x is None or not x.from_tokens or weight.dtype not in (FLOAT, *HALVES):
        return None
    kernel = weight.shape[2:]
    strides, pads = settings.get("strides") or (1,) * len(kernel), settings.get("pads") or (0, 0) * len(kernel)
    is_plain = settings.get("group", 1) == 1 and set(settings.get("dilations", ())) <= {1}
    is_plain &= settings.get("auto_pad", "NOTSET") == "NOTSET" and all(x in program.weights for x in node.reads[1:])
    is_small = kernel == strides or math.prod(kernel) <= LARGEST_WINDOW
    return {"kernel": kernel, "strides": strides, "pads": pads} if is_plain and is_small else None


def _window_matrix(weight: np.ndarray) -> np.ndarray:
    """(outputs, channels, *kernel) to (kernel * channels, outputs)."""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T


def _fuse_norms(program: Program) -> Program:
    """Each norm of the last axis becomes a LayerNorm, which also makes the sum before it."""
    producers, readers = program.producers(), program.readers()
    changed: dict[Node, Node | None] = {}
    for node in program.nodes:
        if node.op != "LayerNormalization" and node.op not in fuse.RMS_NORMS:
            continue
        if any(readers[name] for name in node.outputs[1:] if name):
            continue
        (x, weight, bias), value = (*node.inputs, "")[:3], program.shapes[node.outputs[0]]
        vectors = [program.weights.get(name) for name in (weight, bias) if name]
        if not isinstance(value, Traced) or not value.from_tokens or program.shapes.get(x) != value:
            continue
        if value.dtype not in (FLOAT, *HALVES) or not all(v and v.shape == value.shape[-1:] for v in vectors):
            continue
        if node.attributes.get("axis", -1) not in (-1, len(value.shape) - 1):
            continue
        place, terms, total = node, (x, ""), ""
        add = producers.get(x, node)
        if add.op == "Add" and add not in changed and all(program.shapes.get(name) == value for name in add.inputs):
            # It stands where the sum was made, since other nodes may read that before the norm.
            place, terms, total = add, (add.inputs[0], add.inputs[1]), "" if readers[x] == [node] else x
            changed[node] = None
        settings = {"epsilon": node.attributes.get("epsilon", 1e-5), "center": node.op == "LayerNormalization"}
        changed[place] = make_node(LAYER_NORM, node.name, (*terms, weight, bias), (node.outputs[0], total), **settings)
    return program.replacing(changed)


def _in_panels(program: Program) -> Program:
    """Lays the matrices out for the native kernels. A table that is only looked up is best left in rows."""
    rules = {node: batched_op(node).to_panels for node in program.nodes if node.kind != EMBED}
    return program.with_rewrites({node: rule(node, program.weights) for node, rule in rules.items() if rule})


def _activation(node: Node) -> str | None:
    setting = {"Gelu": node.attributes.get("approximate", "none"), "Swish": node.attributes.get("alpha", 1)}
    return ACTIVATIONS.get((node.op, setting.get(node.op)))


def _fuse_activations(program: Program) -> Program:
    """Has the kernel of each product add its bias, and apply the activation that follows."""
    readers = program.readers()
    changed: dict[Node, Node | None] = {}
    for node in filter(is_linear, program.nodes):
        after, *others = [reader for name in node.outputs for reader in readers[name]]
        if len(node.outputs) == 1 and not others and (activation := _activation(after)):
            changed[node] = replace(node, outputs=after.outputs).with_attributes(activation=activation)
            changed[after] = None
        else:
            changed[node] = node.with_attributes(activation=None)
    return program.replacing(changed)
