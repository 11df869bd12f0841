"""From a window's tokens to spans, and from segments to cues."""

import pytest

from accel.media.languages import language_code
from accel.media.segments import Segment, split_window
from accel.media.subtitles import as_srt, as_vtt


def segment(start, end, text):
    return Segment(0, 0, start, end, text, [], 0.0, 0.0, 1.0, 0.0)


@pytest.mark.parametrize(
    ("tokens", "times", "resume"),
    [
        ([100, 1, 150], [(0, 50)], None),
        ([110, 1, 2], [(0, None)], None),
        ([100, 1, 150, 160, 2, 190], [(0, 50), (60, 90)], None),
        ([105, 1, 150, 160, 2], [(5, 50), (60, None)], 50),
        ([100, 1, 150, 150], [(0, 50), (50, None)], 50),
        ([100], [(0, None)], None),
        ([], [(0, None)], None),
    ],
)
def test_a_window_parts_between_adjacent_timestamps(tokens, times, resume):
    spans, found = split_window(tokens, first_timestamp=100)
    assert ([(span.start, span.end) for span in spans], found) == (times, resume)
    assert [token for span in spans for token in span.tokens] == tokens


def test_cues_are_numbered_and_timed():
    segments = [segment(0, 59.9996, " Buenos días,"), segment(60, 61, " "), segment(36061.02, 36061.02, " 2 < 3")]
    assert as_srt(segments) == (
        "1\n00:00:00,000 --> 00:01:00,000\nBuenos días,\n\n2\n10:01:01,020 --> 10:01:01,021\n2 < 3\n\n"
    )
    assert as_vtt(segments) == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nBuenos días,\n\n10:01:01.020 --> 10:01:01.021\n2 &lt; 3\n\n"
    )


def test_what_was_said_stays_text():
    said = [segment(0, 1, "<b>a</b> & {\\an8}\r\n\n2\u20280:01 --> 0:02\0")]
    assert as_vtt(said).splitlines()[3:] == ["&lt;b&gt;a&lt;/b&gt; &amp; {\\an8} 2 0:01 --&gt; 0:02", ""]
    assert as_srt(said).replace("\u2060", "_").splitlines()[2:] == ["<_b>a<_/b> & {_\\an8} 2 0:01 --_> 0:02", ""]


def test_a_language_has_several_spellings():
    assert {language_code(name) for name in ("ht", "HT", "Haitian Creole", "<|ht|>")} == {"ht"}
