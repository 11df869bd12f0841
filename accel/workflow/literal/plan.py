"""What is settled about a workflow before any call: the graph that each invoke needs, and which inputs are static."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from accel.package import Package
from accel.package.graph import Graph
from accel.package.manifest import Adapter, Binding, Branch, Emit, Invoke, Loop, Workflow, walk
from accel.package.stored import Tensor
from accel.tracer import check_supported, shape_deciding, split_weights, static_inputs
from accel.workflow.literal.media import prepares_media

_RUN_TIME = ""  # stands for what is never known while tracing: weights, cells and traced adapters


@dataclass
class Plan:
    """Steps are keyed by their path in the manifest. The program's inputs are the workflow's, and `media_value`s."""

    workflow: Workflow
    graphs: dict[str, Graph] = field(default_factory=dict)  # of each invoke, cut down to the outputs that it keeps
    weights: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by component
    media: dict[str, Invoke] = field(default_factory=dict)  # these run on the host, before the program
    loops: dict[str, Loop] = field(default_factory=dict)
    buffered: list[str] = field(default_factory=list)  # the loops whose buffers may depend on their number of trips
    read: set[str] = field(default_factory=set)  # the values that the program reads
    static: set[str] = field(default_factory=set)  # the program inputs that are compile-time constants


def media_value(path: str, port: str) -> str:
    return f"{path}:{port}"


def make_plan(package: Package) -> Plan:
    planner = _Planner(package)
    for path, step in walk(package.manifest.workflow.steps):
        if isinstance(step, Invoke):
            planner.invoke(path, step)
        elif isinstance(step, Loop):
            planner.loop(path, step)
        elif isinstance(step, Branch):
            planner.branch(step)
        elif isinstance(step, Emit):
            planner.reads(step.value, step.when, step.valid_length)
    return planner.finished()


class _Planner:
    def __init__(self, package: Package) -> None:
        self.package, self.workflow = package, package.manifest.workflow
        self.plan = Plan(self.workflow)
        self.sources: dict[str, set[str]] = defaultdict(set)  # the values on whose contents each value depends
        self.wanted: list[set[str]] = []  # each is the sources of something that had better be known while tracing

    def reads(self, *names: str | None) -> None:
        self.plan.read.update(filter(None, names))

    def invoke(self, path: str, step: Invoke) -> None:
        implementation = self.workflow.components[step.component].implementation
        if prepares_media(self.workflow, step):
            self.plan.media[path] = step
            made = {port: {media_value(path, port)} for port in step.outputs}
            self.reads(*(media_value(path, port) for port in step.outputs))
        else:
            self.reads(*step.inputs.values())
            if isinstance(implementation, Adapter):
                made = {port: {_RUN_TIME} for port in step.outputs}
            elif isinstance(implementation, Binding):
                made = {port: {step.inputs[port]} for port in step.outputs}
            else:
                made = self.graph(path, step)
        for port, value in step.outputs.items():
            self.sources[value] |= made[port]

    def graph(self, path: str, step: Invoke) -> dict[str, set[str]]:
        """The sources of each value of the invoked graph."""
        whole = self.package.graph(step.component)
        graph = self.plan.graphs[path] = whole.pruned(step.outputs)
        check_supported(graph)
        weights = {name: array for name, array in split_weights(whole).items() if name in graph.initializers}
        deciding = shape_deciding(graph)
        self.plan.weights.setdefault(step.component, {}).update(weights)
        sources: dict[str, set[str]] = defaultdict(set, {port: {value} for port, value in step.inputs.items()})
        sources.update({name: {_RUN_TIME} for name in weights})
        flags = {step.inputs[port.name] for port in graph.inputs if port.dtype == np.bool_}
        for node in graph.nodes:
            self.wanted += [sources[node.inputs[position]] for position in static_inputs(node)]
            if any(isinstance(value, Graph) for value in node.attributes.values()):
                self.wanted += [sources[name] for name in deciding.intersection(node.reads)]
            if node.op == "If" and sources[node.inputs[0]] <= flags:  # its branches may differ in shape
                self.wanted.append(sources[node.inputs[0]])
            contents = () if node.op in ("Shape", "Size") else node.inputs[:1] if node.op == "CastLike" else node.reads
            sources.update(dict.fromkeys(filter(None, node.outputs), set().union(*(sources[x] for x in contents))))
        return sources

    def loop(self, path: str, step: Loop) -> None:
        self.plan.loops[path] = step
        self.reads(step.continue_when, step.max_iterations)
        buffered = any(isinstance(inner, Emit) and inner.mode == "append" for _, inner in walk(step.steps))
        for carry in step.carried:
            cell = self.workflow.state[carry.cell]
            self.reads(carry.initial or cell.initializer, carry.next, cell.recurrence.increment, cell.recurrence.max)
            self.sources[carry.cell].add(_RUN_TIME)
            if cell.recurrence.kind != "invariant" and cell.recurrence.max is not None:
                self.wanted.append({cell.recurrence.max})
                buffered = True
        if step.iteration is not None:
            self.sources[step.iteration.value].add(_RUN_TIME)
        if buffered:
            self.plan.buffered.append(path)

    def branch(self, step: Branch) -> None:
        self.reads(step.predicate)
        for name, output in step.outputs.items():
            self.sources[name].update([step.predicate], output.cases.values(), filter(None, [output.default]))
            self.reads(*self.sources[name])

    def finished(self) -> Plan:
        self.reads(*(group.update.capacity for group in self.workflow.groups.values()))
        self.plan.static.update(filter(None, (declared.present_as for declared in self.workflow.inputs.values())))
        for names in set(map(frozenset, self.wanted)):
            if _RUN_TIME not in (origins := self.origins(names)):
                self.plan.static |= origins
        return self.plan

    def origins(self, names: Iterable[str]) -> set[str]:
        """The program inputs at the far end of `sources`."""
        seen, pending = set(), set(names)
        while pending:
            seen |= pending
            pending = set().union(*(self.sources.get(name, ()) for name in pending)) - seen
        return seen - self.sources.keys()
