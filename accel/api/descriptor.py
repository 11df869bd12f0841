"""The few facts about a model that a host program needs before it drives it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from accel.engine import Engine
from accel.errors import UnsupportedError
from accel.package import Package, find_decoder
from accel.package.manifest import Invoke, Onnx, walk
from accel.text import load_tokenizer

Role = Literal["decoder", "encoder", "combined", "unknown"]


@dataclass(frozen=True)
class Descriptor:
    """docs/sequences.md explains the fields. Sizes are None for a package that only `Workflow` can run."""

    role: Role
    capabilities: tuple[str, ...]
    context_length: int | None
    vocab_size: int | None = None
    state_bytes_per_token: int | None = None
    embedding_size: int | None = None


def describe(package: Package, engine: Engine | None) -> Descriptor:
    """Describes a package on an engine, or without one what `Workflow` can do. Nothing is loaded or compiled."""
    tokenizer = None if package.text_folder is None else load_tokenizer(package.text_folder)
    role = _role(package)
    model = None if engine is None else engine.model
    paged = model is not None and model.can_share
    images = package.manifest.preprocessing.image is not None
    try:
        width = None if model is None else model.embedding_size()
    except UnsupportedError:
        width = None
    found = {
        "init": True,
        "autoregressive_decode": model is not None or (role in ("decoder", "combined") and package.has_loop),
        "text_encode": tokenizer is not None,
        "token_decode": tokenizer is not None,
        "chat_format": tokenizer is not None and bool(tokenizer.chat_template),
        "stop_tokens": bool(package.eos_token_ids) or (tokenizer is not None and tokenizer.eos_token_id is not None),
        "mixed_embedding_prefill": width is not None,
        "image_tensor_encoder": images,
        "raw_image_encoder": images,
        "encoder_output": role == "encoder",
        "named_activations": paged,
        "profile": True,
        "xray_kv": paged,
        "generation_policy": model is not None or package.has_loop,
        "sequence_state_switch": paged,
        "batch_decode": paged,
    }
    capabilities = tuple(name for name, present in found.items() if present)
    if model is None:
        return Descriptor(role, capabilities, package.max_model_len)
    token_bytes = sum(store.token_bytes for store in model.stores)
    return Descriptor(role, capabilities, model.max_len, model.vocab_size, token_bytes, width)


def _role(package: Package) -> Role:
    """A decoder keeps a cache or makes tokens. An encoder turns images or other data into tensors."""
    workflow = package.manifest.workflow
    decodes = bool(workflow.groups) or any(output.role == "tokens" for output in workflow.outputs.values())
    if package.manifest.preprocessing.image is not None:
        return "combined" if decodes else "encoder"
    if decodes:
        return "decoder"
    try:
        find_decoder(package)
    except UnsupportedError:
        invoked = {step.component for _, step in walk(workflow.steps) if isinstance(step, Invoke)}
        graphs = [name for name in invoked if isinstance(workflow.components[name].implementation, Onnx)]
        return "encoder" if len(graphs) == 1 and not workflow.state else "unknown"
    return "decoder"
