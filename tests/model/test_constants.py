"""Which of a model's weights are constants, and which are learned."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

from accel.model.constants import constant_weights
from accel.model.dense import build_dense
from accel.package import find_decoder, locate, open_package
from tests.model import graphs
from tests.model.graphs import HEADS, HIDDEN, POSITIONS, decoder, grouped, past, plan, spelled, total
from tests.model.test_tape import rows, table
from tests.tiny_models import save


def angles(g):
    return g.Mul(g.Cast(g.Unsqueeze("position_ids", [2]), to=TensorProto.FLOAT), g.weight("fixed", HIDDEN))


def own_tables(g, layer, q, k, v):
    """Small tables that differ by layer, which a CPU stacks when it rolls the layers into a loop."""
    cos, sin = (g.weight(f"fixed.{name}.{layer}", POSITIONS, 8) for name in ("cos", "sin"))
    return grouped(g, layer, q, k, v, more=lambda g: (cos, sin), do_rotary=1)


def biased(g, scores):
    """ALiBi with a slope for each head and key, and a mask that is cut from a table."""
    queries, keys = graphs.indices(g)
    slopes = g.ReduceMean(g.weight("fixed.slopes", HEADS, 1, 9), [2])
    mask = rows(g, g.constant(np.triu(np.full((POSITIONS, POSITIONS), -1e9), 1), "fixed.mask"), past(g), total(g))
    mask = g.Slice(mask, [0], g.Unsqueeze(total(g), [0]), [1])
    return graphs.masked(g, g.Add(scores, g.Add(mask, g.Mul(g.CastLike(g.Sub(keys, queries), 0.0), slopes))))


def learned_rows(g, x):
    """Learned positions, through a learned product, and a learned scale that is expanded by the tokens' shape."""
    positions = g.MatMul(g.Gather(table(g), "position_ids"), g.weight("mixing", HIDDEN, HIDDEN))
    return g.Mul(g.Add(x, positions), g.Expand(g.weight("scale", HIDDEN), g.Shape(x)))


CASES = {
    "rotary tables": (decoder(own_tables, layers=4), 2),
    "frequencies": (decoder(before=lambda g, x: g.Add(x, g.Cos(angles(g)))), 1),
    "a table of factors": (
        decoder(before=lambda g, x: g.Mul(x, g.Gather(g.weight("fixed", POSITIONS, HIDDEN), "position_ids"))),
        1,
    ),
    "learned positions": (decoder(before=learned_rows), 0),
}


def constants_of(folder, model):
    weights = model.load_weights()
    found = constant_weights(find_decoder(open_package(locate(folder))), model, weights)
    return {name for name in found if weights[name].dtype == np.float32}, weights.keys() - found


@pytest.mark.parametrize("case", CASES)
def test_what_scales_by_position_is_constant_and_what_is_added_is_learned(tmp_path, case):
    graph, count = CASES[case]
    constants, learned = constants_of(tmp_path, plan(tmp_path, graph, backend="xla"))
    assert len(constants) == count
    assert all("fixed" in name for name in constants)
    assert not any("fixed" in name for name in learned)


def test_slopes_and_masks_are_constant_on_the_dense_path(tmp_path):
    save(decoder(partial(spelled, scores=biased)), tmp_path / "model.onnx")
    model = build_dense(find_decoder(open_package(locate(tmp_path))), True, "xla", 64, "", "")
    assert constants_of(tmp_path, model)[0] == {"fixed.slopes", "fixed.mask"}
