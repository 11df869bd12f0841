"""How each family of vision-language models turns an image into tokens and tensors."""

from accel.media.processors.base import Plan, Processor
from accel.media.processors.settings import find_processor, with_overrides

__all__ = ["Plan", "Processor", "find_processor", "with_overrides"]
