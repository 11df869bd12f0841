"""benchmarks/gpu.sh, with a stand-in for Python that records what it is asked and plays each stage."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import typer

from accel.bench.kernels import shapes
from accel.cli import build_app

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks" / "gpu.sh"
MAIN_STAGES = ["doctor", "throughput", "targets", "tests", "tune"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for a Linux host")


class Host:
    """`behaviour` is the arms of a shell `case` over the arguments of `python -m`."""

    def __init__(self, folder, behaviour="", **variables):
        self.folder = folder
        python = folder / "python"
        python.write_text(
            f'#!/bin/bash\n[[ $1 == -c ]] && exit\nshift\necho "${{@@Q}}" >>"{folder}/calls"\n'
            f'case "$*" in {behaviour} esac\n'
        )
        python.chmod(0o755)
        self.environment = os.environ | {
            "PYTHON": str(python),
            "OUT": str(folder / "out put"),
            "ACCEL_KERNEL_SETTINGS": str(folder / "kernel-settings.json"),
            **variables,
        }

    def run(self, *stages):
        return subprocess.run([SCRIPT, *stages], env=self.environment, capture_output=True, text=True, timeout=120)

    def calls(self):
        return [shlex.split(line) for line in (self.folder / "calls").read_text().splitlines()]

    def archive(self):
        """The text of each file in the one archive, which is all that OUT holds."""
        (path,) = (self.folder / "out put").iterdir()
        with tarfile.open(path) as tar:
            return {item.name[2:]: tar.extractfile(item).read().decode() for item in tar if item.isfile()}

    def verdicts(self):
        lines = self.archive()["summary.txt"].splitlines()
        return dict(re.sub(r" \(\d+ s\)$", "", line).split(": ") for line in lines)


def parsed(words):
    """The name and parameters of the accel command that `words` call."""
    command, words = typer.main.get_command(build_app()), list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.name, command.make_context("accel", words).params


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_the_main_stages_run_in_order_and_go_on_after_a_failure(tmp_path):
    host = Host(tmp_path, "*--capture-loop*) echo broken >&2; exit 7;; *generate*) echo '{}';;")
    assert host.run().returncode == 1
    failed = {"throughput": "failed with status 1; see throughput.log"}
    assert list(host.verdicts().items()) == list((dict.fromkeys(MAIN_STAGES, "ok") | failed).items())
    archive = host.archive()
    assert archive["throughput.log"].count("broken") == 2
    assert {name for name in archive if name.endswith(".json")} == {
        f"{workload}-qwen2.5-0.5b-no-capture-loop.json" for workload in ("ragged", "single")
    }
    # Here the earlier stages take no time, so these have nearly all of nine minutes and of 25.
    commands = [parsed(call[1:]) for call in host.calls() if call[0] == "accel"]
    targets, tune = (parameters["seconds"] for name, parameters in commands if name == "kernels")
    assert 7 * 60 < targets < 9 * 60 and 23 * 60 < tune < 25 * 60


def test_every_stage_runs_commands_that_accel_accepts(tmp_path):
    host = Host(tmp_path)
    assert host.run(*host.run("--list").stdout.split()).returncode == 0
    commands = [parsed(call[1:])[1] for call in host.calls() if call[0] == "accel"]
    swept = [spec for parameters in commands for spec in parameters.get("shape", [])]
    assert shapes.expand(swept, "bfloat16") == shapes.expand(["gpu", "tune"], "bfloat16")
    assert {parameters["capture_loop"] for parameters in commands if "workload" in parameters} == {False, True}


def test_the_tests_stage_collects_only_files_with_gpu_tests(tmp_path):
    host = Host(tmp_path)
    host.run("tests")
    (call,) = host.calls()
    files = {Path(word).name for word in call if (ROOT / word).is_file()}
    assert files >= {"test_attention.py", "test_attention_loop.py", "test_quantized.py", "test_kernels_gpu_side.py"}
    assert not files & {"test_structured.py", "test_graph.py", "test_harness.py", "test_ray.py"}


def test_a_stage_that_is_cut_off_keeps_what_it_has_and_leaves_no_process(tmp_path):
    deaf = f'trap "" INT TERM; echo so far; echo $$ >"{tmp_path}/pid"; exec sleep 100'
    host = Host(
        tmp_path, f"*doctor) {deaf};; *ragged*--no-capture*) echo 1;; *generate*) sleep 100;;", STAGE_SECONDS="2"
    )
    result = host.run("doctor", "throughput", "targets")
    stopped = "stopped at the time limit"
    assert (result.returncode, host.verdicts()) == (1, {"doctor": stopped, "throughput": stopped, "targets": "ok"})
    assert host.archive()["doctor.log"] == "so far\n" and "so far" in result.stdout
    assert host.archive()["ragged-qwen2.5-0.5b-no-capture-loop.json"] == "1\n"
    assert not any("single" in call for call in host.calls())
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_run_that_is_ended_has_shown_its_output_and_leaves_its_archive(tmp_path):
    host = Host(tmp_path, "*doctor) echo $$; exec sleep 100;;")
    with subprocess.Popen([SCRIPT], env=host.environment, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "== doctor\n"
        pid = int(script.stdout.readline())
        script.send_signal(signal.SIGTERM)
        assert script.wait(60) == 143
    assert host.archive() == {"doctor.log": f"{pid}\n", "summary.txt": "doctor: interrupted\n"}
    assert not is_running(pid)


def test_tuning_carries_over_to_a_run_with_another_folder(tmp_path):
    tune = 'echo a >>"$ACCEL_KERNEL_SETTINGS"; echo b >>"${ACCEL_KERNEL_SETTINGS%json}searches.json"'
    Host(tmp_path, f"*--tune*) {tune};;", OUT=str(tmp_path / "first")).run("tune")
    host = Host(tmp_path, f"*--tune*) {tune};;")
    host.run("tune")
    assert host.archive()["tuning/kernel-settings.json"] == "a\na\n"
    assert host.archive()["tuning/kernel-settings.searches.json"] == "b\nb\n"


def test_an_emulated_gpu_is_labelled_and_not_timed(tmp_path):
    host = Host(tmp_path, ACCEL_EMULATED_GPU="1")
    result = host.run()
    assert result.returncode == 0 and not re.search(r"\d s\b", result.stdout)
    assert [call[:2] for call in host.calls()] == [["accel", "doctor"], ["pytest", "-m"]]
    assert all("emulated" in verdict for verdict in host.verdicts().values())


@pytest.mark.parametrize(
    ("python", "stage", "message"),
    [
        ("exit 0", "decod", "no stage 'decod'"),
        ('[[ $2 != "import jax"* ]] || { echo no driver; exit 1; }', "doctor", "no NVIDIA GPU through JAX: no driver"),
        (f'exec "{sys.executable}" -E -S "$@"', "doctor", "lacks these packages: jax triton onnx filelock jinja2"),
        (
            f'exec "{sys.executable}" -E -S "$@"',
            "tests",
            "pyyaml rich safetensors tokenizers typer pytest pytest-xdist",
        ),
    ],
)
def test_it_refuses_before_any_stage(tmp_path, python, stage, message):
    host = Host(tmp_path)
    (tmp_path / "python").write_text(f"#!/bin/bash\n{python}\n")
    result = host.run(stage)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and not (tmp_path / "out put").exists()
