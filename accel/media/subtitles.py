"""Segments as SubRip and WebVTT subtitles. What was said never becomes markup, a timing line or another cue."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator

from accel.media.segments import Segment

_WORD_JOINER = "\u2060"  # it has no width
_SUBRIP_MARKUP = re.compile(r"<(?=\s*[/A-Za-z])|\{(?=\\|[A-Za-z]:)|\\(?=[Nnh])|--(?=>)")


def as_srt(segments: Iterable[Segment]) -> str:
    """SubRip has no escapes, so an invisible character breaks up whatever a player would take for markup."""
    cues = []
    for number, (timing, text) in enumerate(_cues(segments, ","), start=1):
        plain = _SUBRIP_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", text)
        cues.append(f"{number}\n{timing}\n{plain}\n\n")
    return "".join(cues)


def as_vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{timing}\n{html.escape(text, quote=False)}\n\n" for timing, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def one_line(text: str) -> str:
    """`text` with a single space for each run of white space and control characters."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def _cues(segments: Iterable[Segment], decimal_mark: str) -> Iterator[tuple[str, str]]:
    for segment in segments:
        if text := one_line(segment.text):
            start = round(segment.start * 1000)
            end = max(round(segment.end * 1000), start + 1)  # a cue must last
            yield f"{_clock(start, decimal_mark)} --> {_clock(end, decimal_mark)}", text


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
