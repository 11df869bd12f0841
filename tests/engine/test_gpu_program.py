"""The whole generation loop, compiled for an H100 with no GPU."""

import json
import math
import re

import jax
import pytest

from accel import LLM
from accel.api import loading
from accel.bench import offline
from accel.bench.target import h100_engine, step_and_round, step_report, target_report
from accel.convert import convert
from accel.model.stores import AXIS
from accel.options import EngineOptions
from accel_kernels import compile_for
from accel_kernels.static import launches
from tests.engine.checks import assert_greedy, greedy, random_prompts
from tests.offline_gpu import needs_cuda_plugin
from tests.tiny_models import Reference, tiny_model

COLLECTIVE = re.compile(r"all[-_](reduce|gather|to-all)|collective[-_]permute|reduce[-_]scatter")
SIZES = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "num_pages": 20_000}
SHAPE = {
    "model_type": "qwen3",  # with Q/K norms and a tied head, which must cost no launch and no copy
    "hidden_size": 128,
    "head_dim": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
    "vocab_size": 5000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def compile_loop(folder, **settings):
    with compile_for(90):
        engine = LLM(folder, **SIZES | settings)._engine
        arguments = engine.arguments()
    compiled, listing = offline.compile_for_h100(engine.loop, arguments, 1, engine.compiler_options)
    pools = [pool.size * pool.dtype.itemsize for pool in jax.tree.leaves(arguments[1].cache)]
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert engine.model.backend == "triton"
    assert memory.alias_size_in_bytes >= sum(pools), "the pools are updated in place"
    assert memory.temp_size_in_bytes < min(pools) / 2, "and there is no room for a copy of one"
    assert not any(word in text for word in ("callback", " infeed(", " outfeed(", " send(", " recv("))
    in_loops = [launch.text for body in offline.loop_bodies(compiled) for launch in body]
    assert sum("triton_kernel_call_ffi" in launch for launch in in_loops) == text.count('"triton_kernel_call_ffi"') > 0
    return engine, arguments, compiled, listing


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    (folder / "shape.json").write_text(json.dumps(SHAPE))
    return convert(folder / "shape.json", folder / "model")


@needs_cuda_plugin
@pytest.mark.lowering
@pytest.mark.slow
def test_a_decode_step_is_one_graph_of_few_launches(converted):
    engine, arguments, compiled, listing = compile_loop(converted)
    report = step_report(engine, arguments, compiled, listing)
    assert report["dtype"] == "bfloat16"
    assert report["step_is_one_cuda_graph"]
    assert report["launches_per_layer"] <= 10
    assert report["launches_outside_layers"] <= 40
    assert (report["sorts"], report["weight_or_pool_copies"]) == (0, [])
    with compile_for(90):
        kernels = {launch.build.kernel.__name__ for launch in launches(engine.loop, *arguments)}
    assert kernels >= {"rope_append", "paged_attention", "process_row", "rank_alternatives"}


@needs_cuda_plugin
@pytest.mark.lowering
@pytest.mark.slow
def test_a_round_touches_the_pools_records_and_the_tables_only_by_scatters(tmp_path):
    (tmp_path / "shape.json").write_text(
        json.dumps(SHAPE | {"max_position_embeddings": 32_768, "num_hidden_layers": 1})
    )
    model = convert(tmp_path / "shape.json", tmp_path / "model")
    engine, _, compiled, _ = compile_loop(model, num_pages=50_000)
    step, round_ = step_and_round(compiled)
    assert not [x for x in step if x.opcode in ("while", "conditional")]
    assert [x.opcode for x in round_].count("while") == 1 + len(engine.sizes.budgets), "the collection, and the steps"
    assert not [x for x in round_ if "sort" in x.text.partition("metadata")[2] or x.opcode == "conditional"]

    def is_large(shape):
        return shape[:1] >= (50_000,) or shape[:2] in ((8, engine.sizes.columns), (8, engine.sizes.width))

    large = [x.name for x in round_ if x.opcode != "while" and any(map(is_large, x.shapes))]
    assert large and all("scatter" in name for name in large), large


@needs_cuda_plugin
@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.slow
def test_so_it_is_for_one_request_and_for_a_full_batch_with_biases(tmp_path, batch):
    wide = {"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14, "intermediate_size": 2048}
    (tmp_path / "shape.json").write_text(json.dumps(SHAPE | wide))  # wide enough for XLA to split its sums
    package = loading.open_model(convert(tmp_path / "shape.json", tmp_path / "model"))
    report = target_report(package, EngineOptions(max_num_seqs=batch), "h100")
    assert report["step_is_one_cuda_graph"]
    assert report["launches_per_layer"] <= 10
    assert report["launches_outside_layers"] <= 40
    assert (report["sorts"], report["weight_or_pool_copies"]) == (0, [])


def test_the_gpus_form_of_the_loop_keeps_prompts_out_of_its_decode_budgets(tmp_path, monkeypatch):
    """Prompts of two and three tokens would fit such a step."""
    monkeypatch.setattr("accel.engine.sizes.SMALL_STEP", 4)
    folder, prompts = tiny_model(tmp_path), random_prompts(0, [2, 1, 3, 30, 2] * 4)
    with compile_for(90):
        llm = LLM(folder, backend="xla", max_num_seqs=8, max_num_batched_tokens=16, num_pages=12)
        assert (llm._engine.sizes.budgets, llm._engine.sizes.decode_budgets) == ((8, 16), (8,))
        for logprobs in (None, 1):
            results = llm.generate(prompts, [greedy(3 + index, logprobs=logprobs) for index in range(20)])
            assert_greedy(Reference(folder), results)
            assert 8 * llm.stats.steps < llm.stats.computed_rows < 16 * llm.stats.steps


@needs_cuda_plugin
@pytest.mark.parametrize("name", ["gemma4-mobius", "llama-dynamo-opset23", "llama-mobius-static", "llama-optimum"])
@pytest.mark.slow
def test_every_attention_form_compiles(shared, name):
    compile_loop(shared / "exports" / name)


@needs_cuda_plugin
@pytest.mark.slow
def test_a_packages_own_policy_graphs_compile_as_one_captured_loop(shared):
    engine, _, _, listing = compile_loop(shared / "conformance" / "decoder-gqa", capture_loop=True)
    assert not engine.program.is_builtin
    assert offline.thunk_kinds(listing)[0] == "kCommandBuffer"
    assert not any(line.lstrip()[:1].isdigit() and "kWhile" in line for line in listing.splitlines() if line[:1] != " ")


@needs_cuda_plugin
@pytest.mark.lowering
@pytest.mark.slow
def test_a_pool_that_fills_the_card_costs_no_launch_and_no_warning(tmp_path, capfd):
    long = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 32_768}
    (tmp_path / "shape.json").write_text(json.dumps(SHAPE | long))
    package = loading.open_model(convert(tmp_path / "shape.json", tmp_path / "model"))
    real = target_report(package, EngineOptions(), "h100")
    assert real["memory"]["updated_in_place_bytes"] > 60e9
    assert "remat" not in (errors := capfd.readouterr().err) and "exceeds the base limit" not in errors
    assert real["launches_per_layer"] <= 10
    assert real["launches_outside_layers"] <= 40
    assert (real["waits_per_step"], real["waits_per_round"]) == (1, 8)


@needs_cuda_plugin
@pytest.mark.lowering
@pytest.mark.slow
def test_the_program_for_two_gpus_sums_twice_a_layer_and_moves_no_weight(converted, monkeypatch):
    mesh = jax.sharding.Mesh(offline.h100s(2), (AXIS,))
    monkeypatch.setattr("accel.model.plan._mesh", lambda devices: mesh)
    monkeypatch.setattr("accel.engine.Engine._place", lambda self, tree: tree)  # these devices hold no arrays
    with compile_for(90):
        engine = h100_engine(loading.open_model(converted), EngineOptions(**SIZES, tensor_parallel_size=2))
        weights, state, queue = engine.arguments()
    by_heads = jax.NamedSharding(mesh, jax.P(None, None, AXIS))
    cache = jax.tree.map(lambda pool: jax.ShapeDtypeStruct(pool.shape, pool.dtype, sharding=by_heads), state.cache)
    arguments = weights, state._replace(cache=cache), queue
    compiled, _ = offline.compile_for_h100(engine.loop, arguments, 1, engine.compiler_options, mesh)

    pools = sum(pool.size * pool.dtype.itemsize for pool in jax.tree.leaves(cache))
    memory = compiled.memory_analysis()
    assert pools / 2 <= memory.alias_size_in_bytes < pools, "each GPU updates its half in place"
    assert memory.temp_size_in_bytes < pools / 8
    step = next(body for body in offline.loop_bodies(compiled) if any("paged_attention" in x.text for x in body))
    transfers = [x for x in step if COLLECTIVE.search(f"{x.name} {x.opcode}") and "done" not in x.opcode]
    flags = [x for x in transfers if {*x.shapes} == {(SIZES["max_num_batched_tokens"],)}]  # which rows are not finite
    assert len(flags) <= 1
    assert 0 < len(transfers) - len(flags) <= 2 * SHAPE["num_hidden_layers"] + 2, "and the embedding and the logits"
    logits = SIZES["max_num_seqs"] * SHAPE["vocab_size"]
    assert max(math.prod(shape) for transfer in transfers for shape in transfer.shapes) <= logits


@needs_cuda_plugin
@pytest.mark.parametrize(("dtype", "operand"), [("auto", "*fp32"), ("bfloat16", "*bf16"), ("float16", "*fp16")])
def test_quantised_products_take_activations_of_the_dtype(tmp_path, caplog, dtype, operand):
    with compile_for(90):
        engine = LLM(tiny_model(tmp_path, quantised=True), **SIZES, dtype=dtype)._engine
        builds = [launch.build for launch in launches(engine.loop, *engine.arguments())]
    assert {build.types[0] for build in builds if build.kernel.__name__.endswith("_matmul")} == {operand}
    assert ("do not use the tensor cores" in caplog.text) == (operand == "*fp32")


@needs_cuda_plugin
@pytest.mark.slow
def test_a_speech_model_steps_in_one_graph_and_copies_neither_pool(shared):
    engine, arguments, compiled, listing = compile_loop(shared / "encoders/whisper-optimum", num_memory_pages=20_000)
    report = step_report(engine, arguments, compiled, listing)
    assert (report["step_is_one_cuda_graph"], report["waits_per_step"]) == (True, 1)
    assert report["weight_or_pool_copies"] == []
