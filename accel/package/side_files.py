"""The files beside a model with an encoder that say how its input is prepared and its output pooled."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from accel.errors import PackageError
from accel.package.files import inside
from accel.package.layout import SINGLE_WEIGHTS

MODULES = "modules.json"
SIDE_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
WORD_PIECES = "vocab.txt"  # from which the converter can build a tokenizer.json


class _Module(msgspec.Struct):
    path: str = ""


def module_files(folder: Path) -> list[str]:
    """The files that the sentence-transformers modules of `folder` may have, relative to it."""
    path = folder / MODULES
    if not path.is_file():
        return []
    try:
        modules = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=list[_Module])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise PackageError(f"{path}: cannot be read as a list of modules: {error}") from None
    places = [inside(folder, module.path or ".", named_by=str(path)) for module in modules]
    subfolders = [Path(os.path.relpath(place, folder)) for place in places]
    return [(part / name).as_posix() for part in subfolders if part.parts for name in ("config.json", SINGLE_WEIGHTS)]
