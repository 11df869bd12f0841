"""Weights from `accel.functional`, loaded back and saved. Expected values are onnxruntime's, on the saved package."""

import jax
import numpy as np
import pytest

import accel
from accel import LLM, AccelError, RequestError, SamplingParams, UnsupportedError
from accel.convert import convert
from accel.package.identity import model_fingerprint
from tests.conftest import TINY_OPTIONS
from tests.evaluate.reference import token_logprobs
from tests.tiny_models import reference_generate, reference_logits, tiny_model

PROMPT = list(range(5, 25))  # more than two pages, so a stale prefix would be found
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def disturbed(weights):
    """Other floats, which no 16-bit type holds."""
    generator = np.random.default_rng(0)
    floats = {name: x for name, x in weights.items() if x.dtype == np.float32}
    return {name: x * generator.uniform(0.7, 1.3, x.shape).astype(x.dtype) for name, x in floats.items()}


def generated(llm):
    return llm.generate([PROMPT], GREEDY)[0].outputs[0].token_ids


def test_loading_and_saving(tiny, tmp_path):
    llm = LLM(tiny, **TINY_OPTIONS)
    before = generated(llm)
    with llm.sequence(PROMPT) as sequence:
        sequence.save(tmp_path / "sequence")
        with pytest.raises(RequestError, match="close them first"):
            llm.load_weights({})
    original, score, _ = accel.functional(llm)
    weights = disturbed(original)
    expected = score(weights, np.array([PROMPT]))[0]

    llm.load_weights(weights)
    for array in weights.values():
        array.delete()  # as a donating optimiser step would
    saved = llm.save(tmp_path / "saved")
    assert {path.name for path in saved.iterdir()} == {path.name for path in tiny.iterdir()}
    np.testing.assert_allclose(token_logprobs(saved, PROMPT), expected, atol=1e-4)
    np.testing.assert_allclose(llm.score([(PROMPT[:1], PROMPT[1:])])[0].token_logprobs, expected, atol=1e-4)
    assert generated(llm) == generated(LLM(saved, **TINY_OPTIONS)) == reference_generate(saved, PROMPT, 6) != before
    with pytest.raises(RequestError, match="saved from another model"):
        llm.sequence(load=tmp_path / "sequence")
    with pytest.raises(UnsupportedError, match="save the model"), llm.sequence(PROMPT) as sequence:
        sequence.append(5, activations="logits")

    llm.load_weights(original)
    assert llm.runtime.engine.is_compiled
    assert generated(llm) == before
    unchanged = LLM(llm.save(tmp_path / "unchanged"), **TINY_OPTIONS)
    assert model_fingerprint(unchanged.runtime.package) == model_fingerprint(llm.runtime.package)


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 4},  # rolled into a loop, with stacked weights
        {"embeds": True},
        pytest.param({"quantised": True}, marks=pytest.mark.slow),
        pytest.param({"form": "primitives", "merged": True}, marks=pytest.mark.slow),
        pytest.param({"form": "primitives", "quirk": "alibi"}, marks=pytest.mark.slow),  # the dense path
    ],
    ids=str,
)
def test_other_forms_of_graph(tmp_path, options):
    folder = tiny_model(tmp_path / "model", **options)
    llm = LLM(folder, max_model_len=32, **TINY_OPTIONS)
    original, score, _ = accel.functional(llm)
    weights = disturbed(original)
    llm.load_weights(weights)
    logprobs = jax.nn.log_softmax(reference_logits(llm.save(tmp_path / "saved"), PROMPT))
    expected = logprobs[np.arange(len(PROMPT) - 1), np.array(PROMPT[1:])]
    np.testing.assert_allclose(score(original | weights, np.array([PROMPT]))[0], expected, atol=1e-4)


def test_bad_weights_and_folders_change_nothing(tiny, tiny_llm):
    name, weight = next(iter(accel.functional(tiny_llm).weights.items()))
    for weights, message in (
        ([weight], "must be a dict"),
        ({"head": weight}, "no weight 'head'"),
        ({name: weight[1:]}, "must be float32"),
        ({name: [1.0]}, "is a list"),
        ({name: weight * np.nan}, "not finite"),
    ):
        with pytest.raises(RequestError, match=message):
            tiny_llm.load_weights(weights)
    assert not tiny_llm.runtime.engine.model.edits
    with pytest.raises(RequestError, match="is not an empty folder"):
        tiny_llm.save(tiny)


def test_a_value_that_overflows_the_graphs_type_is_refused(tmp_path):
    llm = LLM(convert("tiny", tmp_path / "half", dtype="float16"), **TINY_OPTIONS)
    llm.load_weights({name: x * 1e9 for name, x in accel.functional(llm).weights.items()})
    with pytest.raises(UnsupportedError, match="overflows float16"):
        llm.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["half"]


def test_a_source_file_that_has_changed_is_not_copied(tmp_path):
    folder = tiny_model(tmp_path / "model", layers=1)
    llm = LLM(folder, **TINY_OPTIONS)
    tiny_model(folder, layers=1, seed=1)
    with pytest.raises(AccelError, match="changed after the model was opened"):
        llm.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["exports/llama-optimum", "exports/gemma3-mobius", "architectures/hub-merged", "architectures/lfm2-checkpoint"],
)
def test_real_exports_open_with_the_weights_that_were_saved(shared, tmp_path, name):
    llm = LLM(shared / name, max_model_len=32, **TINY_OPTIONS)
    weights = accel.functional(llm).weights
    weights |= disturbed(weights)
    llm.load_weights(weights)
    reopened = LLM(llm.save(tmp_path / "saved"), max_model_len=32, **TINY_OPTIONS)
    jax.tree.map(np.testing.assert_array_equal, accel.functional(reopened).weights, weights)
