"""A fault in an operator stops the load. Only a graph's own refusal gives a slower path or a shorter context."""

import logging
from dataclasses import replace
from functools import partial, wraps

import numpy as np
import pytest

from accel.errors import AccelError, UnsupportedError
from accel.tracer import OperatorFault, registry
from tests.model import graphs
from tests.model.graphs import HIDDEN, POSITIONS, alibi, decoder, masked, past, plan, spelled, total
from tests.model.test_tape import rows, table

FAULTS = [TypeError, AttributeError, KeyError, IndexError, ZeroDivisionError]
WITH_ALIBI = partial(spelled, scores=lambda g, x: graphs.usual_scores(g, g.Add(x, alibi(g))))


def break_operator(monkeypatch, name, fault, when=lambda *inputs: True):
    def broken(operator):
        @wraps(operator.function)
        def function(*inputs, **attributes):
            if when(*inputs):
                raise fault("a bug")
            return operator.function(*inputs, **attributes)

        return replace(operator, function=function)

    monkeypatch.setitem(registry.OPERATORS, ("", name), list(map(broken, registry.OPERATORS["", name])))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_probe_does_not_choose_another_path(tmp_path, monkeypatch, fault, dense):
    """Only the planner's probe of several tokens meets it, so the dense path would have run."""
    break_operator(monkeypatch, "Gather", fault, when=lambda data, indices: indices.shape == (1, 3))
    with pytest.raises(OperatorFault, match=rf"Gather.*a bug.*{fault.__name__} is a fault in accel"):
        plan(tmp_path, decoder(), dense=dense)


@pytest.mark.parametrize("attend", [spelled, WITH_ALIBI], ids=["served", "dense"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_long_lengths_does_not_lower_the_limit(tmp_path, monkeypatch, fault, attend):
    break_operator(monkeypatch, "Range", fault, when=lambda start, end, step: end > 50)
    with pytest.raises(OperatorFault, match=r"Range.*a bug"):
        plan(tmp_path, decoder(attend), dense=True)


def test_a_fault_in_one_dense_layout_does_not_choose_the_other(tmp_path, monkeypatch):
    break_operator(monkeypatch, "Where", TypeError, when=lambda condition, *_: not isinstance(condition, np.ndarray))
    with pytest.raises(OperatorFault, match=r"Where.*a bug"):
        plan(tmp_path, decoder(WITH_ALIBI), dense=True)


@pytest.mark.parametrize(
    "malformed",
    [
        lambda g, x: g.Add(x),
        lambda g, x: g.Add(x, ""),
        lambda g, x: g.Add(x, np.ones(HIDDEN + 1)),
        lambda g, x: g.Cast(x, to=999),
        lambda g, x: g.Softmax(x, axis="last"),
    ],
)
def test_a_malformed_node_is_named_in_one_line(tmp_path, malformed):
    with pytest.raises(AccelError, match=r"node '.*' \((Add|Cast|Softmax), opset 23\)") as caught:
        plan(tmp_path, decoder(before=malformed), dense=True)
    assert "\n" not in str(caught.value)


def short_mask(g, scores):
    """A causal mask cut from a table. Past its end the cut is too small, and the shapes no longer fit."""
    allowed = rows(g, np.tri(POSITIONS, dtype=bool), past(g), total(g))
    return masked(g, scores, g.Slice(allowed, [0], g.Unsqueeze(total(g), [0]), [1]))


@pytest.mark.parametrize(
    ("graph", "limit"),
    [
        (decoder(before=lambda g, x: g.Add(x, g.Gather(table(g), "position_ids"))), POSITIONS),
        (decoder(before=lambda g, x: g.Add(x, g.Gather(np.ones((20, HIDDEN)), "position_ids"))), 20),
        (decoder(partial(spelled, scores=short_mask)), POSITIONS),
    ],
)
def test_a_lowered_limit_is_logged(tmp_path, caplog, graph, limit):
    assert plan(tmp_path, graph, max_model_len=limit, backend="xla").max_len == limit
    assert not warnings_in(caplog)
    assert plan(tmp_path, graph, backend="xla").max_len == limit
    (line,) = warnings_in(caplog)
    assert f"max_model_len is lowered to {limit}: " in line


def test_the_dense_path_and_its_shorter_context_are_logged(tmp_path, caplog):
    plan(tmp_path, decoder(WITH_ALIBI), dense=True, backend="xla")
    path, limit = warnings_in(caplog)
    assert "takes the slow dense path" in path
    assert "max_model_len is lowered to 2048: the dense path's default" in limit


@pytest.mark.parametrize(
    "misfit",
    [
        lambda g, x: g.Add(x, np.ones((1, 1, 3))),
        lambda g, x: g.Concat(x, np.ones((1, 1, 3)), axis=1),
        lambda g, x: g.Reshape(x, [1, 1, HIDDEN]),
        lambda g, x: g.MatMul(np.ones((1, 1)), x),
    ],
)
def test_shapes_that_do_not_fit_are_a_refusal_though_jax_raises_a_type_error(tmp_path, misfit):
    with pytest.raises(UnsupportedError, match="cannot be paged"):
        plan(tmp_path, decoder(before=misfit))
