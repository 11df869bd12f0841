"""ONNX to JAX by partial evaluation."""

from accel.tracer import ops  # noqa: F401  (fills the registry)
from accel.tracer.analysis import check_supported, load_weights, needs_64_bits, shape_deciding, split_weights
from accel.tracer.errors import OperandError, OperatorFault
from accel.tracer.interpreter import DynamicShapeError, apply, evaluate, static_inputs

__all__ = [
    "DynamicShapeError",
    "OperandError",
    "OperatorFault",
    "apply",
    "check_supported",
    "evaluate",
    "load_weights",
    "needs_64_bits",
    "shape_deciding",
    "split_weights",
    "static_inputs",
]
