"""A decoder graph as a forward pass over packed tokens: paged where that is provably the same, else dense."""

from accel.decoder.model import CacheGroup, Model, Packed
from accel.decoder.plan import plan_model
from accel.decoder.verify import verify

__all__ = ["CacheGroup", "Model", "Packed", "plan_model", "verify"]
