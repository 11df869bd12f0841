"""A kernel's PTX as the machine code that a GPU would run: assembled as jaxlib does it, then disassembled."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import triton

from accel_kernels.ptxas import Ptxas


@dataclasses.dataclass(frozen=True)
class MachineCode:
    sass: str
    registers: int  # of a thread
    stack_bytes: int  # of a thread
    serialized_wgmma: bool  # ptxas made each asynchronous product wait for the one before it


@functools.lru_cache(maxsize=64)
def assemble(ptx: str, arch: int, assembler: Ptxas) -> MachineCode:
    """Assembles one kernel for compute capability `arch`. Needs no GPU."""
    gpu_name = f"sm_{arch}a" if arch >= 90 else f"sm_{arch}"
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        remarks = _run(assembler.path, source, "-o", binary, f"-arch={gpu_name}", "--verbose").stderr
        sass = _run(triton.knobs.nvidia.nvdisasm.path, "-c", binary).stdout
    return MachineCode(
        sass=sass,
        registers=int(re.findall(r"Used (\d+) registers", remarks)[0]),
        stack_bytes=max(map(int, re.findall(r"(\d+) bytes stack frame", remarks))),
        # The remark's number gives the cause: C7515 for an accumulator that is written in flight, and so on.
        serialized_wgmma="instructions are serialized" in remarks,
    )


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise ValueError(f"{command[0]} failed: {' '.join(finished.stderr.split())}")
    return finished
