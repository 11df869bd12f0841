"""Building the C++ kernels: for other processors, and on machines where they cannot be built."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from accel_kernels import make_pool, native
from accel_kernels.native import build

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about a machine with no GPU")
ROOT = Path(__file__).parents[2]
KERNEL_TESTS = [
    f"kernels/test_{name}" for name in ("panels", "attention", "packed_attention", "append", "sampling", "pointwise")
]
SAMPLED = "test_panels and not columns or native and (types or filters or norm or gated or head or groups or cut_into)"


def assert_pass(tmp_path, files, chosen, **environment):
    """In a process of their own, since the kernels are loaded once."""
    options = "-qx", "-k", chosen, "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run"
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{name}.py" for name in files)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.slow
def test_several_threads_pass_the_same_tests(tmp_path):
    chosen = f"{SAMPLED} or copied_files and (llama-builder-int4 or gemma2)"
    assert_pass(tmp_path, [*KERNEL_TESTS, "api/test_exports"], chosen, ACCEL_NUM_THREADS="3")


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="builds for x86 on Linux")
@pytest.mark.parametrize(("processor", "needs"), [("haswell", "avx2"), ("x86-64", "sse2")])
@pytest.mark.slow
def test_so_do_narrower_vectors(tmp_path, processor, needs):
    """Eight lanes, and the four of the portable code, which has no fused multiply-add and no float16 instruction."""
    if needs not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this processor has no {needs}")
    assert_pass(tmp_path, KERNEL_TESTS, SAMPLED, CXX=f"c++ -march={processor}")


def test_without_a_compiler_the_command_runs_on_xla_and_says_why(tiny, tmp_path):
    def inspect(*flags):
        command = [sys.executable, "-m", "accel", "inspect", str(tiny), "--json", *flags]
        environment = os.environ | {"PATH": str(tmp_path), "CXX": ""}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    result, reason = inspect(), "no C++ compiler was found; install g++ or clang++"
    report = json.loads(result.stdout)
    assert report["backend"] == "xla"
    assert reason in report["backend_reason"]
    assert f"Using the slower xla backend: the C++ kernels could not be built: {reason}" in result.stderr
    refused = inspect("--backend", "native")
    assert (refused.returncode, refused.stderr) == (
        2,
        f"accel: error: backend='native' needs the C++ kernels: {reason}\n",
    )


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "/no/such/compiler", "CXX names '/no/such/compiler', which is not a program"),
        ("CXX", "c++ -march=abacus", r"c\+\+ failed: .*abacus"),
        ("CXX", "c++ 'open", "CXX .* No closing quotation"),
        ("CXX", "{script}", "Exec format error"),
        ("ACCEL_CACHE", f"{__file__}/cache", "Not a directory; set ACCEL_CACHE"),
    ],
)
def test_a_build_that_fails_has_one_line_for_a_reason(monkeypatch, tmp_path, variable, value, message):
    (tmp_path / "script").write_text("no interpreter is named")
    (tmp_path / "script").chmod(0o700)
    monkeypatch.setenv(variable, value.replace("{script}", str(tmp_path / "script")))
    with pytest.raises(build.BuildError, match=message) as caught:
        build.load_library(1)
    assert "\n" not in str(caught.value)


def test_so_has_a_user_with_no_home(monkeypatch):
    for name in ("ACCEL_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    with pytest.raises(build.BuildError, match="set ACCEL_CACHE"):
        build.load_library(1)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("ACCEL_NUM_THREADS", raising=False)
    monkeypatch.setattr(native, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert native.thread_count() == threads


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: data[:5000].ljust(len(data), b"\0")])
def test_a_damaged_library_is_built_again_with_one_line(tmp_path, monkeypatch, caplog, damage):
    whole, built = Path(build.load_library(2)._name), []
    monkeypatch.setenv("ACCEL_CACHE", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / whole.name).write_bytes(damage(whole.read_bytes()))
    (tmp_path / "kernels" / whole.name).with_suffix(".sha256").write_bytes(whole.with_suffix(".sha256").read_bytes())
    caplog.clear()

    def compile_instead(command, folder, jobs):
        built.append(folder / "library.so")
        built[-1].write_bytes(whole.read_bytes())
        return built[-1]

    monkeypatch.setattr(build, "_build", compile_instead)
    for _ in range(2):
        assert build.load_library(2).accel_sample
    assert len(built) == 1
    assert caplog.messages == [f"{tmp_path / 'kernels' / whole.name} is damaged; building the C++ kernels again"]


@pytest.mark.parametrize("value", ["0", "two", "-1", "1.5", "99999"])
def test_a_wrong_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("ACCEL_NUM_THREADS", value)
    with pytest.raises(ValueError, match=r"^ACCEL_NUM_THREADS "):
        native.thread_count()


def test_a_large_pool_is_zeros_even_in_used_memory():
    for _ in range(3):
        jax.numpy.ones((3, 1001, 1, 23, 64)).block_until_ready()
        pool = make_pool(3, 1001, 1, 23, 64, "float32", backend="native")
        assert not np.asarray(pool.k).any() and not np.asarray(pool.v).any()
        assert pool.k.unsafe_buffer_pointer() != pool.v.unsafe_buffer_pointer()
