"""Runs a model for many requests at once, on shared weights and pools."""

from accel.engine.caller import Stats, Update
from accel.engine.engine import Engine
from accel.engine.request import Request
from accel.engine.run import run_requests

__all__ = ["Engine", "Request", "Stats", "Update", "run_requests"]
