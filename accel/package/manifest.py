"""The typed manifest. Fields have the names that they have in `inference_metadata.yaml`, whatever its dialect."""

# ruff: noqa: RUF012  (msgspec gives each instance its own copy of an empty default)

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_*)
import numpy as np
from msgspec import Meta, field
from msgspec.structs import force_setattr, replace

from accel.errors import PackageError
from accel.package.facts import Generation, Model, PackageFacts, Profile, Record, SpecialTokens, Speculative
from accel.package.graph import Graph

Axis = Annotated[int, Meta(ge=0)]
Scalar = bool | int | float | str
RuntimeRole = Literal[
    "prompt_text", "prompt_tokens", "negative_prompt_text", "negative_prompt_tokens", "media", "max_iterations",
    "max_output_tokens", "seed", "guidance_scale", "width", "height", "denoising_strength", "sampling_temperature",
    "sampling_top_k", "sampling_top_p", "sampling_min_p", "constraint", "session_id", "adapter_segments",
    "adapter_counts", "adapter_scales", "adapter_active", "row_selection", "eos_token_ids", "eos_token_lengths",
]  # fmt: skip
PortRole = Literal[
    "token_ids", "inputs_embeds", "attention_mask", "position_ids", "logits", "hidden_states", "encoder_hidden_states",
    "audio_features",
]  # fmt: skip

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp64": "float64"}
_DTYPES = {"bool", "string", "float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"}
_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def _require(record: Any, fields_by_kind: Mapping[str, tuple[str, ...]]) -> None:
    for name in fields_by_kind.get(record.kind, ()):
        if getattr(record, name) is None:
            raise ValueError(f"kind '{record.kind}' needs the field '{name}'")


class BatchLayout(Record):
    kind: Literal["shared", "request_aligned", "request_expanded", "token_packed", "runtime_sequence_state"] = "shared"
    axis: Axis | None = None
    factor: Annotated[int, Meta(ge=1)] | None = None
    offsets: str | None = None
    owner: str | None = None

    def __post_init__(self) -> None:
        _require(self, {"request_aligned": ("axis",), "request_expanded": ("axis", "factor")})


class Contract(Record):
    """A tensor's type. `dtype` is always NumPy's name, `rank` is filled in from `shape`, and None is a free size."""

    dtype: str
    shape: tuple[Axis | str | None, ...] | None = None
    batch_layout: BatchLayout = BatchLayout()
    rank: Annotated[int, Meta(ge=0, le=32)] | None = None
    optional: bool = False
    padding: Any = None

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", _DTYPE_ALIASES.get(self.dtype, self.dtype))
        if self.dtype not in _DTYPES:
            raise ValueError(f"unknown dtype '{self.dtype}'")
        shape = (None,) * self.rank if self.shape is None and self.rank is not None else self.shape
        if shape is None:
            return
        if self.rank not in (None, len(shape)):
            raise ValueError(f"rank is {self.rank} but shape has {len(shape)} dimensions")
        if self.batch_layout.axis is not None and self.batch_layout.axis >= len(shape):
            raise ValueError(f"batch_layout.axis {self.batch_layout.axis} is outside rank {len(shape)}")
        force_setattr(self, "shape", tuple(None if size == "Any" else size for size in shape))
        force_setattr(self, "rank", len(shape))

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == "string" else self.dtype)


class Role(Record):
    kind: Literal["runtime", "opaque"] = "opaque"
    role: RuntimeRole | None = None
    version: str = "1.0"

    def __post_init__(self) -> None:
        _require(self, {"runtime": ("role",)})


class InputSource(Record):
    kind: Literal["request", "application", "literal", "artifact"] = "request"
    name: str | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        _require(self, {"application": ("name",), "artifact": ("path",)})


class Input(Record):
    contract: Contract
    role: Role = Role()
    source: InputSource = InputSource()
    required: bool = True
    default: Scalar | tuple[Scalar, ...] | None = None
    present_as: str | None = None
    externally_suppliable: bool = False


class Output(Record):
    contract: Contract
    role: Literal["tokens", "text", "image", "audio", "video", "tensor", "event"] = "tensor"
    stage: Literal["pre_adapter", "post_adapter"] = "pre_adapter"
    value_range: Literal["zero_to_one", "negative_one_to_one", "zero_to_255"] | None = None
    media: dict[str, Any] | None = None


