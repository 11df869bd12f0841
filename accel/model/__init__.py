"""A decoder graph as a forward pass over many requests: paged where that is provably the same, else dense."""

from accel.model.model import Array, Batch, Model
from accel.model.plan import plan_model
from accel.model.stores import PagedKV, RecurrentState, Store
from accel.model.verify import verify

__all__ = ["Array", "Batch", "Model", "PagedKV", "RecurrentState", "Store", "plan_model", "verify"]
