"""How far each search for tile settings has come, kept beside the user's table so that the next run goes on."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from accel.errors import RequestError
from accel_kernels import settings

Values = dict[str, int]  # of each setting of a kernel


class Search(msgspec.Struct, frozen=True):
    """The state of the search for one shape class. Seconds are the geometric mean over its shapes."""

    subject: str  # what the times hold for: the GPU, the compilers, the class and its shapes
    best: Values
    tried: tuple[Values, ...] = ()
    seconds_before: float = 0.0
    seconds: float = 0.0
    finished: bool = False


class _File(msgspec.Struct):
    version: Literal[1]
    searches: list[Search]


def path() -> Path:
    return settings.user_table().with_suffix(".searches.json")


def load() -> dict[str, Search]:
    """The saved searches, by subject."""
    if not path().exists():
        return {}
    try:
        saved = msgspec.json.decode(path().read_bytes(), type=_File)
    except msgspec.DecodeError as error:
        raise RequestError(f"{path()}: {error}; delete the file to search again from the saved settings") from None
    return {search.subject: search for search in saved.searches}


def save(search: Search) -> None:
    searches = load() | {search.subject: search}
    path().parent.mkdir(parents=True, exist_ok=True)
    partial = path().with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(msgspec.json.encode(_File(1, list(searches.values()))))
    partial.replace(path())