class Onnx(Record, tag_field="kind", tag="onnx"):
    artifact: str


class Adapter(Record, tag_field="kind", tag="adapter"):
    abi: str
    version: str
    artifact: str | None = None


class Binding(Record, tag_field="kind", tag="binding"):
    """Copies each input port to the output port of the same name."""


class Builtin(Record, tag_field="kind", tag="builtin"):
    """A graph that the runtime itself supplies. No file can declare one."""

    if TYPE_CHECKING:
        graph: Graph
    else:
        graph: Any = None  # or msgspec would decode a Graph from the document

    def __post_init__(self) -> None:
        if not isinstance(self.graph, Graph):
            raise ValueError("unknown kind 'builtin'")


class Ports(Record):
    inputs: dict[str, Contract] = {}
    outputs: dict[str, Contract] = {}
    roles: dict[str, PortRole] = {}


class ComponentContract(Record):
    id: str
    version: str
    bindings: dict[str, str] = {}
    parameters: dict[str, Scalar] = {}
    equivalence: Literal["bitwise", "distribution_preserving", "semantic"] = "semantic"


class RowScope(Record):
    axis: Axis
    stateful: bool = False


class Component(Record):
    implementation: Onnx | Adapter | Binding | Builtin
    ports: Ports = field(default_factory=Ports)
    contract: ComponentContract | None = None
    application_overridable: bool = False
    effects: tuple[str, ...] = ()
    cache_affects_state: tuple[str, ...] = ()
    row_scope: RowScope | None = None
    batch_capacity: dict[str, Any] | None = None


class Recurrence(Record):
    kind: Literal["invariant", "growing", "bounded"] = "invariant"
    axis: Axis | None = None
    max: str | None = None
    increment: str | None = None

    def __post_init__(self) -> None:
        _require(self, {"growing": ("axis", "increment", "max"), "bounded": ("axis", "max")})


class Cell(Record):
    contract: Contract
    initializer: str
    recurrence: Recurrence = Recurrence()
    scope: Literal["invocation", "session"] = "invocation"
    management: Literal["workflow", "runtime", "external"] = "workflow"
    release_boundary: Literal["invocation", "session", "row"] | None = None
    service_group: str | None = None
    class_: Literal["semantic", "advisory"] = field(default="semantic", name="class")
    session: dict[str, Any] | None = None


class StatePort(Record):
    input: str
    output: str | None = None
    role: Literal["key", "value", "combined"] | None = None
    layer: int | None = None
    access: Literal["read_write", "read_only"] = "read_write"


class Update(Record):
    kind: Literal["append", "replace", "indexed_scatter"] = "append"
    capacity: str | None = None
    write_indices: str | None = None
    write_indices_ports: dict[str, str] = {}
    kv_length_ports: dict[str, str] = {}

    def __post_init__(self) -> None:
        _require(self, {"indexed_scatter": ("capacity", "write_indices")})


class Reuse(Record):
    prefix_reusable: bool = False
    evictable_prefix: bool = False


class StateGroup(Record):
    kind: Literal[
        "full_attention", "sliding_attention", "multi_latent_attention", "recurrent", "cross_attention", "encoder"
    ]
    layout: str = "bnsh"
    sequence_axis: Axis | None = None
    ports: dict[str, dict[str, StatePort]] = {}  # component -> cell -> its ports
    update: Update = field(default_factory=Update)
    reuse: Reuse = Reuse()
    aliasing: Literal["permitted", "required", "forbidden"] = "forbidden"
    logical_lengths: str | None = None
    total_length: str | None = None
    capabilities: dict[str, Any] = {}
    checkpoint: dict[str, str] | None = None


class StateService(Record):
    groups: dict[str, StateGroup] = {}


class Serving(Record):
    active: str
    done: str
    state_service: StateService
    accepted_len: str | None = None


class Sequence(Record, tag_field="kind", tag="sequence"):
    steps: tuple[Step, ...]


class Invoke(Record, tag_field="kind", tag="invoke"):
    component: str
    inputs: dict[str, str] = {}  # port -> value
    outputs: dict[str, str] = {}


class Carry(Record):
    cell: str
    next: str
    initial: str | None = None


class Iteration(Record):
    value: str
    contract: Contract


