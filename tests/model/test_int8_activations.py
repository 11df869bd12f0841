"""`activation_dtype="int8"` from the user's side."""

import jax
import numpy as np
import onnx
import pytest

import accel
from accel import LLM, AccelError
from benchmarks import quantize
from tests.tiny_models import Reference, decoder_model, save, tiny_model

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU's kernels")
PROMPT = list(range(3, 40))
SUGGESTION = "the graph allows activation_dtype='int8'"


def quantised(folder, accuracy_level):
    model = quantize.quantize(decoder_model())
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            node.attribute.append(onnx.helper.make_attribute("accuracy_level", accuracy_level))
    save(model, folder / "model.onnx")
    return folder


def test_logits_move_about_as_far_as_onnxruntimes_do(tmp_path, caplog):
    exact, theirs = (Reference(quantised(tmp_path / str(level), level))(PROMPT)[0] for level in (0, 4))
    llm = LLM(tmp_path / "4", activation_dtype="int8")
    sequence = llm.sequence()
    ours = np.stack([sequence.append(token) for token in PROMPT])
    assert 0.5 < np.std(ours - exact) / np.std(theirs - exact) < 1.25
    assert SUGGESTION not in caplog.text
    with pytest.raises(AccelError, match="activation_dtype='auto'"):
        accel.functional(llm)


@pytest.mark.parametrize("level", [0, 4])
def test_the_log_suggests_it_where_the_graph_allows_it(tmp_path, caplog, level):
    LLM(quantised(tmp_path, level))
    assert (SUGGESTION in caplog.text) == (level == 4)


def test_it_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(AccelError, match="needs MatMulNBits weights"):
        LLM(tiny_model(tmp_path / "float"), activation_dtype="int8")
    with pytest.raises(AccelError, match="needs the native backend"):
        LLM(quantised(tmp_path / "int4", 4), activation_dtype="int8", backend="xla")
    with pytest.raises(AccelError, match="must be auto or int8, not 'int4'"):
        LLM(tmp_path, activation_dtype="int4")
