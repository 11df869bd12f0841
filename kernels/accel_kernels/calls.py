"""One call of a Triton kernel, described for `launch` to compile or for `interpret` to run."""

import dataclasses
from typing import Any

import jax

from accel_kernels.backend import Target
from accel_kernels.settings import Settings


@dataclasses.dataclass(frozen=True)
class Build:
    """Everything that decides a kernel's machine code."""

    kernel: Any
    types: tuple[str, ...]  # of each parameter: "*bf16", "i32" or "constexpr"
    constants: tuple[tuple[str, Any], ...]
    aligned: tuple[str, ...]  # pointers and integers that are multiples of 16, which vector loads need
    num_warps: int
    num_stages: int
    max_registers: int  # 0 leaves it to ptxas, which may spill a little to fit one more program
    arch: int


@dataclasses.dataclass(frozen=True)
class Launch:
    """The parameter of the primitive."""

    build: Build
    grid: tuple[int, ...]  # three axes
    scalars: tuple[tuple[str, int | float], ...]
    operands: tuple[str, ...]
    fresh: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    in_place: tuple[str, ...]
    target: Target
    settings: Settings | None

    @property
    def aliases(self) -> dict[int, int]:
        """Operand to result. Fresh results come first: the handler never gets as far as the aliased ones."""
        return {self.operands.index(name): len(self.fresh) + i for i, name in enumerate(self.in_place)}

    def __repr__(self) -> str:
        return f"{self.build.kernel.fn.__name__}{list(self.grid)}"
