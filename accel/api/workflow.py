"""`Workflow`: any package, called with its manifest's own inputs."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from accel.api.outputs import warn_of_errors
from accel.api.requests import token_array
from accel.api.runtime import open_for_running, workflow_engine
from accel.api.workflow_media import Values, row_media
from accel.engine import Engine, Request, run_requests
from accel.engine.pages import check_fit
from accel.engine.step import not_finite_message
from accel.engine.turns import refuse_fork
from accel.errors import AccelError, RequestError, naming
from accel.options import EngineOptions
from accel.package import bind_inputs
from accel.package.manifest import walk
from accel.workflow.literal import LiteralWorkflow
from accel.workflow.literal.media import MediaStep
from accel.workflow.result import Outputs
from accel.workflow.served import NotServable
from accel_kernels.backend import on_cpu

log = logging.getLogger(__name__)

CPU_SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 64}  # a package's sampler may sort every slot's logits


class Workflow:
    """A generation loop around a pageable decoder is served, and each row gets the result of its own unpadded run.

    Anything else runs literally. `options` are `LLM`'s engine options, and apply to the served path.
    """

    def __init__(
        self, package: str | os.PathLike[str], *, file: str | None = None, revision: str | None = None, **options: Any
    ) -> None:
        refuse_fork()
        sized = options.keys() & CPU_SIZES or not on_cpu()
        self._options = EngineOptions.of("Workflow", options if sized else CPU_SIZES | options)
        self._package = open_for_running(package, file, revision)
        self._engine, self.reason = workflow_engine(self._package, self._options)
        self.path = "literal" if self._engine is None else "served"
        with suppress(AccelError):  # the first call raises it
            _ = self._package.workflow_problem  # opens the graphs, so that their files cannot change unseen
        if self._engine is None and self._package.manifest.workflow.groups:
            level = logging.WARNING if self._package.has_loop else logging.INFO  # a single pass loses nothing
            log.log(level, "%s runs literally, with no paging: %s", self._package.manifest.source, self.reason)
        if self._engine is None and self._options.speculation:
            raise RequestError(f"speculative_config needs the served path, which is not possible: {self.reason}")

    @cached_property
    def _literal(self) -> LiteralWorkflow:
        return LiteralWorkflow(self._package)

    @cached_property
    def _preprocessing(self) -> MediaStep | None:
        """On the served path, the adapter that feeds the encoder."""
        manifest = self._package.manifest
        call = self._engine.program.cut.encoder if self._engine else None
        paths = (path for path, step in walk(manifest.workflow.steps) if call and step is call.preprocessing)
        return MediaStep(manifest, next(paths), call.preprocessing) if call and call.preprocessing else None

    def __call__(self, inputs: Mapping[str, Any]) -> Outputs:
        """Output name to array, or to a list with an array for each row. The result's `loop_trips` counts trips."""
        refuse_fork()
        if self._engine is None:
            return self._literal(inputs)
        with self._engine.turn:
            self._engine.claim_memory()
            try:
                return self._served(self._engine, inputs)
            except NotServable as reason:
                log.warning("%s: this call runs literally, with no paging: %s", self._package.manifest.source, reason)
        return self._literal(inputs)

    def _served(self, engine: Engine, inputs: Mapping[str, Any]) -> Outputs:
        program = engine.program
        bound = bind_inputs(program.manifest, inputs)
        shares = self._options.enable_prefix_caching and engine.model.prefix_reusable
        prepared = self._preprocessing.values(bound) if self._preprocessing else {}
        count = len(bound[program.roles["prompt_tokens"]])
        requests = [_request(engine, bound, prepared, row, shares) for row in range(count)]
        trips = 0
        failed = set()
        for update in run_requests(engine, requests):
            update.request.owner.extend(update.tokens)
            trips = max(trips, update.trips or 0)
            if update.failed:
                failed.add(update.request)
        errors = [not_finite_message(engine.model) if request in failed else None for request in requests]
        warn_of_errors("row", errors)

        (emit,) = program.cut.body.emits
        dtype = program.manifest.workflow.outputs[emit.output].contract.numpy_dtype
        rows = [np.array([request.owner], dtype) if request.owner else None for request in requests]
        if all(row is None for row in rows):
            return Outputs({}, [trips], errors)
        is_block = not (emit.when or emit.valid_length) and len({len(request.owner) for request in requests}) == 1
        return Outputs({emit.output: np.concatenate(rows) if is_block else rows}, [trips], errors)  # type: ignore[arg-type]


def _request(engine: Engine, bound: Values, prepared: Values, row: int, shares: bool) -> Request:
    """One row as if it were the only one. The bounds that the dead cells would have enforced are checked here."""
    program, workflow = engine.program, engine.program.manifest.workflow
    values = {}
    for name, declared in workflow.inputs.items():
        axis = declared.contract.batch_layout.axis
        values[name] = bound[name] if axis is None else np.take(bound[name], [row], axis)

    if changed := [name for name in program.assumed if not np.array_equal(values[name], program.defaults[name])]:
        raise RequestError(f"input '{changed[0]}' decides the model's mask or positions, so it must keep its default")

    prompt = values[program.roles["prompt_tokens"]][0]
    if lengths := program.roles.get("prompt_lengths"):
        if (length := values[lengths].item()) > len(prompt):
            raise RequestError(f"row {row}: '{lengths}' is {length}, but the prompts are {len(prompt)} wide")
        prompt = prompt[:length] if length > 0 else prompt
        values[lengths] = np.full_like(values[lengths], len(prompt))
    if not len(prompt):
        raise RequestError(f"row {row}: the prompt is empty")
    prompt = token_array(prompt, engine.model.vocab_size, f"row {row}")

    total = len(prompt) + max(values[program.roles["max_iterations"]].item(), 0)
    limits = {engine.model.max_len_reason: engine.model.max_len}
    for name, cell in workflow.state.items():
        if cell.service_group and cell.recurrence.max in values:
            limits = {f"'{cell.recurrence.max}' bounds cell '{name}'": values[cell.recurrence.max].item()} | limits
    if total > (limit := min(limits.values())):
        reason = min(limits, key=limits.__getitem__)
        raise RequestError(f"row {row}: prompt and output need {total} positions, but the limit is {limit}: {reason}")
    check_fit(engine.sizes, engine.pinned, len(prompt), total)

    inputs = {}
    for name, (shape, _) in program.layout.fields.items():
        value = values[name]
        if name == program.roles.get("eos_token_ids") and value.shape[-1] <= shape[-1]:
            value = np.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, shape[-1] - value.shape[-1])], constant_values=-1)
        if value.shape != shape:
            raise RequestError(f"input '{name}' has shape {value.shape} for one row; the served path takes {shape}")
        inputs[name] = value
    with naming(f"row {row}"):
        media = row_media(engine, program.cut.encoder, {**values, **prepared}, prompt) if program.cut.encoder else ()
    return Request(prompt, total, inputs, b"" if shares else None, owner=[], media=media)
