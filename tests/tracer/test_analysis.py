import re

import numpy as np
import pytest
from onnx import numpy_helper

from accel.errors import UnsupportedError
from accel.package.graph import Graph, Node
from accel.package.onnx_file import graph_from_model
from accel.tracer import check_supported, needs_64_bits, split_weights
from tests.tracer.models import normal, parse


def test_everything_unsupported_is_listed_at_once():
    model = parse("""g (float x, bool c, string text) => (float y) {
        a = Det(x)
        b = ConvInteger(a, a)
        d = ConvInteger(a, a)
        e = com.microsoft.MatMulNBits<K = 1, N = 1, block_size = 16, weight_prepacked = 1>(x, x, x, "", x)
        f = Relu<slope = 2>(x, x)
        y = If(c) <then_branch = t () => (float p) { p = com.microsoft.Inverse(x) },
                   else_branch = u () => (float q) { q = Identity(x) }>
    }""")
    with pytest.raises(UnsupportedError) as caught:
        check_supported(graph_from_model(model, "m.onnx"))
    assert str(caught.value).splitlines() == [
        "m.onnx uses what accel does not support:",
        "  operator Det: node 'a' (Det, opset 21)",
        "  operator ConvInteger: node 'b' (ConvInteger, opset 21) and 1 more",
        "  weight_prepacked=1 of MatMulNBits: node 'e' (com.microsoft::MatMulNBits, opset 1)",
        "  input 'g_idx' of MatMulNBits: node 'e' (com.microsoft::MatMulNBits, opset 1)",
        "  attribute 'slope' of Relu: node 'f' (Relu, opset 21)",
        "  input 1 of Relu: node 'f' (Relu, opset 21)",
        "  operator Inverse: node 'p' (com.microsoft::Inverse, opset 1)",
        "  the string tensor 'text'",
    ]


def test_an_opset_with_another_meaning_is_refused():
    with pytest.raises(UnsupportedError, match="LogSoftmax before opset 13"):
        check_supported(graph_from_model(parse("g (float x) => (float y) { y = LogSoftmax(x) }", opset=11)))


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Add(ids, one)", False),
        ("s = Slice(ids, one, huge)  y = Add(s, one)", False),
        ("m = Min(ids, huge)  y = Mul(m, m)", False),
        ("n = Cast<to = 6>(ids)  b = BitwiseXor(n, n)  y = Cast<to = 7>(b)", False),
        ("c = Cast<to = 7>(huge)  e = Reshape(c, one)  y = Slice(ids, one, e)", False),
        ("d = Cast<to = 11>(one)  r = Sqrt(d)  k = CastLike(r, ids)  y = Mul(ids, k)", False),
        ("m = Less(ids, one)  y = Where(m, huge, ids)", True),
        ("d = Cast<to = 11>(one)  e = CastLike(ids, d)  y = Cast<to = 7>(e)", True),
        ("y = Mul(ids, huge)", True),
        ("h = Unsqueeze(huge, one)  y = Mod(ids, h)", True),
        ("m = Mul(ids, ids)  y = BitwiseXor(m, m)", True),
        ("u = Cast<to = 13>(ids)  y = Cast<to = 7>(u)", True),
        ("d = Cast<to = 11>(ids)  y = Cast<to = 7>(d)", True),
    ],
)
def test_needs_64_bits(nodes, expected):
    constants = f"<int64[1] one = {{1}}, int64[1] huge = {{{2**63 - 1}}}>"
    assert (
        needs_64_bits(graph_from_model(parse(f"g (int64[2] ids) => (int64[?] y) {constants} {{ {nodes} }}")))
        is expected
    )


def test_weights_are_the_large_initializers_that_decide_no_shape():
    model = parse("""g (float[32] x) => (float[?] y) {
        like = Shape(weight)  a = Reshape(x, like)  b = Mul(a, half)  c = Where(mask, b, weight)
        counts = Cast<to = 7>(sizes)  parts = SplitToSequence(c, counts)  y = ConcatFromSequence<axis = 0>(parts)
    }""")
    arrays = {"weight": normal(32), "half": normal(1), "mask": np.ones(32, bool), "sizes": np.ones(32, np.int32)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    assert list(split_weights(graph_from_model(model))) == ["weight"]


def test_every_operator_of_the_llama_2_dump_is_supported(shared):
    dump = (shared / "seeds/llama2-7b-graph-dump.txt").read_text(encoding="utf-8")
    used = set(re.findall(r" ([\w.]*)::(\w+)\(", dump))
    assert {("com.microsoft", "GroupQueryAttention"), ("", "ConcatFromSequence")} <= used
    check_supported(Graph(tuple(Node(op, (), ("y",), domain=domain, opset=18) for domain, op in used), (), ()))
