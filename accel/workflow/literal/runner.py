"""The host's side of a literal run: bind inputs, pick a compiled program, raise its fault and collect its outputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from accel.errors import AccelError, PackageError, RequestError, UnsupportedError
from accel.package import Package, missing_features
from accel.tracer import load_weights
from accel.workflow.literal.effects import Effects, Fault
from accel.workflow.literal.emits import replay
from accel.workflow.literal.inputs import bind, unpadded_runs
from accel.workflow.literal.media import MediaStep
from accel.workflow.literal.plan import make_plan, media_value
from accel.workflow.literal.steps import Program, run_workflow
from accel.workflow.result import Outputs

log = logging.getLogger(__name__)

# Buffers last a power of two of trips, so that nearby limits share a program. A limit above the largest, or one that
# is computed, says little about the trips to expect: such a loop starts small, and is run again if it outgrows that.
_SMALLEST_ROOM, _LARGEST_ROOM = 64, 4096
_MOST_TRIPS = 2**24  # of a loop that has buffers; past this it is taken to be endless
_PROGRAMS_KEPT = 32

_Constants = tuple[tuple[str, np.dtype, tuple[int, ...], bytes], ...]


class LiteralWorkflow:
    """Runs a package's steps as they are written, as one compiled program. Call it with a mapping of inputs."""

    def __init__(self, package: Package) -> None:
        manifest = package.manifest
        if missing := missing_features(manifest):
            raise UnsupportedError(f"{manifest.source} needs what accel lacks: {'; '.join(missing)}")
        if package.workflow_problem is not None:
            raise PackageError(package.workflow_problem)
        self._package = package
        self._plan = make_plan(package)
        self._media = {path: MediaStep(manifest, path, step) for path, step in self._plan.media.items()}
        self._program = lru_cache(_PROGRAMS_KEPT)(self._new_program)

    def __call__(self, inputs: Mapping[str, Any]) -> Outputs:
        values = bind(self._package, self._plan, inputs)
        try:
            with jax.enable_x64(True):  # for this thread and this call only
                return unpadded_runs(self._plan, values | self._prepared_media(values), self._run)
        except AccelError as error:
            if not str(error).startswith(source := self._package.manifest.source):
                error.args = (f"{source}: {error}",)
            raise

    def _run(self, values: Mapping[str, np.ndarray]) -> Outputs:
        plan = self._plan
        arguments = {name: array for name, array in values.items() if name in plan.read}
        static = {name: arguments.pop(name) for name in sorted(plan.static & arguments.keys())}
        constants = tuple((name, array.dtype, array.shape, array.tobytes()) for name, array in static.items())
        rooms = {path: _first_room(values.get(plan.loops[path].max_iterations)) for path in plan.buffered}
        while True:
            program, faults = self._program(constants, tuple(rooms.items()))
            effects = jax.device_get(program(self._weights, arguments))
            number, found, limit = effects.fault.tolist()
            if not number:
                trips = (int(effects.trips.get(path, 0)) for path in plan.loops)
                return Outputs(replay(plan.workflow, effects.logs), trips)
            fault = faults[number - 1]
            if fault.full_loop is None:
                raise RequestError(fault.message.replace("{found}", str(found)).replace("{limit}", str(limit)))
            assert fault.full_loop in rooms, "only a loop with appends or changing cells has buffers"
            if rooms[fault.full_loop] >= _MOST_TRIPS:
                raise RequestError(f"{fault.full_loop}: the loop is still growing after {_MOST_TRIPS:,} trips")
            rooms[fault.full_loop] *= 4
            log.warning(
                "%s outgrew its buffers; starting again with room for %d trips", fault.full_loop, rooms[fault.full_loop]
            )

    def _new_program(
        self, constants: _Constants, rooms: tuple[tuple[str, int], ...]
    ) -> tuple[Callable[..., Effects], list[Fault]]:
        """A jitted function, which compiles for each set of input shapes, and the faults that its numbers stand for."""
        static = {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in constants}
        faults: list[Fault] = []

        def workflow(weights: Mapping[str, Any], arguments: Mapping[str, jax.Array]) -> Effects:
            return run_workflow(Program(self._plan, weights, dict(rooms), faults), {**static, **arguments})

        return jax.jit(workflow), faults

    @cached_property
    def _weights(self) -> dict[str, dict[str, jax.Array]]:
        """On the device, and once even if several components use the same file."""
        distinct = {id(array): array for weights in self._plan.weights.values() for array in weights.values()}
        placed = load_weights(distinct)
        return {
            component: {name: placed[id(array)] for name, array in weights.items()}
            for component, weights in self._plan.weights.items()
        }

    def _prepared_media(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        prepared: dict[str, np.ndarray] = {}
        for path, step in self._media.items():
            if step.input in values:
                prepared |= {media_value(path, port): array for port, array in step(values[step.input]).items()}
        return prepared


def _first_room(limit: np.ndarray | None) -> int:
    trips = int(limit.max(initial=0)) if limit is not None else 0
    return 1 << (trips - 1).bit_length() if _SMALLEST_ROOM < trips <= _LARGEST_ROOM else _SMALLEST_ROOM
