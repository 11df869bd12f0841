"""The rules of a manifest that types cannot state. Each error gives the path of the offending field."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from accel.errors import PackageError
from accel.package.manifest import (
    Adapter,
    Binding,
    Branch,
    Contract,
    Emit,
    Invoke,
    Loop,
    Manifest,
    Sequence,
    Step,
    Workflow,
)

ROOT = "pipeline.workflow"


def validate(manifest: Manifest) -> None:
    """Raises `PackageError` unless every name in the manifest refers to something that exists where it is read."""
    if manifest.pipeline is None:
        validate_io(manifest)
    elif manifest.model.io is not None:
        raise PackageError(f"{manifest.source}: model.io: cannot stand beside pipeline.workflow; keep one of them")
    else:
        _Validator(manifest).run()


def validate_io(manifest: Manifest) -> None:
    """Raises `PackageError` unless each cache input of `model.io` has its output."""
    if (io := manifest.model.io) is not None:
        pairs = {"kv": (io.kv_inputs, io.kv_outputs)}
        if static := io.static_cache:
            pairs["static_cache.key_cache"] = static.key_cache_inputs, static.key_cache_outputs
            pairs["static_cache.value_cache"] = static.value_cache_inputs, static.value_cache_outputs
        for name, (inputs, outputs) in pairs.items():
            if len(inputs) != len(outputs):
                problem = f"has {len(outputs)} ports for {len(inputs)} inputs"
                raise PackageError(f"{manifest.source}: model.io.{name}_outputs: {problem}")


def contracts(workflow: Workflow) -> Iterator[tuple[str, Contract]]:
    """Every declared tensor type, with its path."""
    for section in ("inputs", "outputs", "state"):
        for name, declared in getattr(workflow, section).items():
            yield f"{ROOT}.{section}.{name}.contract", declared.contract
    for name, component in workflow.components.items():
        for side in ("inputs", "outputs"):
            for port, contract in getattr(component.ports, side).items():
                yield f"{ROOT}.components.{name}.ports.{side}.{port}", contract


@dataclass
class _Scope:
    values: dict[str, Contract | None] = field(default_factory=dict)  # what may be read, with its type if declared
    unguarded: dict[str, str] = field(default_factory=dict)  # input that may be absent -> its presence flag

    def child(self) -> _Scope:
        return _Scope(dict(self.values), dict(self.unguarded))


class _Validator:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.workflow = manifest, manifest.workflow
        self.assigned: set[str] = set()  # in any scope

    def require(self, condition: object, path: str, problem: str) -> None:
        if not condition:
            raise PackageError(f"{self.manifest.source}: {path}: {problem}")

    def known(self, name: str | None, names: Collection[str], path: str, what: str) -> None:
        if name is not None and name not in names:
            listed = f"; there are: {', '.join(sorted(names))}" if 0 < len(names) <= 12 else ""
            self.require(False, path, f"there is no {what} '{name}'{listed}")

    def run(self) -> None:
        scope = self.inputs()
        self.components()
        self.cells()
        self.steps(self.workflow.steps, scope, f"{ROOT}.steps")
        self.serving()
        for name, cell in self.workflow.state.items():
            self.known(cell.initializer, self.assigned, f"{ROOT}.state.{name}.initializer", "value")
        for name, override in self.manifest.generation.overrides.items():
            self.known(override.input, self.workflow.inputs, f"generation.overrides.{name}.input", "input")
        if speculative := self.manifest.speculative:
            self.known(speculative.proposer, self.workflow.components, "speculative.proposer", "component")
            self.known(speculative.target, self.workflow.components, "speculative.target", "component")

    def inputs(self) -> _Scope:
        scope = _Scope()
        for name, declared in self.workflow.inputs.items():
            path, shape, default = f"{ROOT}.inputs.{name}", declared.contract.shape, declared.default
            self.assign(name, declared.contract, scope, path)
            self.require(default is not None or declared.source.kind != "literal", path, "a literal needs a default")
            sizes = [size for size in shape or () if isinstance(size, int)]
            if isinstance(default, tuple) and shape is not None and len(sizes) == len(shape):
                problem = f"has {len(default)} elements for the shape {sizes}"
                self.require(len(default) == math.prod(sizes), f"{path}.default", problem)
            if declared.present_as is not None:
                self.assign(declared.present_as, Contract("bool"), scope, f"{path}.present_as")
                if default is None and not declared.required:
                    scope.unguarded[name] = declared.present_as
        return scope

    def components(self) -> None:
        for name, component in self.workflow.components.items():
            path, implementation = f"{ROOT}.components.{name}", component.implementation
            if isinstance(implementation, Adapter):
                pinned = self.workflow.manifest.adapter_abis.get(implementation.abi, implementation.version)
                problem = f"is {implementation.version}, but manifest.adapter_abis says {pinned}"
                self.require(pinned == implementation.version, f"{path}.implementation.version", problem)
            if isinstance(implementation, Binding):
                for port in component.ports.outputs:
                    self.known(port, component.ports.inputs, f"{path}.ports.outputs.{port}", "input port")

    def cells(self) -> None:
        for name, cell in self.workflow.state.items():
            path, axis, rank = f"{ROOT}.state.{name}", cell.recurrence.axis, cell.contract.rank
            if axis is not None and rank is not None:
                self.require(axis < rank, f"{path}.recurrence.axis", f"{axis} is outside rank {rank}")
            if cell.management != "workflow":
                self.require(cell.release_boundary, path, f"management '{cell.management}' needs a release_boundary")
            if cell.service_group is not None:
                self.known(cell.service_group, self.workflow.groups, f"{path}.service_group", "state group")
                self.require(cell.management == "runtime", path, "a cell in a service_group needs management: runtime")

    def serving(self) -> None:
        serving, state = self.workflow.serving, self.workflow.state
        if serving is None:
            return
        values = self.assigned | state.keys()
        for name in ("active", "done", "accepted_len"):
            self.known(getattr(serving, name), values, f"{ROOT}.serving.{name}", "value")
        for name, group in self.workflow.groups.items():
            path = f"{ROOT}.serving.state_service.groups.{name}"
            self.known(group.logical_lengths, values, f"{path}.logical_lengths", "cell")
            self.known(group.update.capacity, values, f"{path}.update.capacity", "value")
            self.known(group.update.write_indices, values, f"{path}.update.write_indices", "value")
            for component, cells in group.ports.items():
                self.known(component, self.workflow.components, f"{path}.ports", "component")
                for cell in cells:
                    place = f"{path}.ports.{component}.{cell}"
                    self.known(cell, state, place, "cell")
                    self.require(state[cell].service_group == name, place, f"the cell's service_group is not '{name}'")
                    axis, rank = group.sequence_axis, state[cell].contract.rank
                    if axis is not None and rank is not None:
                        self.require(axis < rank, f"{path}.sequence_axis", f"{axis} is outside rank {rank} of '{cell}'")

    def assign(self, name: str, contract: Contract | None, scope: _Scope, path: str) -> None:
        self.require(name not in scope.values, path, f"'{name}' is assigned a second time")
        scope.values[name] = contract
        self.assigned.add(name)

    def read(self, name: str | None, scope: _Scope, path: str, expected: Contract | None = None) -> Contract | None:
        if name is None:
            return None
        if name not in scope.values:
            where = "belongs to a loop body or branch that has ended" if name in self.assigned else "is not assigned"
            self.require(False, path, f"the value '{name}' {where} before this point")
        if name in scope.unguarded:
            self.require(False, path, f"'{name}' may be absent; read it under a branch on '{scope.unguarded[name]}'")
        found = scope.values[name]
        if found is not None and expected is not None:
            self.require(found.dtype == expected.dtype, path, f"'{name}' is {found.dtype}, not {expected.dtype}")
            if found.rank is not None and expected.rank is not None:
                self.require(found.rank == expected.rank, path, f"'{name}' has rank {found.rank}, not {expected.rank}")
        return found

    def read_kind(self, name: str | None, scope: _Scope, path: str, kinds: str) -> None:
        """Reads a value whose NumPy dtype must be of one of `kinds`."""
        if found := self.read(name, scope, path):
            wanted = " or ".join(word for kind, word in (("b", "bool"), ("i", "an integer")) if kind in kinds)
            self.require(found.numpy_dtype.kind in kinds, path, f"'{name}' is {found.dtype}, not {wanted}")

    def steps(self, steps: Iterable[Step], scope: _Scope, path: str) -> None:
        for index, step in enumerate(steps):
            self.step(step, scope, f"{path}[{index}]")

    def step(self, step: Step, scope: _Scope, path: str) -> None:
        match step:
            case Sequence():
                self.steps(step.steps, scope, f"{path}.steps")
            case Invoke():
                self.invoke(step, scope, path)
            case Loop():
                self.loop(step, scope, path)
            case Branch():
                self.branch(step, scope, path)
            case Emit():
                self.emit(step, scope, path)

    def invoke(self, step: Invoke, scope: _Scope, path: str) -> None:
        self.known(step.component, self.workflow.components, f"{path}.component", "component")
        component = self.workflow.components[step.component]
        ports = component.ports
        if isinstance(component.implementation, Adapter | Binding):  # for the others, the graph has the last word
            for side, bound, declared in (
                ("input", step.inputs, ports.inputs),
                ("output", step.outputs, ports.outputs),
            ):
                for port in bound if declared else ():
                    self.known(port, declared, f"{path}.{side}s.{port}", f"{side} port")
            for port, contract in ports.inputs.items():
                self.require(contract.optional or port in step.inputs, f"{path}.inputs", f"'{port}' is not bound")
        if isinstance(component.implementation, Binding):
            for port in step.outputs:
                self.known(port, step.inputs, f"{path}.outputs.{port}", "bound input")
        for port, value in step.inputs.items():
            expected = ports.inputs.get(port)
            if not (expected and expected.optional and value in scope.unguarded):
                self.read(value, scope, f"{path}.inputs.{port}", expected)
        for port, value in step.outputs.items():
            self.assign(value, ports.outputs.get(port), scope, f"{path}.outputs.{port}")

    def loop(self, step: Loop, scope: _Scope, path: str) -> None:
        self.steps(step.setup, scope, f"{path}.setup")
        carried: dict[str, Contract] = {}
        for index, carry in enumerate(step.carried):
            place = f"{path}.carried[{index}]"
            self.known(carry.cell, self.workflow.state, f"{place}.cell", "cell")
            self.require(carry.cell not in carried, f"{place}.cell", f"'{carry.cell}' is carried twice")
            cell, declared = self.workflow.state[carry.cell], f"{ROOT}.state.{carry.cell}"
            origin = f"{place}.initial" if carry.initial else f"{declared}.initializer"
            self.read(carry.initial or cell.initializer, scope, origin, cell.contract)
            carried[carry.cell] = cell.contract
        scope.values |= carried  # a later loop may take a cell up again, so this is not an assignment
        self.assigned |= carried.keys()
        self.read_kind(step.max_iterations, scope, f"{path}.max_iterations", "iu")
        self.read_kind(step.continue_when, scope, f"{path}.continue_when", "b")
        body = scope.child()
        if step.iteration is not None:
            self.assign(step.iteration.value, step.iteration.contract, body, f"{path}.iteration.value")
        self.steps(step.steps, body, f"{path}.steps")
        for index, carry in enumerate(step.carried):
            self.read(carry.next, body, f"{path}.carried[{index}].next", carried[carry.cell])
            recurrence, place = self.workflow.state[carry.cell].recurrence, f"{ROOT}.state.{carry.cell}.recurrence"
            self.read_kind(recurrence.max, body, f"{place}.max", "iu")
            self.read_kind(recurrence.increment, body, f"{place}.increment", "iu")

    def branch(self, step: Branch, scope: _Scope, path: str) -> None:
        self.read_kind(step.predicate, scope, f"{path}.predicate", "biu")
        self.require(step.cases or step.default, f"{path}.cases", "a branch needs a case")
        found: dict[str, Contract | None] = {}
        cases: dict[str | None, Step] = dict(step.cases.items())
        if step.default is not None:
            cases[None] = step.default
        for key, case in cases.items():
            place = "default" if key is None else f"cases.{key}"
            if key is not None:
                valid = re.fullmatch(r"true|false|-?[0-9]{1,18}", key)
                self.require(valid, f"{path}.{place}", "a case is 'true', 'false' or an integer")
            inner = scope.child()
            if key == "true" or (key is None and "false" in cases):
                inner.unguarded = {name: flag for name, flag in scope.unguarded.items() if flag != step.predicate}
            self.step(case, inner, f"{path}.{place}")
            for name, output in step.outputs.items():
                value = output.default if key is None else output.cases.get(key)
                self.require(value, f"{path}.outputs.{name}", f"has no value for {place}")
                contract = self.read(value, inner, f"{path}.outputs.{name}.{place}", found.get(name))
                found[name] = found.get(name) or contract
        for name, output in step.outputs.items():
            for key in output.cases:
                self.known(key, step.cases, f"{path}.outputs.{name}.cases", "case")
            self.assign(name, found[name], scope, f"{path}.outputs.{name}")

    def emit(self, step: Emit, scope: _Scope, path: str) -> None:
        self.known(step.output, self.workflow.outputs, f"{path}.output", "output")
        declared = self.workflow.outputs[step.output].contract
        self.read(step.value, scope, f"{path}.value", declared)
        self.read_kind(step.when, scope, f"{path}.when", "b")
        self.read_kind(step.valid_length, scope, f"{path}.valid_length", "iu")
        if step.axis is not None and (rank := declared.rank) is not None:
            self.require(-rank <= step.axis < rank, f"{path}.axis", f"{step.axis} is outside rank {rank}")
        cell = self.workflow.state.get(step.value)
        if cell is not None and cell.management != "workflow":
            group = self.workflow.groups.get(cell.service_group or "")
            problem = f"the {cell.management} cell '{step.value}' may be emitted only if its group has a checkpoint"
            self.require(group and group.checkpoint, f"{path}.value", problem)
