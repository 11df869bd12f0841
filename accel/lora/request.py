"""Names a request's adapter."""

from accel.api.lora import LoRARequest

__all__ = ["LoRARequest"]
