"""The first stage of benchmarks/gpu.sh, whole, on the mock GPU."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from accel.doctor.checks import CHECKS
from tests import mock_cuda

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_doctor_passes_from_a_bare_checkout(tmp_path):
    if reason := mock_cuda.unavailable():
        pytest.skip(reason)
    # An empty environment reads no .pth file, so it does not see an editable accel. PYTHONPATH gives it the rest.
    python = tmp_path / "bare" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    environment = mock_cuda.environment(cache=tmp_path / "cache")
    startup = environment["PYTHONPATH"].split(os.pathsep)[0]
    packages = [folder for folder in sys.path if folder.endswith("-packages")]
    environment |= {"PYTHONPATH": os.pathsep.join([startup, *packages]), "PYTHON": str(python), "OUT": "out"}

    script = subprocess.run(
        [ROOT / "benchmarks/gpu.sh", "doctor"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert script.returncode == 0, script.stdout + script.stderr
    (archive,) = (tmp_path / "out").glob("accel-emulated-*.tar.gz")
    with tarfile.open(archive) as tar:
        report = tar.extractfile("./doctor.log").read().decode()
    assert report.startswith("EMULATED GPU") and not re.search(r"\(\d+ s\)", script.stdout)
    assert "backend: ok, triton" in report and "skipped" not in report
    assert all(re.search(rf"\] {check.name}: .*\n  .*: ok, ", report) for check in CHECKS)
    assert not (tmp_path / "cache").exists(), "the user's cache is left alone"
