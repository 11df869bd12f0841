import jax
import numpy as np
import pytest

from accel.errors import PackageError, RequestError, UnsupportedError
from accel.workflow.literal import runner
from tests.workflow.literal_packages import ADD, build, cell, emit, invoke, loop, plain, sequence, tensor

JOIN = "(int64[n] a, int64[m] b) => (int64[k] y) { y = Concat<axis = 0>(a, b) }"
COLLATZ = """(int64[1] n) => (int64[1] parity, int64[1] half, int64[1] triple)
    <int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}>
    { parity = Mod(n, two)  half = Div(n, two)  t = Mul(n, three)  triple = Add(t, one) }"""
ABOVE_ONE = "(int64[n] x) => (bool[n] y) <int64[1] one = {1}> { y = Greater(x, one) }"


@pytest.fixture
def traces(monkeypatch):
    """The program text of each trace."""
    seen, run = [], runner.run_workflow

    def record(program, inputs):
        seen.append(str(jax.make_jaxpr(lambda: run(program, inputs))()))
        return run(program, inputs)

    monkeypatch.setattr(runner, "run_workflow", record)
    return seen


def collatz(folder):
    """For each of `count` starts, an inner loop walks down to 1. Odd steps are emitted from inside a branch."""
    odd = sequence(emit("n", "odd", "append"), emit("n", "last_odd"))
    step = {"kind": "branch", "predicate": "parity", "cases": {"0": sequence(), "1": odd}}
    step["outputs"] = {"following": {"cases": {"0": "half", "1": "triple"}}}
    inner = loop(
        [
            invoke("collatz", {name: name for name in ("parity", "half", "triple")}, n="n"),
            step,
            invoke("above_one", {"y": "still"}, x="following"),
            emit("following", "path", "append"),
        ],
        "limit",
        {"n": "following", "going": "still"},
        continue_when="going",
        setup=[invoke("add", {"y": "start"}, a="first", b="i"), emit("start", "path", "append")],
    )
    return build(
        folder,
        inputs={"first": "int64 1", "count": "int64 1", "limit": tensor("int64 1", default=2**62)},
        outputs={"path": "int64 steps", "odd": "int64 odds", "last_odd": "int64 1"},
        components={"add": ADD, "collatz": COLLATZ, "above_one": ABOVE_ONE},
        state={"n": cell("int64 1", "start"), "going": cell("bool 1", "always")},
        steps=[loop([inner], "count", counter="i")],
    )


def expected_collatz(first, count):
    path, odd = [], []
    for n in range(first, first + count):
        path.append(n)
        while n > 1:
            odd += [n] * (n % 2)
            n = 3 * n + 1 if n % 2 else n // 2
            path.append(n)
    return {"path": path, **({"odd": odd, "last_odd": odd[-1:]} if odd else {})}, [count, len(path) - count]


def test_nested_loops_and_a_branch_are_one_program_for_all_values(tmp_path, traces):
    workflow = collatz(tmp_path)
    for first, count in [(2, 5), (10, 3), (2**40, 1)]:
        outputs = workflow({"first": [first], "count": [count]})
        assert (plain(outputs), outputs.loop_trips) == expected_collatz(first, count)
    (text,) = traces
    assert text.count(" while[") == 2 and text.count(" cond[") == 1 and "callback" not in text
    assert not jax.config.jax_enable_x64


def test_a_loop_that_outgrows_its_buffers_is_run_again(tmp_path, caplog):
    outputs = collatz(tmp_path)({"first": [26], "count": [2]})  # 27 takes 111 steps
    assert (plain(outputs), outputs.loop_trips) == expected_collatz(26, 2)
    assert "outgrew its buffers" in caplog.text


