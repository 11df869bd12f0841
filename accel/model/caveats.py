"""What in a program runs on a slower path than its kind of layer has, for the log and `accel inspect`."""

from __future__ import annotations

from collections.abc import Iterator

from accel.model.nodes import GROUPED, LINEAR_ATTENTION, is_recurrent
from accel.model.program import Program
from accel_kernels.backend import Backend


def slower_layers(program: Program, backend: Backend, devices: int) -> Iterator[str]:
    ops = {node.op for node in program.nodes}
    if ops & {"MoE", "QMoE"} or ("TopK" in ops and GROUPED[1] not in ops):
        yield "its experts are in a form that accel cannot group, so they run as the graph spells them"
    if "MatMulBnb4" in ops:
        yield "a MatMulBnb4 weight whose rows are no multiple of 16 is widened whole on every step"
    if devices > 1 and any(map(is_recurrent, program.nodes)):
        yield "recurrent state is not sharded: each device holds and updates all of it"
    calls = (node for node in program.nodes if node.kind == LINEAR_ATTENTION and node.inputs[3])
    if backend == "triton" and any(program.shapes[x.inputs[3]].shape[-1] > x.attributes["state"][0] for x in calls):
        yield "linear attention with a decay for each channel takes a prompt one token at a time"
