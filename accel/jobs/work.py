"""What a worker is told of its job, and what it asks of the service that answers the rows."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from accel.api.params import SamplingParams
from accel.errors import RequestError
from accel.jobs.adapters import JobAdapters
from accel.jobs.journal import VERSION
from accel.jobs.recipe import Recipe
from accel.jobs.results import Result, Stamp
from accel.jobs.rows import Row
from accel.package.identity import ModelIdentity

MEDIA_FOLDER = "allowed_local_media_path"  # the argument of LLM


@dataclass(frozen=True)
class Work:
    """All that a worker needs, in a form that can be sent to another process."""

    engine: dict[str, Any]  # arguments of LLM
    sampling: dict[str, Any]  # defaults for the rows; `seed` is the job's
    recipe: Recipe
    truncate: bool
    name: str  # of the model, for responses
    began: int  # when the job was first run, in seconds since 1970
    version: int = VERSION  # of the job's resume state
    model: ModelIdentity | None = None  # what that state was checked against
    adapters: JobAdapters = field(default_factory=JobAdapters)
    settings: dict[str, Any] = field(default_factory=dict)  # labels, or defaults for a speech or an embedding model

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.name, 0 if self.engine.get("deterministic") else self.began)

    @cached_property
    def clock(self) -> dict[str, Any]:
        """The variable from which a chat template takes the date. It is stopped at the job's start."""
        return {"strftime_now": datetime.fromtimestamp(self.began).strftime}

    @property
    def media_folder(self) -> Path | None:
        """The only folder whose files a row may name."""
        folder = self.engine.get(MEDIA_FOLDER)
        return Path(folder) if folder else None

    def seed(self, row: Row) -> int:
        """The seed of a row that has none. Hashed, because the samples of one request take consecutive seeds."""
        text = f"{self.sampling.get('seed', 0)} {row.identity or row.number}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    def check_flags(self, usable: Collection[str], model: str) -> None:
        """Fails the job for a flag that this kind of `model` has no use for. Any job may have a seed."""
        neutral = SamplingParams()
        given = [name for name, value in self.sampling.items() if name != "seed" and value != getattr(neutral, name)]
        given += [*self.recipe.flags, *self.settings]
        if self.truncate:
            given.append("truncate")
        if self.adapters.requests:
            given.append("lora")
        if unusable := [name for name in given if name not in usable]:
            raise RequestError(f"--{unusable[0].replace('_', '-')} does not apply to {self.name}, which is {model}")


class Service(Protocol):
    """One kind of work: generation, labelling, transcription or pooling."""

    @property
    def columns(self) -> Mapping[str, Any]:
        """The fields that it adds to a plain row, with their types. The first is null in the line of an error."""

    def setting_fields(self, fields: Mapping[str, Any]) -> list[str]:
        """Those of a plain row's fields that override flags."""

    def run(self, rows: Iterator[Row]) -> Iterator[Result]:
        """A result for each row, in any order. It reads a few thousand rows ahead at most."""

    def summary(self, served: int, seconds: float) -> str | None:
        """A closing line for the log."""
