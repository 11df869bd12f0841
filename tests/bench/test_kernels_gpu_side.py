"""The parts of the kernel benchmarks that are for a GPU, as far as they can be shown without one."""

import json
import os
import subprocess
from pathlib import Path

import jax
import pytest
import typer

from accel.bench.kernels import command, measure, shapes, timing
from accel.bench.offline import compile_for_h100, thunk_kinds
from accel.cli import build_app
from accel.errors import UnsupportedError
from accel_kernels import compile_for, settings
from tests.offline_gpu import needs_cuda_plugin

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.sh"


def test_device_time_is_what_ran_between_evictions():
    def line(name, *events):
        fields = (
            f"metadata_id: {kind} offset_ps: {start * 10**6} duration_ps: {us * 10**6}" for kind, start, us in events
        )
        return f'lines {{ name: "{name}" {" ".join(f"events {{ {field} }}" for field in fields)} }}'

    names = {1: "loop_popcnt_fusion", 2: "paged_attention", 3: "MemcpyD2D"}
    metadata = " ".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}' for i, name in names.items()
    )
    ours = line(
        "Stream #13(Compute)", (2, 0, 9), (1, 10, 5), (1, 20, 5), (2, 30, 4), (1, 50, 5), (2, 60, 6), (1, 80, 5)
    )
    others = line("Stream #7(MemcpyD2D)", (3, 40, 2)) + line("CUPTI overhead", (3, 70, 1))
    host = line("Stream #1", (2, 35, 3))
    planes = {"/device:GPU:0": ours + others, "/host:CPU": host}
    text = " ".join(f'planes {{ name: "{name}" {lines} {metadata} }}' for name, lines in planes.items())
    first, second = timing.device_work(jax.profiler.ProfileData.from_text_proto(text))
    assert (first, second) == (pytest.approx([4e-6, 2e-6]), pytest.approx([6e-6]))


def test_a_profile_without_device_events_is_an_error_and_not_a_time(monkeypatch):
    monkeypatch.setattr(timing, "EVICTION_BYTES", 2**20)
    timer = timing.Timer(3)
    timer.host_clock = False
    with pytest.raises(UnsupportedError, match=r"recorded 0 of 3 calls.*--host-clock"):
        timer.measure(lambda: None)


@pytest.mark.lowering
@needs_cuda_plugin
def test_eviction_is_one_kernel_that_the_timer_can_recognise():
    words = jax.ShapeDtypeStruct((16, timing.EVICTION_BYTES // 64), "uint32")
    _, listing = compile_for_h100(timing.evict, [words])
    assert len(thunk_kinds(listing)) == 1 and timing.EVICTION_KERNEL in listing


def test_tuning_saves_the_fastest_settings_that_are_right(tmp_path, monkeypatch):
    """A made-up clock stands in for the GPU. It is best at 4096 elements and 2 warps, but there the result is wrong."""
    pytest.importorskip("triton")
    monkeypatch.setenv("ACCEL_KERNEL_SETTINGS", str(tmp_path / "settings.json"))
    monkeypatch.setattr(timing, "EVICTION_BYTES", 2**20)
    monkeypatch.setattr(settings, "search_space", lambda _: {"block": [512, 2048, 4096], "num_warps": [2, 8]})

    def enter(trial, name, timer):
        tiles = settings.lookup("gated_activation", itemsize=2)
        if tiles["block"] == 4096:
            return measure.Outcome("wrong")
        seconds = 1000 / tiles["block"] + {2: 0.49, 4: 0.5, 8: 1}[tiles["num_warps"]]  # 2 warps win within the noise
        return measure.Outcome("ok", timing=timing.Timing(seconds, seconds, seconds, 3, 1))

    monkeypatch.setattr(measure.Trial, "enter", enter)
    with compile_for(90):
        report = command.tune(["gated_activation:rows=1/2,ffn=8"], 3, None, False, tmp_path / "tuned.json")
        assert dict(settings.lookup("gated_activation", itemsize=2).values) == {"block": 2048, "num_warps": 4}
        assert settings.lookup("gated_activation", itemsize=4)["block"] == 1024
    with compile_for(80):
        assert settings.lookup("gated_activation", itemsize=2)["block"] == 1024
    (row,) = json.loads((tmp_path / "tuned.json").read_text())["rows"]
    assert len(row["shapes"]) == 2 and row["seconds"] < row["seconds_before"] and "block=2048" in report.text


def run_script(tmp_path, python, *stages):
    stub = tmp_path / "python"
    stub.write_text(f"#!/bin/sh\n{python}\n")
    stub.chmod(0o755)
    environment = os.environ | {"PYTHON": str(stub), "OUT": str(tmp_path / "out")}
    return subprocess.run([SCRIPT, *stages], env=environment, capture_output=True, text=True)


def test_the_script_runs_every_stage_with_commands_that_accel_accepts(tmp_path):
    record = f'case "$2" in *accel.cli*) shift 2; echo "$*" >> {tmp_path}/calls;; -m|pytest) exit 1;; esac'
    result = run_script(tmp_path, record)
    verdicts = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert list(verdicts) == run_script(tmp_path, "", "--list").stdout.split()
    assert result.returncode == 1 and [name for name, text in verdicts.items() if not text.startswith("ok")] == [
        "tests"
    ]

    swept = []
    for words in map(str.split, (tmp_path / "calls").read_text().splitlines()):
        parser = typer.main.get_command(build_app())
        while hasattr(parser, "commands"):
            parser = parser.commands[words.pop(0)]
        swept += parser.make_context("accel", words).params.get("shape", [])
    assert shapes.expand(swept, "bfloat16") == shapes.expand(["gpu", "tune"], "bfloat16")


def test_the_script_refuses_an_unknown_stage_and_a_machine_with_no_gpu(tmp_path):
    assert "no stage 'decod'" in run_script(tmp_path, "", "decod").stderr
    result = run_script(tmp_path, "exit 1")
    assert result.returncode == 2 and "no NVIDIA GPU" in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_the_profiler_sees_each_launch():
    (shape,) = shapes.expand(["sample:rows=2,vocabulary=1000"], "float32").values()
    outcome = measure.Trial(shape).enter("triton", timing.Timer(5))
    assert outcome.status == "ok" and outcome.timing.launches == 2, outcome
