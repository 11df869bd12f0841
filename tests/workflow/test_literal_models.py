"""Workflows over graphs whose values matter, against the same algorithm in Python."""

import json

import numpy as np
import onnxruntime
import pytest

from accel.convert import convert
from accel.errors import RequestError
from accel.package import locate, open_package
from accel.workflow.literal import LiteralWorkflow
from tests.convert.checkpoints import onnxruntime_logits
from tests.workflow.literal_packages import adapter, build, cell, emit, invoke, loop, plain, tensor

CACHES = [f"{layer}.{role}" for layer in range(2) for role in ("key", "value")]
PROMPT = [5, 99, 200, 32]


@pytest.fixture
def tiny(tmp_path):
    return convert("tiny", tmp_path / "tiny")


def test_a_single_pass_needs_only_tokens(tiny):
    workflow = LiteralWorkflow(open_package(locate(tiny)))
    outputs = workflow({"request.input_ids": [PROMPT]})
    np.testing.assert_allclose(outputs["logits"][0], onnxruntime_logits(tiny, PROMPT, decoded=0), atol=1e-4)
    assert outputs.loop_trips == []
    with pytest.raises(RequestError, match="index 320 is out of range for an axis of size 320"):
        workflow({"request.input_ids": [[5, 99, 320, 31]]})
    with pytest.raises(RequestError, match=r"needs a value for 'request\.input_ids'"):
        workflow({})


@pytest.mark.parametrize("name", ["qwen2-builder-fp32", "llama-optimum"])
def test_a_single_pass_of_a_bare_export(shared, name):
    folder = shared / "exports" / name
    case = json.loads((folder / "expected.json").read_text())["cases"][1]
    logits = LiteralWorkflow(open_package(locate(folder)))({"input_ids": [case["prompt_ids"]]})["logits"]
    assert logits[0, -1].argmax() == case["new_ids"][0]


