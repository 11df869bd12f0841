import copy
import pickle

import pytest

from accel import SamplingParams, UnsupportedError
from accel.api.params import from_config, over_config
from accel.package.facts import GenerationDefaults


@pytest.mark.parametrize(
    "stated",
    [
        {"do_sample": False, "top_k": 1, "temperature": 1.0},
        {"do_sample": False, "top_p": 0.1, "min_p": 0.9, "temperature": 0.01},
        {"top_k": 1},
        {"do_sample": True, "temperature": 0.0, "top_k": 1},
        {"do_sample": False, "top_p": 0.0},  # no sampler could take it
    ],
    ids=str,
)
def test_a_config_that_does_not_sample_lends_no_filter(stated):
    config = from_config(GenerationDefaults(repetition_penalty=1.1, **stated))
    kept = {"repetition_penalty": 1.1, "max_tokens": 256}
    assert over_config(config, {}) == SamplingParams(temperature=0, **kept)
    assert over_config(config, {"temperature": 1.5}) == SamplingParams(temperature=1.5, **kept)
    assert over_config(config, {"top_p": 0.9}) == SamplingParams(temperature=1, top_p=0.9, **kept)


def test_a_config_that_samples_keeps_its_filters():
    config = from_config(GenerationDefaults(do_sample=True, top_k=20, top_p=0.8))
    assert over_config(config, {"temperature": 1.5, "max_tokens": 16}) == SamplingParams(
        temperature=1.5, top_k=20, top_p=0.8
    )


@pytest.mark.parametrize("name", ["logits_processors", "temprature", "max_new_tokens"])
@pytest.mark.parametrize("remake", [copy.copy, SamplingParams.clone, lambda x: pickle.loads(pickle.dumps(x))])
def test_assigning_a_field_that_does_not_exist_is_refused_by_name(remake, name):
    params = remake(SamplingParams(seed=3))
    params.seed += 1
    with pytest.raises(UnsupportedError, match=f"SamplingParams has no option {name}"):
        setattr(params, name, 1)
    assert params == SamplingParams(seed=4)


def test_a_field_assigned_to_structured_outputs_is_refused_by_name(tiny_llm):
    params = SamplingParams(structured_outputs={"regex": "a"})
    params.structured_outputs.grammar = "root ::= b"
    with pytest.raises(UnsupportedError, match="structured_outputs has no option grammar"):
        tiny_llm.generate("a", params)


def test_a_subclass_may_have_attributes_of_its_own():
    class Tagged(SamplingParams):
        pass

    params = Tagged(max_tokens=3)
    params.tag = "a"
    assert (params.clone().tag, params.max_tokens) == ("a", 3)


def test_options_that_ask_for_nothing_are_accepted():
    idle = {"best_of": 2, "use_beam_search": False, "logits_processors": [], "output_kind": 2, "guided_decoding": None}
    assert SamplingParams(n=2, top_k=None, temperature=None, ignore_eos=None, **idle) == SamplingParams(n=2)
    assert SamplingParams(max_tokens=None).max_tokens is None


@pytest.mark.parametrize(
    ("option", "advice"),
    [({"best_of": 3}, "use n"), ({"use_beam_search": True}, "beam_search"), ({"max_new_tokens": 3}, "max_tokens")],
)
def test_other_options_name_the_alternative(option, advice):
    with pytest.raises(UnsupportedError, match=f"no option {next(iter(option))}. For .*{advice}"):
        SamplingParams(**option)
