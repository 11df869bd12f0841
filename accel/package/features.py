"""Which parts of the manifest language accel runs."""

from __future__ import annotations

from collections.abc import Iterator

from accel.package.manifest import Adapter, Manifest, Workflow
from accel.package.validation import ROOT, contracts

CAPABILITIES = frozenset({
    "adaptive_proposal_budget", "advisory_state", "audio_preprocessing_program", "autoregressive_every_step_components",
    "bounded_state_recurrence", "control_flow_loop", "emit_valid_length", "grammar_guidance_adapter",
    "grouped_query_attention", "image_preprocessing_program", "input_presence", "kv_cache", "linear_effects",
    "loop_carried_state", "loop_induction_values", "multi_axis_positions", "multi_head_attention",
    "nested_control_flow", "packed_image_outputs", "position_program", "prefix_cache", "serving_service_contract",
    "streaming_emit", "telemetry_adapter", "typed_emit", "workflow_ssa",
})  # fmt: skip
ADAPTERS = {
    "onnx-genai.audio-preprocess": "1",
    "onnx-genai.grammar-guidance": "1",
    "onnx-genai.image-preprocess": "1",
    "onnx-genai.telemetry": "1",
}


def missing_features(manifest: Manifest) -> list[str]:
    """What a valid manifest needs and accel lacks, each with the first place that asks for it."""
    first: dict[str, str] = {}
    for feature, path in _missing(manifest):
        first.setdefault(feature, path)
    return [f"{feature} ({path})" for feature, path in first.items()]


def _missing(manifest: Manifest) -> Iterator[tuple[str, str]]:
    for name in manifest.required_capabilities:
        if name not in CAPABILITIES:
            yield f"the capability '{name}'", "required_capabilities"
    if manifest.adapters is not None:
        yield "LoRA adapters that a manifest selects, where accel takes lora_request", "adapters"
    for name, profile in manifest.profiles.items():
        if profile.decoding is not None:
            yield f"{profile.decoding.get('kind')} decoding", f"profiles.{name}.decoding"
    if manifest.model.io and manifest.model.io.kv_ownership == "shared":
        yield "a cache borrowed from another model", "model.io.kv_ownership"
    if manifest.pipeline is not None:
        yield from _missing_in_workflow(manifest.workflow)


def _missing_in_workflow(workflow: Workflow) -> Iterator[tuple[str, str]]:
    for name in workflow.manifest.capabilities:
        if name not in CAPABILITIES:
            yield f"the capability '{name}'", f"{ROOT}.manifest.capabilities"
    for name, declared in workflow.inputs.items():
        if declared.source.kind == "artifact":
            yield "inputs read from an artifact", f"{ROOT}.inputs.{name}.source"
    for name, output in workflow.outputs.items():
        if output.media is not None:
            yield "encoded media outputs", f"{ROOT}.outputs.{name}.media"
    for name, component in workflow.components.items():
        adapter = component.implementation
        if isinstance(adapter, Adapter) and ADAPTERS.get(adapter.abi) != adapter.version:
            yield f"the adapter '{adapter.abi}' version {adapter.version}", f"{ROOT}.components.{name}"
    for name, cell in workflow.state.items():
        if cell.scope == "session":
            yield "session cells", f"{ROOT}.state.{name}.scope"
        if cell.management == "external":
            yield "externally managed cells", f"{ROOT}.state.{name}.management"
    for path, contract in contracts(workflow):
        if contract.batch_layout.kind in ("token_packed", "runtime_sequence_state"):
            yield f"the {contract.batch_layout.kind} layout", path
        if contract.dtype == "string":
            yield "string tensors", path
