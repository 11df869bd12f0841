"""Packages that bring their own loop and policy graphs, on the served path."""

import json
import shutil
from functools import cache

import numpy as np
import onnx
import pytest
import yaml

from accel import LLM, RequestError, SamplingParams, Workflow
from accel.tracer import OperatorFault
from tests.conftest import SHARED
from tests.engine.checks import counting_compiles, ids
from tests.model.test_faults import break_operator
from tests.workflow.test_conformance import assert_same, expectations, tensor

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "deterministic": True, "num_pages": 8}
CASES = [
    pytest.param(name, case, id=f"{name}-{case['name']}")
    for name in ("decoder-gqa", "qwen2.5-workflow")
    for case in expectations(name)["cases"]
]


@cache
def load(folder, run_sampler_graph=True):
    return Workflow(folder, run_sampler_graph=run_sampler_graph, **SIZES)


def inputs_of(case):
    return {name: tensor(fields) for name, fields in case["inputs"].items()}


@pytest.mark.parametrize(("name", "case"), CASES)
def test_case(shared, name, case):
    workflow = load(shared / "conformance" / name)
    assert workflow.path == "served"
    assert not workflow._engine.program.uses_our_sampler
    if "error" in case:
        with pytest.raises(RequestError, match=r"need 17 positions, but the limit is 16: 'package\.max_context'"):
            workflow(inputs_of(case))
        return
    outputs = workflow(inputs_of(case))
    assert outputs.keys() == case["outputs"].keys()
    assert_same(outputs["tokens"], case["outputs"]["tokens"], {})
    assert outputs.loop_trips == case.get("loop_trips", outputs.loop_trips)


def test_the_carry_is_the_live_cells_and_no_length_compiles_anything(shared):
    workflow, cases = load(shared / "conformance" / "decoder-gqa"), expectations("decoder-gqa")["cases"]
    workflow(inputs_of(cases[0]))
    assert set(workflow._engine.state.slots.row.cells) == {"token", "active", "done", "rng_counter"}
    with counting_compiles() as compiled:
        for case in cases[1:-1]:
            workflow(inputs_of(case))
    assert compiled == []
    with pytest.raises(RequestError, match=r"'package\.one_token' decides the model's mask or positions"):
        workflow(inputs_of(cases[0]) | {"package.one_token": [2]})
    assert workflow({"request.input_ids": [[2, 4]], "request.max_iterations": [0]}) == {}


def test_our_sampler_stands_in_for_the_standard_one_over_more_requests_than_slots(shared):
    llm = LLM(shared / "conformance" / "decoder-gqa", **SIZES)
    assert llm._engine.program.uses_our_sampler
    assert not llm._engine.program.is_builtin
    cases = {
        case["name"]: case["outputs"]["tokens"]["rows"][0]["data"] for case in expectations("decoder-gqa")["cases"][:4]
    }
    filters = {"temperature": 0.1, "top_k": 8, "top_p": 0.9, "min_p": 0.05, "seed": 1099511627779}
    requests = {
        "greedy_early_eos": ([2, 4, 3], SamplingParams(temperature=0, max_tokens=8)),
        "greedy_full_length": ([6, 7, 8, 9], SamplingParams(temperature=0, max_tokens=12)),
        "seeded": ([2, 4, 3], SamplingParams(seed=7, max_tokens=10)),
        "seeded_all_filters": ([6, 7, 8], SamplingParams(max_tokens=10, **filters)),
    }
    names = list(requests) * 5
    results = llm.generate(*zip(*(requests[name] for name in names), strict=True))
    assert ids(results) == [cases[name] for name in names]


def test_the_builtin_sampler_draws_what_the_standard_graph_does(shared):
    llm = LLM(shared / "conformance" / "tiny-llm-sharedbuffer", **SIZES)  # decoder-gqa's model, with no loop
    seeded = expectations("decoder-gqa")["cases"][2]["outputs"]["tokens"]["rows"][0]["data"]
    assert ids(llm.generate([[2, 4, 3]], SamplingParams(seed=7, max_tokens=10, ignore_eos=True))) == [seeded]


def edited(tmp_path, edit):
    folder = shutil.copytree(
        SHARED / "conformance" / "decoder-gqa", tmp_path / "package", copy_function=shutil.copyfile
    )
    manifest = yaml.safe_load((folder / "inference_metadata.yaml").read_text())
    edit(manifest["pipeline"]["workflow"], folder)
    (folder / "inference_metadata.yaml").write_text(json.dumps(manifest))
    return folder


def shift_positions(workflow, _):
    workflow["steps"][0]["steps"][-2]["inputs"]["position_ids"] = "decoder_step.body_position_ids"


def forget_the_mask(workflow, _):
    workflow["steps"][0]["steps"][-2]["inputs"]["attention_mask"] = "attention_mask"


def offset_positions_by_the_seed(workflow, _):
    setup = workflow["steps"][0]["setup"]
    given = {"left": "initializer.cache_lengths", "right": "request.seed"}
    given |= {"active": "package.active", "done": "package.not_done"}
    setup.append({"kind": "invoke", "component": "cache_length_update", "inputs": given, "outputs": {"total": "moved"}})
    workflow["state"]["cache_lengths"]["initializer"] = "moved"  # the same as before at the default seed, 0


