import json

import numpy as np
import pytest

from accel.errors import RequestError
from accel.package import bind_inputs, read_manifest
from tests.package.manifests import write

IDS = [[1, 2, 3], [4, 5, 6]]


@pytest.fixture
def manifest(tmp_path):
    return read_manifest(write(tmp_path))


def plain(bound):
    return {name: (array.dtype.name, array.tolist()) for name, array in bound.items()}


def test_defaults_take_their_sizes_from_the_supplied_inputs(manifest):
    assert plain(bind_inputs(manifest, {"ids": np.int32(IDS)})) == {
        "ids": ("int64", IDS),
        "eos": ("int64", [[7, 9], [7, 9]]),
        "eos_count": ("int64", [2, 2]),
        "start": ("float16", [0.5, 0.5]),
        "has_bias": ("bool", False),
        "live": ("bool", [True, True]),
        "limit": ("int32", [4]),
    }


def test_other_names_scalars_and_overridden_literals(manifest):
    bound = plain(bind_inputs(manifest, {"prompt_tokens": IDS, "offset": [1, 2], "first": 3, "limit": 9}))
    assert [bound[name][1] for name in ("ids", "bias", "has_bias", "start", "limit")] == [
        IDS,
        [1, 2],
        True,
        [3, 3],
        [9],
    ]


@pytest.mark.parametrize(
    ("supplied", "tokens", "ids", "count"),
    [
        ({"eos": [[5], [6]]}, None, [[5], [6]], [1, 1]),
        ({"eos": 5}, None, [[5], [5]], [1, 1]),
        ({"eos_count": [0, 1]}, None, [[7, 9], [7, 9]], [0, 1]),
        ({}, [3], [[3], [3]], [1, 1]),
        ({}, [], [[-1], [-1]], [0, 0]),
    ],
)
def test_eos_roles(manifest, supplied, tokens, ids, count):
    bound = bind_inputs(manifest, {"ids": IDS, **supplied}, eos_token_ids=tokens)
    assert (bound["eos"].tolist(), bound["eos_count"].tolist()) == (ids, count)


@pytest.mark.parametrize(
    ("supplied", "message"),
    [
        ({}, r"needs a value for 'ids' \(int64\[batch, sequence\]\)"),
        ({"ids": IDS, "extra": 1}, "no input 'extra'"),
        ({"ids": IDS, "prompt_tokens": IDS}, "given twice"),
        ({"ids": [1, 2]}, r"has the shape \[2\]"),
        ({"ids": [[1], [2, 3]]}, "not a rectangular array"),
        ({"ids": [[1.5]]}, "must be int64, not float64"),
        ({"ids": [["a"]]}, "must be int64"),
        ({"ids": IDS, "live": [1, 0]}, "must be bool"),
        ({"ids": IDS, "limit": [2**31]}, "does not fit int32"),
        ({"ids": IDS, "bias": [1.0, 1e6]}, "does not fit float16"),
        ({"ids": IDS, "limit": [1, 2]}, r"must be int32\[1\]"),
        ({"ids": IDS, "bias": [1.0]}, "'batch' is 1 in the input 'bias', but 2 in 'ids'"),
    ],
)
def test_bad_inputs(manifest, supplied, message):
    with pytest.raises(RequestError, match=message):
        bind_inputs(manifest, supplied)


def test_an_empty_past_may_share_its_symbol_with_the_prompt(shared):
    manifest = read_manifest(shared / "seeds/gemma4-e2b-decoder.yaml")
    caches = {cell: np.zeros((2, 1, 0, 8), np.float16) for cell in manifest.workflow.state}
    bound = bind_inputs(manifest, {"prompt_tokens": IDS, "active": True, "done": False, "accepted_len": 0, **caches})
    assert (bound["request.input_ids"].shape, bound["request.full_key_0"].shape) == ((2, 3), (2, 1, 0, 8))


def test_every_conformance_case_binds(shared):
    count = 0
    for path in (shared / "conformance").glob("*/expected.json"):
        expected, manifest = json.loads(path.read_text()), read_manifest(path.with_name("inference_metadata.yaml"))
        for case in expected["cases"] if expected["kind"] == "workflow" else ():
            given = {name: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for name, t in case["inputs"].items()}
            bound = bind_inputs(manifest, given)
            assert bound.keys() == manifest.workflow.inputs.keys()
            assert plain(given).items() <= plain(bound).items()
            count += 1
    assert count > 20
