"""Continuous batching inside one jitted loop, and the host that feeds it."""

from accel.engine.engine import Engine
from accel.engine.request import Request
from accel.engine.run import Stats, Update
from accel.engine.settings import Sizes, choose_sizes

__all__ = ["Engine", "Request", "Sizes", "Stats", "Update", "choose_sizes"]
