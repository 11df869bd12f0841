"""Tile settings: data per kernel, device and shape class. Nothing is tuned at run time.

A table is JSON: `{"version": 1, "entries": [...], "search": {kernel: {setting: [candidates]}}}`. An entry is

    {"kernel": "attention_decode", "device": "sm_90", "when": {"head_dim": [65, 128], "itemsize": 2},
     "settings": {"block_keys": 64, "num_warps": 4, "num_stages": 3}}

`device` is a GPU's name, `sm_XY`, a list of those, or absent for any. A `when` value is exact or an inclusive range.
Each setting comes from the first matching entry that has it: in `override`, the user's table, then `tiles/*.json`.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from accel_kernels.backend import Target, target

VERSION = 1
Entry = dict[str, Any]

_overrides = jax.make_user_context("[]")  # JSON text, since it has to be hashable to key the `jax.jit` caches


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of one launch, with the question that they answer. Index it by a setting's name."""

    kernel: str
    shape: tuple[tuple[str, int | str], ...]
    values: tuple[tuple[str, int], ...]

    def __getitem__(self, name: str) -> int:
        return dict(self.values)[name]

    def entry(self, device: str | None = None, **changes: int) -> Entry:
        """A table entry for exactly this shape class."""
        entry = {"kernel": self.kernel, "when": dict(self.shape), "settings": dict(self.values) | changes}
        return entry if device is None else entry | {"device": device}


def lookup(kernel: str, **shape: int | str) -> Settings:
    """The settings of `kernel` for a shape class on the current target. Call it while tracing."""
    device = target()

    def merged(entries: list[Entry]) -> dict[str, int]:
        matching = [entry for entry in entries if entry["kernel"] == kernel and _matches(entry, device, shape)]
        return {name: value for entry in reversed(matching) for name, value in entry["settings"].items()}

    defaults = merged(_shipped()["entries"])
    if not defaults:
        raise ValueError(f"no tile settings for kernel {kernel!r} with {shape} on sm_{device.arch}")
    own = merged(json.loads(_overrides.value) + read(user_table()))
    if unknown := sorted(own.keys() - defaults.keys()):
        raise ValueError(f"kernel {kernel!r} has no setting {unknown[0]!r}; it has {', '.join(sorted(defaults))}")
    return Settings(kernel, tuple(sorted(shape.items())), tuple(sorted((defaults | own).items())))


def chosen() -> tuple[str, bytes]:
    """All that overrides the shipped settings now, unchecked, for the key of a cache."""
    with contextlib.suppress(OSError):
        return _overrides.value, user_table().read_bytes()
    return _overrides.value, b""


def search_space(kernel: str) -> dict[str, list[int]]:
    """The values of each setting that are worth timing."""
    return _shipped()["search"].get(kernel, {})


@contextlib.contextmanager
def override(entries: Iterable[Entry]) -> Iterator[None]:
    """Within this scope `entries` come before every table. Jitted functions are traced again."""
    entries = [_checked(entry, "override") for entry in entries]
    with _overrides(json.dumps(entries + json.loads(_overrides.value), sort_keys=True)):
        yield


def user_table() -> Path:
    """Where tuned settings live: `$ACCEL_KERNEL_SETTINGS`, else `accel/kernel-settings.json` in the config folder."""
    if path := os.environ.get("ACCEL_KERNEL_SETTINGS"):
        return Path(path)
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # unchanged if there is no home
    return Path(folder) / "accel" / "kernel-settings.json"


def read(path: Path) -> list[Entry]:
    """The entries of a table; none if there is no such file."""
    return _load(path)["entries"] if path.exists() else []


def save(entries: Iterable[Entry], path: Path | None = None) -> Path:
    """Puts `entries` at the head of a table (the user's by default), replacing those for the same case."""
    path = path or user_table()
    if path.parts[0] == "~":
        raise OSError("there is no home folder for tuned settings; set ACCEL_KERNEL_SETTINGS to a file")
    new = [_checked(entry, "save") for entry in entries]

    def case(entry: Entry) -> tuple[Any, ...]:
        return entry["kernel"], entry.get("device"), entry.get("when", {})

    kept = [entry for entry in read(path) if case(entry) not in map(case, new)]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps({"version": VERSION, "entries": new + kept}, indent=1) + "\n")
    partial.replace(path)
    return path


def _matches(entry: Entry, device: Target, shape: dict[str, int | str]) -> bool:
    names = entry.get("device", device.name)
    if not {device.name, f"sm_{device.arch}"} & set([names] if isinstance(names, str) else names):
        return False
    return all(
        name in shape and (wanted[0] <= shape[name] <= wanted[1] if isinstance(wanted, list) else shape[name] == wanted)
        for name, wanted in entry.get("when", {}).items()
    )


@functools.cache
def _shipped() -> dict[str, Any]:
    tables = [_load(path) for path in sorted(Path(__file__).with_name("tiles").glob("*.json"))]
    return {
        "entries": [entry for table in tables for entry in table["entries"]],
        "search": {kernel: space for table in tables for kernel, space in table.get("search", {}).items()},
    }


def _load(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path}: tile settings are not valid JSON: {error}") from None
    if not isinstance(table, dict) or table.get("version") != VERSION or not isinstance(table.get("entries"), list):
        raise ValueError(f"{path}: expected tile settings of version {VERSION}; tune again or delete the file")
    for index, entry in enumerate(table["entries"]):
        _checked(entry, f"{path}, entry {index}")
    return table


def _checked(entry: Any, place: str) -> Entry:
    if not (isinstance(entry, dict) and "kernel" in entry and isinstance(entry.get("settings"), dict)):
        raise ValueError(f"{place}: an entry needs 'kernel' and 'settings', got {entry!r}")
    if unknown := sorted(entry.keys() - {"kernel", "device", "when", "settings"}):
        raise ValueError(f"{place}: unknown field {unknown[0]!r}")
    for name, value in entry["settings"].items():
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{place}: setting {name!r} must be an integer of 0 or more, got {value!r}")
        if (name == "num_warps" or name.startswith("block")) and value.bit_count() != 1:
            raise ValueError(f"{place}: setting {name!r} must be a power of two, got {value}")
    return entry
