"""The manifest that docs/architecture.md shows is one that runs."""

import re
from pathlib import Path

import onnx

from accel import LLM, SamplingParams
from tests.conftest import TINY_OPTIONS
from tests.engine.checks import ids
from tests.tiny_models import VOCAB, reference_generate, tiny_model

GREEDY = """
<ir_version: 10, opset_import: ["": 21]>
greedy (float[batch, length, {vocab}] logits) => (int64[batch, 1] token, bool[batch] active) {{
    end = Constant<value = int64 {{-1}}>()
    stop = Constant<value = int64 {{{stop}}}>()
    last = Gather<axis = 1>(logits, end)
    token = ArgMax<axis = 1>(last)
    flat = ArgMax<axis = 1, keepdims = 0>(last)
    stops = Equal(flat, stop)
    active = Not(stops)
}}"""


def test_it_decodes_greedily_up_to_its_stop_token(tmp_path):
    folder = tiny_model(tmp_path, "primitives", layers=1, tokens_only=True)
    expected = reference_generate(folder, [5, 9, 3], 12)
    end = max(expected.index(token) for token in expected)
    assert end > 1
    onnx.save(onnx.parser.parse_model(GREEDY.format(vocab=VOCAB, stop=expected[end])), folder / "greedy.onnx")
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    (folder / "inference_metadata.yaml").write_text(re.search("```yaml\n(.*?)```", manual, re.DOTALL)[1])

    llm = LLM(folder, **TINY_OPTIONS)

    assert not llm._engine.program.is_builtin
    assert ids(llm.generate([[5, 9, 3]], SamplingParams(temperature=0, max_tokens=12))) == [expected[:end]]
