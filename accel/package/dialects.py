"""Reads any dialect of `inference_metadata.yaml` into the one typed `Manifest`."""

from __future__ import annotations

import logging
import os
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from accel.errors import PackageError, UnsupportedError
from accel.package.documents import read_yaml
from accel.package.facts import SpecialTokens
from accel.package.manifest import Manifest
from accel.package.stages import Stages, check_strategy, with_stages
from accel.package.validation import contracts, validate, validate_io

logger = logging.getLogger(__name__)

NEWEST_VERSION = (1, 8)


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Reads and validates a manifest. No other file is opened."""
    source = str(path)
    document = _without_nulls(read_yaml(Path(path)))
    version = _version(document.get("schema_version", "v1"), source)
    if "source" in document:
        raise PackageError(f"{source}: unknown field `source`")
    document.pop("kv_cache", None)  # the flat dialect repeats the dtype of the graph's cache ports here
    if isinstance(profiles := document.get("profiles"), dict):
        document["profiles"] = {k: v for k, v in profiles.items() if section(v, "requirement") != "ignorable"}
    tokens = section(document, "package", "tokenizer", "special_tokens")
    if isinstance(tokens, dict):
        if version < (1, 2) and not tokens.keys().isdisjoint(SpecialTokens.__struct_fields__):
            raise _too_new(source, "package.tokenizer.special_tokens", "a token given by its id alone", "v1.2")
        document["package"]["tokenizer"]["special_tokens"] = _special_tokens(tokens)
    if section(document, "pipeline", "models") is not None and section(document, "pipeline", "workflow") is None:
        return _read_stages(document, source)
    manifest = typed(document | {"source": source}, Manifest, source)
    _check_version(manifest, version)
    validate(manifest)
    return manifest


def _read_stages(document: dict[str, Any], source: str) -> Manifest:
    pipeline = document.pop("pipeline")
    check_strategy(pipeline.get("strategy"), source)
    if section(document, "preprocessing", "image") is not None:
        # Here no step runs the program: it repeats preprocessor_config.json, which the exporter puts beside it.
        logger.info("%s: preprocessing.image is set aside for the package's processor settings", source)
        del document["preprocessing"]["image"]
    manifest = typed(document | {"source": source}, Manifest, source)
    manifest = with_stages(manifest, typed(pipeline, Stages, source, "pipeline"))
    validate_io(manifest)
    return manifest


def typed(value: Any, kind: Any, source: str, path: str = "") -> Any:
    """`value`, found at `path`, as a `kind`, or an error with the path of the innermost part that does not fit."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        path, problem = _innermost(value, kind, path, str(error))
        raise PackageError(f"{source}: {f'{path}: ' if path else ''}{problem}") from None


def _innermost(value: Any, kind: Any, path: str, problem: str) -> tuple[str, str]:
    # msgspec's own paths write every key of a mapping as [...], which hides the one thing that the reader needs.
    for step, part, part_kind in _parts(value, kind):
        try:
            msgspec.convert(part, part_kind)
        except msgspec.ValidationError as error:
            return _innermost(part, part_kind, f"{path}{step}".lstrip("."), str(error))
    problem = problem.replace("Object contains unknown", "unknown").replace("Object missing", "missing")
    problem = problem.replace("Invalid enum value", "unknown value").replace(" - at `$.kind`", " for `kind`")
    return path, problem[0].lower() + problem[1:]


def _parts(value: Any, kind: Any) -> Iterator[tuple[str, Any, Any]]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    record = getattr(kind, "__struct_config__", None)
    if origin in (types.UnionType, typing.Union):
        for member in arguments:
            yield from _parts(value, member)
    elif origin is tuple and isinstance(value, list):
        yield from ((f"[{index}]", item, arguments[0]) for index, item in enumerate(value))
    elif origin is dict and isinstance(value, dict):
        yield from ((f".{key}", item, arguments[1]) for key, item in value.items())
    elif record and isinstance(value, dict) and record.tag in (None, value.get("kind")):
        present = (field for field in msgspec.structs.fields(kind) if field.encode_name in value)
        yield from ((f".{field.encode_name}", value[field.encode_name], field.type) for field in present)


def _without_nulls(value: Any) -> Any:
    """A field that is null is a field left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def section(document: Any, *keys: str) -> Any:
    """The value under `keys`, or None where the document has another shape."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _special_tokens(tokens: dict[str, Any]) -> dict[str, Any]:
    """Rewrites v1's `eos: {id, content}` as v1.2's `eos_token_id: [id]`. In v1 the names are free."""
    ids = {name: value for name, value in tokens.items() if section(value, "id") is None}
    for name in tokens.keys() - ids.keys():
        if f"{name}_token_id" in SpecialTokens.__struct_fields__:
            ids[f"{name}_token_id"] = tokens[name]["id"]
    if isinstance(ids.get("eos_token_id"), int):
        ids["eos_token_id"] = [ids["eos_token_id"]]
    return ids


def _version(text: Any, source: str) -> tuple[int, int]:
    match = re.fullmatch(r"v?([0-9]{1,9})(?:\.([0-9]{1,9}))?", str(text))
    if match is None:
        raise PackageError(f"{source}: schema_version: {text!r} is not a version such as v1 or v1.2")
    version = int(match[1]), int(match[2] or 0)
    if not (1, 0) <= version <= NEWEST_VERSION:
        newest = ".".join(map(str, NEWEST_VERSION))
        raise UnsupportedError(f"{source}: schema_version: accel reads v1 to v{newest}, not {text}")
    return version


def _check_version(manifest: Manifest, version: tuple[int, int]) -> None:
    if manifest.pipeline is None:
        return
    source, workflow = manifest.source, manifest.workflow
    if version < (1, 2):
        for name in workflow.inputs_with_role("eos_token_ids", "eos_token_lengths"):
            raise _too_new(source, f"pipeline.workflow.inputs.{name}.role", "an EOS role", "v1.2")
    if version < (1, 1):
        for name, component in workflow.components.items():
            if component.batch_capacity is not None:
                raise _too_new(source, f"pipeline.workflow.components.{name}", "batch_capacity", "v1.1")
        for path, contract in contracts(workflow):
            if contract.padding is not None:
                raise _too_new(source, path, "padding", "v1.1")


def _too_new(source: str, path: str, what: str, version: str) -> PackageError:
    return PackageError(f"{source}: {path}: {what} needs schema_version {version} or later")
