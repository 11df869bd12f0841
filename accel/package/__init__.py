"""Find, read and validate a model package. Nothing here imports JAX."""

from accel.package.dialects import read_manifest
from accel.package.features import missing_features

__all__ = ["missing_features", "read_manifest"]
