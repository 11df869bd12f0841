"""How a node can fail. Callers try graphs at lengths that may not fit, so a refusal must be told from a fault."""

import re

from accel.errors import AccelError, RequestError

# JAX reports operands whose shapes do not fit each other as a TypeError, and only its words tell that from a fault.
_SHAPE_MISMATCH = re.compile(
    "incompatible shapes|cannot reshape|cannot concatenate|same shape|operand shape|operand dimension|total size",
    re.IGNORECASE,
)


class OperandError(AccelError):
    """An operator refuses the shapes or values that it was given. At other lengths the same node may run."""


class OutOfRange(IndexError):
    """Raised by an operator for an index that is known while tracing and lies outside its axis."""


class IndexOperandError(OperandError, RequestError):
    """`OutOfRange` as callers see it: the index often comes from their input."""


class OperatorFault(AccelError):
    """An operator broke: its node is malformed, or accel has a bug. No other path or shorter length is tried."""


def node_error(error: Exception, place: str, inputs: str) -> AccelError:
    """The error to raise for what an operator's function raised."""
    if isinstance(error, OutOfRange):
        return IndexOperandError(f"{place}: {error} (inputs: {inputs})")
    if isinstance(error, ValueError) or (isinstance(error, TypeError) and _SHAPE_MISMATCH.search(str(error))):
        return OperandError(f"{place}: {error} (inputs: {inputs})")
    return OperatorFault(
        f"{place}: {error} (inputs: {inputs}). "
        f"The node is malformed, or else this {type(error).__name__} is a fault in accel"
    )
