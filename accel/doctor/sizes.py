"""The sizes of the checks on this machine, from configs/doctor.yaml."""

from importlib import resources
from typing import Any

import msgspec
import yaml

from accel.bench.emulation import gpu_is_emulated
from accel_kernels.backend import on_cpu


class Sizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kernels: list[str]  # shapes, as `accel bench kernels --shape` takes them
    quantized: list[str]
    repeats: int  # of each quantised product
    model: dict[str, Any]  # a Hugging Face config
    options: dict[str, Any]  # of `LLM`
    prompt_lengths: list[int]
    max_tokens: int


def read_sizes(machine: str) -> Sizes:
    tables = yaml.safe_load(resources.files("accel.configs").joinpath("doctor.yaml").read_text())
    return msgspec.convert(tables[machine], Sizes)


def local_sizes() -> Sizes:
    if on_cpu():
        return read_sizes("cpu")
    return read_sizes("emulated" if gpu_is_emulated() else "gpu")
