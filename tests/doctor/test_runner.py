"""The doctor's report and exit status, whatever becomes of a check."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib.metadata import version

import pytest

from accel.doctor import runner
from accel.doctor.checks import Check, select
from accel.errors import RequestError

COMMAND = """
import signal, sys
from accel.cli import main
from accel.doctor import checks

signal.signal(signal.SIGINT, signal.default_int_handler)
names = "passes", "is_wrong", "hangs"
checks.CHECKS = [checks.Check(name, "planted", f"tests.doctor.planted:{name}") for name in names]
try:
    main()
finally:
    assert "jax" not in sys.modules, "the parent must not be able to hold a GPU"
"""


def planted(name, needs=None):
    return Check(name, "planted", f"tests.doctor.planted:{name}", needs)


def sections(report):
    return {text.split(":")[0]: text for text in re.split(r"\n\[\d+/\d+\] ", report)[1:]}


def test_each_failure_has_its_cause_and_stops_no_other(capfd):
    checks = [*map(planted, ("is_wrong", "raises", "crashes", "cannot_start", "passes")), planted("x", needs="crashes")]
    assert not runner.run_checks(checks)
    report, errors = capfd.readouterr()
    found = sections(report)
    assert "sum: FAILED, 2 and 2 gave 5" in found["is_wrong"]
    assert "division: FAILED, ZeroDivisionError: division by zero\n  later step: ok" in found["raises"]
    assert re.search(r"null pointer: +FAILED, .* signal 11 \(Segmentation fault", found["crashes"])
    assert "in string_at" in found["crashes"]
    assert "status 1" in found["cannot_start"] and "a_package_that_is_absent" in found["cannot_start"]
    assert "sound: ok, all is well\n  | a warning" in found["passes"]
    assert "not run, since crashes failed" in found["x"]
    assert report.endswith("\nFAILED: is_wrong, raises, crashes, cannot_start\n") and not errors
    assert f"jaxlib {version('jaxlib')}" in report


@pytest.mark.parametrize("name", ["hangs", "hangs_deaf"])
def test_a_hang_is_ended_at_the_time_limit(capfd, monkeypatch, name):
    monkeypatch.setattr(runner, "STOP_SECONDS", 1)
    assert not runner.run_checks([planted(name)], time_limit=3)
    report = capfd.readouterr().out
    assert "FAILED, stopped at the limit of 3 s" in report
    assert ("in wait_for_ever" in report) == (name == "hangs")
    with pytest.raises(ProcessLookupError):
        os.kill(int(re.search(r"waiting: (\d+)", report)[1]), 0)


def test_a_check_has_caches_of_its_own_which_are_then_removed(capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "/the/users")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert runner.run_checks([planted("shows_caches")])
    values = re.findall(r": ok, (.*)", capfd.readouterr().out)
    assert values == ["SCRATCH/accel", "SCRATCH/triton", "unset", "cuda,cpu"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("emulated", [False, True])
def test_an_emulated_run_says_so_and_gives_no_time(capfd, monkeypatch, emulated):
    monkeypatch.setenv("ACCEL_EMULATED_GPU", str(int(emulated)))
    assert runner.run_checks([planted("passes")])
    first, *middle, last = capfd.readouterr().out.splitlines()
    assert ("not a GPU run" in first, "not a GPU run" in last) == (emulated, emulated)
    assert any(re.fullmatch(r"  \(\d+ s\)", line) for line in middle) != emulated


def test_named_checks_bring_those_that_they_need():
    assert [check.name for check in select(["cache", "device"])] == ["device", "generate", "cache"]
    with pytest.raises(RequestError, match="no check 'kernel'; choose from device, kernels"):
        select(["kernel"])


@pytest.mark.parametrize(("name", "status"), [("passes", 0), ("is_wrong", 1), ("absent", 2)])
def test_the_exit_status(name, status):
    result = subprocess.run([sys.executable, "-c", COMMAND, "doctor", name], capture_output=True, text=True)
    assert result.returncode == status and "Traceback" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_no_folder(tmp_path, number):
    command, environment = [sys.executable, "-c", COMMAND, "doctor", "hangs"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as doctor:
        line = next(line for line in doctor.stdout if "waiting:" in line)  # so it prints as it goes
        doctor.send_signal(number)
        assert doctor.wait(60) == 128 + number
    with pytest.raises(ProcessLookupError):
        os.kill(int(line.split()[-1]), 0)
    assert not any(tmp_path.iterdir())
