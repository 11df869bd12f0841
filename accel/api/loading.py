"""From a model's name and the caller's options to an engine."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel.api.params import check_number, refuse_options
from accel.convert import cached_conversion
from accel.decoder import Model, plan_model
from accel.decoder.paged import PagedModel
from accel.engine import Engine, choose_sizes
from accel.errors import PackageError, RequestError
from accel.package import Decoder, Package, locate, open_package
from accel.package.source import locate_tokenizer
from accel.text import Tokenizer
from accel.tracer import check_supported
from accel.workflow.served import NotServable, RowProgram, builtin_manifest, compile_rows
from accel_kernels.backend import Backend, gpu, on_cpu, resolve, why_not_faster

log = logging.getLogger(__name__)

DTYPES = {
    "float32": np.float32,
    "float": np.float32,
    "float16": np.float16,
    "half": np.float16,
    "bfloat16": jnp.bfloat16,
}


@dataclass(frozen=True)
class EngineOptions:
    backend: Backend = "auto"
    dtype: Any = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    page_size: int | None = None
    num_pages: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    deterministic: bool = False
    tensor_parallel_size: int = 1
    capture_loop: bool = False
    run_sampler_graph: bool = False

    @classmethod
    def of(cls, owner: str, options: dict[str, Any]) -> EngineOptions:
        refuse_options(owner, options.keys() - {field.name for field in fields(cls)})
        return cls(**options)

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "page_size", "num_pages"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1, 2**30, integer=True)
        check_number("tensor_parallel_size", self.tensor_parallel_size, 1, integer=True)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self._dtype_name not in ("auto", *DTYPES):
            raise RequestError(f"dtype must be auto, float32, float16 or bfloat16, not {self.dtype!r}")
        try:
            resolve(self.backend)
        except ValueError as error:
            raise RequestError(str(error)) from None

    @property
    def _dtype_name(self) -> str:
        return getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")

    @property
    def compute_type(self) -> np.dtype | None:
        return None if self._dtype_name == "auto" else np.dtype(DTYPES[self._dtype_name])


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
    model = plan_model(
        decoder,
        package.max_model_len,
        max_len=options.max_model_len,
        backend=resolve(options.backend),
        dtype=options.compute_type,
        devices=options.tensor_parallel_size,
        deterministic=options.deterministic,
        dense=dense,
    )
    if on_cpu() and model.backend != "native" and options.compute_type == np.float16:
        log.warning("float16 products are several times slower than float32 on a CPU; dtype='auto' avoids them")
    if options.backend == "auto" and (reason := why_not_faster()):
        log.warning("Using the slower xla backend: %s", reason)
    for caveat in slower_products(model):
        log.warning("%s", caveat[0].upper() + caveat[1:])
    return model


def slower_products(model: Model) -> list[str]:
    """Each reason why the model's matrix products are slower than its backend could make them."""
    reasons = []
    is_quantised = isinstance(model, PagedModel) and model.is_quantised
    if model.mesh is not None and model.backend == "native":
        reasons.append("with tensor parallelism the products are XLA's")
    if model.mesh is not None and is_quantised:
        reasons.append("quantised weights are not sharded: each device holds and multiplies all of them")
    if model.backend == "triton" and is_quantised and model.dtype == np.float32:
        reasons.append("quantised products in float32 do not use the tensor cores; dtype='bfloat16' or 'float16' does")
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


def generation_loop(package: Package, decoder: Decoder, model: Model, options: EngineOptions) -> RowProgram:
    """The package's own loop if it has one that can be served, else the built-in one."""
    if package.has_loop:
        try:
            return own_loop(package, decoder, model, options)
        except NotServable as reason:
            source = package.manifest.source
            log.warning("%s: using the built-in loop; accel.Workflow runs the package's own, but %s", source, reason)
    return builtin_loop(package, decoder, model)


def build_engine(model: Model, program: RowProgram, options: EngineOptions) -> Engine:
    sizes = choose_sizes(
        model,
        slots=options.max_num_seqs,
        max_tokens=options.max_num_batched_tokens,
        page_size=options.page_size,
        pages=options.num_pages,
        memory_share=options.gpu_memory_utilization,
        deterministic=options.deterministic,
    )
    return Engine(model, program, sizes, options.capture_loop)