def read_first_logits(_, folder):
    path = folder / "policies" / "last_token_logits.onnx.textproto"

    model = onnx.load(path, format="textproto")
    (constant,) = (node for node in model.graph.node if node.op_type == "Constant")
    constant.ClearField("attribute")
    constant.attribute.append(onnx.helper.make_attribute("value_int", 0))
    onnx.save(model, path, format="textproto")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (shift_positions, "input 'position_ids' is not that of 1 new token"),
        (forget_the_mask, "input 'attention_mask' is not that of 1 new token"),
        (offset_positions_by_the_seed, "mask or positions depend on 'request.seed'"),
        (read_first_logits, "logits before its last token"),
    ],
)
def test_a_loop_that_paging_would_change_is_not_served(shared, tmp_path, caplog, edit, reason):
    workflow = Workflow(edited(tmp_path, edit), **SIZES)
    assert workflow.path == "literal"
    assert reason in workflow.reason
    assert any(record.levelname == "WARNING" and "runs literally" in record.message for record in caplog.records)


@pytest.mark.parametrize("owner", [LLM, Workflow])
def test_a_fault_in_a_policy_graph_does_not_set_the_loop_aside(shared, monkeypatch, owner):
    break_operator(monkeypatch, "ArgMax", TypeError)
    with pytest.raises(OperatorFault, match="a bug"):
        owner(shared / "conformance" / "decoder-gqa", run_sampler_graph=True, **SIZES)


def test_only_the_standard_sampler_is_stood_in_for(shared, tmp_path):
    def change_a_constant(_, folder):
        path = folder / "policies" / "token_sampler.onnx.textproto"
        path.write_text(path.read_text().replace("2004413935125273122", "2004413935125273123"))

    assert load(shared / "conformance" / "qwen2.5-workflow", run_sampler_graph=False)._engine.program.uses_our_sampler
    assert not Workflow(edited(tmp_path, change_a_constant), **SIZES)._engine.program.uses_our_sampler


def test_a_loop_that_samples_after_the_model(shared, tmp_path):
    def rotate(workflow, _):
        loop = workflow["steps"][0]
        sampler, to_slot, *_, update, model, last = loop["steps"]

        def draw(stage, logits, counter):
            given = {"logits": logits, "counter": counter, "active": "package.active", "done": "package.not_done"}
            made = {"token": f"{stage}.id", "next_counter": f"{stage}.counter"}
            return [
                sampler | {"inputs": sampler["inputs"] | given, "outputs": made},
                to_slot | {"inputs": {"token": f"{stage}.id"}, "outputs": {"slot": f"{stage}.token"}},
                {"kind": "emit", "value": f"{stage}.token", "output": "tokens", "mode": "append"},
            ]

        lengths = next(step for step in loop["steps"] if step.get("outputs") == {"total": "cache_lengths.next"})
        model["inputs"]["input_ids"] = "token"
        loop["setup"] += draw("first", "decoder.setup.last_logits", "request.rng_counter")
        loop["steps"] = [lengths, update, model, last, *draw("later", "decoder.body.last_logits", "rng_counter")]
        kept = ("cache_lengths", "attention_mask", "cache_0", "cache_1", "position_ids")
        loop["carried"] = [carry for carry in loop["carried"] if carry["cell"] in kept] + [
            {"cell": "token", "initial": "first.token", "next": "later.token"},
            {"cell": "rng_counter", "initial": "first.counter", "next": "later.counter"},
            {"cell": "active", "next": "package.active"},
            {"cell": "done", "next": "package.not_done"},
        ]

    workflow, case = Workflow(edited(tmp_path, rotate), **SIZES), expectations("decoder-gqa")["cases"][2]
    assert workflow.path == "served", workflow.reason
    outputs = workflow(inputs_of(case) | {"request.max_iterations": np.array([9])})
    assert outputs["tokens"].tolist() == [case["outputs"]["tokens"]["rows"][0]["data"]]
    assert outputs.loop_trips == [9]


def test_a_row_that_is_not_finite_fails_alone(shared, tmp_path):
    def spoil_late_positions(_, folder):
        model = onnx.load(folder / "model.onnx.textproto", format="textproto")
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == "transformer.wpe.weight")
        table = onnx.numpy_helper.to_array(tensor).copy()
        table[8:] = np.nan
        tensor.CopyFrom(onnx.numpy_helper.from_array(table, tensor.name))
        onnx.save(model, folder / "model.onnx.textproto", format="textproto")

    workflow, case = load(edited(tmp_path, spoil_late_positions)), expectations("decoder-gqa")["cases"][0]
    lengths = workflow._engine.program.roles["prompt_lengths"]
    prompts = [[2, 4, 3, 0, 0, 0, 0, 0, 0], [6] * 9]
    outputs = workflow({"request.input_ids": prompts, lengths: [3, 9], "request.max_iterations": [6]})
    assert outputs["tokens"][0].tolist() == [case["outputs"]["tokens"]["rows"][0]["data"]]
    assert outputs["tokens"][1] is None
    assert list(outputs.errors) == [1] and "not finite" in outputs.errors[1]