class Loop(Record, tag_field="kind", tag="loop"):
    steps: tuple[Step, ...]
    continue_when: str
    max_iterations: str
    setup: tuple[Step, ...] = ()
    carried: tuple[Carry, ...] = ()
    iteration: Iteration | None = None
    termination: Literal["predicate", "generation_eos"] = "predicate"


class BranchOutput(Record):
    cases: dict[str, str]
    default: str | None = None


class Branch(Record, tag_field="kind", tag="branch"):
    predicate: str
    cases: dict[str, Step]
    default: Step | None = None
    outputs: dict[str, BranchOutput] = {}


class Emit(Record, tag_field="kind", tag="emit"):
    value: str
    output: str
    mode: Literal["replace", "append", "event"]
    axis: int | None = None
    when: str | None = None
    valid_length: str | None = None


Step = Sequence | Invoke | Loop | Branch | Emit


def walk(steps: Iterable[Step], path: str = "pipeline.workflow.steps") -> Iterator[tuple[str, Step]]:
    """Every step, nested ones included, in the order written and with its path in the document."""
    for index, step in enumerate(steps):
        yield from _walk(step, f"{path}[{index}]")


def _walk(step: Step, path: str) -> Iterator[tuple[str, Step]]:
    yield path, step
    if isinstance(step, Loop):
        yield from walk(step.setup, f"{path}.setup")
    if isinstance(step, Loop | Sequence):
        yield from walk(step.steps, f"{path}.steps")
    if isinstance(step, Branch):
        for key, case in step.cases.items():
            yield from _walk(case, f"{path}.cases.{key}")
        if step.default is not None:
            yield from _walk(step.default, f"{path}.default")


class Requirements(Record):
    capabilities: tuple[str, ...] = ()
    adapter_abis: dict[str, str] = {}


class Workflow(Record):
    components: dict[str, Component]
    steps: tuple[Step, ...]
    inputs: dict[str, Input] = {}
    outputs: dict[str, Output] = {}
    state: dict[str, Cell] = {}
    serving: Serving | None = None
    effects: dict[str, dict[str, Any]] = {}
    manifest: Requirements = field(default_factory=Requirements)

    @property
    def groups(self) -> dict[str, StateGroup]:
        return self.serving.state_service.groups if self.serving else {}

    def inputs_with_role(self, *roles: RuntimeRole) -> list[str]:
        return [name for name, declared in self.inputs.items() if declared.role.role in roles]


class Pipeline(Record):
    workflow: Workflow


class MediaOutput(Record):
    name: str
    content: str
    dtype: str
    source: str
    contract: Contract | None = None
    optional: bool = False
    pad_value: float | None = None
    rank: int | None = None  # repeats the contract's


class MediaProgram(Record):
    outputs: tuple[MediaOutput, ...]
    transforms: tuple[dict[str, Any], ...] = ()  # `op`, `inputs`, `outputs` and the operation's own settings


class Preprocessing(Record):
    image: MediaProgram | None = None
    audio: MediaProgram | None = None


class Manifest(Record):
    pipeline: Pipeline | None = None  # None in the flat dialect, until a package gives it a graph to invoke
    schema_version: str = "v1"
    model: Model = field(default_factory=Model)
    package: PackageFacts = field(default_factory=PackageFacts)
    generation: Generation = field(default_factory=Generation)
    preprocessing: Preprocessing = Preprocessing()
    required_capabilities: tuple[str, ...] = ()
    profiles: dict[str, Profile] = {}
    speculative: Speculative | None = None
    adapters: dict[str, Any] | None = None
    quantization: dict[str, Any] | None = None
    hardware_requirements: dict[str, Any] | None = None
    source: str = "the manifest"  # the file, for error messages; not a field of the document

    @property
    def workflow(self) -> Workflow:
        if self.pipeline is None:
            raise PackageError(f"{self.source} declares no workflow")
        return self.pipeline.workflow

    @property
    def special_tokens(self) -> SpecialTokens:
        return self.package.tokenizer.special_tokens

    def is_about(self, artifact: str) -> bool:
        """Whether `artifact` is the workflow's model, so that naming that file means the whole package."""
        components = self.workflow.components.values()
        return any(
            component.implementation == Onnx(artifact)
            and (len(components) == 1 or not {"token_ids", "logits"}.isdisjoint(component.ports.roles.values()))
            for component in components
        )

    def with_workflow(self, workflow: Workflow) -> Manifest:
        return replace(self, pipeline=Pipeline(workflow))
