"""The parts of the kernel benchmarks that are for a GPU, as far as they can be shown without one."""

import json
import uuid

import jax
import pytest

from accel.bench.kernels import command, measure, shapes, timing
from accel.bench.offline import compile_for_h100, thunk_kinds
from accel.errors import RequestError, UnsupportedError
from accel_kernels import compile_for, settings
from tests.offline_gpu import needs_cuda_plugin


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


class FakeGpu:
    """A made-up clock. It is best at 4096 elements and 2 warps, but there the result is wrong."""

    def __init__(self):
        self.timed = []
        self.killed_after = None

    def enter(self, name, timer):
        tiles = settings.lookup("gated_activation", itemsize=2)
        if len(self.timed) == self.killed_after:
            raise KeyboardInterrupt
        self.timed.append((tiles["block"], tiles["num_warps"]))
        if tiles["block"] == 4096:
            return measure.Outcome("wrong")
        seconds = 1000 / tiles["block"] + {2: 0.49, 4: 0.5, 8: 1}[tiles["num_warps"]]  # 2 warps win within the noise
        return measure.Outcome("ok", timing=timing.Timing(seconds, seconds, seconds, 3, 1))


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    fake = FakeGpu()
    monkeypatch.setenv("ACCEL_KERNEL_SETTINGS", str(tmp_path / "settings.json"))
    monkeypatch.setattr(timing, "EVICTION_BYTES", 2**20)
    monkeypatch.setattr(settings, "search_space", lambda _: {"block": [512, 2048, 4096], "num_warps": [2, 8]})
    monkeypatch.setattr(measure.Trial, "enter", fake.enter)
    return fake


def tune(output, rows="1", seconds=None):
    # A scope that no earlier run had, so that settings are looked up afresh as in a new process.
    fresh = [{"kernel": str(uuid.uuid4()), "settings": {}}]
    with compile_for(90), settings.override(fresh):
        report = command.tune([f"gated_activation:rows={rows},ffn=8"], 3, seconds, False, output)
    assert not report.failed
    return report


def tuned(arch=90, itemsize=2):
    with compile_for(arch):
        return dict(settings.lookup("gated_activation", itemsize=itemsize).values)


def test_tuning_saves_the_fastest_settings_that_are_right(gpu, tmp_path):
    report = tune(tmp_path / "tuned.json", rows="1/2")
    assert tuned() == {"block": 2048, "num_warps": 4}
    assert tuned(itemsize=4)["block"] == tuned(arch=80)["block"] == 1024
    (row,) = json.loads((tmp_path / "tuned.json").read_text())["rows"]
    assert len(row["shapes"]) == 2 and row["seconds"] < row["seconds_before"] and "block=2048" in report.text


def test_tuning_keeps_what_it_has_when_killed_and_repeats_no_candidate(gpu, tmp_path):
    output = tmp_path / "tuned.json"
    gpu.killed_after = 3
    with pytest.raises(KeyboardInterrupt):
        tune(output)
    (row,) = json.loads(output.read_text())["rows"]
    assert tuned()["block"] == row["settings"]["block"] == 2048 and not row["finished"]
    assert tune(output, seconds=0).rows == [row]

    gpu.killed_after = None
    (finished,) = tune(output).rows
    assert finished["finished"] and finished["seconds_before"] == row["seconds_before"]
    resumed = [(2048, 4), (4096, 4), (2048, 2), (2048, 8)]  # the best is timed again, to compare like with like
    assert gpu.timed == [(1024, 4), (512, 4), (2048, 4), *resumed]

    gpu.timed.clear()
    assert tune(output).rows == [finished] and not gpu.timed


@pytest.mark.parametrize("change", ["shapes", "table"])
def test_tuning_starts_again_for_other_shapes_or_without_its_table(gpu, change):
    tune(None)
    gpu.timed.clear()
    if change == "table":
        settings.user_table().unlink()
    tune(None, rows="2" if change == "shapes" else "1")
    assert (512, 4) in gpu.timed and tuned()["block"] == 2048


def test_a_damaged_record_of_searches_is_named(gpu, tmp_path):
    (tmp_path / "settings.searches.json").write_text('{"version": 2, "searches": []}')
    with pytest.raises(RequestError, match=r"settings\.searches\.json: .*version.*delete the file"):
        tune(None)


def test_tuning_rejects_a_candidate_with_a_register_race(gpu, monkeypatch, caplog):
    def register_hazards(build):
        return ["a write"] * (dict(build.constants)["BLOCK"] == 2048)

    monkeypatch.setattr("accel.bench.kernels.tuning.register_hazards", register_hazards)
    with caplog.at_level("INFO", "accel"):
        tune(None)
    assert tuned()["block"] == 1024 and all(block != 2048 for block, _ in gpu.timed)
    assert "a register race: a write" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_the_profiler_sees_each_launch():
    (shape,) = shapes.expand(["sample:rows=2,vocabulary=1000"], "float32").values()
    outcome = measure.Trial(shape).enter("triton", timing.Timer(5))
    assert outcome.status == "ok" and outcome.timing.launches == 2, outcome


def test_an_emulated_gpu_is_neither_timed_nor_tuned(monkeypatch):
    monkeypatch.setenv("ACCEL_EMULATED_GPU", "1")
    with pytest.raises(UnsupportedError, match="the GPU is emulated"):
        command.time([], [], 1, None, False, None, None)
    with pytest.raises(UnsupportedError, match="the GPU is emulated"):
        command.tune([], 1, None, False, None)
