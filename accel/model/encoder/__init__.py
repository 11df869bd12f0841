"""An encoder graph as a forward pass over many items: packed where that is provably the same, else as written."""

from accel.model.encoder.calls import Call, Form
from accel.model.encoder.model import EncoderModel
from accel.model.encoder.plan import plan_encoder
from accel.model.encoder.ports import Inputs

__all__ = ["Call", "EncoderModel", "Form", "Inputs", "plan_encoder"]
