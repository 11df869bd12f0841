"""Decodes an audio file with libsndfile, and refuses one that it would read only in part."""

from __future__ import annotations

import functools
import importlib
import io
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accel.errors import RequestError, UnsupportedError

BLOCK_SECONDS = 10
MAX_BLOCK_VALUES = 2**20

_UNRECOGNISED = 1  # libsndfile's error code
_UNKNOWN_FRAMES = 2**63 - 1
_UNKNOWN_BYTES = 0x7FFF0000  # a program that writes to a pipe cannot go back to the header, and states this or more
_WAV_HEADER_BYTES = 44  # some programs count these among the samples
_MAX_UNREAD_BYTES = 4096
_CLOSING_TAGS = (b"APETAGEX", b"LYRICSBEGIN")
# libsndfile reads what it can of a damaged file, and tells of the rest only in its log.
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.M)
_DAMAGE = re.compile(r"^(?:Ogg ?:.*(?:lacks an end-of-stream|reports a hole)|\*\*\* Calculated frame count).*", re.M)


@dataclass(frozen=True)
class AudioFile:
    """An open file, to be read once from start to end."""

    file: BinaryIO
    decoder: Any  # a soundfile.SoundFile

    @property
    def rate(self) -> int:
        return self.decoder.samplerate

    @property
    def frames(self) -> int:
        """The length that the header gives, or 0 if it gives none."""
        return 0 if self.decoder.frames == _UNKNOWN_FRAMES else self.decoder.frames

    def blocks(self) -> Iterator[np.ndarray]:
        """The samples, as float32 arrays of (frames, channels). Raises at the end if any were missing."""
        decoder, count = self.decoder, 0
        step = block_frames(self.rate, decoder.channels)
        while len(block := decoder.read(min(step, decoder.frames - count), dtype="float32", always_2d=True)):
            count += len(block)
            yield block
        _check_log(decoder.extra_info)
        found, stated = count / self.rate, self.frames / self.rate
        if found < stated:
            raise RequestError(f"it is cut short: it has {found:.2f} s of the {stated:.2f} s that its header states")
        if self.frames and decoder.format in ("FLAC", "MP3", "OGG"):
            unread = self.file.read(_MAX_UNREAD_BYTES)
            if len(unread) == _MAX_UNREAD_BYTES and not unread.startswith(_CLOSING_TAGS):
                raise RequestError(
                    f"it goes on after the {stated:.2f} s that its header states, as files joined end to end do; "
                    "give the parts, or encode it again"
                )


@contextmanager
def open_file(source: Path | bytes) -> Iterator[AudioFile]:
    """Opens a file for decoding. The format is told from its content, and not from its name."""
    soundfile = audio_library("soundfile")
    try:
        with ExitStack() as stack:
            file = stack.enter_context(_open_bytes(source))
            readable: BinaryIO | int
            if _find_mp3_without_length(file):  # of a file, libsndfile would guess the length and stop there
                readable = stack.enter_context(_piped(file))
            else:  # a descriptor keeps Python's callbacks, which swallow Ctrl-C, out of the decoder
                readable = file if isinstance(source, bytes) else file.fileno()
            decoder = stack.enter_context(_forward_decoder()(readable, closefd=False))
            _check_log(decoder.extra_info)
            yield AudioFile(file, decoder)
    except soundfile.LibsndfileError as error:
        if error.code == _UNRECOGNISED:
            raise RequestError("it is not WAV, FLAC, MP3 or Ogg audio; ffmpeg converts other formats") from None
        raise RequestError(f"it is damaged or cut short (libsndfile: {error.error_string.strip('. ')})") from None
    except OSError as error:
        raise RequestError(error.strerror or str(error)) from None


def audio_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        raise UnsupportedError(f"reading it needs {name}: install accel with its `audio` extra") from None


def block_frames(rate: int, channels: int) -> int:
    return min(BLOCK_SECONDS * rate, MAX_BLOCK_VALUES // channels)


@functools.cache
def _forward_decoder() -> Any:
    class ForwardDecoder(audio_library("soundfile").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """soundfile would seek after each read, and a seek spoils the next frames of an MP3."""
            return False

    return ForwardDecoder


def _open_bytes(source: Path | bytes) -> BinaryIO:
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
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb", buffering=0)


def _find_mp3_without_length(file: BinaryIO) -> bool:
    """Moves to the first frame of an MP3 that has no Xing or Info header, or else to the start of the file."""
    start, head = 0, file.read(64)
    if head.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
        file.seek(start)
        head = file.read(64)
    is_frame = int.from_bytes(head[:2]) >> 5 == 0x7FF
    found = is_frame and b"Xing" not in head and b"Info" not in head
    file.seek(start if found else 0)
    return found


@contextmanager
def _piped(file: BinaryIO) -> Iterator[int]:
    """The descriptor of a pipe that gives the rest of `file`."""
    read_end, write_end = os.pipe()

    def feed() -> None:
        with suppress(BrokenPipeError), open(write_end, "wb") as pipe:
            shutil.copyfileobj(file, pipe)

    feeder = threading.Thread(target=feed, name="accel-audio", daemon=True)
    feeder.start()
    try:
        yield read_end
    finally:
        os.close(read_end)
        feeder.join()


def _check_log(log: str) -> None:
    if chunk := _SHORT_CHUNK.search(log):
        stated, found = map(int, chunk.groups())
        if found + _WAV_HEADER_BYTES < stated < _UNKNOWN_BYTES:
            raise RequestError(f"it is cut short: it has {found:,} of the {stated:,} bytes that its header states")
    if damage := _DAMAGE.search(log):
        raise RequestError(f"it is damaged or cut short (libsndfile: {damage[0].strip('*. ')})")
