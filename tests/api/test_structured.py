"""Constraints inside the loop."""

import json
import re

import jax
import jsonschema
import numpy as np
import pytest

from accel import LLM, RequestError, SamplingParams, StructuredOutputsParams, UnsupportedError
from accel.engine.loop import automata
from accel.text.constraint import Constraint
from tests.conftest import TINY_OPTIONS
from tests.tiny_models import Reference

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 10},
        "age": {"type": "integer"},
        "pet": {"enum": ["cat", "dog", None]},
    },
    "required": ["name", "age"],
}


def constrained(seed=0, max_tokens=100, temperature=1.0, **form):
    structured = StructuredOutputsParams(**form)
    return SamplingParams(seed=seed, max_tokens=max_tokens, temperature=temperature, structured_outputs=structured)


def outputs(llm, prompts, params):
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


def count_valid(found, schema):
    """Each output either validates or was cut by the length limit."""
    finished = [output for output in found if output.finish_reason != "length"]
    for output in finished:
        jsonschema.validate(json.loads(output.text), schema)
    return len(finished)


def test_greedy_takes_the_best_allowed_token(tiny, tiny_llm):
    tokenizer, reference = tiny_llm.get_tokenizer(), Reference(tiny)
    texts = {token: tokenizer.decode([token]) for token in range(len(tokenizer))}
    prompt, expected, text = tokenizer.encode("Hello"), [], ""
    while len(text) < 12:
        allowed = [t for t, piece in texts.items() if re.fullmatch("[a-t]+", piece) and len(text + piece) <= 12]
        expected.append(allowed[reference(prompt + expected)[0][-1][allowed].argmax()])
        text += texts[expected[-1]]
    (output,) = outputs(tiny_llm, [prompt], constrained(regex="[a-t]{12}", temperature=0))
    assert (output.token_ids, output.text, output.finish_reason) == ([*expected, tokenizer.eos_token_id], text, "stop")


def test_constrained_and_free_rows_share_a_batch(tiny_llm):
    forms = [{"json": PERSON}, {"regex": r"\d{3}-é+"}, {"choice": ["yes", "yes sir", "no"]}, None] * 6
    params = [constrained(i, **form) if form else SamplingParams(seed=i) for i, form in enumerate(forms)]
    prompts = [f"Row {index}" for index in range(len(forms))]
    together = outputs(tiny_llm, prompts, params)
    assert tiny_llm.stats.busy_slots > 2 * tiny_llm.stats.steps
    assert count_valid(together[0::4], PERSON) >= 3
    assert all(re.fullmatch(r"\d{3}-é+", output.text) for output in together[1::4])
    assert all(output.text in ("yes", "yes sir", "no") for output in together[2::4])
    for index in range(8):
        assert outputs(tiny_llm, prompts[index], params[index])[0].token_ids == together[index].token_ids


def test_more_constraints_than_the_engine_holds(tiny_llm):
    choices = [[f"a{index % 80}", f"{index % 80}b"] for index in range(180)]
    found = outputs(tiny_llm, ["Pick"] * 180, [constrained(i, choice=choice) for i, choice in enumerate(choices)])
    assert automata.MAX_AUTOMATA < 80
    assert all(output.text in choice for output, choice in zip(found, choices, strict=True))


