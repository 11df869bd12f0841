"""Where a request's media comes from: a data URL, or a file under a folder that the user names. Nothing is fetched."""

from __future__ import annotations

import base64
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from accel.errors import RequestError, naming

MAX_DATA_BYTES = 128 << 20  # held in memory
MAX_FILE_BYTES = 4 << 30  # left on disk; the most that a WAV file can hold

_SCHEME = re.compile(r"(data|file):|([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_FOLDER_OPTION = "allowed_local_media_path (--allowed-local-media-path)"


def read_media(source: object, folder: Path | None, what: str) -> bytes | Path:
    """The bytes of a data URL, or the real path of a regular file under `folder`. `what` begins each error's message.

    A file is named by a `file://` URL, an absolute path, or a path relative to `folder`.
    """
    with naming(what):
        if isinstance(source, os.PathLike):
            return _file(os.fsdecode(source), folder)
        if not isinstance(source, str) or not source.strip():
            raise RequestError(f"expected a data URL or the path of a file, got {source!r:.60}")
        scheme = _SCHEME.match(source)
        if scheme is None:
            return _file(source, folder)
        if scheme[2]:
            raise RequestError(f"accel fetches no URL, and this is {source!r:.80}; give a data URL or a local file")
        if scheme[1].lower() == "data":
            return _data(source)
        return _file(_path_in_url(source), folder)


def media_folder(folder: str | os.PathLike[str] | None) -> Path | None:
    """The real path of the folder that the user lets requests read from. As in vLLM, an empty name means none."""
    if folder is None or folder == "":
        return None
    if not isinstance(folder, str | os.PathLike) or not os.path.isdir(os.path.expanduser(folder)):
        raise RequestError(f"{_FOLDER_OPTION}: {str(folder)!r:.200} is not a folder")
    return Path(os.path.realpath(os.path.expanduser(folder)))


def _data(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise RequestError(f"a data URL has the form data:TYPE;base64,DATA, and this is {url!r:.60}")
    is_base64 = header.lower().endswith(";base64")
    if len(payload) > (MAX_DATA_BYTES * 4 // 3 if is_base64 else MAX_DATA_BYTES):
        raise RequestError(f"the data URL holds more than the limit of {MAX_DATA_BYTES >> 20} MiB; use a file")
    try:
        data = unquote_to_bytes(payload)
        if is_base64:
            digits = b"".join(data.split()).rstrip(b"=")  # some encoders wrap lines, and some do not pad
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise RequestError(f"the data URL cannot be decoded: {error}") from None
    if not data:
        raise RequestError("the data URL is empty")
    return data


def _path_in_url(url: str) -> str:
    path = url[len("file:") :]
    if path.startswith("//"):
        host, slash, rest = path[2:].partition("/")
        if host.lower() not in ("", "localhost"):
            raise RequestError(f"{url!r:.200} names the host {host!r:.60}; write file:///absolute/path")
        path = slash + rest
    return unquote(path, errors="surrogateescape")


def _file(name: str, folder: Path | None) -> Path:
    shown = f"{name!r:.200}"
    if folder is None:
        raise RequestError(f"{shown} is not a data URL; to read files, name their folder with {_FOLDER_OPTION}")
    root = Path(os.path.realpath(folder))
    try:
        path = Path(os.path.realpath(root / name))
        if not path.is_relative_to(root):  # before the file is looked at, so that no error tells of what is outside
            raise RequestError(f"{shown} leads outside the media folder {root}")
        status = path.stat()
    except RequestError:
        raise
    except OSError as error:
        raise RequestError(f"{shown} cannot be read from {root}: {error.strerror}") from None
    except ValueError:
        raise RequestError(f"{shown} is not a valid path") from None
    if not stat.S_ISREG(status.st_mode):
        raise RequestError(f"{path} is not a regular file")
    if status.st_size == 0:
        raise RequestError(f"{path} is empty")
    if status.st_size > MAX_FILE_BYTES:
        raise RequestError(f"{path} has {status.st_size:,} bytes, over the limit of {MAX_FILE_BYTES >> 30} GiB")
    return path