def test_a_cell_that_grows_faster_than_at_first(tmp_path):
    workflow = build(
        tmp_path,
        inputs={"seed": "int64 n", "limit": "int64 1", "most": tensor("int64 1", default=1000)},
        outputs={"out": "int64 m"},
        components={"join": JOIN},
        state={"row": cell("int64 m", "seed", "bounded", axis=0, max="most")},
        steps=[loop([invoke("join", {"y": "twice"}, a="row", b="row")], "limit", {"row": "twice"}), emit("row", "out")],
    )
    assert plain(workflow({"seed": [1, 2, 3], "limit": [7]})) == {"out": [1, 2, 3] * 128}
    with pytest.raises(RequestError, match=r"steps\[0\]: the bounded cell 'row' reaches a length of 1536.* is 1000"):
        workflow({"seed": [1, 2, 3], "limit": [9]})


def test_emit_modes_row_by_row(tmp_path):
    body = [
        invoke("step", {"y": "y", "on": "on", "keep": "keep"}, x="x", i="i", until="until"),
        emit("y", "latest", "event", when="on"),
        emit("y", "cut", "replace", valid_length="keep"),
        emit("y", "appended", "append", when="on", valid_length="keep"),
        emit("y", "stacked", "append", axis=0),
    ]
    step = """(int64[b, 2] x, int64[1] i, int64[b] until) => (int64[b, 2] y, bool[b] on, int64[b] keep)
        { y = Add(x, i)  on = Less(i, until)  t = Sub(until, i)  keep = Abs(t) }"""
    workflow = build(
        tmp_path,
        inputs={"x": "int64 batch 2", "until": "int64 batch", "limit": "int64 1"},
        outputs=dict.fromkeys(["latest", "cut", "appended", "stacked"], "int64 batch n"),
        components={"step": step},
        steps=[emit("x", "stacked", "append", axis=0), emit("x", "stacked"), loop(body, "limit", counter="i")],
    )
    x = [[10, 20], [30, 40], [50, 60]]
    assert plain(workflow({"x": x, "until": [2, 1, 0], "limit": [2]})) == {
        "latest": [[[11, 21]], [[30, 40]], None],
        "cut": [[[11]], [[]], [[51]]],
        "appended": [[[10, 20, 11]], [[30]], None],
        "stacked": [*x, *x, [11, 21], [31, 41], [51, 61]],
    }
    assert plain(workflow({"x": x, "until": [2, 1, 0], "limit": [0]})) == {"stacked": x}
    with pytest.raises(RequestError, match=r"steps\[2\].steps\[2\]: valid_length is 3, and 'y' has 2"):
        workflow({"x": x, "until": [3, 1, 0], "limit": [2]})


def choice(predicate, cases, **outputs):
    return {"kind": "branch", "predicate": predicate, "cases": cases, "outputs": {"z": {"cases": outputs}}}


@pytest.mark.parametrize("predicate", ["has_extra", "flag"])
def test_cases_may_differ_in_length_and_read_an_optional_input(tmp_path, predicate):
    extra = tensor("int64 m", required=False, present_as="has_extra") if predicate == "has_extra" else "int64 m"
    cases = {"true": invoke("join", {"y": "both"}, a="x", b="extra"), "false": sequence()}
    workflow = build(
        tmp_path,
        inputs={"x": "int64 n", "extra": extra, "flag": tensor("bool 1", default=True)},
        outputs={"out": "int64 k"},
        components={"join": JOIN},
        steps=[
            choice(predicate, cases, true="both", false="x"),
            invoke("join", {"y": "y"}, a="z", b="x"),
            emit("y", "out"),
        ],
    )
    assert plain(workflow({"x": [1], "extra": [2, 3]})) == {"out": [1, 2, 3, 1]}
    without = {"x": [1]} if predicate == "has_extra" else {"x": [1], "extra": [2, 3], "flag": [False]}
    assert plain(workflow(without)) == {"out": [1, 1]}


def test_a_branch_with_no_match_faults(tmp_path):
    steps = [choice("x", {"1": sequence()}, **{"1": "x"}), emit("z", "out")]
    workflow = build(tmp_path, inputs={"x": "int64 1"}, outputs={"out": "int64 1"}, steps=steps)
    assert plain(workflow({"x": [1]})) == {"out": [1]}
    with pytest.raises(RequestError, match="'x' is 4294967297, which no case matches"):
        workflow({"x": [2**32 + 1]})


