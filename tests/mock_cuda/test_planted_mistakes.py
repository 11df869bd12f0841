"""A mistake that is planted in one of the real kernels fails that kernel's test, run as CI runs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import mock_cuda

ROOT = Path(__file__).parents[2]
NORM_TEST = "tests/kernels/test_every_kernel_runs.py::test_matches_its_reference[norm]"

pytestmark = [pytest.mark.mock, pytest.mark.skipif(bool(mock_cuda.unavailable()), reason="needs the mock GPU")]

# A pytest plugin that takes the barriers out of the PTX on its way from Triton to JAX.
WITHOUT_BARRIERS = r"""
import re
from jaxlib import gpu_triton

TritonKernel = gpu_triton.TritonKernel

def without_barriers(name, warps, blocks, shared_bytes, ptx, *rest):
    ptx, removed = re.subn(r"\bbar(rier)?\.sync\s+0;", "", ptx)
    assert removed
    return TritonKernel(name, warps, blocks, shared_bytes, ptx, *rest)

gpu_triton.TritonKernel = without_barriers
"""


def failure_of_the_norm_test(first_on_path, *pytest_options):
    """The output of the test's run, which must fail."""
    path = os.pathsep.join(filter(None, [str(first_on_path), os.environ.get("PYTHONPATH")]))
    test = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *pytest_options, NORM_TEST]
    command = [sys.executable, "-m", "tests.mock_cuda", "--no-pool", *test]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    return run.stdout


def test_an_overrun_that_changes_no_result(tmp_path):
    package = shutil.copytree(ROOT / "kernels/accel_kernels", tmp_path / "accel_kernels")
    file = package / "pointwise/kernel.py"
    masked = "tl.load(weight_ptr + columns, mask=live, other=0.0)"
    source = file.read_text()
    assert masked in source
    file.write_text(source.replace(masked, "tl.load(weight_ptr + columns)"))

    output = failure_of_the_norm_test(tmp_path)
    assert "(pointwise/kernel.py:" in output
    assert "out of bounds: they start at byte 1792 of an allocation of 1792" in output  # 896 weights of two bytes


def test_a_removed_barrier(tmp_path):
    (tmp_path / "without_barriers.py").write_text(WITHOUT_BARRIERS)
    output = failure_of_the_norm_test(tmp_path, "-p", "without_barriers")
    assert "add_and_normalise: race in shared memory" in output
