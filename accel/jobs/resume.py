"""What makes two runs the same job, and how to name the difference when they are not."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from accel.api import loading
from accel.errors import RequestError
from accel.jobs.journal import DONE, Journal, row_digest
from accel.jobs.model_files import encoder_digests
from accel.jobs.rows import Row, Rows
from accel.jobs.work import MEDIA_FOLDER
from accel.options import options_that_matter
from accel.package import Package
from accel.package.identity import ModelIdentity, model_identity
from accel.text import load_tokenizer
from accel.text.constraint import StructuredOutputsParams

# What a row that is too long, or whose file was out of reach, needs in order to pass when it is retried.
_REMEDIES = ("--truncate", "--max-model-len", "--media-folder")
# Options of a constraint that stored settings lack, with the values that leave it as it was without them.
_UNSTATED = {"ignore_keywords": None, "max_recursion": StructuredOutputsParams.max_recursion}


class OtherJobError(RequestError):
    """The output was begun with other settings or another input."""


def job_settings(
    engine: dict[str, Any], flags: dict[str, Any], stored: dict[str, Any], version: int
) -> tuple[dict[str, Any], ModelIdentity]:
    """Everything but the input that results depend on, and the model that workers must find. It builds no engine.

    `stored` has the settings that the job was begun with, under that `version`; a new job has none.
    """
    package = loading.open_model(engine["model"], engine.get("file"), engine.get("revision"))
    identity = model_identity(package)
    flags = options_that_matter(engine) | flags
    flags |= {"media_folder": engine.get(MEDIA_FOLDER), "pooler_config": engine.get("pooler_config")}
    if (constraint := flags.get("structured_outputs")) is not None:
        options = msgspec.to_builtins(constraint).items()
        flags["structured_outputs"] = {name: x for name, x in options if (name, x) not in _UNSTATED.items()}
    # A vision model may have run text in a job whose state has no such digests, and that job goes on without them.
    encoder = {name: digest for name, digest in encoder_digests(package).items() if name in stored or not stored}
    settings = {
        "the model's graph or weights": identity.fingerprint,
        "the model's generation config": _digest([package.generation, package.eos_token_ids, package.max_model_len]),
        **encoder,
        **_text_settings(package, engine.get("tokenizer"), stored if version == 1 else {}),
        **{f"--{name.replace('_', '-')}": x for name, x in flags.items() if x is not None and x is not False},
    }
    return msgspec.json.decode(msgspec.json.encode(settings)), identity  # as it will be read back


def _text_settings(package: Package, given: str | None, stored: dict[str, Any]) -> dict[str, str]:
    folder = package.text_folder if given is None else loading.tokenizer_folder(given)
    if folder is None:
        return {}
    tokenizer, file = load_tokenizer(folder), Path(folder, "tokenizer.json") if folder.is_dir() else folder
    template = tokenizer.chat_template
    # Version 1 jobs saw only the default template of a downloaded or converted model that has several.
    if isinstance(template, dict) and stored.get("the chat template") == _digest(template.get("default", template)):
        template = template.get("default", template)
    return {
        "the tokenizer": _digest([file.read_bytes(), tokenizer.special_tokens_map]),
        "the chat template": _digest(template),
    }


def check_settings(output: str, old: dict[str, Any], new: dict[str, Any], retrying: bool, afresh: str) -> None:
    def shown(value: Any) -> str:
        return "unset" if value is None else f"{json.dumps(value, ensure_ascii=False):.200}"

    differences = [
        f"{name} was {shown(old.get(name))} and is now {shown(new.get(name))}" if name[0] == "-" else f"{name} changed"
        for name in old | new
        if old.get(name) != new.get(name) and not (retrying and name in _REMEDIES)
    ]
    if differences:
        raise OtherJobError(
            f"{output} belongs to another job: {'; '.join(differences)}. "
            f"Run it as before, choose another output, {afresh}"
        )


def check_rows(output: str, rows: Rows, journal: Journal, statuses: bytearray, retrying: bool) -> None:
    """When errors are retried, a row that has no good result may have been mended."""
    advice = f"Restore the input, choose another output, {journal.afresh}"
    count, stored = 0, journal.digests()
    for count, row in enumerate(rows, 1):
        if next(stored, None) in (None, row_digest(row)):
            continue
        place = row.place if row.file else f"{rows.name}, {row.place}"
        if statuses[count - 1] == DONE:
            raise OtherJobError(f"{place}: the input changed since {output} got this row's result. {advice}")
        if not retrying:
            raise OtherJobError(
                f"{place}: the input changed since {output} was begun. "
                f"If you mended a bad row, pass --retry-errors. {advice}"
            )
    if count != len(statuses):
        raise OtherJobError(
            f"{rows.name}: the input changed since {output} was begun: "
            f"it had {len(statuses):,} rows and has {count:,}. {advice}"
        )


def unchanged(source: Rows, journal: Journal) -> Iterator[Row]:
    """The rows, each checked against the journal as it is read."""
    for row, digest in zip_longest(source, journal.digests()):
        if row is None or row_digest(row) != digest:
            raise RequestError(f"{source.name} changed while the job was reading it")
        yield row


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
