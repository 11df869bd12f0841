"""Reads a LoRA adapter: a PEFT folder, or one of onnxruntime's `.onnx_adapter` files."""

from __future__ import annotations

import hashlib
import logging
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from accel.errors import PackageError, UnsupportedError, naming
from accel.package.dialects import typed
from accel.package.documents import read_json
from accel.package.files import FileState
from accel.package.safetensors_file import read_header
from accel.package.tensors import element_type

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Keys of a PEFT config that say how it was trained, or what the tensors' names say too. Any other must be unset.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    "merge_weights",
}
_LEAVE_THE_BASE = True, False, "gaussian", "eva", "orthogonal"  # of `init_lora_weights`
_AFTER_THE_MODULE = re.compile("MatMul|Gemm|weight|lora_[AB]$|base_layer$")
_BESIDE_THE_DECODER = re.compile(r"\b(vision_\w+|visual|audio_\w+|\w*projector|mtp)\.")
_IN_AN_ENCODER = re.compile(r"\bencoder\.")


class Factors(NamedTuple):
    """A module's output gains `x @ down.T @ up`. Both are float32."""

    down: np.ndarray  # (rank, in)
    up: np.ndarray  # (rank, out), scaled


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path
    modules: dict[str, Factors]  # by `module_of`
    digest: bytes  # 16 bytes, of what it computes
    encoder_module: str | None = None  # one whose full name says "encoder", which some decoders call their layers too

    @property
    def rank(self) -> int:
        return max(len(factors.down) for factors in self.modules.values())


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    r: Annotated[int, msgspec.Meta(ge=1)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(ge=1)]] | None = None
    alpha_pattern: dict[str, float] | None = None


def module_of(name: str) -> str | None:
    """The module that a tensor or a node is named after, from its layer's number on: `3.self_attn.q_proj`."""
    words = re.split("[./]+", name)
    first = next((index for index, word in enumerate(words) if word.isdecimal()), len(words))
    last = next((index for index in range(first, len(words)) if _AFTER_THE_MODULE.match(words[index])), len(words))
    return ".".join(words[first:last]) if last > first + 1 else None


def adapter_files(path: Path) -> dict[Path, FileState]:
    """The files of the adapter at `path`, which may also name either file of a PEFT folder."""
    try:
        return {file: FileState.of(file.stat()) for file in _files(path)}
    except OSError as error:
        raise PackageError(f"{path} cannot be read: {error.strerror}") from None


def _files(path: Path) -> list[Path]:
    folder = path.parent if path.name in (CONFIG, WEIGHTS) else path
    if not path.exists():
        raise PackageError(f"{path}: no such file or folder; an adapter is a PEFT folder or an .onnx_adapter file")
    if not folder.is_dir():
        return [path]
    if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
        hint = "; save adapter_model.bin as safetensors first" if (folder / "adapter_model.bin").exists() else ""
        raise PackageError(f"{folder}: has no {missing[0]}, so it is not a PEFT adapter{hint}")
    return [folder / CONFIG, folder / WEIGHTS]


def read_adapter(path: Path) -> Adapter:
    files = list(adapter_files(path))
    modules: dict[str, Factors] = {}
    beside, encoder_module = [], None
    for name, factors in _peft(*files) if len(files) > 1 else _onnx_adapter(path):
        if _BESIDE_THE_DECODER.search(name):
            beside.append(name)
            continue
        module = module_of(name)
        if module is None or module in modules:
            raise UnsupportedError(f"{files[-1]}: '{name}' is not a projection in a layer of the decoder")
        if not all(np.isfinite(factor).all() for factor in factors):
            raise PackageError(f"{files[-1]}: '{name}' holds values that are not finite")
        if len(factors.down):
            modules[module] = factors
            encoder_module = name if _IN_AN_ENCODER.search(name) else encoder_module
    if not modules:
        raise PackageError(f"{files[-1]}: holds no LoRA factors for a decoder")
    if beside:
        log.warning("%s: %d modules, such as %s, are not the decoder's and go unused", path, len(beside), beside[0])
    digest = hashlib.blake2b(digest_size=16)
    for module, (down, up) in sorted(modules.items()):
        digest.update(repr((module, down.shape, up.shape)).encode() + down.tobytes() + up.tobytes())
    return Adapter(path, modules, digest.digest(), encoder_module)


