"""A manifest's audio preprocessing program, read and checked: which transform reads which, and with what settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from accel.errors import PackageError, UnsupportedError, naming
from accel.media.audio import MAX_RATE, MIN_RATE
from accel.media.mel import MelSettings, mel_settings
from accel.package import Package
from accel.package.dialects import typed
from accel.package.facts import Record
from accel.package.manifest import Manifest, MediaOutput

MAX_SAMPLES = 2**24  # that a program holds at once

Kind = Literal["file", "samples", "features", "sample count", "frame count", "mask"]  # "file" is still undecoded

_Count = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
_Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]

_OTHER_FIELDS = {"sampling_rate": "sample_rate", "target_samples": "target_length"}  # as some exporters spell them
_OTHER_OPS = {"log_mel_spectrogram": "log_mel", "emit_sample_lengths": "emit_valid_samples"}
_WAVE: tuple[Kind, ...] = ("file", "samples")
# What each transform may read, what it makes if that is of another kind, and the settings that it needs.
_OPS: dict[str, tuple[tuple[Kind, ...], Kind | None, tuple[str, ...]]] = {
    "decode": ((), "file", ()),
    "downmix": (_WAVE, None, ()),
    "resample": (("file",), None, ("sample_rate",)),
    "rescale": (_WAVE, "samples", ("scale",)),
    "zero_mean_unit_variance": (_WAVE, "samples", ()),
    "pad": (_WAVE, "samples", ()),
    "trim": (_WAVE, "samples", ("target_length",)),
    "log_mel": (_WAVE, "features", ("num_mel_bins",)),
    "normalize": (("features",), None, ()),
    "emit_valid_samples": (_WAVE, "sample count", ()),
    "emit_valid_frames": ((*_WAVE, "features"), "frame count", ()),
    "emit_validity_mask": ((*_WAVE, "features"), "mask", ()),
}
_MODES = {"pad": ("right", "left", "fixed_window"), "trim": ("right",), "normalize": ("whisper_log_mel",)}
_CONTENTS: dict[Kind, tuple[str, ...]] = {
    "file": ("waveform",),
    "samples": ("waveform",),
    "features": ("features", "audio_features"),
    "sample count": ("valid_samples", "sample_lengths", "valid_lengths"),
    "frame count": ("valid_frames", "frame_lengths", "valid_lengths"),
    "mask": ("validity_mask",),
}


class Transform(Record):
    op: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    mode: str | None = None
    channels: int = 1
    sample_rate: Annotated[int, Meta(ge=MIN_RATE, le=MAX_RATE)] | None = None
    scale: _Finite = 1.0
    epsilon: Annotated[float, Meta(gt=0, le=1e30)] = 1e-7
    target_length: _Count | None = None
    pad_value: _Finite = 0.0
    num_mel_bins: _Count = MelSettings.mel_bins
    n_fft: _Count = MelSettings.n_fft
    hop_length: _Count = MelSettings.hop_length
    win_length: _Count | None = None
    window: str = "hann"
    mel_scale: str = "slaney"


@dataclass(frozen=True)
class Step:
    transform: Transform
    reads: int | None  # the index of an earlier step
    kind: Kind
    rate: int | None  # None while it is the file's own
    mel: MelSettings | None = None  # of a log_mel, with no window of its own


@dataclass(frozen=True)
class AudioProgram:
    place: str  # for messages
    steps: tuple[Step, ...]
    outputs: tuple[tuple[MediaOutput, int], ...]  # each with the step that makes it


def read_audio_program(manifest: Manifest) -> AudioProgram:
    """Raises for a transform or a setting that accel does not run, by its name."""
    place = f"{manifest.source}: preprocessing.audio"
    if (program := manifest.preprocessing.audio) is None:
        raise PackageError(f"{place}: is missing, and the workflow has an audio adapter")
    steps: list[Step] = []
    names: dict[str, int] = {}
    for index, fields in enumerate(program.transforms):
        with naming(f"{place}.transforms[{index}]"):
            steps.append(_step(_transform(fields), steps, names))
        names |= dict.fromkeys(steps[-1].transform.outputs, index)
    for index, output in enumerate(program.outputs):
        if output.source not in names:
            raise PackageError(f"{place}.outputs[{index}].source: no transform makes '{output.source}'")
        if output.content not in (contents := _CONTENTS[steps[names[output.source]].kind]):
            problem = f"'{output.source}' is {contents[0]}, not {output.content}"
            raise PackageError(f"{place}.outputs[{index}].content: {problem}")
    return AudioProgram(place, tuple(steps), tuple((output, names[output.source]) for output in program.outputs))


def front_end(package: Package) -> MelSettings:
    """The settings of a speech encoder's input: those of the manifest's audio program, or else of the configs.

    Raises unless such a program is the log-mel of a fixed window, padded with silence.
    """
    if package.manifest.preprocessing.audio is None:
        return mel_settings(package.configs)
    program = read_audio_program(package.manifest)
    made = [index for _, index in program.outputs if program.steps[index].kind == "features"]
    chain = _chain(program, made[0]) if len(made) == 1 else []
    mel = next((step.mel for step in chain if step.mel), None)
    windows = [step.transform for step in chain if step.transform.op in ("pad", "trim")]
    lengths = {transform.target_length for transform in windows} - {None}
    is_plain = all(transform.mode != "left" and not transform.pad_value for transform in windows)
    is_plain &= not any(step.transform.op in ("rescale", "zero_mean_unit_variance") for step in chain)
    if mel is None or len(lengths) != 1 or not is_plain:
        raise UnsupportedError(
            f"{program.place}: is not the log-mel of one window padded with silence, so only accel.Workflow runs it"
        )
    with naming(program.place):
        return replace(mel, window_samples=lengths.pop() or 0)


def _chain(program: AudioProgram, index: int | None) -> list[Step]:
    """The step at `index` and those that lead to it."""
    chain = []
    while index is not None:
        chain.append(program.steps[index])
        index = chain[-1].reads
    return chain


def _transform(fields: dict[str, Any]) -> Transform:
    fields = {_OTHER_FIELDS.get(name, name): value for name, value in fields.items()}
    op = str(fields.get("op"))
    op = _OTHER_OPS.get(op, op)
    if (op, fields.get("mode")) == ("normalize", "zero_mean_unit_variance"):
        op = fields.pop("mode")
    if op not in _OPS:
        raise UnsupportedError(f"the audio transform '{op:.60}' is not supported")
    transform: Transform = typed(fields | {"op": op}, Transform, f"'{op}'")
    needed = ("target_length",) if transform.mode == "fixed_window" else _OPS[op][2]
    for name in (name for name in needed if name not in fields):
        raise PackageError(f"{name} is missing")
    if transform.mode is not None and transform.mode not in _MODES.get(op, ()):
        raise UnsupportedError(f"the {op} mode '{transform.mode:.60}' is not supported")
    for name, only in {"channels": 1, "window": "hann", "mel_scale": "slaney", "win_length": transform.n_fft}.items():
        if fields.get(name, only) != only:
            raise UnsupportedError(f"{name} is {fields[name]!r:.60}; only {only!r} is supported")
    return transform


def _step(transform: Transform, earlier: list[Step], names: dict[str, int]) -> Step:
    op = transform.op
    if op == "decode":
        return Step(transform, None, "file", None)
    if len(transform.inputs) > 1:
        raise PackageError(f"{op} takes one input")
    reads = names.get(transform.inputs[0], -1) if transform.inputs else len(earlier) - 1
    if reads < 0:
        raise PackageError(f"no earlier transform makes its input; a program begins with decode, not {op}")
    source = earlier[reads]
    takes, makes, _ = _OPS[op]
    if source.kind not in takes:
        raise UnsupportedError(f"{op} cannot follow {source.transform.op}")
    if op == "log_mel":
        mel = _mel(transform, source.rate)
        return Step(transform, reads, "features", mel.sample_rate, mel)
    return Step(transform, reads, makes or source.kind, transform.sample_rate if op == "resample" else source.rate)


def _mel(transform: Transform, input_rate: int | None) -> MelSettings:
    rate = transform.sample_rate or input_rate
    if rate is None:
        raise PackageError("sample_rate is missing, and no resample comes before it")
    if input_rate not in (None, rate):
        raise PackageError(f"sample_rate is {rate}, but its input is resampled to {input_rate}")
    shortest = max(transform.n_fft, transform.hop_length)
    return MelSettings(rate, transform.n_fft, transform.hop_length, transform.num_mel_bins, shortest, rate // 2)
