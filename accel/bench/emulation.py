"""Whether the GPU is emulated, as by the tests' mock driver. Its results are real, and its times mean nothing."""

import os

from accel.errors import UnsupportedError


def gpu_is_emulated() -> bool:
    return os.environ.get("ACCEL_EMULATED_GPU") == "1"


def refuse_to_time_emulation() -> None:
    if gpu_is_emulated():
        raise UnsupportedError("the GPU is emulated (ACCEL_EMULATED_GPU=1), so its time says nothing about speed")