def test_speculation_with_rollback_gives_the_greedy_tokens(tiny):
    """Each trip verifies the last token and a guess. A wrong guess is cut off the mask and the caches again."""
    expected = list(PROMPT)
    for _ in range(16):
        expected.append(int(onnxruntime_logits(tiny, expected, decoded=0)[-1].argmax()))
    guesses = np.zeros(320, np.int32)
    guesses[expected[3:-1:3]] = expected[4::3]  # right after some tokens, wrong after the others
    end = len(PROMPT)
    for _ in range(8):
        end += 1 + (guesses[expected[end - 1]] == expected[end])
    assert 8 < end - len(PROMPT) < 16 and len(set(expected)) > 12

    propose = """(int64[1, 1] token, int64[1, n] mask) => (int64[1, 2] pair, int64[1, m] longer)
        <int64[1, 2] ones = {1, 1}>
        { g = Gather(guesses, token)  guess = Cast<to = 7>(g)  pair = Concat<axis = 1>(token, guess)
          longer = Concat<axis = 1>(mask, ones) }"""
    accept = """(float[1, 2, v] logits, int64[1, 2] pair, int64[1, m] longer)
        => (int64[1, 2] best, int64[1] count, int64[1, 1] token, int64[1] length, int64[1, k] mask)
        <int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, int64 second = {1}>
        { best = ArgMax<axis = 2, keepdims = 0>(logits)  a = Gather<axis = 1>(best, first)
          b = Gather<axis = 1>(pair, second)  same = Equal(a, b)  right = Cast<to = 7>(same)  count = Add(right, one)
          token = Gather<axis = 1>(best, right)  total = Shape<start = 1>(longer)  wrong = Sub(one, right)
          length = Sub(total, wrong)  mask = Slice(longer, zero, length, one) }"""
    cut = """(float[1, 2, n, 16] x, int64[1] length) => (float[1, 2, m, 16] y)
        <int64[1] zero = {0}, int64[1] two = {2}> { y = Slice(x, zero, length, two) }"""

    def model(tokens, mask, past, present):
        outputs = {"logits": f"{present}logits"} | {f"present.{name}": present + name for name in CACHES}
        pasts = {f"past_key_values.{name}": past(name) for name in CACHES}
        return invoke("model", outputs, input_ids=tokens, attention_mask=mask, **pasts)

    body = [
        invoke("propose", {"pair": "pair", "longer": "longer"}, token="token", mask="mask"),
        model("pair", "longer", str, "new."),
        invoke(
            "accept",
            {"best": "best", "count": "count", "token": "next.token", "length": "length", "mask": "next.mask"},
            logits="new.logits",
            pair="pair",
            longer="longer",
        ),
        *(invoke("cut", {"y": f"next.{name}"}, x=f"new.{name}", length="length") for name in CACHES),
        emit("best", "tokens", "append", valid_length="count"),
    ]
    state = {name: cell("float32 batch 2 past 16", f"first.{name}", "bounded", axis=2, max="most") for name in CACHES}
    state |= {
        "token": cell("int64 batch 1", "last"),
        "mask": cell("int64 batch n", "ones", "bounded", axis=1, max="most"),
    }
    setup = [model("prefix", "ones", lambda _: "empty", "first.")]
    workflow = build(
        tiny,
        inputs={
            "prefix": "int64 batch n",
            "last": "int64 batch 1",
            "ones": tensor("int64 batch n", default=1),
            "empty": tensor("float32 batch 2 0 16", default=0),
            "most": tensor("int64 1", default=2048),
            "limit": "int64 1",
        },
        outputs={"tokens": "int64 batch m"},
        components={"propose": propose, "accept": accept, "cut": cut}
        | {"model": {"implementation": {"kind": "onnx", "artifact": "model.onnx"}}},
        weights={"propose": {"guesses": guesses}},
        state=state,
        steps=[loop(body, "limit", {name: f"next.{name}" for name in state}, setup=setup)],
    )
    outputs = workflow({"prefix": [PROMPT[:-1]], "last": [PROMPT[-1:]], "limit": [8]})
    assert plain(outputs) == {"tokens": [[expected[len(PROMPT) : end]]]}


def test_masked_diffusion_unmasks_the_surest_token_each_trip(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"table": rng.normal(size=(17, 16)).astype(np.float32), "mix": rng.normal(size=(6, 6)).astype(np.float32)}
    denoise = "(int64[b, 6] ids) => (float[b, 6, 16] logits) { x = Gather(table, ids)  logits = MatMul(mix, x) }"
    unmask = """(int64[b, 6] ids, float[b, 6, 16] logits) => (int64[b, 6] next, bool[b] more)
        <int64 hidden = {16}, float lowest = {-1000}, int64[1] one = {1}, int64[1] two = {2},
         int64[6] places = {0, 1, 2, 3, 4, 5}>
        { masked = Equal(ids, hidden)  top = ReduceMax<keepdims = 0>(logits, two)  score = Where(masked, top, lowest)
          place = ArgMax<axis = 1>(score)  here = Equal(places, place)  best = ArgMax<axis = 2, keepdims = 0>(logits)
          next = Where(here, best, ids)  left = Equal(next, hidden)  more = ReduceMax<keepdims = 0>(left, one) }"""
    body = [
        invoke("denoise", {"logits": "logits"}, ids="ids"),
        invoke("unmask", {"next": "next", "more": "more"}, ids="ids", logits="logits"),
    ]
    workflow = build(
        tmp_path,
        inputs={"start": "int64 batch 6", "all": tensor("bool batch", default=True), "limit": "int64 1"},
        outputs={"tokens": "int64 batch 6"},
        components={"denoise": denoise, "unmask": unmask},
        weights={"denoise": weights},
        state={"ids": cell("int64 batch 6", "start"), "live": cell("bool batch", "all")},
        steps=[loop(body, "limit", {"ids": "next", "live": "more"}, "live"), emit("ids", "tokens")],
    )
    start = np.array([[3, 16, 16, 16, 16, 16], [9, 1, 16, 4, 16, 2]])
    session = onnxruntime.InferenceSession(str(tmp_path / "denoise.onnx"))
    expected, at_once = start.copy(), session.run(None, {"ids": start})[0].argmax(-1)
    for row in expected:
        while len(masked := np.flatnonzero(row == 16)):
            logits = session.run(None, {"ids": row[None]})[0][0]
            place = masked[logits[masked].max(-1).argmax()]
            row[place] = logits[place].argmax()
    assert (expected != np.where(start == 16, at_once, start)).any()  # so the order of unmasking matters
    outputs = workflow({"start": start, "limit": [10]})
    assert (plain(outputs), outputs.loop_trips) == ({"tokens": expected.tolist()}, [5])


