"""What the mock reports, on kernels of a few lines that go straight to the driver."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import mock_cuda

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.mock, pytest.mark.skipif(bool(mock_cuda.unavailable()), reason="needs the mock GPU")]

# `%own` is the address of this thread's word of the output, and `%slot` that of its word of shared memory.
KERNEL = """
.version 8.7
.target sm_90
.file 1 "/kernels/example/kernel.py"
.visible .entry example(.param .u64 output) {
  .reg .b32 %thread, %slot, %x, %y;
  .reg .b64 %first, %own;
  .reg .pred %p;
  .shared .align 16 .b32 slots[64];
  .loc 1 7 0
  ld.param.u64 %first, [output];
  mov.u32 %thread, %tid.x;
  mad.wide.u32 %own, %thread, 4, %first;
  mad.lo.u32 %slot, %thread, 4, slots;
  BODY
  ret;
}
"""

# Runs the kernel on blocks of two warps, and prints its 64 words of output. It never asks for the problems.
LAUNCH = """
import json, sys
from ctypes import CDLL, addressof, byref, c_size_t, c_uint32, c_void_p
from tests import mock_cuda

cuda = CDLL("libcuda.so.1")
module, kernel, output = c_void_p(), c_void_p(), c_void_p()
assert cuda.cuModuleLoadData(byref(module), sys.argv[1].encode()) == 0
assert cuda.cuModuleGetFunction(byref(kernel), module, b"example") == 0
assert cuda.cuMemAlloc_v2(byref(output), c_size_t(256)) == 0
arguments = (c_void_p * 1)(addressof(output))
cuda.cuLaunchKernel(kernel, int(sys.argv[2]), 1, 1, 64, 1, 1, 0, None, arguments, None)
words = (c_uint32 * 64)()
cuda.cuMemcpyDtoH_v2(words, output, c_size_t(256))
print(json.dumps({"words": list(words), "counts": vars(mock_cuda.counts())}))
"""

UNWRITTEN = 2**32 - 1
PUBLISH = "st.shared.u32 [%slot], %thread;"
READ_FIRST_SLOT = "ld.shared.u32 %x, [slots]; st.global.u32 [%own], %x;"
COPY_IN = "st.global.u32 [%own], 0; cp.async.ca.shared.global [%slot], [%own], 4; cp.async.commit_group;"
COPY_OUT = "ld.shared.u32 %x, [%slot]; st.global.u32 [%own], %x;"


def command(body, blocks=1):
    return [sys.executable, "-c", LAUNCH, KERNEL.replace("BODY", body), str(blocks)]


def launch(body, blocks=1, **options):
    environment = mock_cuda.environment(**options)
    return subprocess.run(command(body, blocks), cwd=ROOT, env=environment, capture_output=True, text=True)


def result_of(body, **options):
    run = launch(body, **options)
    assert (run.returncode, run.stderr) == (0, "")
    return json.loads(run.stdout)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_barrier_orders_warps(reverse):
    result = result_of(PUBLISH + "bar.sync 0;" + READ_FIRST_SLOT, reverse=reverse)
    assert result["words"] == [0] * 64
    counts = result["counts"]
    assert counts["triton_kernels"] == {"example": 1}
    assert (counts["host_launches"], counts["copies_to_host"], counts["bytes_to_host"]) == (1, 1, 256)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("body", "blocks", "message"),
    [
        (PUBLISH + READ_FIRST_SLOT, 1, "race in shared memory"),
        (READ_FIRST_SLOT + PUBLISH, 1, "race in shared memory"),
        ("mov.u32 %x, %ctaid.x; bar.sync 0; st.global.u32 [%own], %x;", 2, "of another block"),
        ("mov.u32 %x, %warpid; st.global.u32 [%first], %x;", 1, "race in global memory"),
        ("ld.global.u32 %x, [%own+4];", 1, "byte 256 of an allocation of 256"),
        ("ld.global.u32 %x, [%own+-4];", 1, "out of bounds"),
        ("ld.shared.u32 %x, [%slot+4];", 1, "shared memory has 256"),
        ("ld.global.v2.u32 {%x, %y}, [%first+4];", 1, "misaligned"),
        ("setp.lt.u32 %p, %thread, 40; @%p bar.sync 0;", 1, "only some threads reach bar.sync"),
        ("testp.finite.f32 %p, %x;", 1, "the mock lacks this instruction"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fails_the_process(body, blocks, message, reverse):
    run = launch(body, blocks, reverse=reverse)
    assert run.returncode != 0
    assert message in run.stderr
    assert "example/kernel.py:7" in run.stderr


def test_an_asynchronous_copy_arrives_only_when_it_is_waited_for():
    assert result_of(COPY_IN + COPY_OUT)["words"] == [UNWRITTEN] * 64
    assert result_of(COPY_IN + "cp.async.wait_group 1;" + COPY_OUT)["words"] == [UNWRITTEN] * 64
    assert result_of(COPY_IN + "cp.async.wait_group 0;" + COPY_OUT)["words"] == [0] * 64


def test_threads_may_store_to_one_address_only_what_they_agree_on():
    assert not result_of("st.shared.u32 [slots], 5;")["counts"]["ambiguous_stores"]
    assert "example" in result_of("st.shared.u32 [slots], %thread;")["counts"]["ambiguous_stores"]


def test_work_over_the_limit_is_counted_and_not_done():
    result = result_of("st.global.u32 [%own], 0;", skip_over=63)
    assert result["words"] == [UNWRITTEN] * 64
    assert result["counts"]["skipped"] == 1


@pytest.mark.parametrize(("body", "fails"), [(PUBLISH, False), (PUBLISH + READ_FIRST_SLOT, True)])
def test_the_command_line_fails_for_a_race_in_a_child_whose_status_is_ignored(body, fails):
    script = ["bash", "-c", 'PYTHONPATH=/nowhere:$PYTHONPATH "$@"; true', "bash", *command(body)]
    run = subprocess.run([sys.executable, "-m", "tests.mock_cuda", *script], cwd=ROOT, capture_output=True, text=True)
    assert "words" in run.stdout
    assert (run.returncode != 0) == fails
