"""Chooses a model among the files of a folder or a hub repository, from their names alone."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from accel.errors import PackageError

MANIFESTS = ("inference_metadata.yaml", "inference_metadata.yml", "inference_metadata.json")
GENAI_CONFIG = "genai_config.json"
GRAPH_SUFFIXES = (".onnx", ".onnx.textproto")
MANIFEST_SUFFIXES = (".yaml", ".yml")
TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
BPE_FILES = ("vocab.json", "merges.txt")  # from which the converter can build a tokenizer.json
SINGLE_WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

_OTHER_VOCABULARIES = ("tokenizer.model", "tiktoken.model", "tekken.json", "spiece.model", "vocab.json", "vocab.txt")
_PARTS = ("embed_tokens", "embedding", "vision_encoder", "audio_encoder", "speech_encoder", "encoder_model")
_COMPANIONS = {"encoder": ("encoder_model", "encoder."), "vision": ("vision_encoder",)}
_MOST_LISTED = 20
_MERGED, _HALVES = "decoder_model_merged", ("decoder_with_past_model", "decoder_model")


@dataclass(frozen=True)
class Choice:
    """Paths relative to the listing. With neither a graph nor a manifest, the folder's genai_config names the graph."""

    kind: Literal["package", "checkpoint"]
    folder: PurePosixPath
    graph: PurePosixPath | None = None
    manifest: PurePosixPath | None = None


def choose(files: Collection[PurePosixPath], file: str | None, name: str) -> Choice:
    """The model that `file` picks among `files`, or the only one. `name` is the listing's, for errors."""
    top = PurePosixPath()
    picked = top if file is None else _find(files, file, name)
    if picked in files:
        if picked.name.lower().endswith(GRAPH_SUFFIXES):
            return Choice("package", picked.parent, picked, _manifest(files, picked.parent))
        if picked.name.lower().endswith(MANIFEST_SUFFIXES) or picked.name in MANIFESTS:
            return Choice("package", picked.parent, None, picked)
        if picked.name != GENAI_CONFIG:
            raise PackageError(f"{name}: {picked} is neither an ONNX graph nor a manifest; give its folder instead")
        picked = picked.parent
    manifest = _manifest(files, picked)
    if manifest is not None or picked / GENAI_CONFIG in files:
        return Choice("package", picked, None, manifest)
    found = variants(path for path in files if picked in path.parents)
    weights = any(path.parent == picked and path.suffix == ".safetensors" for path in files)
    if weights and picked / "config.json" in files and (file is None or not found):
        return Choice("checkpoint", picked)
    if len(found) == 1:
        return choose(files, found[0], name)
    if found:
        raise PackageError(f"{name} has several models; pick one with file= (--file): {', '.join(found)}")
    if weights:
        raise PackageError(f"{name} has safetensors weights but no config.json beside them")
    other = sorted({path.suffix for path in files} & {".bin", ".gguf", ".h5", ".msgpack", ".pt", ".pth"})
    hint = f"; accel does not read {' or '.join(other)} weights" if other else ""
    raise PackageError(
        f"{name} has no {MANIFESTS[0]}, no .onnx graph and no .safetensors checkpoint{hint}{listing(files)}"
    )


def variants(files: Iterable[PurePosixPath]) -> list[str]:
    """The values of `file` that name a whole model: folders that describe one, and graphs outside such folders."""
    listed = set(files)
    described = {path.parent for path in listed if path.name in (*MANIFESTS, GENAI_CONFIG)} - {PurePosixPath()}
    folders = [folder for folder in described if described.isdisjoint(folder.parents)]
    graphs = [path for path in listed if path.name.endswith(GRAPH_SUFFIXES) and described.isdisjoint(path.parents)]
    whole = [path for path in graphs if not _is_part(path, listed)]
    return sorted(map(str, folders + (whole or graphs)))


def only_graph(files: Iterable[PurePosixPath], folder: PurePosixPath, name: str) -> PurePosixPath:
    """The graph that a flat manifest in `folder` describes, for it names none."""
    graphs = variants(PurePosixPath(path.name) for path in files if path.parent == folder)
    usual = [graph for graph in graphs if graph.removesuffix(".textproto") == "model.onnx"]
    if not graphs:
        raise PackageError(f"{name}: model.onnx is missing")
    if len(graphs) > 1 and not usual:
        raise PackageError(f"{name} has several graphs; pick one with file= (--file): {', '.join(graphs)}")
    return folder / (usual or graphs)[0]


