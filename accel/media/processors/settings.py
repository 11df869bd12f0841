"""Chooses a package's image processor, reads its settings, and applies a request's."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from enum import Enum
from typing import Any

import msgspec
import numpy as np

from accel.errors import PackageError, RequestError, UnsupportedError, naming
from accel.media.processors.base import Processor
from accel.media.processors.gemma import Gemma3
from accel.media.processors.idefics import Idefics3
from accel.media.processors.llava import LlavaClip, LlavaSiglip, LlavaSquare
from accel.media.processors.qwen import QwenVl
from accel.options import refuse_options
from accel.package.configs import Configs
from accel.package.dialects import section, typed
from accel.package.facts import TokenId
from accel.package.layout import GENAI_CONFIG
from accel.text import Tokenizer

log = logging.getLogger(__name__)

_IMAGE_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"

# For each of transformers' processor classes, the image processors that it may hold. The first is the usual one.
_IDEFICS: dict[str, type[Processor]] = {"Idefics3ImageProcessor": Idefics3, "SmolVLMImageProcessor": Idefics3}
_QWEN: dict[str, type[Processor]] = {"Qwen2VLImageProcessor": QwenVl, "Qwen2_5_VLImageProcessor": QwenVl}
_FAMILIES: dict[str, dict[str, type[Processor]]] = {
    "LlavaProcessor": {
        "CLIPImageProcessor": LlavaClip,
        "SiglipImageProcessor": LlavaSiglip,
        "LlavaImageProcessor": LlavaSquare,
    },
    "Gemma3Processor": {"Gemma3ImageProcessor": Gemma3},
    "Idefics3Processor": _IDEFICS,
    "SmolVLMProcessor": _IDEFICS,
    "Qwen2VLProcessor": _QWEN,
    "Qwen2_5_VLProcessor": _QWEN,
    "Qwen3VLProcessor": _QWEN,
}
_MODEL_TYPES = {
    "llava": "LlavaProcessor",
    "gemma3": "Gemma3Processor",
    "idefics3": "Idefics3Processor",
    "smolvlm": "SmolVLMProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
}
# Keys of the two files that say nothing about an image's pixels or tokens.
_INERT = {
    *("processor_class", "image_processor_type", "feature_extractor_type", "image_processor", "processor"),
    *("video_processor", "video_sampling", "chat_template", "transformers_version", "_valid_processor_keys"),
    *("data_format", "default_to_square", "return_row_col_info"),
}
# The attributes of onnxruntime-extensions' transforms, under transformers' names.
_TRANSFORMS = {
    "DecodeImage": {},
    "ConvertRGB": {},
    "Permute3D": {},
    "Resize": {name: name for name in ("min_pixels", "max_pixels", "patch_size", "merge_size")},
    "Rescale": {"rescale_factor": "rescale_factor"},
    "Normalize": {"mean": "image_mean", "std": "image_std"},
    "PatchImage": {name: name for name in ("patch_size", "temporal_patch_size", "merge_size")},
}


def find_processor(configs: Configs, tokenizer: Tokenizer) -> Processor:
    """The processor that a package's files describe."""
    outer = configs.document(_PROCESSOR_FILE)
    nested = configs.get(_PROCESSOR_FILE, "image_processor", dict[str, Any])
    stated = nested or configs.document(_IMAGE_FILE)
    place = str(configs.find(_IMAGE_FILE if stated and not nested else _PROCESSOR_FILE) or configs.folders[0])
    kind = _kind(configs, stated, place)
    stated = stated or _exported_settings(configs, kind, place)

    layers = [kind.model_settings(configs), stated, outer, {"image_token": _image_token(configs, tokenizer)}]
    try:
        settings = {name: value for layer in layers for name, value in kind.respelled(_plain(layer)).items()}
        return msgspec.convert(_known(settings, kind, place), kind)
    except UnsupportedError as error:
        raise UnsupportedError(f"{place}: {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise PackageError(f"{place}: {_problem(error)}") from None


def with_overrides(processor: Processor, overrides: Any) -> Processor:
    """The processor with `mm_processor_kwargs` in place of its own settings."""
    if overrides is None:
        return processor
    if not isinstance(overrides, Mapping):
        raise RequestError(f"mm_processor_kwargs must be a dict, not {overrides!r:.60}")
    kind = type(processor)
    with naming("mm_processor_kwargs"):
        try:
            settings = kind.respelled(_plain(overrides))
            refuse_options("this model's image processor", settings.keys() - set(kind.__struct_fields__))
            changed = msgspec.convert(msgspec.to_builtins(processor) | settings, kind)
        except (ValueError, msgspec.ValidationError) as error:
            raise RequestError(_problem(error)) from None
        for name in ("image_token", *processor.fixed_settings):
            if getattr(changed, name) != getattr(processor, name):
                own = msgspec.to_builtins(getattr(processor, name))
                raise RequestError(f"{name} cannot change, since the model's encoder is built for {own!r}")
    return changed


def _kind(configs: Configs, stated: dict[str, Any], place: str) -> type[Processor]:
    family = configs.get(_PROCESSOR_FILE, "processor_class", str) or stated.get("processor_class")
    if family is None:
        model_type = configs.get("config.json", "model_type", str) or configs.get(GENAI_CONFIG, "model.type", str)
        if model_type is None:
            raise PackageError(f"{place}: no processor_class or model_type says how images are prepared")
        family = _MODEL_TYPES.get(model_type.removesuffix("_text"), model_type)
    kinds = _FAMILIES.get(str(family))
    if kinds is None:
        raise UnsupportedError(f"{place}: accel cannot prepare images for {family}; it has {', '.join(_FAMILIES)}")
    name = str(stated.get("image_processor_type") or next(iter(kinds))).removesuffix("Fast").removesuffix("Pil")
    if name not in kinds:
        raise UnsupportedError(f"{place}: accel has no {name}; for {family} it has {', '.join(kinds)}")
    return kinds[name]


def _known(settings: dict[str, Any], kind: type[Processor], place: str) -> dict[str, Any]:
    """The settings that `kind` has. A further step is refused; transformers too passes over any other key."""
    unknown = sorted(name for name in settings.keys() - {*kind.__struct_fields__, *_INERT} if settings[name])
    if steps := [name for name in unknown if name.startswith(("do_", "use_"))]:
        raise UnsupportedError(f"{', '.join(steps)} is not supported")
    if unknown:
        log.warning("%s: accel's image processor does not read %s", place, ", ".join(unknown))
    return {name: settings[name] for name in kind.__struct_fields__ if name in settings}


def _problem(error: Exception) -> str:
    """msgspec's message, with the setting's name first."""
    problem, _, name = str(error).partition(" - at `$.")
    return f"{name.rstrip('`')}: {problem}" if name else problem


def _exported_settings(configs: Configs, kind: type[Processor], place: str) -> dict[str, Any]:
    """Settings from the list of transforms that an export for onnxruntime-genai has, in place of the model's file."""
    transforms = configs.get(_PROCESSOR_FILE, "processor.transforms", list[dict[str, Any]])
    if not transforms or kind not in (Gemma3, QwenVl):  # the list cannot say how the others crop and tile
        raise PackageError(f"{configs.folders[0]}: {_IMAGE_FILE} is missing; copy it from the source model")
    log.warning("%s may differ from the source model's %s; copy that and config.json beside it", place, _IMAGE_FILE)
    settings: dict[str, Any] = {}
    for transform in transforms:
        operation = str(section(transform, "operation", "type"))
        if operation not in _TRANSFORMS:
            raise UnsupportedError(f"{place}: the image transform '{operation}' is not supported")
        attributes = typed(section(transform, "operation", "attrs") or {}, dict[str, Any], f"{place}: {operation}")
        settings |= {name: attributes[key] for key, name in _TRANSFORMS[operation].items() if key in attributes}
        if operation == "Resize":
            settings["size"] = {side: attributes.get(side) for side in ("height", "width")}
    return {name: value for name, value in settings.items() if name in kind.__struct_fields__}


def _image_token(configs: Configs, tokenizer: Tokenizer) -> str | None:
    places = [("config.json", "image_token_id"), ("config.json", "image_token_index")]
    for name, key in [*places, (GENAI_CONFIG, "model.image_token_id")]:
        if (token_id := configs.get(name, key, TokenId)) is not None:
            return tokenizer.convert_ids_to_tokens(token_id)
    return None


def _plain(value: Any) -> Any:
    """A setting as JSON would give it, and without nulls, which ask for the default."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.value if isinstance(value, Enum) else value
