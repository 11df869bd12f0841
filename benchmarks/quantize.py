"""Copies a package with its matrices rounded to 4 bits, to time the quantised products where no such export is at hand.

python benchmarks/quantize.py PACKAGE OUT
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK = 32


def quantize(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces each product with a stored matrix by a MatMulNBits, symmetric and rounded to nearest."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in stored:
            continue
        x, name = node.input
        matrix = numpy_helper.to_array(stored[name])
        depth, width = matrix.shape
        blocks = matrix.T.astype(np.float32).reshape(width, -1, BLOCK)
        scales = np.maximum(np.abs(blocks).max(-1) / 7, 1e-7).astype(matrix.dtype)
        codes = (np.rint(blocks / scales[..., None].astype(np.float32)) + 8).astype(np.uint8)
        parts = {f"{name}.codes": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}.scales": scales}
        graph.initializer.extend(numpy_helper.from_array(array, part) for part, array in parts.items())
        sizes = {"K": depth, "N": width, "block_size": BLOCK}
        node.CopyFrom(
            helper.make_node("MatMulNBits", [x, *parts], node.output, node.name, None, "com.microsoft", **sizes)
        )
    unread = stored.keys() - {name for node in graph.node for name in node.input}
    for name in unread:
        graph.initializer.remove(stored[name])
    return model


def main(package: Path, out: Path) -> None:
    shutil.copytree(package, out, ignore=shutil.ignore_patterns("model.onnx*"))
    model = quantize(onnx.load(package / "model.onnx"))
    onnx.save(model, out / "model.onnx", save_as_external_data=True, location="model.onnx.data")


if __name__ == "__main__":
    from usage_reports import switch_off_for_benchmarks

    switch_off_for_benchmarks()
    main(*map(Path, sys.argv[1:]))
