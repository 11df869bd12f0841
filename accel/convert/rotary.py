"""Rotary frequencies under each scaling of the Llama family, and the tables made from them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from accel.errors import PackageError, UnsupportedError

log = logging.getLogger(__name__)

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_TRAINED_CONTEXT = "original_max_position_embeddings"
_OUTER_SETTINGS = ("rope_theta", "partial_rotary_factor", "rope_interleaved", _TRAINED_CONTEXT)


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: np.ndarray  # (rotated channels / 2,), radians for each position
    positions: int  # the context for which they hold
    gain: float = 1.0  # multiplies both tables

    def table(self, function: np.ufunc) -> np.ndarray:
        """`np.cos` or `np.sin` of every angle: (positions, rotated channels / 2), float32."""
        # The angles are rounded to float32 because they were in training; far positions show the difference.
        angles = np.outer(np.arange(self.positions, dtype=np.float32), self.frequencies.astype(np.float32))
        return function(angles) * np.float32(self.gain)


class _Settings(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10000.0
    rope_type: str | None = None
    type: str = "default"  # the older name of rope_type
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    rope_interleaved: bool = False
    factor: _Positive | None = None
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)] | None = None
    attention_factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: list[_Positive] | None = None

    def required(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise ValueError(f"{name} is missing")
        return value


def read_rotary(config: Mapping[str, Any], head_size: int, positions: int, path: Path, is_partial: bool) -> Rotary:
    """Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, which replaced both in transformers 5."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise PackageError(f"{path}: rotary settings: expected an object, got {nested!r}")
    if any(isinstance(value, dict) for value in nested.values()):
        raise UnsupportedError(f"{path}: rotary settings that differ between layers are not supported")
    outer = {name: config[name] for name in _OUTER_SETTINGS if config.get(name) is not None}
    fields = outer | {name: value for name, value in nested.items() if value is not None}
    if _TRAINED_CONTEXT in outer:  # the one setting for which transformers prefers the outer value
        fields[_TRAINED_CONTEXT] = outer[_TRAINED_CONTEXT]
    try:
        settings = msgspec.convert(fields, _Settings)
    except msgspec.ValidationError as error:
        raise PackageError(f"{path}: rotary settings: {error}") from None

    kind = settings.rope_type or settings.type
    if kind not in _SCALINGS:
        raise UnsupportedError(f"{path}: rope_type is '{kind}'; accel converts {', '.join(_SCALINGS)}")
    if (settings.partial_rotary_factor != 1 and not is_partial) or settings.rope_interleaved:
        raise UnsupportedError(f"{path}: partial_rotary_factor and rope_interleaved are no part of this architecture")
    rotated = int(head_size * settings.partial_rotary_factor)
    if rotated % 2 or not rotated:
        raise PackageError(f"{path}: partial_rotary_factor rotates {rotated} channels, which must be an even number")
    frequencies = settings.rope_theta ** -(np.arange(0, rotated, 2) / rotated)
    try:
        rotary = _SCALINGS[kind](settings, frequencies, positions)
    except ValueError as error:
        raise PackageError(f"{path}: '{kind}' rotary settings: {error}") from None
    if kind in ("dynamic", "longrope"):
        log.warning(
            "%s: the context is limited to %d tokens, beyond which '%s' rotary scaling would make cached keys stale",
            *(path, rotary.positions, kind),
        )
    return rotary


def _unscaled(settings: _Settings, frequencies: np.ndarray, positions: int) -> Rotary:
    return Rotary(frequencies, positions)


def _linear(settings: _Settings, frequencies: np.ndarray, positions: int) -> Rotary:
    return Rotary(frequencies / settings.required("factor"), positions)


def _blend(frequencies: np.ndarray, factor: float, slowed: np.ndarray) -> np.ndarray:
    """Each frequency between itself (`slowed` <= 0) and itself over `factor` (`slowed` >= 1)."""
    return frequencies * (1 + np.clip(slowed, 0, 1) * (1 / factor - 1))


def _llama3(settings: _Settings, frequencies: np.ndarray, positions: int) -> Rotary:
    low, high = settings.required("low_freq_factor"), settings.required("high_freq_factor")
    turns = frequencies * (settings.original_max_position_embeddings or positions) / math.tau
    slowed = (high - turns) / (high - low) if high > low else turns < low
    return Rotary(_blend(frequencies, settings.required("factor"), slowed), positions)


def _yarn(settings: _Settings, frequencies: np.ndarray, positions: int) -> Rotary:
    original = settings.original_max_position_embeddings or positions
    factor = settings.factor or positions / original
    pairs = len(frequencies)

    def pair_making(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), settings.rope_theta)

    def magnitude(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(factor, 1))

    first, last = pair_making(settings.beta_fast), pair_making(settings.beta_slow)
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs) - first) / (last - first or 1e-3)
    if settings.mscale and settings.mscale_all_dim:
        gain = magnitude(settings.mscale) / magnitude(settings.mscale_all_dim)
    else:
        gain = magnitude(1)
    # Qwen's instructions switch YaRN on without raising max_position_embeddings.
    context = max(positions, int(original * factor))
    return Rotary(_blend(frequencies, factor, slowed), context, settings.attention_factor or gain)


def _longrope(settings: _Settings, frequencies: np.ndarray, positions: int) -> Rotary:
    original = settings.original_max_position_embeddings or positions
    divisors = settings.required("short_factor")
    if len(divisors) != len(frequencies):
        raise ValueError(f"short_factor has {len(divisors)} entries for {len(frequencies)} frequencies")
    gain = math.sqrt(1 + math.log(max(settings.factor or positions / original, 1), original))
    return Rotary(frequencies / np.array(divisors), min(original, positions), settings.attention_factor or gain)


_SCALINGS: dict[str, Callable[[_Settings, np.ndarray, int], Rotary]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,  # it starts to scale only past max_position_embeddings
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
