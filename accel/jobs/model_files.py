"""Digests of what a model with an encoder has beside its fingerprint, for a job's resume check."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from accel.api.pooling.pooler import is_encoder_only
from accel.errors import AccelError
from accel.package import Package
from accel.package.identity import graph_fingerprint
from accel.package.pooling import MODEL_CONFIG, MODULES, TEXT_CONFIG

IMAGE_ENCODER, ENCODER_CONFIGS = "the model's image encoder", "the model's settings for its encoder"

_CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
_POOLING_CONFIGS = (MODULES, TEXT_CONFIG, MODEL_CONFIG, "tokenizer_config.json")


def encoder_digests(package: Package) -> dict[str, str]:
    """Nothing for a decoder alone."""
    digests = {}
    if "vision" in package.companions:
        digests[IMAGE_ENCODER] = _image_encoder_digest(package)
    if files := list(_config_files(package)):
        pooling = [profile.pooling for profile in package.manifest.profiles.values()]
        content = msgspec.json.encode([[path.read_bytes() for path in files], pooling])
        digests[ENCODER_CONFIGS] = hashlib.sha256(content).hexdigest()[:32]
    return digests


def _config_files(package: Package) -> Iterator[Path]:
    """Those that say how media are prepared, which tokens a decoder starts from, and how outputs are pooled."""
    configs = package.configs
    is_alone = is_encoder_only(package)
    if not (is_alone or package.companions or configs.find("preprocessor_config.json")):
        return
    yield from filter(None, map(configs.find, _CONFIGS + _POOLING_CONFIGS if is_alone else _CONFIGS))
    if is_alone and (modules := configs.find(MODULES)):
        for kind in ("Pooling", "Dense"):
            yield from sorted(path for path in modules.parent.glob(f"*_{kind}/*") if path.is_file())


def _image_encoder_digest(package: Package) -> str:
    try:
        graph = package.companion("vision")
    except AccelError:  # rows of text alone still run
        return ""
    return graph_fingerprint(graph)
