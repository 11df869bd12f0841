"""Decodes an audio file with libsndfile, and refuses one that it would read only in part."""

from __future__ import annotations

import functools
import importlib
import io
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accel.errors import RequestError, UnsupportedError

BLOCK_SECONDS = 10
MAX_BLOCK_VALUES = 2**20
_UNKNOWN_FRAMES = 2**63 - 1
_UNKNOWN_BYTES = 0x7FFF0000  # a program that writes to a pipe cannot go back to the header, and states this or more
_UNRECOGNISED = 1  # libsndfile's error code
# libsndfile reads what it can of a damaged file, and tells of the rest only in its log.
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_DAMAGE = re.compile(r"^(?:Ogg ?:.*(?:lacks an end-of-stream|reports a hole)|\*\*\* Calculated frame count).*", re.M)


def audio_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        raise UnsupportedError(f"reading it needs {name}: install accel with its `audio` extra") from None


@contextmanager
def open_sound(source: Path | bytes) -> Iterator[Any]:
    """A `soundfile.SoundFile` for reading from start to end. The format is told from the content, not the name."""
    soundfile = audio_library("soundfile")
    try:
        with _open_file(source) as file:
            # A descriptor keeps Python's callbacks, which would swallow Ctrl-C, out of the decoder.
            readable = file if isinstance(source, bytes) else file.fileno()
            with _forward_reader()(readable, closefd=False) as sound:
                _check_log(sound.extra_info)
                yield sound
    except soundfile.LibsndfileError as error:
        if error.code == _UNRECOGNISED:
            raise RequestError("it is not WAV, FLAC, MP3 or Ogg audio; ffmpeg converts other formats") from None
        raise RequestError(f"it is damaged or cut short ({error.error_string.strip('. ')})") from None
    except OSError as error:
        raise RequestError(error.strerror or str(error)) from None


def stated_frames(sound: Any) -> int:
    """The length that the header gives, or 0 if it gives none."""
    return 0 if sound.frames == _UNKNOWN_FRAMES else sound.frames


def block_frames(rate: int, channels: int) -> int:
    return min(BLOCK_SECONDS * rate, MAX_BLOCK_VALUES // channels)


def sound_blocks(sound: Any) -> Iterator[np.ndarray]:
    """The file's samples, as float32 arrays of (frames, channels). Raises at the end if some were missing."""
    step = block_frames(sound.samplerate, sound.channels)
    count = 0
    while len(block := sound.read(step, dtype="float32", always_2d=True)):
        count += len(block)
        yield block
    _check_log(sound.extra_info)
    if count < stated_frames(sound):
        found, stated = count / sound.samplerate, sound.frames / sound.samplerate
        raise RequestError(f"it is cut short: it has {found:.2f} s of the {stated:.2f} s that its header states")


@functools.cache
def _forward_reader() -> Any:
    class ForwardReader(audio_library("soundfile").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """soundfile would seek after each read, and a seek spoils the next frames of an MP3."""
            return False

    return ForwardReader


def _open_file(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        size = len(source)
    elif "\0" in str(source):
        raise RequestError("it is not a valid path")
    elif stat.S_ISREG((status := source.stat()).st_mode):
        size = status.st_size
    else:
        raise RequestError("it is not a regular file")
    if not size:
        raise RequestError("it is empty")
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _check_log(log: str) -> None:
    if chunk := _SHORT_CHUNK.search(log):
        stated, found = map(int, chunk.groups())
        if found < stated < _UNKNOWN_BYTES:
            raise RequestError(f"it is cut short: it has {found:,} of the {stated:,} bytes that its header states")
    if damage := _DAMAGE.search(log):
        raise RequestError(f"it is damaged or cut short ({damage[0].strip('*. ')})")
