"""What tells attention where a token is: positions, the padding mask, and a bias by distance."""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, numpy_helper

from accel.convert.builder import GraphBuilder
from accel.convert.config import Config, Size
from accel.errors import PackageError

_FARTHEST = 1 << 16  # each distance up to `max_distance` has an entry in the graph


class Buckets(NamedTuple):
    """Near distances have a bucket each, and farther ones share buckets that widen up to `max_distance`."""

    total: int
    max_distance: int

    @classmethod
    def read(cls, config: Config) -> Buckets:
        total = config.get("relative_attention_num_buckets", Size, 32)
        max_distance = config.get("relative_attention_max_distance", Size, 128)
        if not 2 <= total // 2 < max_distance <= _FARTHEST:
            raise PackageError(
                f"{config.path}: {total} relative attention buckets do not fit a distance of {max_distance}"
            )
        return cls(total, max_distance)

    def by_offset(self, is_causal: bool) -> np.ndarray:
        """The bucket of each key position less query position, from -max_distance to max_distance."""
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.total if is_causal else self.total // 2  # for one direction
        distances = np.maximum(-offsets, 0) if is_causal else np.abs(offsets)
        exact = count // 2
        # In float32, since the model was trained with that rounding at the buckets' edges.
        ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
        shares = np.log(ratios, dtype=np.float64).astype(np.float32) / np.float32(math.log(self.max_distance / exact))
        far = np.minimum(exact + (shares * np.float32(count - exact)).astype(np.int64), count - 1)
        buckets = np.where(distances < exact, distances, far)
        return buckets if is_causal else buckets + count * (offsets > 0)


def length(b: GraphBuilder, x: str, axis: int, name: str) -> str:
    """The size of an axis, as a scalar."""
    return b.node("Gather", [b.node("Shape", [x], f"{name}.shape"), b.constant(axis)], name, axis=0)


def token_positions(b: GraphBuilder, first: int = 0) -> str:
    """(sequence,): those of `input_ids`, if any padding is on the right."""
    count = length(b, "input_ids", 1, "tokens")
    return shifted(b, b.node("Range", [b.constant(0), count, b.constant(1)], "positions"), first)


def shifted(b: GraphBuilder, positions: str, offset: int) -> str:
    return b.node("Add", [positions, b.constant(offset)], f"{positions}.shifted") if offset else positions


def padding_mask(b: GraphBuilder, mask: str, bias: str | None = None) -> str:
    """The input `mask` as `Attention` takes it for the queries of `input_ids`: booleans, or else within `bias`."""
    keep = b.node("Cast", [mask], f"{mask}.bool", to=TensorProto.BOOL)
    keep = b.node("Unsqueeze", [keep, b.constant([1, 2])], f"{mask}.keys")
    if bias:
        b.constants["lowest"] = numpy_helper.from_array(np.array(ml_dtypes.finfo(b.dtype).min, b.dtype), "lowest")
        return b.node("Where", [keep, bias, "lowest"], f"{mask}.biased")
    # onnxruntime does not broadcast a mask over the queries.
    queries = b.node("Shape", ["input_ids"], f"{mask}.queries", start=1)
    shape = b.node("Concat", [queries, b.constant([1])], f"{mask}.shape", axis=0)
    return b.node("Expand", [keep, shape], f"{mask}.pairs")


def relative_bias(b: GraphBuilder, table: str, buckets: Buckets, heads: int, past: str | None = None) -> str:
    """(1, heads, queries, keys), from the embedding `table`. A decoder gives one of its caches as `past`."""
    count = length(b, "input_ids", 1, "queries")
    start = length(b, past, 2, "past_tokens") if past else b.constant(0)
    end = b.node("Add", [start, count], "keys")
    keys = b.node("Range", [b.constant(0), end, b.constant(1)], "key_positions")
    queries = b.node("Range", [start, end, b.constant(1)], "query_positions")
    offsets = b.node("Sub", [keys, b.node("Unsqueeze", [queries, b.constant([1])], "query_column")], "offsets")
    offsets = b.node("Clip", [offsets, b.constant(-buckets.max_distance), b.constant(buckets.max_distance)], "clipped")
    b.constants["bucket_table"] = numpy_helper.from_array(buckets.by_offset(is_causal=bool(past)), "bucket_table")
    indices = b.node("Gather", ["bucket_table", shifted(b, offsets, buckets.max_distance)], "buckets")
    bias = b.node("Gather", [b.parameter(f"{table}.weight", buckets.total, heads), indices], table)
    bias = b.node("Transpose", [bias], f"{table}.by_head", perm=[2, 0, 1])
    return b.node("Unsqueeze", [bias, b.constant([0])], "position_bias")