def test_only_inputs_that_decide_a_shape_are_constants_and_weights_are_arguments(tmp_path, traces):
    table = np.arange(100, dtype=np.float32) * 1.5
    tile = "(int64[n] ids, int64[1] times) => (float[m] y) { rows = Gather(table, ids)  y = Tile(rows, times) }"
    workflow = build(
        tmp_path,
        inputs={"ids": "int64 n", "half": "int64 1"},
        outputs={"out": "float32 m"},
        components={"add": ADD, "tile": tile},
        weights={"tile": {"table": table}},
        steps=[
            invoke("add", {"y": "times"}, a="half", b="half"),
            invoke("tile", {"y": "y"}, ids="ids", times="times"),
            emit("y", "out"),
        ],
    )
    for ids, half, compiled in [([1, 2], 1, 1), ([99, -1], 1, 1), ([1, 2], 2, 2), ([3, 4], 1, 2)]:
        np.testing.assert_array_equal(workflow({"ids": ids, "half": [half]})["out"], np.tile(table[ids], 2 * half))
        assert len(traces) == compiled
    assert workflow._weights["tile"].keys() == {"table"}
    with pytest.raises(RequestError, match=r"steps\[1\]: node .*Gather.*index 100 is out of range"):
        workflow({"ids": [1, 100], "half": [1]})


@pytest.mark.parametrize(
    ("graph", "recurrence", "error", "message"),
    [
        (JOIN, {}, PackageError, r"steps\[0\]: the invariant cell 'row' changes from int64\[2\] to int64\[4\]"),
        (JOIN, {"kind": "growing", "increment": "one"}, RequestError, "grows by 2, and its increment is 1"),
        (ADD, {"kind": "growing", "increment": "one"}, RequestError, "grows by 0, and its increment is 1"),
        (
            JOIN.replace("y = Concat<axis = 0>(a, b)", "c = Neg(a)  y = Concat<axis = 0>(c, b)"),
            {"kind": "bounded"},
            UnsupportedError,
            r"steps\[0\].steps\[0\]: node 'c' \(Neg.*axis 0 of 'a' is known only at run time",
        ),
        (
            "(int64[n] a, int64[m] b) => (int64[k] y) { y = Expand(b, a) }",
            {},
            UnsupportedError,
            r"Expand.*\('a'\) decides a shape",
        ),
        (
            ADD.replace("int64", "float"),
            {},
            PackageError,
            r"input 'a' .* is declared as float32\[n\], but gets int64\[2\]",
        ),
    ],
)
def test_a_cell_that_breaks_the_rules_is_named(tmp_path, graph, recurrence, error, message):
    workflow = build(
        tmp_path,
        inputs={"x": "int64 n", "one": tensor("int64 1", default=1), "ten": tensor("int64 1", default=10)},
        outputs={"out": "int64 m"},
        components={"step": graph},
        state={"row": cell("int64 m", "x", **recurrence and {"axis": 0, "max": "ten", **recurrence})},
        steps=[loop([invoke("step", {"y": "y"}, a="row", b="x")], "ten", {"row": "y"}), emit("row", "out")],
    )
    with pytest.raises(error, match=message):
        workflow({"x": [1, 2]})


def test_a_shared_cell_cannot_outlive_a_row(tmp_path):
    body = [invoke("add", {"y": "y"}, a="total", b="total"), invoke("above_one", {"y": "on"}, x="x")]
    workflow = build(
        tmp_path,
        inputs={"x": "int64 batch", "start": tensor("bool batch", default=True), "three": tensor("int64 1", default=3)},
        outputs={"out": "int64 1"},
        components={"add": ADD, "above_one": ABOVE_ONE},
        state={"total": cell("int64 1", "three"), "live": cell("bool batch", "start")},
        steps=[loop(body, "three", {"total": "y", "live": "on"}, "live"), emit("total", "out")],
    )
    assert plain(workflow({"x": [5, 5]})) == {"out": [24]}
    with pytest.raises(RequestError, match="'total' is shared by all rows"):
        workflow({"x": [5, 0]})
