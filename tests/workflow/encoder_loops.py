"""Greedy loops whose `setup` invokes an encoder, written round any decoder with the usual port names."""

import re

import onnx
import onnx.parser
import yaml

from tests.workflow.literal_packages import cell, contract, emit, invoke, loop, tensor

START = """(int64[b, n] prompt) => ({ids}[b, n] ids, int64[b, n] mask, int64[b, n] positions)
    <int64 one = {{1}}> {{
    ids = Cast<to = {code}>(prompt)
    shape = Shape(prompt)
    mask = Expand(one, shape)
    positions = CumSum<exclusive = 1>(mask, one) }}"""
PICK = """(float[b, n, v] logits) => (float[b, v] last) <int64 end = {-1}> { last = Gather<axis = 1>(logits, end) }"""
STEP = """(float[b, v] last, int64[b, e] eos, int64[b, t] mask)
    => (int64[b, 1] token, {ids}[b, 1] ids, bool[b] active, int64[b, u] longer, int64[b, 1] positions)
    <int64[1] axis = {{1}}, int64 one = {{1}}> {{
    token = ArgMax<axis = 1>(last)
    ids = Cast<to = {code}>(token)
    stops = Equal(token, eos)
    stopped = ReduceMax<keepdims = 0>(stops, axis)
    active = Not(stopped)
    positions = ReduceSum(mask, axis)
    shape = Shape(token)
    ones = Expand(one, shape)
    longer = Concat<axis = 1>(mask, ones) }}"""


def request(text, role, **fields):
    return tensor(text, role={"kind": "runtime", "role": role}, **fields)


def literal(text, default):
    return tensor(text, source={"kind": "literal"}, required=False, default=default)


def onnx_file(artifact, **roles):
    return {"implementation": {"kind": "onnx", "artifact": artifact}, "ports": {"roles": roles}}


def save_graph(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)


def greedy_loop(folder, decoder, *, inputs, components, encode, feeds, embed=None):
    """The manifest as a dict, with its policy graphs saved in `folder`.

    `encode` is the steps that run first, and `feeds` the value for each port of the decoder that they supply; those go
    through cells. `embed` gives the same for a component named `embedding`. Any other cross cache is the first call's.
    """
    graph = onnx.load(folder / decoder, load_external_data=False).graph
    ports = {port.name: port.type.tensor_type for port in graph.input}
    tokens = next((name for name in ports if name.endswith("input_ids")), "inputs_embeds")
    code = onnx.TensorProto.INT64 if embed else ports[tokens].elem_type
    types = {"ids": onnx.TensorProto.DataType.Name(code).lower(), "code": code}
    for name, text in {"start": START.format(**types), "pick": PICK, "step": STEP.format(**types)}.items():
        save_graph(folder / f"{name}.onnx", text)
    roles = {tokens: "inputs_embeds" if embed else "token_ids", "logits": "logits"}
    components = components | {name: onnx_file(f"{name}.onnx") for name in ("start", "pick", "step")}
    inputs = {
        "prompt": request("int64 batch n", "prompt_tokens"),
        "limit": request("int64 1", "max_output_tokens"),
        "eos": request("int64 batch e", "eos_token_ids", required=False, default=-1),
        "context": literal("int64 1", 128),
        "go": literal("bool batch", True),
        "first_branch": literal("bool 1", False),
        "later_branch": literal("bool 1", True),
    } | inputs
    state = {
        "last": cell("float32 batch v", "first.last"),
        "active": cell("bool batch", "go"),
        "mask": cell("int64 batch t", "first.mask", "bounded", axis=1, max="context"),
    }
    carried = {"last": "later.last", "active": "later.active", "mask": "later.mask"}
    bound = {stage: {} for stage in ("first", "later")}
    made = {stage: {"logits": f"{stage}.logits"} for stage in bound}
    groups = {
        "self": {"kind": "full_attention", "sequence_axis": 2, "ports": {"decoder": {}}},
        "cross": {"kind": "cross_attention", "ports": {"decoder": {}}},
    }
    usual = {tokens: "embeds" if embed else "ids", "attention_mask": "mask", "position_ids": "positions"}
    for name, port in ports.items():
        if name in usual or name == "use_cache_branch":
            for stage in bound:
                bound[stage][name] = f"{stage}.{usual[name]}" if name in usual else f"{stage}_branch"
            continue
        sizes = " ".join(str(size.dim_value or "length") for size in port.shape.dim[1:])
        kind = f"{'float32' if port.elem_type == onnx.TensorProto.FLOAT else 'int64'} batch {sizes}"
        present = re.sub("past_key_values|past", "present", name)
        group = "cross" if name in feeds or ".encoder." in name else "self"
        if name not in feeds:
            inputs[f"no.{name}"] = literal(kind.replace("length", "0"), 0)
            made["first"][present] = f"first.{name}"
        bound["first"][name], bound["later"][name] = feeds.get(name, f"no.{name}"), name
        growth = {"kind": "bounded", "axis": 2, "max": "context"} if group == "self" else {}
        state[name] = cell(kind, feeds.get(name, f"first.{name}"), **growth)
        state[name] |= {"management": "runtime", "release_boundary": "row", "service_group": group}
        groups[group]["ports"]["decoder"][name] = {"input": name} | ({} if name in feeds else {"output": present})
        carried[name] = name
        if group == "self":
            carried[name] = made["later"][present] = f"later.{name}"

    def call(stage):
        embedding = invoke("embedding", {"inputs_embeds": f"{stage}.embeds"}, input_ids=f"{stage}.ids", **embed or {})
        model = invoke("decoder", made[stage], **bound[stage])
        return [*[embedding] * bool(embed), model, invoke("pick", {"last": f"{stage}.last"}, logits=f"{stage}.logits")]

    start = invoke("start", {name: f"first.{name}" for name in ("ids", "mask", "positions")}, prompt="prompt")
    results = {name: f"later.{name}" for name in ("token", "ids", "active", "positions")} | {"longer": "later.mask"}
    body = [
        invoke("step", results, last="last", eos="eos", mask="mask"),
        emit("later.token", "tokens", "append", when="active"),
        *call("later"),
    ]
    workflow = {
        "inputs": inputs,
        "outputs": {"tokens": {"contract": contract("int64 batch generated"), "role": "tokens"}},
        "components": components | {"decoder": onnx_file(decoder, **roles)},
        "state": state,
        "steps": [loop(body, "limit", carried, "active", setup=[*encode, start, *call("first")])],
        "serving": {"active": "active", "done": "active", "state_service": {"groups": groups}},
    }
    return {"schema_version": "v1.2", "pipeline": {"workflow": workflow}}


def save_manifest(folder, manifest):
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(manifest, sort_keys=False))
    return folder
