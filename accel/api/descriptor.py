"""The few facts about a model that a host program needs before it drives it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from accel.api.pooling.pooler import Pooler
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
    encoder_memory_tokens: int | None = None
    encoder_memory_bytes_per_token: int | None = None


def describe(package: Package, engine: Engine | None) -> Descriptor:
    """Describes a package on an engine, or without one what `Workflow` can do. Nothing is loaded or compiled."""
    tokenizer = None if package.text_folder is None else load_tokenizer(package.text_folder)
    model = None if engine is None else engine.model
    encoder = model.decoder.encoder if model and model.memory else None
    role = "combined" if encoder else _role(package)
    kind = encoder.kind if encoder else None
    paged = model is not None and model.can_share
    images = package.manifest.preprocessing.image is not None or kind == "image"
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
        "audio_wav_encoder": package.manifest.preprocessing.audio is not None or kind == "audio",
        "image_tensor_encoder": images,
        "raw_image_encoder": images,
        "encoder_output": role == "encoder",
        "encoder_memory": model is not None and model.cross_attends,
        "named_activations": paged,
        "profile": True,
        "xray_kv": paged,
        "generation_policy": model is not None or package.has_loop,
        "timestamps": model is not None and model.decoder.speech is not None,
        "sequence_state_switch": paged,
        "batch_decode": paged,
    }
    capabilities = tuple(name for name, present in found.items() if present)
    if engine is None or model is None:
        return Descriptor(role, capabilities, package.max_model_len)
    token_bytes = sum(store.token_bytes for store in model.stores if store is not model.memory)
    memory = (engine.sizes.memory_rows, model.memory.token_bytes) if model.memory and model.cross_attends else ()
    return Descriptor(role, capabilities, model.max_len, model.vocab_size, token_bytes, width, *memory)


def describe_encoder(pooler: Pooler) -> Descriptor:
    """Describes a model that only embeds, classifies or reranks."""
    text = ("text_encode", "token_decode") if pooler.tokenizer else ()
    return Descriptor("encoder", ("init", *text, "encoder_output"), pooler.max_model_len)


def _role(package: Package) -> Role:
    """A decoder keeps a cache or makes tokens. An encoder turns images or other data into tensors."""
    workflow = package.manifest.workflow
    decodes = bool(workflow.groups) or any(output.role == "tokens" for output in workflow.outputs.values())
    if package.manifest.preprocessing.image or package.manifest.preprocessing.audio:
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
