"""A package's YAML and JSON documents, as plain values of bounded size."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from accel.errors import PackageError

MAX_MANIFEST_BYTES = 16 << 20
MAX_CONFIG_BYTES = 256 << 20  # a tokenizer.json reaches tens of megabytes
MAX_NESTING = 100
MAX_VALUES = 2_000_000  # counting an alias as all that it stands for

# YAML 1.2, in which `no` and `on` are words and `1e-6` is a number; PyYAML's own resolver is for 1.1.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS |= {spell(word): value for word, value in _WORDS.items() for spell in (str.upper, str.title)}
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_TEXT_FIELDS = ("version", "schema_version")  # where 1.10 is not 1.1


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in which NaN and Infinity may stand: configs written from Python have them."""
    try:
        document = json.loads(_read_text(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise PackageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise PackageError(f"{path} must hold a JSON object, not a {type(document).__name__}")
    return document


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping of plain values. Keys are always strings; tags and duplicate keys are refused."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    text = _read_text(path, MAX_MANIFEST_BYTES)
    try:
        document = _Builder(path, loader(text)).document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            raise PackageError(f"{path} is not valid YAML: {error}") from None
        line = "".join(text.splitlines()[mark.line : mark.line + 1])[:80]  # quoted, so that a tab shows
        raise PackageError(f"{path}, line {mark.line + 1}: {getattr(error, 'problem', '')}: {line!r}") from None
    if not isinstance(document, dict):
        raise PackageError(f"{path} is empty" if document is None else f"{path} must hold a YAML mapping")
    return document


def _read_text(path: Path, limit: int) -> str:
    try:
        if not path.is_file():
            raise PackageError(f"{path}: no such file")
        if path.stat().st_size > limit:
            raise PackageError(f"{path} is larger than the limit of {limit >> 20} MiB")
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # YAML marks UTF-8, UTF-16 and UTF-32 as JSON does
    except OSError as error:
        raise PackageError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PackageError(f"{path}, line {line}: the text is not {error.encoding}; save the file as UTF-8") from None


class _Builder:
    """Builds values from the parser's events, so that the limits hold before anything large exists."""

    def __init__(self, path: Path, parser: Any) -> None:
        self.path, self.parser = path, parser
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many values it holds, and its height
        self.count = 0
        self.deepest = 0

    def error(self, event: Any, problem: str) -> PackageError:
        return PackageError(f"{self.path}, line {event.start_mark.line + 1}: {problem}")

    def document(self) -> Any:
        document = None
        while not isinstance(event := self.parser.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent) and (value := self.value(0)) is not None:
                if document is not None:
                    raise self.error(event, "a second document begins; a manifest is one")
                document = value
        return document

    def value(self, depth: int, as_text: bool = False) -> Any:
        event = self.parser.get_event()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"the alias *{event.anchor} is undefined, or is inside its own anchor")
            value, count, height = self.anchors[event.anchor]
            self.charge(event, count, depth + height)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self.error(event, f"the tag {event.tag} is not allowed")
        count, deepest, self.deepest = self.count, self.deepest, depth
        self.charge(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if as_text or event.style or event.tag else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not self.ends(yaml.SequenceEndEvent):
                value.append(self.value(depth + 1))
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - count, self.deepest - depth
        self.deepest = max(self.deepest, deepest)
        return value

    def mapping(self, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        while not self.ends(yaml.MappingEndEvent):
            event = self.parser.peek_event()
            key = self.value(depth, as_text=True)
            if not isinstance(key, str):
                raise self.error(event, "a key must be a string")
            if key in entries:
                raise self.error(event, f"the key '{key}' appears twice")
            value = self.value(depth, as_text=key in _TEXT_FIELDS)
            if key != "<<":
                entries[key] = value
                continue
            for parent in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise self.error(event, "'<<' merges mappings only")
                inherited |= parent
        return inherited | entries

    def ends(self, kind: type) -> bool:
        return bool(self.parser.check_event(kind) and self.parser.get_event())

    def charge(self, event: Any, count: int, depth: int) -> None:
        self.count, self.deepest = self.count + count, max(self.deepest, depth)
        if depth > MAX_NESTING:
            raise self.error(event, f"values nest more than {MAX_NESTING} deep")
        if self.count > MAX_VALUES:
            raise self.error(event, f"the document has more than {MAX_VALUES:,} values once its aliases are expanded")


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _WORDS.get(text, text)
