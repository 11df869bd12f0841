"""An opened package: its manifest, its graphs on demand, and what its other files say."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec

from accel.errors import AccelError, PackageError, UnsupportedError
from accel.package import bare, layout
from accel.package.configs import Configs, genai_companions, genai_graphs
from accel.package.dialects import read_manifest
from accel.package.facts import GenerationDefaults, ModelIo
from accel.package.features import missing_features
from accel.package.files import inside, list_files
from accel.package.graph import Graph
from accel.package.manifest import Builtin, Invoke, Loop, Manifest, Onnx, walk
from accel.package.onnx_file import load_graph
from accel.package.paged_export import without_paged_attention
from accel.package.source import Source, locate
from accel.package.stages import OpenPipeline, bound_to_graphs

logger = logging.getLogger(__name__)

Check = Callable[[Graph], None]

_PARENTS_SEARCHED = 2  # for a tokenizer, as from cpu_and_mobile/cpu-int4/


def open_package(source: Source, *, check: Check | None = None) -> Package:
    """Opens a located package. `check` sees each graph as it loads, and raises `UnsupportedError` to refuse it."""
    if source.kind != "package":
        raise PackageError(f"{source.folder} is a checkpoint, not an ONNX package; run `accel convert` on it")
    return Package(source, check)


class Package:
    """`manifest` always has a workflow: an export without one gets a single forward pass."""

    def __init__(self, source: Source, check: Check | None) -> None:
        self.source, self.root, self._check = source, source.folder, check
        self._graphs: dict[Path, Graph] = {}
        self.manifest = read_manifest(source.manifest) if source.manifest else Manifest(source=str(source.folder))
        self.configs = Configs(self._config_folders())
        self.companions: dict[str, tuple[str, str | None]] = {}  # graphs beside an export, and the file that names each
        self.io = ModelIo()  # the decoder's ports, as far as a flat manifest or genai_config.json names them
        if self.manifest.pipeline and source.graph and not self.manifest.is_about(source.graph.name):
            self.manifest = Manifest(package=self.manifest.package, source=str(source.graph))
        if self.manifest.pipeline is None:
            self._wrap_export()
        elif isinstance(self.manifest.pipeline, OpenPipeline):
            self._bind_stages()

    def graph(self, component: str) -> Graph:
        components = self.manifest.workflow.components
        implementation = components[component].implementation if component in components else None
        if isinstance(implementation, Builtin):
            return implementation.graph
        if not isinstance(implementation, Onnx):
            raise PackageError(f"{self.manifest.source} has no ONNX component '{component}'")
        place = f"{self.manifest.source}: pipeline.workflow.components.{component}.implementation.artifact"
        return self._load(implementation.artifact, place)

    def companion(self, part: str) -> Graph:
        """One of `companions`. They are no components, since a pass of the decoder alone needs none."""
        return self._load(*self.companions[part])

    @cached_property
    def workflow_problem(self) -> str | None:
        """Why the declared steps cannot run on the graphs that the package holds, or None. Loads those graphs."""
        workflow = self.manifest.workflow
        for path, step in walk(workflow.steps):
            if isinstance(step, Invoke) and isinstance(workflow.components[step.component].implementation, Onnx):
                for problem in _port_problems(step, self.graph(step.component)):
                    return f"{self.manifest.source}: {path}.{problem}"
        return None

    @cached_property
    def has_loop(self) -> bool:
        """Whether the manifest has a loop that can run. If it has one that cannot, `workflow_problem` says why."""
        if not any(isinstance(step, Loop) for _, step in walk(self.manifest.workflow.steps)):
            return False
        if self.workflow_problem is not None:
            logger.warning("The package's own loop cannot run and is set aside: %s", self.workflow_problem)
        return self.workflow_problem is None

    @cached_property
    def text_folder(self) -> Path | None:
        """The folder of tokenizer.json."""
        path = self.configs.find("tokenizer.json")
        return path.parent if path else None

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        # Before the EOS roles, a loop's stop tokens were an ordinary input's default, and its tokenizer facts a label.
        for declared in self.manifest.workflow.inputs.values():
            ids = declared.default if isinstance(declared.default, tuple) else (declared.default,)
            if declared.source.name == "eos_ids" and all(isinstance(token, int) for token in ids):
                return tuple(token for token in ids if isinstance(token, int) and token >= 0)
        stated = [*self.manifest.special_tokens.eos_token_id, *self.configs.eos_token_ids()]
        return tuple(dict.fromkeys(stated or self.configs.well_known_eos()))

    @cached_property
    def max_model_len(self) -> int | None:
        """The declared context limit. The graph's own tables may set a lower one."""
        workflow = self.manifest.workflow
        bounds = (workflow.inputs.get(c.recurrence.max or "") for c in workflow.state.values() if c.service_group)
        limits = [self.manifest.model.max_sequence_length, *(bound.default for bound in bounds if bound)]
        return min((limit for limit in limits if isinstance(limit, int)), default=None) or self.configs.context_limit()

    @cached_property
    def generation(self) -> GenerationDefaults:
        return self.configs.generation(self.manifest.generation.defaults)

    def _config_folders(self) -> list[Path]:
        """The package's folder, then its parents up to the one that the user named or that has the tokenizer."""
        top = self.source.top or self.root
        folders = [folder for folder in (self.root, *self.root.parents) if folder.is_relative_to(top)]
        for artifact in self.manifest.package.tokenizer.artifacts:
            place = f"{self.manifest.source}: package.tokenizer.artifacts"
            folders.append(inside(self.root, artifact.location, named_by=place).parent)
        if self.source.repo is None and not any((folder / "tokenizer.json").is_file() for folder in folders):
            above = top.parents[:_PARENTS_SEARCHED]
            for count, folder in enumerate(above, 1):
                if os.path.isfile(folder / "tokenizer.json"):
                    logger.info("Using the tokenizer in %s", folder)
                    return [*folders, *above[:count]]
        return folders

    def _wrap_export(self) -> None:
        config, chosen = self.root / layout.GENAI_CONFIG, self.source.graph
        named = genai_graphs(config) if config.is_file() else []
        if chosen is not None and named[:1] != [chosen.name]:
            named = []
        beside = list_files(self.root, depth=0)
        if named or chosen:
            artifact = chosen.name if chosen else named[0]
        else:
            artifact = layout.only_graph(beside, PurePosixPath(), str(self.root)).name
        decoder = self._load(artifact, str(config) if named else None)
        found = genai_companions(config) if named else layout.companions(beside, PurePosixPath(artifact))
        self.companions = {part: (str(name), str(config) if named else None) for part, name in found.items()}
        graphs = {bare.DECODER: (artifact, decoder)}
        for name in named[1:] or map(str, layout.embedding_graphs(beside, PurePosixPath(artifact))[:1]):
            embedding = self._load(name, str(config) if named else None)
            if bare.embedded_ports(embedding, decoder):
                graphs = {bare.EMBEDDING: (name, embedding), **graphs}
        model = self.manifest.model
        self.io = model.io or (self.configs.genai_io({port.name for port in decoder.inputs}) if named else ModelIo())
        manifest = msgspec.structs.replace(self.manifest, model=msgspec.structs.replace(model, io=None))
        self.manifest = manifest.with_workflow(bare.single_pass(graphs))

    def _bind_stages(self) -> None:
        workflow = self.manifest.workflow
        graphs = {name: self.graph(name) for name in workflow.components}
        self.io = self.manifest.model.io or ModelIo()
        self.manifest = self.manifest.with_workflow(bound_to_graphs(workflow, graphs, self.manifest.source))

    def _load(self, artifact: str, named_by: str | None) -> Graph:
        """Reads a graph once. `named_by` is None for a file that was found or chosen, rather than named by another."""
        path = self.root / artifact if named_by is None else inside(self.root, artifact, named_by=named_by)
        if path not in self._graphs:
            if missing := missing_features(self.manifest):
                raise UnsupportedError(f"{self.manifest.source} needs what accel lacks: {'; '.join(missing)}")
            if named_by is not None and not os.path.isfile(path):
                present = f" from {self.source.repo}{layout.listing(self.source.files)}" if self.source.repo else ""
                raise PackageError(f"{named_by}: {path} is missing{present}")
            graph = without_paged_attention(load_graph(path, self.source.top or self.root))
            try:
                self.configs.check_experts(graph)
                if self._check is not None:
                    self._check(graph)
            except UnsupportedError as error:
                raise UnsupportedError(f"{error}{self._suggestion()}") from None
            self._graphs[path] = graph
        return self._graphs[path]

    def _suggestion(self) -> str:
        """Names a variant to use instead: one that passes the check, or on the hub, any."""
        source = self.source
        if source.repo is not None:
            return f"\nTry another variant with file= (--file): {', '.join(source.others)}" if source.others else ""
        for name in sorted(source.others, key=len):
            try:
                sibling = Package(replace(locate(source.top or self.root, file=name), others=()), self._check)
                if sibling.workflow_problem is None:
                    return f"\nThe variant '{name}' in {source.top} is supported: pass file='{name}' (--file)"
            except AccelError:
                continue
        return ""


def _port_problems(step: Invoke, graph: Graph) -> Iterator[str]:
    for side, bound, ports in (("input", step.inputs, graph.inputs), ("output", step.outputs, graph.outputs)):
        names = {port.name for port in ports}
        for port in (port for port in bound if port not in names):
            yield f"{side}s.{port}: the graph of '{step.component}' has no {side} '{port}'"
    for name in (port.name for port in graph.inputs if port.name not in step.inputs):
        yield f"inputs: the input '{name}' of '{step.component}' is not bound"
