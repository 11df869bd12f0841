"""An encoder graph as a forward pass over many items: packed where that is provably the same, else as written."""

from accel.model.encoder.model import Call, EncoderModel, Inputs
from accel.model.encoder.plan import plan_encoder

__all__ = ["Call", "EncoderModel", "Inputs", "plan_encoder"]
