"""How an encoder's output becomes an embedding or a score, as its manifest or its sentence-transformers files say."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from accel.errors import PackageError, UnsupportedError
from accel.package.configs import Configs
from accel.package.dialects import typed
from accel.package.documents import read_json
from accel.package.files import inside
from accel.package.layout import SINGLE_WEIGHTS
from accel.package.manifest import Manifest
from accel.package.safetensors_file import read_header
from accel.package.side_files import MODULES

logger = logging.getLogger(__name__)

TEXT_CONFIG, MODEL_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
Count = Annotated[int, msgspec.Meta(ge=1)]

# Each mode, with its name and its older flag in a Pooling config. Flagged modes are concatenated in this order.
MODES = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last_token": ("lasttoken", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = ("identity", "sigmoid", "softmax", "tanh", "relu", "gelu", "silu")
_PROBLEM_ACTIVATIONS = {"regression": "identity", "multi_label_classification": "sigmoid"}
_EMBEDDING = "sentence_embedding"


class Dense(NamedTuple):
    """A layer that follows pooling."""

    weight: np.ndarray  # (outputs, inputs)
    bias: np.ndarray
    activation: str


@dataclass(frozen=True)
class Pooling:
    """What a package states. Where it states nothing, `modes` is empty and `normalize` is None."""

    modes: tuple[str, ...] = ()  # their results are concatenated
    dense: tuple[Dense, ...] = ()
    normalize: bool | None = None
    source: str = ""
    outputs: tuple[str, ...] | None = None  # those of the workflow that the profile reads; None without a profile


@dataclass(frozen=True)
class TextRules:
    """What happens to a text on its way to the model."""

    max_tokens: int | None
    truncates: bool  # whether a longer text is cut, or refused
    truncation_side: str
    lower_case: bool
    prefix: str


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Profile(msgspec.Struct, forbid_unknown_fields=True):
    kind: Literal["mean", "max", "cls", "last_token"]
    axis: int = 1
    normalize: bool = False


class _DenseConfig(msgspec.Struct, forbid_unknown_fields=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = _EMBEDDING
    module_output_name: str | None = None


def read_pooling(manifest: Manifest, configs: Configs, with_dense: bool = True) -> Pooling:
    """From the manifest's profile, else from modules.json. `with_dense` is false for a graph that has those layers."""
    if stated := _from_profile(manifest):
        return stated
    path = configs.find(MODULES)
    if path is None:
        return Pooling()
    pooling = Pooling(normalize=False, source=str(path))
    for kind, folder in _modules(path):
        if kind == "Pooling" and not pooling.modes:
            pooling = replace(pooling, modes=_modes(folder / "config.json", configs))
        elif kind == "Normalize" and pooling.modes:
            pooling = replace(pooling, normalize=True)
        elif not with_dense:
            continue
        elif kind == "Dense" and pooling.modes and not pooling.normalize:
            pooling = replace(pooling, dense=(*pooling.dense, _dense(folder)))
        else:
            raise UnsupportedError(
                f"{path}: accel cannot run the module {kind} in '{folder.name}'; "
                "it runs Transformer, Pooling, any number of Dense and Normalize, in that order"
            )
    if pooling.modes == ("mean", "mean_sqrt_len") and with_dense and not pooling.dense:
        logger.warning("%s: mean and mean_sqrt_len pooling differ only in scale; as in vLLM, only mean is used", path)
        return replace(pooling, modes=("mean",))
    return pooling


def read_text_rules(configs: Configs) -> TextRules:
    """A model with a sentence-transformers text config is meant to be given texts that are cut to its length."""
    stated = configs.get(TEXT_CONFIG, "max_seq_length", Count)
    tokenizers = configs.get("tokenizer_config.json", "model_max_length", float)
    if stated is None and tokenizers is not None and 1 <= tokenizers < 2**31:  # transformers writes 1e30 for no limit
        stated = int(tokenizers)
    return TextRules(
        max_tokens=stated,
        truncates=configs.find(TEXT_CONFIG) is not None,
        truncation_side=configs.get("tokenizer_config.json", "truncation_side", Literal["left", "right"]) or "right",
        lower_case=bool(configs.get(TEXT_CONFIG, "do_lower_case", bool)),
        prefix=_default_prompt(configs),
    )


def default_dimensions(configs: Configs) -> int | None:
    return configs.get(MODEL_CONFIG, "truncate_dim", Count)


