"""What a package is, and what accel would do with it."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import jax

from accel.api import loading
from accel.api.descriptor import describe, describe_encoder
from accel.api.pooling.pooler import is_encoder_only, load_pooler
from accel.api.runtime import llm_engine, workflow_engine
from accel.engine import Engine
from accel.engine.sizes import Sizes
from accel.errors import AccelError, UnsupportedError
from accel.model import Model, verify
from accel.options import EngineOptions
from accel.package import Package, find_decoder, missing_features
from accel.package.manifest import Loop, Onnx, walk
from accel_kernels.backend import why_not_faster

VERIFIED_TOKENS, LONGEST_VERIFIED = 40, 1024


def inspect_package(package: Package, options: EngineOptions, check: bool = False) -> dict[str, Any]:
    """Reports what would run, and how. Nothing is loaded or compiled without `check`.

    `path` is that of `LLM`, served or dense; literal if only `Workflow` can run the package, and None if nothing can.
    """
    manifest = package.manifest
    report: dict[str, Any] = {
        "package": str(package.root),
        "path": None,
        "reason": "",
        "workflow_path": None,
        "workflow_reason": "",
        "capabilities": [*manifest.workflow.manifest.capabilities, *manifest.required_capabilities],
        "missing_features": missing_features(manifest),
        "components": list(manifest.workflow.components),
        "cells": _cells(package.manifest, None),
    }
    if report["missing_features"]:
        return report | {"reason": f"accel lacks: {'; '.join(report['missing_features'])}"}
    components = manifest.workflow.components.values()
    artifacts = [part.implementation.artifact for part in components if isinstance(part.implementation, Onnx)]
    if absent := [name for name in artifacts if not (package.root / name).exists()]:
        loops = any(isinstance(step, Loop) for _, step in walk(manifest.workflow.steps))
        steps = "its loop would run" if loops else "its steps would run as written"
        if manifest.workflow.groups:
            steps += ", with its decoder paged if the graph allows" if loops else ", and a decoder in the built-in loop"
        return report | {"reason": f"{absent[0]} is missing; with it, {steps}"}

    if is_encoder_only(package):
        if check:
            raise AccelError("--verify compares a decoder's cached and uncached passes, and this model has no decoder")
        pooler = load_pooler(package, options)
        return report | pooler.describe() | {"workflow_path": "literal", "descriptor": asdict(describe_encoder(pooler))}

    try:
        decoder = find_decoder(package)
        engine = llm_engine(package, decoder, options)
    except UnsupportedError as error:
        for name, part in manifest.workflow.components.items():  # an unsupported operator rules out every path
            if isinstance(part.implementation, Onnx):
                package.graph(name)
        if check:
            raise AccelError(f"there is no served or dense path to verify: {error}") from None
        report |= {"path": "literal", "reason": str(error), "workflow_path": "literal"}
        return report | {"descriptor": asdict(describe(package, None))}

    model = engine.model
    report |= {
        "path": model.path,
        "reason": model.reason,
        **_workflow_path(package, options, engine),
        "cells": _cells(engine.program.manifest, engine),
        **_engine(package, engine),
    }
    if check:
        windows = [group.window for group in model.groups if group.window]
        exact = replace(model, groups=tuple(replace(group, narrow_dtype=None) for group in model.groups))
        exact = replace(exact, int8_activations=False)
        result = verify(decoder, exact, min(VERIFIED_TOKENS + max(windows, default=0), LONGEST_VERIFIED))
        report["verify"] = asdict(result) | {"passed": result.passed}
    return report


def _workflow_path(package: Package, options: EngineOptions, engine: Engine) -> dict[str, str]:
    """The path that `Workflow` takes, and its reason where that is not the path of the `LLM` with this engine."""
    if engine.model.path == "served" and not engine.program.is_builtin:
        return {"workflow_path": "served"}  # it would build the same engine
    own, reason = workflow_engine(package, options)
    return {"workflow_path": "literal" if own is None else "served", "workflow_reason": reason}


def _engine(package: Package, engine: Engine) -> dict[str, Any]:
    model, sizes = engine.model, engine.sizes
    weights, state, _ = engine.arguments()
    groups = [
        {
            "layers": len(group.cells),
            "kv_heads": group.kv_heads,
            "head_dim": group.head_dim,
            "window": group.window,
            "dtype": group.stored_dtype.name,
            "pages": pages,
            "bytes_per_token": group.token_bytes,
        }
        for group, pages in zip(model.groups, sizes.pages, strict=True)
    ]
    return {
        "descriptor": asdict(describe(package, engine)),
        "loop": "built-in" if engine.program.is_builtin else "package",
        "sampler": "accel's" if engine.program.uses_our_sampler else "the package's graph",
        "backend": model.backend,
        "backend_reason": _backend_reason(model),
        "device": jax.local_devices()[0].device_kind,
        "dtype": model.dtype.name,
        "vocab_size": model.vocab_size,
        "max_model_len": model.max_len,
        "max_model_len_reason": model.max_len_reason,
        "eos_token_ids": list(package.eos_token_ids),
        "tokenizer": package.text_folder and str(package.text_folder),
        "prefix_reusable": model.prefix_reusable,
        "cascade_attention": model.cascades,
        "activation_dtype": "int8" if model.int8_activations else "auto",
        "speculation": _speculation(sizes),
        "slots": sizes.slots,
        "token_budgets": list(sizes.budgets),
        "page_size": sizes.page_size,
        "groups": groups,
        **_recurrent_and_lora(engine),
        **_encoder(engine),
        "cache_tokens": _cache_tokens(engine),
        "memory": {"weights_bytes": _bytes(weights), "cache_bytes": _bytes((state.cache, state.draft))},
    }


def _recurrent_and_lora(engine: Engine) -> dict[str, Any]:
    """Keys that only a model with such layers, or an engine with adapters, has."""
    model, report = engine.model, {}
    if model.recurrent:
        cells = sum(len(store.cells) for store in model.recurrent)
        report["recurrent"] = {"cells": cells, "state_bytes": model.state_bytes, "saved": engine.sizes.saved_states}
    if slots := model.adapters:
        report["lora"] = {"slots": slots.count, "rank": slots.rank, "projections": len(slots.sites)}
    return report


def _encoder(engine: Engine) -> dict[str, Any]:
    """The key that only a model with an encoder has. An image encoder that cannot run leaves text as it is."""
    encoder, sizes = engine.model.decoder.encoder, engine.sizes.memory
    if encoder is None:
        return {}
    try:
        if sizes is None:
            raise UnsupportedError("images need the served path")
        planned = engine.memory.encoder
    except AccelError as error:
        if engine.model.cross_attends:
            raise
        return {"encoder": {"takes": encoder.kind, "path": None, "reason": str(error)}}
    report = {"takes": encoder.kind, "path": planned.path, "reason": planned.reason, "pages": sizes.pages}
    return {"encoder": report | {"weights_bytes": _bytes(planned.weight_shapes())}}


def _speculation(sizes: Sizes) -> dict[str, Any] | None:
    if (config := sizes.speculation) is None:
        return None
    report = {"method": config.method, "guesses": sizes.guesses, "most_requests": sizes.guessing_requests}
    return report | ({"model": config.model or "the package's proposer"} if config.drafts else {})


def _cache_tokens(engine: Engine) -> int:
    """How many tokens the cache holds, of all requests together. Layers with a window hold fewer and need no more."""
    sizes = engine.sizes
    if not sizes.pages:
        return sizes.slots * engine.model.max_len
    unwindowed = [pages for pages, window in zip(sizes.pages, sizes.windows, strict=True) if window is None]
    return min(unwindowed or sizes.pages) * sizes.page_size


def _backend_reason(model: Model) -> str:
    """Why the fastest kernels do not run; empty if they do."""
    if model.path == "dense":
        return ""  # the path's own reason says it all
    backend = [] if model.backend in ("native", "triton") else [why_not_faster() or "it was asked for"]
    return "; ".join([*backend, *loading.slower_products(model)])


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _cells(manifest: Any, engine: Engine | None) -> dict[str, str]:
    """Each state cell, and what becomes of it."""

    def fate(name: str) -> str:
        if engine is None or name in engine.program.cells:
            return "carried"
        cut = engine.program.cut
        if name in cut.live_cells:
            return "used in the step that makes it"
        if cut.encoder and name in cut.encoder.cells:
            return "in the encoder's pages"
        if name in cut.next or name not in cut.body.call.inputs.values():
            return "dropped: no token depends on it"
        if any(cut.body.call.inputs.get(port.input) == name for port in engine.model.decoder.states):
            return "a row for each slot"
        return "paged" if engine.model.groups else "a dense buffer for each slot"

    return {name: fate(name) for name in manifest.workflow.state}
