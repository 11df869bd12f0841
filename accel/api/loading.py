"""The steps from a model's name to an engine. `runtime` chooses which to take."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel.convert import cached_conversion
from accel.engine import Engine
from accel.engine.memory import gpu_memory, size_pools
from accel.engine.sizes import choose_sizes
from accel.errors import PackageError, RequestError
from accel.model import Model, plan_model
from accel.model.paged import uses_panels
from accel.options import CACHE_DTYPES, EngineOptions
from accel.package import Decoder, Package, locate, open_package
from accel.package.identity import opened_identity
from accel.package.source import locate_tokenizer
from accel.text import Tokenizer
from accel.tracer import check_supported
from accel.workflow.served import RowProgram, builtin_manifest, compile_rows
from accel_kernels.backend import TRITON, gpu, on_cpu, resolve, why_not_faster

log = logging.getLogger(__name__)


def open_model(model: str | os.PathLike[str], file: str | None = None, revision: str | None = None) -> Package:
    """A checkpoint is converted once and cached; all that follows sees only an ONNX package."""
    source = locate(model, file=file, revision=revision)
    if source.kind == "checkpoint":
        source = locate(cached_conversion(source.folder))
    return open_package(source, check=check_supported)


def tokenizer_folder(tokenizer: str | os.PathLike[str]) -> Path:
    """A file or folder as it is; else the tokenizer files of a repository on the hub."""
    try:
        return locate_tokenizer(tokenizer)
    except PackageError as error:
        raise PackageError(f"tokenizer: {error}") from None


def tokenizer_eos(tokenizer: Tokenizer | None, vocab_size: int) -> tuple[int, ...]:
    """The tokenizer's end-of-sequence token, if it has one that the model can write."""
    if tokenizer is None or tokenizer.eos_token_id is None or tokenizer.eos_token_id >= vocab_size:
        return ()
    return (tokenizer.eos_token_id,)


def plan(package: Package, decoder: Decoder, options: EngineOptions, dense: bool = True) -> Model:
    """The model that `options` ask for. Logs what makes it slower than it could be."""
    model = plan_quietly(package, decoder, options, dense)
    if on_cpu() and model.backend != "native" and options.dtype_name == "float16":
        log.warning("float16 products are several times slower than float32 on a CPU; dtype='auto' avoids them")
    if options.backend == "auto" and (reason := why_not_faster()):
        log.warning("Using the slower xla backend: %s", reason)
    for caveat in slower_products(model):
        log.warning("%s", caveat[0].upper() + caveat[1:])
    return model


def plan_quietly(package: Package, decoder: Decoder, options: EngineOptions, dense: bool) -> Model:
    model = plan_model(
        decoder,
        package.max_model_len,
        max_len=options.max_model_len,
        backend=resolve(options.backend),
        dtype=None if options.dtype_name is None else jnp.dtype(options.dtype_name),
        cache_dtype=None if options.kv_cache_dtype == "auto" else jnp.dtype(CACHE_DTYPES[options.kv_cache_dtype]),
        devices=options.tensor_parallel_size,
        deterministic=options.deterministic,
        dense=dense,
        identity=opened_identity(package, decoder),
        lora=(options.max_loras, options.max_lora_rank) if options.enable_lora else None,
    )
    model = _with_cascade(model, options.cascade_attention)
    return _with_int8_activations(model) if options.activation_dtype == "int8" else model


def _with_int8_activations(model: Model) -> Model:
    if not uses_panels(model.backend, model.mesh):
        raise RequestError("activation_dtype='int8' needs the native backend, on one device")
    if not model.is_quantised:
        raise RequestError("activation_dtype='int8' needs MatMulNBits weights in a decoder that can be paged")
    return replace(model, int8_activations=True)


