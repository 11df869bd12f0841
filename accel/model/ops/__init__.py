"""The operators that take all the rows of a step at once. Any other is mapped over the rows, one token at a time."""

from accel.model import nodes
from accel.model.ops import attention, encoding, grouped, memory, pointwise, products, recurrent
from accel.model.ops.base import BatchedOp
from accel.package.graph import Node

OPS = {
    nodes.ATTENTION: BatchedOp(attention.attend, partition=attention.by_heads, stores=attention.assign_pools),
    nodes.CROSS_ATTENTION: BatchedOp(memory.attend, stores=memory.assign_layers),
    nodes.FEATURES: BatchedOp(memory.place_features, stores=memory.assign_features),
    nodes.CONVOLUTION: BatchedOp(
        recurrent.convolve, partition=recurrent.on_each_device, stores=recurrent.assign_states
    ),
    nodes.LINEAR_ATTENTION: BatchedOp(
        recurrent.attend, partition=recurrent.on_each_device, stores=recurrent.assign_states
    ),
    nodes.LINEAR: BatchedOp(
        products.multiply, matrices=(1, 2), to_panels=products.matrix_to_panels, partition=products.by_rows_or_columns
    ),
    nodes.QUANTISED_LINEAR: BatchedOp(
        products.multiply_quantised, accepts=products.is_plain_quantised, to_panels=products.quantised_to_panels
    ),
    nodes.EMBED: BatchedOp(products.embed, matrices=(1,), to_panels=products.matrix_to_panels),
    nodes.GROUPED: BatchedOp(
        grouped.multiply, matrices=(1,), to_panels=grouped.to_panels, partition=grouped.by_outputs_or_inputs
    ),
    nodes.ROUTER: BatchedOp(grouped.choose),
    nodes.EXPERT_GATING: BatchedOp(grouped.gate),
    nodes.LOW_RANK: BatchedOp(grouped.add_low_rank),
    nodes.POSITION: BatchedOp(pointwise.position),
    nodes.ADD_NORM: BatchedOp(pointwise.add_norm),
    nodes.GATE: BatchedOp(pointwise.gate),
    nodes.PACKED_ATTENTION: BatchedOp(encoding.attend),
    nodes.LAYER_NORM: BatchedOp(encoding.layer_norm),
    nodes.FIRST_TOKEN: BatchedOp(encoding.first_token),
    nodes.RUNNING_SUM: BatchedOp(encoding.running_sum),
    nodes.PATCHES: BatchedOp(encoding.patches),
}
_MAPPED = BatchedOp(pointwise.for_each_row)


def batched_op(node: Node) -> BatchedOp:
    return OPS.get(node.kind, _MAPPED)


def is_stateful(node: Node) -> bool:
    """Whether the node uses a store, as a rolled run of layers does too."""
    return batched_op(node).stores is not None or nodes.is_repeat(node)
