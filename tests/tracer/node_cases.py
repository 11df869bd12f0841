"""The ONNX backend node tests that apply to our operators."""

import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from accel.tracer.registry import OPERATORS

STANDARD = sorted(name for domain, name in OPERATORS if not domain and onnx.defs.has(name))
# ONNX has no node test of their own for these; test_control.py compares them with onnxruntime.
_UNTESTED = {
    "ConcatFromSequence",
    "Optional",
    "SequenceAt",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceLength",
}
WITH_CASES = [name for name in STANDARD if name not in _UNTESTED]

# onnxruntime fails these too, and test_node_cases.py checks that we agree with it.
DISPUTED = {
    "test_attention_4d_causal_fp16": "Expects the rounding errors of a float16 softmax (we agree with onnxruntime)",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "Counts cells beyond the padding (we agree with onnxruntime)"
    ),
}


@cache
def cases_by_operator():
    """Every case of a listed operator. The `_expanded` twins test ONNX's own function bodies, not the operator."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = defaultdict(list)
    for case in cases:
        node = case.model.graph.node[0]
        if "_expanded" not in case.name and not node.domain and node.op_type in STANDARD:
            found[node.op_type].append(case)
    return found


def reason_to_leave_out(case):
    """Why accel does not run `case`, or None."""
    graph = case.model.graph
    if any(value.type.tensor_type.elem_type == TensorProto.STRING for value in (*graph.input, *graph.output)):
        return "String tensors"
    if "training" in case.name and "zero_ratio" not in case.name:
        return "Training mode"
    if graph.node[0].op_type == "Scan" and case.model.opset_import[0].version < 9:
        return "The batched Scan of opset 8"
    return DISPUTED.get(case.name)


def as_value(data):
    if isinstance(data, list):
        return [as_value(item) for item in data]
    if isinstance(data, TensorProto):
        return numpy_helper.to_array(data)
    return None if data is None else np.asarray(data)
