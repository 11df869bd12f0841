"""`accel bench kernels`, from the command line down."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import typer
from typer.testing import CliRunner

import accel_kernels
from accel.bench.kernels import curves, measure, report, shapes, timing
from accel.cli.bench_kernels import kernels
from accel.errors import AccelError
from accel_kernels import ptxas

ATTENTION = (
    "paged_attention:heads=4,kv_heads=2,head_dim=16,page_size=4,batch=3,context=30,ragged=true,prompts=2,prompt=5"
)
NORM = "add_rms_norm:rows=3,hidden=32"
OWN_KERNELS = """
import accel_kernels

def right(x, residual, weight, *, eps):
    total = x + residual
    return total * weight / ((total**2).mean(-1, keepdims=True) + eps) ** 0.5, total

def one_row_off(*arguments, eps):
    normed, total = right(*arguments, eps=eps)
    return normed.at[1].multiply(1.001), total

def half_a_result(*arguments, eps):
    return right(*arguments, eps=eps)[0]

def interpreted(*arguments, eps):
    return accel_kernels.add_rms_norm(*arguments, eps=eps, backend="interpret")
"""


@pytest.fixture(autouse=True)
def small_eviction(monkeypatch):
    monkeypatch.setattr(timing, "EVICTION_BYTES", 2**20)


def bench(*arguments):
    app = typer.Typer()
    app.command()(kernels)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def only(spec, dtype="float32"):
    (shape,) = shapes.expand([spec], dtype).values()
    return shape


def test_reports_rates_against_measured_peaks(tmp_path):
    output = tmp_path / "new" / "times.json"
    chosen = "--shape", ATTENTION, "--shape", NORM, "--impl", "xla", "--impl", "jax", "--impl", "flashinfer"
    result = bench(*chosen, "--repeats", 3, "-o", output)
    assert result.exit_code == 0 and "TFLOP/s" in result.stdout
    saved = json.loads(output.read_text())
    assert [(row["impl"], row["status"]) for row in saved["rows"]] == [
        ("xla", "ok"),
        ("jax", "ok"),
        ("flashinfer", "skipped"),
        ("xla", "ok"),
    ]
    row = saved["rows"][0]
    floors = row["bytes"] / saved["peak_bytes_per_second"], row["flops"] / saved["peak_flops_per_second"]["float32"]
    assert row["share_of_peak"] == pytest.approx(max(floors) / row["seconds"])
    assert row["ratio"] == pytest.approx(saved["rows"][1]["seconds"] / row["seconds"])
    assert saved["rows"][3]["ratio"] is None and "to best other" in result.stdout
    assert row["seconds_p20"] <= row["seconds"] <= row["seconds_p80"] and row["repeats"] == 3


@pytest.mark.slow
def test_the_plot_has_a_panel_for_each_kernel(tmp_path):
    pytest.importorskip("matplotlib")
    chosen = "--shape", NORM, "--shape", "matmul_nbits:rows=2,hidden=32,ffn=8"
    assert bench(*chosen, "--repeats", 3, "--plot", tmp_path / "roofline.svg").exit_code == 0
    drawing = (tmp_path / "roofline.svg").read_text()
    assert all(text in drawing for text in ("add_rms_norm, float32", "MB moved", "matmul_nbits, float32", "dense"))


def test_a_sweep_is_drawn_as_a_line_for_each_implementation():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    rows = [
        {"kernel": "k", "impl": impl, "fields": {"batch": batch, "context": context}, "bytes": 1e9 * batch, "flops": 1}
        | {"seconds": seconds}
        for batch, context in [(8, 128), (1, 128), (1, 512), (4, 64)]
        for impl, seconds in [("ours", 1), ("theirs", 2)]
    ]
    panels = curves.find_curves(rows)
    assert [panel[1:3] for panel in panels] == [(x, y) for x in ("batch", "context") for y in ("GB/s", "TFLOP/s")]
    curves.draw_curves(axes := figure.add_subplot(), panels[0], ["ours", "theirs"])
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert lines == {"ours": [[1, 1], [8, 8]], "theirs": [[1, 0.5], [8, 4]]}


@pytest.mark.slow
def test_the_worked_example_is_right_and_compiles(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.chdir(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(sys, "path", list(sys.path))
    shape = "paged_attention:heads=4,kv_heads=2,head_dim=16,page_size=16,batch=3,context=40,ragged=true,dtype=bfloat16"
    chosen = "--shape", shape, "--impl", "my_attention:attend", "--json"
    assert [row["status"] for row in json.loads(bench(*chosen, "--repeats", 3).stdout)["rows"]] == ["checked"]
    assert [row["tensor_core"] for row in json.loads(bench(*chosen, "--static", "--arch", 90).stdout)["rows"]] == [
        "HMMA"
    ]


def test_an_authors_kernel_is_timed_only_if_it_is_right_and_not_interpreted(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (tmp_path / "own_kernels.py").write_text(OWN_KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = [f"own_kernels:{name}" for name in ("right", "one_row_off", "half_a_result", "interpreted")] + ["interpret"]
    result = bench("--shape", NORM, "--json", "--repeats", 3, *(f"--impl={name}" for name in names))
    rows = json.loads(result.stdout)["rows"]
    assert [row["status"] for row in rows] == ["ok", "wrong", "failed", "checked", "checked"]
    assert ["seconds" in row for row in rows] == [True, False, False, False, False]
    assert "the reference gives float32[3, 32], float32[3, 32]" in rows[2]["note"] and result.exit_code == 1


def spoil_first(change):
    def spoil(result):
        (first, *rest), structure = jax.tree.flatten(result)
        return structure.unflatten([change(first), *rest])

    return spoil


@pytest.mark.parametrize(
    ("spec", "dtype", "spoil"),
    [
        (ATTENTION + ",window=7,kv_dtype=int8", "bfloat16", spoil_first(lambda out: out.at[6, 3].set(jnp.nan))),
        (
            "rope_append:heads=2,kv_heads=1,head_dim=16,batch=2,context=9",
            "bfloat16",
            lambda result: (result[0], accel_kernels.KVPool(result[1].v, result[1].k)),
        ),
        ("gated_activation:rows=2,ffn=40", "float16", spoil_first(lambda out: out * 1.01)),
        ("matmul_nbits:rows=2,hidden=40,ffn=24,bits=8", "float32", spoil_first(lambda out: out.at[1, 5].set(0))),
        ("token_logprobs:rows=3,hidden=16,vocabulary=70", "float32", lambda out: out._replace(argmax=out.argmax + 1)),
        ("sample:rows=4,vocabulary=300,top_p=0.9,spread=1", "float32", lambda tokens: tokens.at[2].add(1)),
    ],
    ids=lambda value: value.partition(":")[0] if isinstance(value, str) else "",
)
def test_the_check_passes_our_kernel_and_catches_a_small_fault(spec, dtype, spoil):
    trial = measure.Trial(only(spec, dtype))
    for name in ("xla", "dense") if spec.startswith("matmul") else ("xla",):
        assert trial.enter(name, timing.Timer(3)).status == "ok"
    assert trial.judge(spoil(trial.problem.solve(trial.shape.ours("xla")))) > 1


def test_torch_gets_the_same_problem():
    pytest.importorskip("torch")
    assert measure.Trial(only(ATTENTION, "bfloat16")).enter("torch", timing.Timer(3)).status == "ok"


@pytest.mark.parametrize(("first", "steady"), [(95.0, True), (20.0, False)])
def test_a_peak_measured_on_a_busy_machine_flatters_nothing(first, steady):
    context = {"device": "", "versions": {"jax": ""}, "clock": "host", "empty_call_seconds": 0}
    row = {"shape": "one", "bytes": 10, "flops": 50, "dtype": "float32", "seconds": 1}
    result = report.Report(context, report.TIMES, "", [row])
    report.compare(result, [{"memory": 40.0, "float32": first}, {"memory": 39.0, "float32": 100.0}])
    assert (row["share_of_peak"], row["bound"]) == (0.5, "arithmetic")
    assert context["steady"] == steady == ("busy" not in result.caption)


def test_costs_of_attention():
    decode = only("paged_attention:model=llama-3.1-8b,batch=32,context=2048", "bfloat16")
    assert decode.bytes() == 32 * (2048 * 8 + 32) * 128 * 2 * 2
    assert decode.flops() == 32 * 2048 * 32 * 128 * 4
    chunk = only("paged_attention:heads=2,kv_heads=1,head_dim=8,prompts=1,prompt=3,cached=2,window=4,kv_dtype=int8")
    assert chunk.flops() == (3 + 4 + 4) * 2 * 8 * 4
    assert chunk.bytes() == 2 * 5 * 8 + 2 * 3 * 2 * 8 * 4


def test_every_sweep_is_valid_and_a_label_names_its_shape_alone():
    everything = shapes.expand(list(shapes.config()["sweeps"]), "bfloat16")
    assert {shape.kernel for shape in everything.values()} == set(shapes.KERNELS)
    assert all(only(label, "bfloat16") == shape for label, shape in everything.items())
    assert bench("--list", "--shape", "add_rms_norm:rows=1/2,hidden=8").stdout.split() == [
        "add_rms_norm:rows=1,hidden=8",
        "add_rms_norm:rows=2,hidden=8",
    ]


def test_shapes_past_the_time_limit_are_reported_as_skipped():
    (row,) = json.loads(bench("--shape", NORM, "--impl", "xla", "--seconds", 0, "--json").stdout)["rows"]
    assert (row["status"], row["note"]) == ("skipped", "--seconds ran out")


def test_a_killed_run_keeps_each_measurement_that_it_made(tmp_path, monkeypatch):
    enter = measure.Trial.enter

    def killed_at_the_reference(trial, name, timer):
        return sys.exit(137) if name == "reference" else enter(trial, name, timer)

    monkeypatch.setattr(measure.Trial, "enter", killed_at_the_reference)
    output = tmp_path / "times.json"
    assert bench("--shape", NORM, "--impl=xla", "--impl=reference", "--repeats=3", "-o", output).exit_code == 137
    (row,) = json.loads(output.read_text())["rows"]
    assert row["impl"] == "xla" and row["share_of_peak"] > 0


def test_pages_are_the_engines_unless_a_shape_sets_them():
    spec = "rope_append:heads=1,kv_heads=1,head_dim=16,batch=1"
    assert {shape.page_size for shape in shapes.expand(["targets", "tune-decode", spec], "bfloat16").values()} == {16}
    on_cpu = bench("--shape", spec, "--shape", spec + ",page_size=4", "--impl=xla", "--seconds=0", "--json")
    assert [row["fields"]["page_size"] for row in json.loads(on_cpu.stdout)["rows"]] == [64, 4]


def test_static_fails_on_a_register_race(monkeypatch):
    static = pytest.importorskip("accel_kernels.static")
    monkeypatch.setattr(static, "register_hazards", lambda build: ["a write"])
    result = bench("--static", "--arch=90", "--shape=gated_activation:rows=1,ffn=8")
    assert result.exit_code == 1 and "| register race |" in result.stdout


@pytest.mark.lowering
def test_static_reads_the_machine_code():
    pytest.importorskip("triton")
    result = bench("--static", "--arch", 80, "--arch", 90, "--shape", "matmul_nbits:model=qwen3-0.6b,rows=1", "--json")
    saved = json.loads(result.stdout)
    assert saved["versions"]["ptxas"] == ptxas.find().release
    rows = saved["rows"]
    assert [(row["arch"], row["tensor_core"], row["spill_bytes"]) for row in rows] == [
        (80, "HMMA", 0),
        (90, "HGMMA", 0),
    ]
    assert (
        "| sm_90  | gated_activation |"
        in bench("--static", "--arch=90", "--shape=gated_activation:rows=1,ffn=8").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape decod", "neither a sweep .*decode"),
        ("--shape sample:rows", "expected FIELD=VALUE"),
        ("--shape sample:rows=1", "missing required field `vocabulary`"),
        ("--shape sample:model=gpt,rows=1", "model must be one of"),
        ("--shape sample:model=qwen3-0.6b,rows=0", "rows"),
        ("--shape sample:model=qwen3-0.6b,rows=1,heads=2", "unknown field `heads`"),
        ("--shape paged_attention:model=qwen3-0.6b", "batch or prompts"),
        ("--shape rope_append:heads=1,kv_heads=1,head_dim=1024,batch=1", "head_dim must be at most 512"),
        ("--impl cudnn", "expected MODULE:FUNCTION or one of"),
        ("--impl no_such_module:f", "No module named"),
        ("--impl math:sqrt", "can stand for one kernel"),
        (f"--impl torch --shape {NORM}", "a peer of paged_attention"),
        ("--impl triton", "needs an NVIDIA GPU"),
        ("--tune", "needs an NVIDIA GPU"),
        ("--static --arch 75", "--arch 75"),
        ("--static --impl xla", "one --impl"),
        ("--plot roofline.txt", "must end in"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with jax.default_device("cpu"), pytest.raises(AccelError, match=message):
        bench(*arguments.split())


@pytest.mark.parametrize("arguments", ["--static --tune", "--arch 90", "--static --plot a.png"])
def test_flags_that_do_not_go_together(arguments):
    assert bench(*arguments.split()).exit_code == 2