def score_activation(configs: Configs, labels: int) -> str:
    """What turns a classifier's logits into its scores."""
    for name, key in (
        (MODEL_CONFIG, "activation_fn"),
        ("config.json", "sentence_transformers.activation_fn"),
        ("config.json", "sbert_ce_default_activation_function"),
    ):
        if named := configs.get(name, key, str):
            return _activation(named, f"{configs.find(name)}: {key}")
    problem = configs.get("config.json", "problem_type", str)
    return _PROBLEM_ACTIVATIONS.get(problem, "sigmoid" if labels == 1 else "softmax")


def _from_profile(manifest: Manifest) -> Pooling | None:
    profiles = {name: profile for name, profile in manifest.profiles.items() if profile.pooling is not None}
    if not profiles:
        return None
    name = next((name for name in profiles if profiles[name].kind == "embedding"), next(iter(profiles)))
    place = f"{manifest.source}: profiles.{name}"
    if len(profiles) > 1:
        logger.warning("%s is used, of the %d profiles that pool", place, len(profiles))
    stated = typed(profiles[name].pooling, _Profile, f"{place}.pooling")
    if stated.axis != 1:
        raise UnsupportedError(f"{place}.pooling.axis is {stated.axis}; accel pools over the tokens, which are axis 1")
    return Pooling((stated.kind,), (), stated.normalize, place, tuple(profiles[name].outputs.values()))


def _modules(path: Path) -> Iterator[tuple[str, Path]]:
    """The class and the folder of each module that acts on the graph's output."""
    try:
        listed = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise PackageError(f"{path} cannot be read as JSON: {error}") from None
    for index, module in enumerate(typed(listed, list[_Module], str(path))):
        kind = module.type.rpartition(".")[2]
        if kind != "Dropout" and (index, kind) != (0, "Transformer"):
            yield kind, inside(path.parent, module.path or ".", named_by=str(path))


def _modes(path: Path, configs: Configs) -> tuple[str, ...]:
    config = read_json(path)
    if config.get("include_prompt") is False and _default_prompt(configs):
        raise UnsupportedError(f"{path}: include_prompt is false, and accel cannot leave the default prompt out")
    flags = typed({k: v for k, v in config.items() if k.startswith("pooling_mode_")}, dict[str, bool], str(path))
    names = typed(config.get("pooling_mode", []), str | list[str], f"{path}: pooling_mode")
    names = [names] if isinstance(names, str) else names
    names = names or [flag for flag, is_set in flags.items() if is_set]
    by_name = {name: mode for mode, spellings in MODES.items() for name in spellings}
    if unknown := [name for name in names if name not in by_name]:
        raise UnsupportedError(f"{path}: accel has no pooling mode '{unknown[0]}'")
    modes = [by_name[name] for name in names]
    if "pooling_mode" not in config:
        modes.sort(key=list(MODES).index)
    return tuple(modes) or ("mean",)


def _dense(folder: Path) -> Dense:
    path = folder / "config.json"
    config = typed(read_json(path), _DenseConfig, str(path))
    if config.use_residual:
        raise UnsupportedError(f"{path}: accel's Dense module has no use_residual")
    if {config.module_input_name, config.module_output_name or _EMBEDDING} != {_EMBEDDING}:
        raise UnsupportedError(f"{path}: accel runs a Dense module only from and to '{_EMBEDDING}'")
    weights = folder / SINGLE_WEIGHTS
    if not weights.is_file():
        raise PackageError(f"{weights} is missing; accel reads a Dense module's weights from no other file")
    tensors = read_header(weights)

    def tensor(name: str, *shape: int) -> np.ndarray:
        if name not in tensors or tensors[name].shape != shape:
            raise PackageError(f"{weights} has no tensor '{name}' of shape {list(shape)}, as {path.name} asks for")
        return np.asarray(tensors[name]).astype(np.float32)

    weight = tensor("linear.weight", config.out_features, config.in_features)
    bias = tensor("linear.bias", config.out_features) if config.bias else np.zeros(config.out_features, np.float32)
    return Dense(weight, bias, _activation(config.activation_function, f"{path}: activation_function"))


def _activation(class_path: str, place: str) -> str:
    """The activation that a torch class stands for."""
    name = class_path.rpartition(".")[2].lower()
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"{place}: accel has no activation '{class_path}'; it has {', '.join(_ACTIVATIONS)}")
    return name


def _default_prompt(configs: Configs) -> str:
    name = configs.get(MODEL_CONFIG, "default_prompt_name", str)
    prompts: dict[str, Any] = configs.get(MODEL_CONFIG, "prompts", dict[str, str | None]) or {}
    if name is not None and name not in prompts:
        raise PackageError(f"{configs.find(MODEL_CONFIG)}: default_prompt_name '{name}' is not among its prompts")
    return prompts.get(name or "") or ""
