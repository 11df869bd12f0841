"""Files, folders and globs as one series of records, in an order that is the same on every machine."""

from __future__ import annotations

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel.errors import RequestError
from accel.reader.records import Record, Wanted
from accel.reader.source import Source, check_format, named_format, open_file, open_source

log = logging.getLogger(__name__)

_NOT_DATA = (".", "_", "~$")  # how hidden files begin, and those that Spark and Excel keep beside data


class Sources:
    """The records of several files, numbered throughout. One file is open at a time."""

    def __init__(self, name: str, paths: Sequence[str], form: str | None, encoding: str | None, wanted: Wanted) -> None:
        self.name = name
        self._sources = []
        for path in paths:
            with open_file(path) as file:
                self._sources.append(Source(path, file, form, encoding, wanted))
        self.formats = {source.format for source in self._sources}

    def __iter__(self) -> Iterator[Record]:
        number = 0
        for source in self._opened():
            name = os.fsencode(source.name).decode(errors="backslashreplace")  # a file's name may not be Unicode
            for record in source:
                number += 1
                record.file, record.number_in_file, record.number = name, record.number, number
                yield record

    def arrow_schemas(self) -> list[Any]:
        return [schema for source in self._opened() for schema in source.arrow_schemas()]

    def arrow_batches(self) -> Iterator[Any]:
        for source in self._opened():
            yield from source.arrow_batches()

    def _opened(self) -> Iterator[Source]:
        for source in self._sources:
            with open_file(source.name) as source.file:
                yield source


@contextmanager
def open_inputs(
    names: Sequence[str],
    form: str | None,
    encoding: str | None,
    wanted: Wanted,
    scratch: Path | None = None,
    left_out: Sequence[str] = (),
) -> Iterator[Source | Sources]:
    """As `open_source`, for one name or more. No folder or glob finds what is `left_out`, or lies in it."""
    if len(names) == 1 and not (os.path.isdir(names[0]) or _is_glob(names[0])):
        with open_source(names[0], form, encoding, wanted, scratch) as source:
            yield source
        return
    check_format(form)
    own = [Path(os.path.realpath(name)) for name in left_out]
    paths = [path for name in names for path in _find(name, form, own)]
    whole = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
    if not paths:
        raise RequestError(f"{whole}: these are the job's own files")
    log.info("%s: reading %s files, from %s to %s", whole, f"{len(paths):,}", paths[0], paths[-1])
    yield Sources(whole, paths, form, encoding, wanted)


def _is_glob(name: str) -> bool:
    return glob.escape(name) != name and not os.path.lexists(name)


def _find(name: str, form: str | None, own: Sequence[Path]) -> list[str]:
    def is_input(path: str) -> bool:
        return not any(map(Path(os.path.realpath(path)).is_relative_to, own))

    if os.path.isdir(name):
        return _with_rows(name, _sorted(list(filter(is_input, _walk(name)))), form)
    if _is_glob(name):
        found = [path for path in glob.glob(name, recursive=True) if not os.path.isdir(path) and is_input(path)]
        if not found:
            raise RequestError(f"{name}: no file matches")
        return _sorted(found)
    if not is_input(name):  # the shell has expanded a glob
        return []
    if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
        raise RequestError(f"{name}: standard input or a pipe must be the only input")
    return [name]


def _sorted(paths: list[str]) -> list[str]:
    return sorted(paths, key=lambda path: Path(path).parts)


def _walk(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise RequestError(f"{error.filename}: {error.strerror}")

    for folder, folders, files in os.walk(top, onerror=refuse):
        folders[:] = [name for name in folders if not (name.startswith(_NOT_DATA) or name.endswith(".resume"))]
        yield from (os.path.join(folder, name) for name in files if not name.startswith(_NOT_DATA))


def _with_rows(folder: str, paths: list[str], form: str | None) -> list[str]:
    """A folder's files of the given format, or else its tables and JSON, or else its texts. It logs the others."""
    formats = {path: named_format(path) for path in paths}
    if form is not None:
        chosen = [path for path in paths if formats[path] == form] or paths
    else:
        chosen = [path for path in paths if formats[path] not in (None, "text")]
        chosen = chosen or [path for path in paths if formats[path] == "text"]
    if not chosen:
        advice = ". Give others by a glob or with --format, and for media a file that lists them" if paths else ""
        raise RequestError(f"{folder} has no .jsonl, .json, .csv, .tsv, .parquet or .txt file{advice}")
    if skipped := sorted(formats.keys() - set(chosen)):
        more = f" and {len(skipped) - 1:,} more" if len(skipped) > 1 else ""
        log.warning("%s: skipping %s%s; a glob chooses files of any name", folder, skipped[0], more)
    return chosen
