"""A workflow compiled as it is written: loops to `while_loop`, branches to `switch`, cells to the carry."""

from accel.workflow.literal.runner import LiteralWorkflow

__all__ = ["LiteralWorkflow"]
