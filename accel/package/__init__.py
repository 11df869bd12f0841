"""Find, read and validate a model package. Nothing here imports JAX."""

from accel.package.caches import CachePort
from accel.package.decoder import Decoder, find_decoder
from accel.package.dialects import read_manifest
from accel.package.encoder import Encoder
from accel.package.features import missing_features
from accel.package.inputs import bind_inputs
from accel.package.package import Package, open_package
from accel.package.source import Source, locate

__all__ = [
    "CachePort",
    "Decoder",
    "Encoder",
    "Package",
    "Source",
    "bind_inputs",
    "find_decoder",
    "locate",
    "missing_features",
    "open_package",
    "read_manifest",
]
