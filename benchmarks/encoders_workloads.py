"""The clips, prompts and texts of encoders.py. They are seeded and all different, so no cache helps an engine."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

RATE = 16_000
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg")
LONGEST_CLIP = 29  # seconds, so that each is one window

WHO = "The farmer|A young engineer|Our neighbour|The museum guide|My sister|The old captain|A tired nurse|The mayor"
DID = "repaired|painted|sold|photographed|inspected|borrowed|described|cleaned|measured|found"
WHAT = (
    "the wooden bridge|a small boat|two bicycles|the kitchen window|an antique clock|the village school|a red tractor"
)
WHEN = "on Monday|before sunrise|last winter|after the storm|during the holidays|at the end of May|three years ago"
WHY = "|||because nobody else had time|although it was raining|while the children were asleep|and then went home"
TASKS = (
    "Translate English to German: {}",
    "Translate English to French: {}",
    "Summarize: {}",
    "{} Write a question about this text.",
    "Continue the story. {}",
)


def clips(count: int, folder: Path) -> list[np.ndarray]:
    """Mono clips at 16 kHz: one to five pieces of the folder's recordings, at their own gains, between pauses."""
    from accel.media.audio import open_audio

    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in AUDIO_SUFFIXES)
    if not paths:
        raise SystemExit(f"{folder} has no audio; give a folder of recorded speech with --media")
    recordings = [np.concatenate(list(open_audio(path).blocks(RATE))) for path in paths]
    random = np.random.default_rng(0)

    def piece() -> np.ndarray:
        recording = recordings[random.integers(len(recordings))]
        length = min(int(len(recording) * random.uniform(0.7, 1)), 6 * RATE)
        start = random.integers(len(recording) - length + 1)
        pause = np.zeros(int(RATE * random.uniform(0.1, 0.6)))
        return np.concatenate([pause, recording[start : start + length] * random.uniform(0.4, 1)])

    joined = (np.concatenate([piece() for _ in range(random.integers(1, 6))]) for _ in range(count))
    return [clip[: LONGEST_CLIP * RATE].astype(np.float32) for clip in joined]


def prompts(count: int) -> list[str]:
    """Instructions about passages of 1 to 16 sentences."""
    random = np.random.default_rng(1)

    def prompt() -> str:
        sentences = round(np.exp(random.uniform(0, np.log(16))))
        return str(random.choice(TASKS)).format(_passage(random, sentences))

    return _distinct(count, prompt)


def texts(count: int) -> list[str]:
    """Mostly a sentence or a few, with a long tail of paragraphs."""
    random = np.random.default_rng(2)
    return _distinct(count, lambda: _passage(random, max(round(random.lognormal(0.7, 0.9)), 1)))


def _passage(random: np.random.Generator, sentences: int) -> str:
    def sentence() -> str:
        return " ".join(random.choice(part.split("|")) for part in (WHO, DID, WHAT, WHEN, WHY)).strip() + "."

    return " ".join(sentence() for _ in range(sentences))


def _distinct(count: int, draw: Callable[[], str]) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[draw()] = None
    return list(found)
