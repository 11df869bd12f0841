"""What makes two runs the same job, and how to name the difference when they are not."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from accel.api import loading
from accel.errors import RequestError
from accel.jobs.journal import AFRESH, DONE, row_digest
from accel.jobs.model_files import encoder_digests
from accel.jobs.rows import Row
from accel.jobs.work import MEDIA_FOLDER
from accel.options import options_that_matter
from accel.package import Package
from accel.package.identity import ModelIdentity, model_identity
from accel.text import load_tokenizer

# What a row that is too long, or whose file was out of reach, needs in order to pass when it is retried.
_REMEDIES = ("--truncate", "--max-model-len", "--media-folder")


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


def check_settings(output: str, old: dict[str, Any], new: dict[str, Any], retrying: bool) -> None:
    def shown(value: Any) -> str:
        return "unset" if value is None else f"{json.dumps(value, ensure_ascii=False):.200}"

    differences = [
        f"{name} was {shown(old.get(name))} and is now {shown(new.get(name))}" if name[0] == "-" else f"{name} changed"
        for name in old | new
        if old.get(name) != new.get(name) and not (retrying and name in _REMEDIES)
    ]
    if differences:
        raise RequestError(
            f"{output} belongs to another job: {'; '.join(differences)}. "
            f"Run it as before, choose another output, {AFRESH}"
        )


def check_rows(
    name: str, output: str, rows: Iterable[Row], digests: Iterable[bytes], statuses: bytearray, retrying: bool
) -> None:
    """When errors are retried, a row that has no good result may have been mended."""
    advice = f"Restore the input, choose another output, {AFRESH}"
    count, stored = 0, iter(digests)
    for count, row in enumerate(rows, 1):
        if next(stored, None) in (None, row_digest(row)):
            continue
        if statuses[count - 1] == DONE:
            raise RequestError(f"{name}, {row.place}: the input changed since {output} got this row's result. {advice}")
        if not retrying:
            raise RequestError(
                f"{name}, {row.place}: the input changed since {output} was begun. "
                f"If you mended a bad row, pass --retry-errors. {advice}"
            )
    if count != len(statuses):
        raise RequestError(
            f"{name}: the input changed since {output} was begun: "
            f"it had {len(statuses):,} rows and has {count:,}. {advice}"
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