def test_tables_that_do_not_fit_together_take_turns(tiny_llm, monkeypatch):
    params = [constrained(index, regex=f"{letter}{{20}}") for index, letter in enumerate("xyzx")]
    entries = tiny_llm._maker.replies.constraint(params[0]).next_state.size
    load = automata.Automata.load

    def load_in_less_room(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(automata, "MAX_TABLE_ENTRIES", entries * 3 // 2)
            return load(*arguments)

    monkeypatch.setattr(automata.Automata, "load", load_in_less_room)
    assert [output.text for output in outputs(tiny_llm, ["Go"] * 4, params)] == [letter * 20 for letter in "xyzx"]


def test_tables_are_moved_and_replaced_without_harm_to_those_in_use(monkeypatch):
    monkeypatch.setattr(automata, "MAX_AUTOMATA", 4)
    monkeypatch.setattr(automata, "MAX_TABLE_ENTRIES", 100)
    monkeypatch.setattr(automata, "UPLOAD_ENTRIES", 16)
    random, store, rows = np.random.default_rng(0), automata.Automata(5), {}
    constraints = [
        Constraint(random.integers(3, size=5), random.integers(99, size=(n, 3), dtype=np.int32)) for n in range(1, 16)
    ]
    for _ in range(200):
        rows = {constraint: row for constraint, row in rows.items() if random.random() < 0.7}
        for index in random.integers(len(constraints), size=2):
            if (row := store.load(constraints[index], rows.keys())) is not None:
                assert rows.setdefault(constraints[index], row) == row
        tables = jax.tree.map(np.array, store.tables(jax.device_put))
        for constraint, row in rows.items():
            entries = tables.next_state[tables.start[row] :][: constraint.next_state.size]
            assert np.array_equal(entries.reshape(-1, tables.classes[row]), constraint.next_state)
            assert np.array_equal(tables.token_class[row], constraint.token_class)


def test_a_preempted_row_keeps_its_place_in_the_automaton(tiny, tiny_llm):
    pattern, prompts = "[0-4]{20}[5-9]{20}!", [f"{index}" for index in range(6)]
    params = [constrained(index, 50, regex=pattern) for index in range(6)]
    small = LLM(tiny, num_pages=10, **TINY_OPTIONS)
    found = outputs(small, prompts, params)
    assert small.stats.preemptions > 0
    assert all(re.fullmatch(pattern, output.text) for output in found)
    assert [x.token_ids for x in found] == [x.token_ids for x in outputs(tiny_llm, prompts, params)]


def test_other_settings_cannot_break_a_constraint(tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    params = SamplingParams(
        n=8,
        seed=1,
        temperature=5.0,
        top_k=50,
        top_p=0.99,
        min_tokens=10,
        repetition_penalty=2.0,
        logit_bias={tokenizer.encode("z", False)[0]: 100, tokenizer.eos_token_id: 100},
        logprobs=2,
        structured_outputs={"choice": ["abc", "de"]},
    )
    (result,) = tiny_llm.generate("Pick", params, use_tqdm=False)
    assert {output.text for output in result.outputs} == {"abc", "de"}
    assert all(np.isfinite(x.logprob) for step in result.outputs[0].logprobs for x in step.values())


def test_a_cut_output_says_length(tiny_llm):
    (output,) = outputs(tiny_llm, "Go", constrained(max_tokens=5, regex="7{30}"))
    assert (output.text, output.finish_reason) == ("77777", "length")


def test_a_bad_constraint_is_its_own_rows_error(tiny_llm):
    bad, good = constrained(json={"type": "integer", "not": {"const": 3}}), constrained(choice=["ok"])
    with pytest.raises(UnsupportedError, match=r"(?s)prompt 1: .*'not'"):
        outputs(tiny_llm, ["a", "b"], [good, bad])
    results = {result.request_id: result for result in tiny_llm.stream([("a", bad), ("b", good)])}
    assert "'not'" in results["0"].error
    assert results["1"].outputs[0].text == "ok"
    good.ignore_eos = True
    with pytest.raises(RequestError, match="ignore_eos"):
        outputs(tiny_llm, "a", good)


@pytest.mark.slow
@pytest.mark.hub
def test_200_sampled_outputs_of_a_real_model_validate(smol):
    prompt = [{"role": "user", "content": "Invent a person. Give the name and age as JSON."}]
    params = [constrained(seed, 24, json=PERSON) for seed in range(200)]
    found = [result.outputs[0] for result in smol.chat([prompt] * 200, params, use_tqdm=False)]
    assert count_valid(found, PERSON) >= 100
    assert len({output.text for output in found}) > 50
