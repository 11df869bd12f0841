"""`LoRARequest`, and the adapters that have been read for such requests."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from accel.errors import RequestError
from accel.model.adapters import AdapterSlots
from accel.package.adapters import Adapter, adapter_files, read_adapter
from accel.package.files import FileState

KEPT_ADAPTERS = 16  # on the host, beside those that requests still wait with


@dataclass(frozen=True)
class LoRARequest:
    """Asks for the adapter at `lora_path`: a PEFT folder or an `.onnx_adapter` file.

    The name and the number are the caller's own labels. Two requests have the same adapter if its factors are equal.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


@dataclass(frozen=True)
class PinnedLoRARequest(LoRARequest):
    """Asks for an adapter, and is refused if the factors in its files no longer have this digest."""

    digest: bytes


class AdapterFiles:
    """Reads an adapter once, and again if its files change."""

    def __init__(self, slots: AdapterSlots | None) -> None:
        self._read = None if slots is None else lru_cache(KEPT_ADAPTERS)(partial(_read, slots))

    def adapter(self, request: Any) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest) or not isinstance(request.lora_path, str | os.PathLike):
            raise RequestError(f"lora_request must be a LoRARequest with a path, or None, not {request!r:.60}")
        if self._read is None:
            raise RequestError("lora_request needs an LLM with enable_lora=True")
        path = Path(os.path.expanduser(request.lora_path))
        adapter = self._read(path, tuple(adapter_files(path).values()))
        if isinstance(request, PinnedLoRARequest) and adapter.digest != request.digest:
            raise RequestError(f"{path}: the adapter {request.lora_name} has changed since the job began")
        return adapter


def _read(slots: AdapterSlots, path: Path, states: tuple[FileState, ...]) -> Adapter:
    slots.check(adapter := read_adapter(path))
    return adapter
