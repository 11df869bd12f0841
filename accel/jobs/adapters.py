"""The adapters that `--lora NAME=PATH` gives a job, and which of them a row asks for."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accel.api.lora import LoRARequest, PinnedLoRARequest
from accel.errors import RequestError
from accel.package.adapters import read_adapter

MOST_SLOTS = 8  # unless `--max-loras` says otherwise


@dataclass(frozen=True)
class JobAdapters:
    requests: Mapping[str, PinnedLoRARequest] = field(default_factory=dict)  # by name
    rank: int = 0  # the highest

    @property
    def engine_defaults(self) -> dict[str, Any]:
        sizes = {"max_loras": min(len(self.requests), MOST_SLOTS), "max_lora_rank": self.rank}
        return {"enable_lora": True, **sizes} if self.requests else {}

    def named(self, name: Any, base: str) -> LoRARequest | None:
        """The adapter for a row's `model`. Without adapters that field is only a label."""
        if not self.requests or name is None:
            return None
        if isinstance(name, str) and name in self.requests:
            return self.requests[name]
        if name not in (base, Path(base).name):
            raise RequestError(f"model is {name!r:.60}; the job has {', '.join(self.requests)}, and {base} itself")
        return None


def read_flags(flags: Sequence[str]) -> JobAdapters:
    """Reads every adapter, so that a bad one fails the job before it starts."""
    requests, rank = {}, 0
    for number, flag in enumerate(flags, 1):
        name, _, path = flag.partition("=")
        if not name or not path:
            raise RequestError(f"--lora is NAME=PATH, as in sql=adapters/sql, not {flag!r:.60}")
        if name in requests:
            raise RequestError(f"--lora gives the name '{name}' twice")
        adapter = read_adapter(Path(os.path.expanduser(path)))
        requests[name] = PinnedLoRARequest(name, number, os.path.abspath(adapter.path), adapter.digest)
        rank = max(rank, adapter.rank)
    return JobAdapters(requests, rank)
