"""The reference packages on the literal path."""

import json
from functools import cache

import numpy as np
import pytest

from accel import Workflow
from accel.errors import RequestError
from accel.package import locate, open_package
from accel.workflow.literal import LiteralWorkflow
from tests.conftest import SHARED

FOLDERS = ["control-flow", "decoder", "static_cache", "speculative", "vlm", "masked", "decoder-gqa"]
FAULTS = {
    "growth_past_maximum": "'trail' reaches a length of 7, and its max",
    "context_overflow": "'cache_0' reaches a length of|beyond the 16 rows",
    "write_past_capacity": "write index 8 is outside the capacity",
    "negative_write": "write index -1 is outside the capacity",
}


def expectations(folder):
    path = SHARED / "conformance" / folder / "expected.json"
    return json.loads(path.read_text()) if path.is_file() else {"cases": [{"name": "missing"}]}


@cache
def load(folder):
    if folder.name == "decoder-gqa":  # `Workflow` would serve it
        return LiteralWorkflow(open_package(locate(folder)))
    workflow = Workflow(folder)
    assert workflow.path == "literal"
    return workflow


def tensor(fields):
    return np.array(fields["data"], fields["dtype"]).reshape(fields["shape"])


def assert_same(actual, expected, tolerance):
    if expected is None:
        assert actual is None
    elif "rows" in expected:
        assert isinstance(actual, list)
        for row, wanted in zip(actual, expected["rows"], strict=True):
            assert_same(row, wanted, tolerance)
    elif actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, tensor(expected), **tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, tensor(expected), strict=True)


@pytest.mark.parametrize(
    ("folder", "case"),
    [pytest.param(name, case, id=f"{name}-{case['name']}") for name in FOLDERS for case in expectations(name)["cases"]],
)
def test_case(shared, folder, case):
    if folder == "vlm":
        pytest.importorskip("PIL")
    workflow = load(shared / "conformance" / folder)
    inputs = {name: tensor(fields) for name, fields in case["inputs"].items()}
    if "error" in case:
        with pytest.raises(RequestError, match=FAULTS[case["name"]]):
            workflow(inputs)
        return
    outputs = workflow(inputs)
    assert outputs.keys() == case["outputs"].keys()
    tolerance = {name: expectations(folder)[name] for name in ("atol", "rtol")}
    for name, expected in case["outputs"].items():
        assert_same(outputs[name], expected, tolerance)
    if "loop_trips" in case:
        assert outputs.loop_trips == case["loop_trips"]
