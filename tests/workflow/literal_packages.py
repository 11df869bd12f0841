"""Small workflow packages, with graphs in ONNX's text syntax and steps as plain dicts."""

import onnx
import onnx.parser
import yaml

from accel.package import locate, open_package
from accel.workflow.literal import LiteralWorkflow

ADD = "(int64[n] a, int64[m] b) => (int64[n] y) { y = Add(a, b) }"
TRUE = {"always": {"contract": {"dtype": "bool", "shape": [1]}, "source": {"kind": "literal"}, "default": True}}


def contract(text):
    """`int64 batch 3` is int64[batch, 3]. A first axis named batch is the axis of rows."""
    dtype, *sizes = text.split()
    layout = {"kind": "request_aligned", "axis": 0} if sizes[:1] == ["batch"] else {"kind": "shared"}
    return {"dtype": dtype, "shape": [int(size) if size.isdigit() else size for size in sizes], "batch_layout": layout}


def tensor(text, **fields):
    return {"contract": contract(text), **fields}


def cell(text, initializer, kind="invariant", **recurrence):
    return tensor(text, initializer=initializer, recurrence={"kind": kind, **recurrence})


def invoke(component, outputs, **inputs):
    return {"kind": "invoke", "component": component, "inputs": inputs, "outputs": outputs}


def emit(value, output, mode="replace", **fields):
    return {"kind": "emit", "value": value, "output": output, "mode": mode, **fields}


def sequence(*steps):
    return {"kind": "sequence", "steps": list(steps)}


def loop(steps, limit, carried=None, continue_when="always", counter=None, setup=()):
    return {
        "kind": "loop",
        "setup": list(setup),
        "steps": steps,
        "max_iterations": limit,
        "continue_when": continue_when,
        "carried": [{"cell": name, "next": value} for name, value in (carried or {}).items()],
        **({"iteration": {"value": counter, "contract": contract("int64 1")}} if counter else {}),
    }


def adapter(abi, action=None, ports=()):
    component = {"implementation": {"kind": "adapter", "abi": f"onnx-genai.{abi}", "version": "1"}}
    if action:
        bindings = {meaning: f"{meaning}_port" for meaning in ports}
        fields = {"bindings": bindings, "parameters": {"action": action}}
        component["contract"] = {"id": f"onnx-genai.{abi}", "version": "1", **fields}
    return component


def build(folder, *, inputs, outputs, steps, components=None, state=None, weights=None, **sections):
    """A component is a dict as in the manifest, or a graph's text. `weights` maps one to its initializers."""
    declared = {}
    for name, component in (components or {}).items():
        if isinstance(component, str):
            model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 24]> {name} {component}')
            for key, array in (weights or {}).get(name, {}).items():
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
            onnx.save(model, folder / f"{name}.onnx")
            component = {"implementation": {"kind": "onnx", "artifact": f"{name}.onnx"}}
        declared[name] = component
    workflow = {
        "inputs": TRUE | {name: tensor(x) if isinstance(x, str) else x for name, x in inputs.items()},
        "outputs": {name: tensor(text) for name, text in outputs.items()},
        "components": declared,
        "state": state or {},
        "steps": steps,
    }
    manifest = {"schema_version": "v1", "pipeline": {"workflow": workflow}, **sections}
    (folder / "inference_metadata.yaml").write_text(yaml.safe_dump(manifest, sort_keys=False))
    return LiteralWorkflow(open_package(locate(folder)))


def plain(outputs):
    """Outputs as nested lists."""

    def convert(value):
        return [convert(row) for row in value] if isinstance(value, list) else None if value is None else value.tolist()

    return {name: convert(value) for name, value in outputs.items()}