def embedding_graphs(files: Iterable[PurePosixPath], decoder: PurePosixPath) -> list[PurePosixPath]:
    """The graphs beside `decoder` that are named like an embedding, the one of the same precision first."""
    return _nearest((path for path in files if "embed" in path.name), decoder)


def companions(files: Collection[PurePosixPath], decoder: PurePosixPath) -> dict[str, PurePosixPath]:
    """The encoders beside `decoder`, and the decoder's first call if that is a graph apart, by their names."""
    prefixes = _COMPANIONS | ({"first_call": _HALVES[1:]} if decoder.name.startswith(_HALVES[0]) else {})
    found = {
        part: _nearest((path for path in files if path.name.startswith(names) and _MERGED not in path.name), decoder)
        for part, names in prefixes.items()
    }
    return {part: paths[0] for part, paths in found.items() if paths}


def companion_graphs(files: Collection[PurePosixPath], decoder: PurePosixPath) -> list[PurePosixPath]:
    """Every graph that may run together with `decoder`."""
    return [*embedding_graphs(files, decoder)[:1], *companions(files, decoder).values()]


def _nearest(files: Iterable[PurePosixPath], decoder: PurePosixPath) -> list[PurePosixPath]:
    """The graphs among `files` that lie beside `decoder`, those whose names end most like its own first."""

    def rank(path: PurePosixPath) -> tuple[int, int, str]:
        stems = [other.name.split(".onnx")[0].split("_")[::-1] for other in (path, decoder)]
        alike = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *stems)))
        return -alike, len(path.name), path.name

    beside = (path for path in files if path.parent == decoder.parent and path != decoder)
    return sorted((path for path in beside if path.name.endswith(GRAPH_SUFFIXES)), key=rank)


def tokenizer_files(files: Collection[PurePosixPath], folder: PurePosixPath) -> list[PurePosixPath]:
    """The files of `folder` that tokenizing and chat templates depend on."""
    templates = sorted(path for path in files if path.parent == folder / TEMPLATE_FOLDER and path.suffix == ".jinja")
    return [folder / name for name in TOKENIZER_FILES if folder / name in files] + templates


def why_no_tokenizer(names: Collection[str]) -> str:
    """The end of a message about a missing tokenizer.json: what to do if `names` has the vocabulary in another form."""
    found = [name for name in _OTHER_VOCABULARIES if name in names]
    if not found:
        return ""
    return (
        f". accel does not read {found[0]}; transformers makes a tokenizer.json from it with "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER), and then tokenizer=FOLDER (--tokenizer) uses it"
    )


def listing(files: Collection[PurePosixPath], near: PurePosixPath | None = None) -> str:
    """The end of a message about a missing file: the files that there are, those in the folder `near` first."""
    shown = [path for path in files if not path.name.startswith(".")]
    shown.sort(key=lambda path: (path.parent != near, len(path.parts), path))
    rest = f" and {len(shown) - _MOST_LISTED:,} more" if len(shown) > _MOST_LISTED else ""
    return f"; its files are: {', '.join(map(str, shown[:_MOST_LISTED]))}{rest}" if shown else ""


def _is_part(path: PurePosixPath, files: Collection[PurePosixPath]) -> bool:
    merged = (path.with_name(path.name.replace(half, _MERGED)) for half in _HALVES if path.name.startswith(half))
    with_past = path.with_name(path.name.replace(_HALVES[1], _HALVES[0]))
    is_first_call = with_past != path and _MERGED not in path.name and with_past in files
    is_half = is_first_call and "encoder" in companions(files, with_past)
    return path.name.startswith(_PARTS) or is_half or any(whole in files for whole in merged)


def _manifest(files: Collection[PurePosixPath], folder: PurePosixPath) -> PurePosixPath | None:
    return next((folder / name for name in MANIFESTS if folder / name in files), None)


def _find(files: Collection[PurePosixPath], file: str, name: str) -> PurePosixPath:
    """The file or folder that `file` names, in full or by an unambiguous end of its path."""
    wanted = PurePosixPath(file.replace("\\", "/"))
    paths = {*files, *(folder for path in files for folder in path.parents)}
    if wanted in paths:
        return wanted
    matches = [path for path in paths if path.parts[-len(wanted.parts) :] == wanted.parts]
    if len(matches) == 1:
        return matches[0]
    choices = sorted(map(str, matches)) or variants(files)
    hint = f"; the choices are: {', '.join(choices)}" if choices else listing(files)
    raise PackageError(f"{name} has {'more than one' if matches else 'no'} '{file}'{hint}")
