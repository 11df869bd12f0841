"""Writes ONNX graphs as one would write NumPy."""

import zlib

import numpy as np
from onnx import helper, numpy_helper


class Builder:
    """`g.Add(a, b)` appends a node and returns its output. Arguments that are not names become initializers."""

    def __init__(self, dtype=np.float32, seed=0):
        self.dtype, self.seed, self.nodes, self.initializers, self.count = dtype, seed, [], {}, 0

    def __getattr__(self, op):
        def call(*inputs, out=None, domain=None, **attributes):
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            outputs = [self.fresh()] if out is None else [out] if isinstance(out, str) else out
            self.nodes.append(helper.make_node(op, names, outputs, f"{op}_{self.fresh()}", domain=domain, **attributes))
            return outputs[0]

        return call

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, value, name=None):
        array, name = np.asarray(value), name or self.fresh()
        self.initializers[name] = numpy_helper.from_array(
            array.astype(self.dtype) if array.dtype == float else array, name
        )
        return name

    def weight(self, name, *shape, scale=None, mean=0.0):
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return self.constant(mean + random.standard_normal(shape) * (scale or shape[0] ** -0.5), name)

    def size(self, value, axis):
        return self.Gather(self.Shape(value), axis)

    def port(self, name, shape, dtype=None):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def subgraph(self, build, outputs):
        outer, self.nodes = self.nodes, []
        build()
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self.fresh(), [], outputs)

    def model(self, inputs, outputs, opset=23):
        graph = helper.make_graph(self.nodes, "tiny", inputs, outputs, list(self.initializers.values()))
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
