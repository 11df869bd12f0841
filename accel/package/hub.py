"""Fetches from a Hugging Face repository just the files that one model needs."""

from __future__ import annotations

import logging
import posixpath
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from accel.errors import PackageError
from accel.package import layout
from accel.package.configs import genai_companions, genai_graphs
from accel.package.dialects import read_manifest
from accel.package.documents import read_json
from accel.package.files import list_files
from accel.package.manifest import Adapter, Onnx
from accel.package.onnx_file import external_files, read_model
from accel.package.side_files import MODULES, SIDE_FILES, WORD_PIECES, module_files

logger = logging.getLogger(__name__)

_CONFIGS = ("config.json", "generation_config.json", layout.GENAI_CONFIG, *SIDE_FILES)


def fetch(repo: str, file: str | None, revision: str | None) -> tuple[Path, layout.Choice, set[PurePosixPath]]:
    """The snapshot's folder, the chosen model in it, and all the repository's files. Offline, the cache stands in."""
    files, cached = _list_repository(repo, revision)
    if cached is not None:
        return cached, layout.choose(files, file, f"{repo} (as cached; the hub cannot be reached)"), files
    choice = layout.choose(files, file, repo)
    download = _Download(repo, revision, files)
    download.model(choice)
    return download.snapshot, choice, files


def fetch_tokenizer(repo: str) -> Path:
    """The snapshot's folder, with the repository's tokenizer in it. Offline, the cache stands in."""
    files, cached = _list_repository(repo, None)
    if PurePosixPath("tokenizer.json") not in files:
        hint = layout.why_no_tokenizer(set(map(str, files))) or layout.listing(files)
        raise PackageError(f"{repo} has no tokenizer.json{hint}")
    if cached is not None:
        return cached
    download = _Download(repo, None, files)
    download.tokenizer(PurePosixPath())
    return download.snapshot


def _list_repository(repo: str, revision: str | None) -> tuple[set[PurePosixPath], Path | None]:
    """The repository's files. If the hub cannot be reached: those of the cached snapshot, and its folder."""
    import huggingface_hub.errors  # slow to import, and a local model never needs it

    try:
        return set(map(PurePosixPath, huggingface_hub.list_repo_files(repo, revision=revision))), None
    except Exception as error:  # the client's errors, and those of whichever HTTP library it uses, share no base
        snapshot = _cached_snapshot(repo, revision)
        if snapshot is None or isinstance(error, huggingface_hub.errors.RevisionNotFoundError):
            raise PackageError(f"{repo} is not a local path, and {_explain(error, revision)}") from None
        logger.info("Using the cached files of %s: %s", repo, _explain(error, revision))
        return list_files(snapshot), snapshot


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    folder, revision = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}", revision or "main"
    reference = folder / "refs" / revision
    snapshot = folder / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    return snapshot if snapshot.is_dir() else None


def _explain(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the hub repository is gated: accept its terms on the hub, then log in with `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hugging Face hub has no such repository (for a private one, log in with `hf auth login`)"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub repository has no revision '{revision}'"
    if status := _refusal(error):
        return (
            f"the Hugging Face hub refused access ({status}): if the repository is private or gated, "
            "log in with `hf auth login` or set HF_TOKEN, with a token that may read it"
        )
    return f"the request to the Hugging Face hub failed: {(str(error).strip() or type(error).__name__).splitlines()[0]}"


def _refusal(error: BaseException | None) -> int | None:
    """The status, 401 or 403, behind an error. The client reports a refused download as a failure to connect."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if status in (401, 403) else _refusal(error.__cause__)


class _Download:
    def __init__(self, repo: str, revision: str | None, files: set[PurePosixPath]) -> None:
        self.repo, self.revision, self.files = repo, revision, files
        self.snapshot = Path()

    def get(self, path: PurePosixPath) -> Path | None:
        """Downloads a file. One that the repository lacks is left for its reader to report."""
        import huggingface_hub

        path = PurePosixPath(posixpath.normpath(path))
        if path not in self.files:
            return None
        try:
            local = Path(huggingface_hub.hf_hub_download(self.repo, str(path), revision=self.revision))
        except Exception as error:
            raise PackageError(f"{self.repo}: cannot download {path}: {_explain(error, self.revision)}") from None
        self.snapshot = local.parents[len(path.parts) - 1]
        self.revision = self.snapshot.name  # the commit, so that a push meanwhile cannot mix two versions
        return local

    def need(self, path: PurePosixPath, named_by: PurePosixPath) -> None:
        """Downloads a file that another cannot do without."""
        if self.get(path) is None:
            present = layout.listing(self.files, path.parent)
            raise PackageError(f"{self.repo} has no {path}, which {named_by} names{present}")

    def model(self, choice: layout.Choice) -> None:
        for folder in (choice.folder, *choice.folder.parents):
            self.text(folder)
        if choice.kind == "checkpoint":
            if choice.folder / "tokenizer.json" not in self.files:
                for name in (*layout.BPE_FILES, WORD_PIECES):
                    self.get(choice.folder / name)
            self.shards(choice.folder)
        else:
            for path in dict.fromkeys(self.artifacts(choice)):
                local = self.get(path)
                if local is not None and path.name.endswith(layout.GRAPH_SUFFIXES):
                    for location in external_files(read_model(local)):
                        self.need(path.parent / location, path)

    def text(self, folder: PurePosixPath) -> None:
        for name in _CONFIGS:
            self.get(folder / name)
        if folder / MODULES in self.files:
            for name in module_files(self.snapshot / folder):
                self.get(folder / name)
        self.tokenizer(folder)

    def tokenizer(self, folder: PurePosixPath) -> None:
        for path in layout.tokenizer_files(self.files, folder):
            self.get(path)

    def shards(self, folder: PurePosixPath) -> None:
        if folder / layout.SINGLE_WEIGHTS in self.files:  # as in transformers, it wins over an index left behind
            shards = {folder / layout.SINGLE_WEIGHTS}
        elif index := self.get(folder / layout.SHARD_INDEX):
            weight_map = read_json(index).get("weight_map")
            shards = {folder / str(name) for name in weight_map.values()} if isinstance(weight_map, dict) else set()
        else:
            shards = {path for path in self.files if path.parent == folder and path.suffix == ".safetensors"}
        for path in sorted(shards, key=lambda path: (path in self.files, path)):  # a missing one before any download
            self.need(path, folder / layout.SHARD_INDEX)

    def artifacts(self, choice: layout.Choice) -> Iterable[PurePosixPath]:
        folder, graph = choice.folder, choice.graph
        local = self.get(choice.manifest) if choice.manifest else None
        manifest = read_manifest(local) if local else None
        if manifest and manifest.pipeline and (graph is None or manifest.is_about(graph.name)):
            for component in manifest.workflow.components.values():
                if isinstance(component.implementation, Onnx | Adapter) and component.implementation.artifact:
                    yield folder / component.implementation.artifact
            for artifact in manifest.package.tokenizer.artifacts:
                self.text((folder / artifact.location).parent)  # the files beside it are read too
                yield folder / artifact.location
            return
        config = self.get(folder / layout.GENAI_CONFIG)
        named = [folder / name for name in genai_graphs(config)] if config else []
        if config and graph in (None, named[0]):
            yield from (*named, *(folder / name for name in genai_companions(config).values()))
            return
        graph = graph or layout.only_graph(self.files, folder, self.repo)
        yield from (graph, *layout.companion_graphs(self.files, graph))