def _with_cascade(model: Model, wanted: bool | None) -> Model:
    """On a GPU it costs a launch in each layer even when nothing is shared, so there it has to be asked for."""
    obstacle = why_no_cascade(model)
    if wanted and obstacle:
        raise RequestError(f"cascade_attention is not possible: {obstacle}")
    return replace(model, cascades=(model.backend == "native" and not obstacle) if wanted is None else wanted)


def why_no_cascade(model: Model) -> str | None:
    if model.deterministic:
        return "a deterministic result must not depend on other requests"
    if model.backend not in ("native", *TRITON):
        return f"the {model.backend} backend has no kernel for it"
    if model.has_latents and model.backend in TRITON:
        return "the GPU's kernel for latent attention has no such form"
    if all(group.window for group in model.groups):
        return "no layer attends to a whole paged prefix"
    return None


def slower_products(model: Model) -> list[str]:
    """Each reason why the model's layers are slower than its backend could make them."""
    reasons = list(model.caveats)
    if model.mesh is not None and model.backend == "native":
        reasons.append("with tensor parallelism the products are XLA's")
    if model.mesh is not None and model.is_quantised:
        reasons.append(
            "quantised weights are not sharded, unless they are 4-bit with a 16-bit dtype on a GPU: "
            "each device holds and multiplies the others whole"
        )
    if model.backend == "triton" and model.is_quantised and model.dtype == np.float32:
        reasons.append("quantised products in float32 do not use the tensor cores; dtype='bfloat16' or 'float16' does")
    elif model.backend == "triton" and model.is_quantised:
        reasons.append(
            "some quantised products take a slower kernel: the fast one needs 4 bits, blocks of 32 or more, "
            "whole zero points and a multiple of 8 outputs"
        )
    if model.allows_int8 and uses_panels(model.backend, model.mesh) and not model.int8_activations:
        reasons.append("quantised products are in float32; the graph allows activation_dtype='int8', which is faster")
    if (device := gpu()) and device.arch < 80 and model.dtype == jnp.bfloat16:
        reasons.append("this GPU has no bfloat16 instructions, so products are widened; dtype='float16' avoids that")
    return reasons


def own_loop(package: Package, decoder: Decoder, model: Model, options: EngineOptions) -> RowProgram:
    """Raises `NotServable` unless the package's own loop can run around the shared forward pass."""
    program = compile_rows(package.manifest, decoder, package.graph, model, options.run_sampler_graph)
    if not program.uses_our_sampler and not options.run_sampler_graph:
        log.info("%s: its sampler is not the standard one, so its own graph runs", package.manifest.source)
    return program


def builtin_loop(package: Package, decoder: Decoder, model: Model) -> RowProgram:
    return compile_rows(builtin_manifest(package.manifest, decoder), decoder, package.graph, model)


def build_engine(model: Model, program: RowProgram, options: EngineOptions) -> Engine:
    if options.speculation and model.recurrent:
        raise RequestError(
            "speculative_config is not for a model with recurrent state, which cannot undo a wrong guess"
        )
    if options.speculation and not model.can_share:
        raise RequestError("speculative_config needs a decoder whose state is all in pages, to undo a wrong guess")
    if options.speculation and not program.uses_our_sampler:
        raise RequestError("speculative_config needs accel's sampler, and this package's own graph samples")
    if model.draft and (model.cross_attends or model.draft.cross_attends):
        raise RequestError("speculative_config: an encoder-decoder has no draft model; use the method ngram")
    sizes = size_pools(choose_sizes(model, options), model, options, gpu_memory())
    identity = model.key and repr((model.key, model.draft and model.draft.key, program.is_builtin, _shaping(options)))
    return Engine(model, program, sizes, options, identity)


def _shaping(options: EngineOptions) -> EngineOptions:
    """The options, less those that only the host reads."""
    media: dict[str, Any] = dict.fromkeys(("allowed_local_media_path", "limit_mm_per_prompt", "mm_processor_kwargs"))
    return replace(options, enable_prefix_caching=True, gpu_memory_utilization=1.0, **media)
