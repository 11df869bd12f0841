"""Safetensors checkpoints and model shapes as standard ONNX packages, without torch."""

from accel.convert.cache import cache_folder, cached_conversion
from accel.convert.package import convert, outline
from accel.convert.sources import shape_names

__all__ = ["cache_folder", "cached_conversion", "convert", "outline", "shape_names"]
