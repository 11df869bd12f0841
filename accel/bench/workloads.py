"""The named workloads of configs/workloads.yaml, drawn from a fixed seed."""

from __future__ import annotations

import random
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import yaml

from accel.errors import RequestError

LARGEST_ID = 10_000


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    output_lengths: list[int]
    temperature: float
    as_text: bool
    shared: int  # leading tokens that all prompts have in common
    repetition_penalty: float = 1.0
    schema: dict[str, Any] | None = None


def draw_workload(name: str, vocab_size: int, on_cpu: bool) -> Workload:
    known = yaml.safe_load((files("accel.configs") / "workloads.yaml").read_text())
    if name not in known:
        raise RequestError(f"there is no workload '{name}'; choose one of {', '.join(known)}")
    spec, rng = known[name] | (known[name].get("cpu", {}) if on_cpu else {}), random.Random(0)

    def length(key: str) -> int:
        return rng.randint(*spec[key]) if isinstance(spec.get(key), list) else spec.get(key, 0)

    def tokens(key: str) -> list[int]:
        return [rng.randint(0, LARGEST_ID) % vocab_size for _ in range(length(key))]

    shared = tokens("shared")
    prompts = [shared + tokens("prompt") for _ in range(spec["requests"])]
    lengths = [length("output") for _ in prompts]
    temperature, as_text = spec.get("temperature", 0.0), spec.get("as_text", False)
    processors = {key: spec[key] for key in ("repetition_penalty", "schema") if key in spec}
    return Workload(name, prompts, lengths, temperature, as_text, len(shared), **processors)