def grammar(folder, action):
    given = {"state": "int64 batch", "tokens": "int64 batch n", "valid_length": "int64 batch"}
    given["transition_table"] = "int64 states vocabulary"
    made = dict.fromkeys(["next_state", "consumed_length", "forced_length"], "int64 batch")
    made |= {"logits_mask": "bool batch vocabulary", "forced_tokens": "int64 batch 1"}
    call = invoke("grammar", {f"{name}_port": name for name in made}, **{f"{name}_port": name for name in given})
    components = {"grammar": adapter("grammar-guidance", action, [*given, *made])}
    return build(folder, inputs=given, outputs=made, components=components, steps=[call, *(emit(x, x) for x in made)])


def test_the_grammar_adapter(tmp_path):
    inputs = {
        "transition_table": [[0, 1, -1], [-1, -1, 2], [-1, -1, -1]],
        "state": [0, 0, 0, 1],
        "tokens": [[0, 1, 2], [1, 0, 2], [0, 0, 1], [7, 2, 2]],
        "valid_length": [3, 3, 2, 3],
    }
    assert plain(grammar(tmp_path, "lookahead")(inputs)) == {
        "next_state": [2, 1, 0, 1],
        "consumed_length": [3, 1, 2, 0],
        "forced_length": [0, 1, 0, 1],
        "forced_tokens": [[0], [2], [0], [2]],
        "logits_mask": [[False] * 3, [False, False, True], [True, True, False], [False, False, True]],
    }
    assert plain(grammar(tmp_path, "clone")(inputs))["next_state"] == inputs["state"]
    commit = grammar(tmp_path, "commit")
    with pytest.raises(RequestError, match="forbids the token at position 1 of row 1"):
        commit(inputs)
    with pytest.raises(RequestError, match="is in state 3, and has 3 states"):
        commit(inputs | {"state": [0, 0, 0, 3]})


def test_the_telemetry_adapter_reads_the_clock_on_every_trip(tmp_path, monkeypatch):
    readings = iter(2**40 + 10**6 * i**2 for i in range(100))
    monkeypatch.setattr("accel.workflow.literal.adapters.perf_counter_ns", lambda: next(readings))
    body = [
        invoke("start", {"timestamp_port": "then"}),
        invoke("elapsed", {"duration_ms_port": "ms"}, timestamp_port="then"),
        invoke("lift", {"y": "column"}, x="ms"),
        emit("column", "times", "append"),
    ]
    components = {
        "start": adapter("telemetry", "start", ["timestamp"]),
        "elapsed": adapter("telemetry", "elapsed", ["timestamp", "duration_ms"]),
        "lift": "(float x) => (float[1] y) <int64[1] zero = {0}> { y = Unsqueeze(x, zero) }",
    }
    steps = [loop(body, "limit")]
    workflow = build(
        tmp_path, inputs={"limit": "int64 1"}, outputs={"times": "float32 n"}, components=components, steps=steps
    )
    np.testing.assert_allclose(workflow({"limit": [3]})["times"], [1, 5, 9], rtol=1e-6)