def _peft(config_file: Path, weights_file: Path) -> Iterator[tuple[str, Factors]]:
    config = _peft_config(config_file)
    tensors = {name: tensor.read() for name, tensor in read_header(weights_file).items()}
    for name, down, up in _pairs(weights_file, tensors):
        module = name.removeprefix("base_model.model.")
        with naming(str(config_file)):
            rank, alpha = _setting(config.rank_pattern, module, config.r), config.lora_alpha
            alpha = _setting(config.alpha_pattern, module, alpha)
        if (len(down), up.shape[1]) != (rank, rank):
            raise PackageError(f"{weights_file}: '{name}' has rank {len(down)}, and {CONFIG} says {rank}")
        yield name, Factors(down, up.T * np.float32(alpha / (math.sqrt(rank) if config.use_rslora else rank)))


def _peft_config(path: Path) -> _Config:
    fields = read_json(path)
    config: _Config = typed(fields, _Config, str(path))
    unmet = [
        name for name, value in fields.items() if value and name not in {*_WITHOUT_EFFECT, *config.__struct_fields__}
    ]
    unmet += ["peft_type"] * (config.peft_type != "LORA") + ["bias"] * (config.bias != "none")
    unmet += ["init_lora_weights"] * (config.init_lora_weights not in _LEAVE_THE_BASE)
    if unmet:
        raise UnsupportedError(
            f"{path}: {unmet[0]} is {fields[unmet[0]]!r:.60}, and accel applies only plain LoRA; "
            "merge this adapter into the checkpoint instead"
        )
    return config


def _setting(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """As in PEFT, a pattern is a regular expression for the end of a module's name, and the first that fits counts."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        except re.error as error:
            raise PackageError(f"the pattern '{pattern}' is not a regular expression: {error}") from None
    return default


def _pairs(path: Path, tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each module's name, with its A and B as they are stored."""
    found: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(.+)\.lora_([AB])(\.default|\.MatMul)?\.weight", name)
        if match is None or tensor.ndim != 2 or "float" not in tensor.dtype.name:
            raise UnsupportedError(
                f"{path}: '{name}' is not a float lora_A or lora_B matrix, and accel applies no other"
            )
        found[match[1]][match[2]] = tensor.astype(np.float32)
    for name, pair in found.items():
        if missing := {"A", "B"} - pair.keys():
            raise PackageError(f"{path}: '{name}' lacks its lora_{missing.pop()}")
        yield name, pair["A"], pair["B"]


def _onnx_adapter(path: Path) -> Iterator[tuple[str, Factors]]:
    """Its factors are stored as the graph multiplies by them, and already scaled."""
    try:
        tensors = dict(_parameters(path))
    except OSError as error:
        raise PackageError(f"{path} cannot be read: {error.strerror}") from None
    except (struct.error, ValueError, TypeError, IndexError, OverflowError):
        raise PackageError(f"{path} is cut off or damaged") from None
    for name, down, up in _pairs(path, tensors):
        if down.shape[1] != len(up):
            raise PackageError(f"{path}: the factors of '{name}' have ranks {down.shape[1]} and {len(up)}")
        yield name, Factors(down.T, up)


def _parameters(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """A FlatBuffer of three versions and a list of parameters: (name, dims, ONNX type, bytes)."""
    from flatbuffers import number_types as types
    from flatbuffers.table import Table

    with path.open("rb") as file:
        if file.read(8)[4:] != b"TORT":
            raise PackageError(f"{path} is not an .onnx_adapter file; for a PEFT adapter, give its folder")
    data = path.read_bytes()
    version, parameters = 4, 10  # a field's place in its table's index
    name, dims, dtype, raw = 4, 6, 8, 10
    root = Table(data, int.from_bytes(data[:4], "little"))
    if (found := root.GetSlot(version, 0, types.Int32Flags)) != 1:
        raise UnsupportedError(f"{path} has format version {found}, and accel reads 1")
    listed = root.Offset(parameters)
    for index in range(root.VectorLen(listed) if listed else 0):
        entry = Table(data, root.Indirect(root.Vector(listed) + 4 * index))
        title = entry.String(entry.Pos + entry.Offset(name)).decode()
        shape = entry.GetVectorAsNumpy(types.Int64Flags, entry.Offset(dims))
        values = entry.GetVectorAsNumpy(types.Uint8Flags, entry.Offset(raw)) if shape.all() else np.zeros(0, np.uint8)
        kind = element_type(entry.GetSlot(dtype, 0, types.Int32Flags), f"{path}: '{title}'")
        yield title, values.view(kind).reshape(shape)
