"""The path for decoders that cannot be paged: right at every length, or refused."""

from functools import partial

import pytest

from accel.errors import UnsupportedError
from tests.model import graphs
from tests.model.graphs import HIDDEN, POSITIONS, alibi, assert_matches, decoder, grouped, plan, spelled
from tests.model.test_attention_forms import in_chunks


def test_group_query_attention_with_a_bias_stops_where_its_rotary_table_does(tmp_path):
    graph = decoder(partial(grouped, more=lambda g: (*graphs.rotary_tables(), "", by_key(g)), do_rotary=1))
    model = plan(tmp_path, graph, dense=True)
    assert (model.path, model.left_padded, model.max_len) == ("dense", False, POSITIONS)
    assert_matches(model, graph)


def by_key(g):
    """ALiBi less the query's own term, which softmax cancels, over as many keys as the mask has."""
    slopes = g.Mul(g.CastLike(g.CumSum("attention_mask", 1), 0.0), [[[[0.1]], [[0.3]]]])
    return g.Mul(slopes, g.Expand(1.0, g.Concat(g.Shape("input_ids", start=1), [1], axis=0)))


def test_a_left_padded_cache_stops_where_learned_positions_do(tmp_path):
    def learned(g, x):
        return g.Add(x, g.Gather(g.weight("positions", POSITIONS, HIDDEN, scale=1), "position_ids"))

    graph = decoder(partial(spelled, scores=lambda g, x: graphs.usual_scores(g, g.Add(x, alibi(g)))), before=learned)
    model = plan(tmp_path, graph, dense=True)
    assert (model.path, model.left_padded, model.max_len) == ("dense", True, POSITIONS)
    assert_matches(model, graph, POSITIONS)


def test_a_mask_that_padding_would_move_is_refused(tmp_path):
    """Behind left padding the chunks become a window, which no sequence shorter than a chunk shows."""
    graph = decoder(partial(spelled, scores=partial(in_chunks, size=32)))
    with pytest.raises(UnsupportedError, match="differ from those with no padding"):
        plan(tmp_path, graph, dense=True, max_model_len=POSITIONS)


def test_a_decoder_with_no_cache_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="exported with its past"):
        plan(tmp_path, decoder(lambda g, layer, q, k, v: v), dense=True)
