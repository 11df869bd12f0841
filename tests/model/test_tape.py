"""What follows the length is recomputed from the position, and what mixes tokens is never paged."""

import numpy as np
import pytest
from onnx import TensorProto

from accel.errors import UnsupportedError
from tests.model.graphs import HIDDEN, POSITIONS, assert_matches, decoder, past, plan, total


def table(g):
    return g.weight("positions", POSITIONS, HIDDEN, scale=1)


def rows(g, data, start, end):
    return g.Slice(data, g.Unsqueeze(start, [0]), g.Unsqueeze(end, [0]), [0])


def squeezed_prefix(g):
    """`table[:, :total].squeeze(0)` as TorchScript exports it: under a test of the axis's size."""
    prefix = g.Slice(g.Unsqueeze(table(g), [0]), [0], g.Unsqueeze(total(g), [0]), [1])
    branches = {
        "then_branch": g.subgraph(lambda: g.Squeeze(prefix, [0], out="flat"), [g.port("flat", None)]),
        "else_branch": g.subgraph(lambda: g.Identity(prefix, out="same"), [g.port("same", None)]),
    }
    return g.If(g.Equal(g.size(prefix, 0), 1), **branches)


LOOKUPS = {
    "table[past:total]": lambda g: rows(g, table(g), past(g), total(g)),
    "table[:total][past:total]": lambda g: rows(g, rows(g, table(g), 0, total(g)), past(g), total(g)),
    "table[:total][positions]": lambda g: g.Gather(rows(g, table(g), 0, total(g)), "position_ids"),
    "table[:total].squeeze()[positions]": lambda g: g.Gather(squeezed_prefix(g), "position_ids"),
}


@pytest.mark.parametrize("case", LOOKUPS)
def test_a_sliced_table_is_a_lookup_that_ends_with_it(tmp_path, case):
    graph = decoder(before=lambda g, x: g.Add(x, LOOKUPS[case](g)))
    model = plan(tmp_path, graph)
    assert model.max_len == POSITIONS
    assert_matches(model, graph)


def test_a_step_function_of_the_position_is_not_frozen(tmp_path):
    """It is 1 at the start, the middle and the end of the context, where the probes are."""

    def scaled(g, x):
        positions = g.Unsqueeze(g.Range(past(g), total(g), 1), [1])
        return g.Mul(x, g.Where(g.Equal(g.Div(positions, 8), 1), 2.0, 1.0))

    graph = decoder(before=scaled)
    model = plan(tmp_path, graph, max_model_len=POSITIONS)
    assert_matches(model, graph)


def test_a_weight_may_be_repeated_for_each_token(tmp_path):
    def typed(g, x):
        zeros = g.Expand(0, g.Shape("input_ids"))
        return g.Mul(g.Add(x, g.Gather(table(g), zeros)), g.Expand(rows(g, table(g), 1, 2), g.Shape(x)))

    graph = decoder(before=typed)
    assert_matches(plan(tmp_path, graph), graph)


def scattered(g, x, axis):
    """Each row's two largest channels, put back along `axis`."""
    g.TopK(x, [2], out=["largest", "places"])
    return g.Add(x, g.ScatterElements(g.Expand(0.0, g.Shape(x)), "places", "largest", axis=axis))


def test_a_router_may_scatter_within_a_token(tmp_path):
    graph = decoder(before=lambda g, x: scattered(g, x, 2))
    assert_matches(plan(tmp_path, graph), graph)


def shifted(g, x):
    return g.Add(x, g.Slice(g.Pad(x, [0, 1, 0, 0, 0, 0]), [0], [-1], [1]))


UNPAGEABLE = {
    "a running sum": (lambda g, x: g.CumSum(x, 1), "may mix the tokens"),
    "a running sum behind a reshape": (
        lambda g, x: g.Reshape(g.CumSum(g.Reshape(x, [-1, HIDDEN // 2]), 0), g.Shape(x)),
        "may mix the tokens",
    ),
    "a scatter over the tokens": (lambda g, x: scattered(g, x, 1), "may mix the tokens"),
    "a shift": (shifted, "may mix the tokens"),
    "the first token": (lambda g, x: g.Add(x, g.Gather(x, np.array([0]), axis=1)), "may mix the tokens"),
    "a running sum of a repeated weight": (
        lambda g, x: g.Add(x, g.CumSum(g.Expand(rows(g, table(g), 0, 1), g.Shape(x)), 1)),
        "may mix the tokens",
    ),
    "positions that restart at each call": (
        lambda g, x: g.Add(x, rows(g, table(g), 0, g.size(x, 1))),
        "how many tokens are run at once",
    ),
    "a scale by the chunk": (
        lambda g, x: g.Mul(x, g.Cast(g.size(x, 1), to=TensorProto.FLOAT)),
        "how many tokens are run at once",
    ),
    "a scale by the length": (lambda g, x: g.Div(x, g.Cast(total(g), to=TensorProto.FLOAT)), "depends on the length"),
    "a table read from its end": (
        lambda g, x: g.Add(x, g.Gather(rows(g, table(g), 0, total(g)), -1)),
        "depends on the length",
    ),
}


@pytest.mark.parametrize("case", UNPAGEABLE)
def test_graphs_that_one_token_cannot_stand_for(tmp_path, case):
    before, reason = UNPAGEABLE[case]
    with pytest.raises(UnsupportedError, match=reason):
        plan(tmp_path, decoder(before=before))
