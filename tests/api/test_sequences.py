"""Sequences against onnxruntime's uncached pass over the same tokens."""

import gc
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy

from accel import LLM, SamplingParams, advance
from accel.engine.planned import runner
from accel.errors import RequestError, UnsupportedError
from accel_kernels import make_pool
from tests.conftest import TINY_OPTIONS
from tests.tiny_models import VOCAB, Reference, decoder_model, save, tiny_model

FORM = {"form": "attention", "window": (6, None)}  # a sliding group and a full one
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 96, "deterministic": True}
ATOL = 2e-4


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("sequences"), **FORM)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def shared_llm(folder):
    llm = LLM(folder, **SIZES)
    assert llm._engine.sizes.windows == (6, None)
    return llm


@pytest.fixture
def llm(shared_llm):
    """Also checks that each test's handles, once dropped, leave no page pinned."""
    shared_llm.reset_prefix_cache()
    yield shared_llm
    gc.collect()
    shared_llm.runtime.settle_pages()
    assert shared_llm._engine.pinned == (0, 0)


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each step that runs."""
    counts, pack = [], runner.pack

    def counting(*arguments):
        counts.append(int((packed := pack(*arguments)).counts.sum()))
        return packed

    monkeypatch.setattr(runner, "pack", counting)
    return counts


def assert_fresh(sequence, reference, tokens):
    assert sequence.token_ids == tokens
    np.testing.assert_allclose(sequence.logits, reference(tokens)[0][-1], atol=ATOL)


@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_calls_gives_the_logits_of_a_fresh_run(llm, reference, tmp_path, seed):
    random, tokens, done = np.random.default_rng(seed), {llm.sequence([1]): [1]}, Counter()

    def some(most):  # from few ids, so that prefixes recur
        return random.integers(2, size=random.integers(1, most)).tolist()

    for _ in range(150):
        sequence = list(tokens)[random.integers(len(tokens))]
        action = random.choice(["advance", "advance", "fork", "rewind", "rewrite", "reload", "close", "generate"])
        if action == "advance":
            rows = {other: some(12) for other in tokens if len(other) < 30 and random.random() < 0.7}
            logits = advance(llm, rows)
            for (other, added), row in zip(rows.items(), logits, strict=True):
                tokens[other] = tokens[other] + added
                np.testing.assert_array_equal(row, other.logits)
        elif action == "fork" and len(tokens) < 6:
            tokens[sequence.fork()] = tokens[sequence]
        elif action == "rewind":
            sequence.rewind(count := int(random.integers(len(sequence))))
            tokens[sequence] = tokens[sequence][: len(tokens[sequence]) - count]
        elif action == "rewrite":
            tokens[sequence] = tokens[sequence][: random.integers(30)] + some(9)
            sequence.rewrite(tokens[sequence])
        elif action == "reload":
            sequence.save(tmp_path / "state")
            sequence.close()
            tokens[llm.sequence(load=tmp_path / "state")] = tokens.pop(sequence)
        elif action == "close" and len(tokens) > 1:
            sequence.close()
            del tokens[sequence]
        elif action == "generate":
            prompts = [tokens[sequence], some(30)]
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3), use_tqdm=False)
            assert [x.outputs[0].token_ids for x in results] == [reference.generate(x, 3)[0] for x in prompts]
        done[action] += 1
        for other in tokens:
            if random.random() < 0.4:  # reading logits fills the cache, so leave some unread
                assert_fresh(other, reference, tokens[other])
    assert len(done) == 7


def test_rows_are_packed_without_padding(llm, reference, computed):
    prompts = [ids(count, count) for count in (1, 2, 19, 1, 1, 3, 1)]
    logits = advance(llm, [(llm.sequence(), prompt) for prompt in prompts])
    np.testing.assert_allclose(logits, [reference(prompt)[0][-1] for prompt in prompts], atol=ATOL)
    assert computed == [8, 8, 8, 4]
    assert advance(llm, []).shape == (0, VOCAB)


def test_forks_share_pages_and_copy_only_the_last(llm, reference, computed):
    parent = llm.sequence(ids(14))
    forks, held = [parent.fork() for _ in range(5)], llm._engine.pinned
    computed.clear()
    advance(llm, {fork: [index] for index, fork in enumerate(forks)})
    assert sum(computed) == 5
    assert llm._engine.pinned == tuple(count + 5 for count in held)
    for index, fork in enumerate(forks):
        assert_fresh(fork, reference, [*ids(14), index])
    parent.append(9)
    assert_fresh(parent, reference, [*ids(14), 9])


def test_a_sliding_group_holds_a_window_and_a_short_rewind_is_free(llm, reference, computed):
    sequence = llm.sequence(ids(80))
    assert llm._engine.pinned == (3, 20)
    computed.clear()
    sequence.rewind(4)
    assert_fresh(sequence, reference, ids(76))
    assert computed == [1]
    sequence.rewind(40)
    assert_fresh(sequence, reference, ids(36))


def test_prefixes_are_shared_with_generate_both_ways(llm, reference, computed):
    one = SamplingParams(temperature=0, max_tokens=1)
    llm.sequence(ids(17)).close()
    assert llm.generate([ids(18)], one, use_tqdm=False)[0].outputs[0].token_ids == reference.generate(ids(18), 1)[0]
    assert llm.stats.prefix_hit_tokens == 16
    llm.generate([ids(13, 1)], one, use_tqdm=False)
    computed.clear()
    assert_fresh(llm.sequence(ids(15, 1)), reference, ids(15, 1))
    assert computed == [3]


def test_a_chat_runs_each_turn_once(tiny, tiny_llm, computed):
    tokenizer, messages, reference = tiny_llm.get_tokenizer(), [], Reference(tiny)
    with tiny_llm.sequence() as chat:
        for turn in ("Hello", "And then?", "Why?"):
            messages.append({"role": "user", "content": turn})
            prompt, before = tokenizer.apply_chat_template(messages, add_generation_prompt=True), len(chat)
            computed.clear()
            chat.rewrite(prompt)
            assert 0 < sum(computed) <= len(prompt) - before
            assert_fresh(chat, reference, prompt)
            chat.append("Yes")
            messages.append({"role": "assistant", "content": "Yes"})
    assert chat.closed


def test_a_refused_call_changes_nothing(llm, folder, reference, computed):
    first, second, closed = llm.sequence(ids(6)), llm.sequence(ids(9, 1)), llm.sequence()
    closed.close()
    held, crowd = llm._engine.pinned, [llm.sequence() for _ in range(2)]
    computed.clear()
    for rows, message in [
        ([(second, [1, VOCAB])], f"row 1: token id {VOCAB} at index 1"),
        ([(second, [-1])], "row 1: token id -1"),
        ([(second, [1.5])], "row 1: part 0 of the content must be"),
        ([(second, None)], "row 1: the content must be"),
        ([(second, "text")], "row 1: the model has no tokenizer"),
        ([(second, ids(250))], "row 1: the sequence would have 259 tokens, but max_model_len is 256"),
        ([(second, np.zeros((2, 5)))], r"row 1: .*\(2, 5\).*\(tokens, 32\)"),
        ([(second, np.full((1, 32), np.nan))], "row 1: .*not finite"),
        ([(first, [2])], "row 1: .*earlier row"),
        ([(closed, [2])], "row 1: the sequence is closed"),
        ([(LLM(folder, **SIZES).sequence(), [2])], "row 1: .*another LLM"),
        ([(crowd[0], [])], "row 1: an empty sequence"),
        ([second], "row 1: a row is a"),
        ([(other, ids(200, n)) for n, other in enumerate(crowd, 5)], "the pool is full"),
    ]:
        with pytest.raises(RequestError, match=message):
            advance(llm, [(first, [1, 2, 3]), *rows])
    with pytest.raises(RequestError, match="activation 'nothing' is no value of the graph"):
        advance(llm, {first: [1]}, activations=["nothing"])
    with pytest.raises(RequestError, match="at most 6"):
        first.rewind(7)
    assert (computed, llm._engine.pinned, list(map(len, crowd))) == ([], held, [0, 0])
    advance(llm, {first: [4], second: [5]})
    assert_fresh(first, reference, [*ids(6), 4])
    assert_fresh(second, reference, [*ids(9, 1), 5])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_call_that_fails_between_its_steps_changes_nothing(llm, reference, monkeypatch, caplog, failure):
    first, bystander, pack, calls = llm.sequence(ids(10)), llm.sequence(ids(7, 1)), runner.pack, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise failure
        return pack(*arguments)

    monkeypatch.setattr(runner, "pack", failing)
    with pytest.raises(failure):
        first.append(ids(30, 2))
    assert_fresh(first, reference, ids(10))
    advance(llm, {first: [3], bystander: [4]})
    assert_fresh(first, reference, [*ids(10), 3])
    assert_fresh(bystander, reference, [*ids(7, 1), 4])
    assert "compute their pages again" in caplog.text


def after_the_call(function, failure):
    """`function`, which raises once it has taken the donated arrays."""

    def failing(*arguments):
        function(*arguments)
        raise failure

    return failing


def test_ctrl_c_after_the_pools_were_donated_is_raised_as_it_is(llm, reference, monkeypatch):
    sequence, program = llm.sequence(ids(10)), llm.runtime.runner.program(())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupted = program._replace(step=after_the_call(program.step, KeyboardInterrupt))
        patch.setattr(llm.runtime.runner, "program", lambda names: interrupted)
        sequence.append(3)
    sequence.append(4)
    assert_fresh(sequence, reference, [*ids(10), 4])


def test_a_sequence_saved_after_a_failed_generation_has_its_keys(llm, reference, monkeypatch, tmp_path):
    sequence, engine = llm.sequence(ids(10)), llm._engine
    engine.compile()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="device error"):
        patch.setattr(engine, "_compiled", after_the_call(engine._compiled, RuntimeError("device error")))
        llm.generate([[1, 2]], SamplingParams(max_tokens=2))
    sequence.save(tmp_path / "state")
    assert_fresh(llm.sequence([5], load=tmp_path / "state"), reference, [*ids(10), 5])


def test_a_closed_handle_is_refused(llm, tmp_path):
    with llm.sequence([1, 2]) as sequence:
        pass
    sequence.close()
    for use in (len, lambda x: x.logits, lambda x: x.append(1), lambda x: x.save(tmp_path / "x"), type(sequence).fork):
        with pytest.raises(RequestError, match="closed"):
            use(sequence)


def test_other_calls_leave_open_sequences_their_pages(llm, reference):
    sequence = llm.sequence(ids(200))
    with pytest.raises(RequestError, match="open sequences hold 50"):
        llm.generate([ids(200, 1)], use_tqdm=False)
    llm.generate([ids(60, n) for n in range(1, 7)], SamplingParams(max_tokens=20), use_tqdm=False)
    llm.score([(ids(50, n), ids(10)) for n in range(7, 13)])
    sequence.append(1)
    assert_fresh(sequence, reference, [*ids(200), 1])


def test_embeddings_mix_with_tokens(llm, tmp_path):
    reference = Reference(tiny_model(tmp_path, embeds=True, **FORM))
    vectors = np.random.default_rng(0).normal(size=(7, 32)).astype(np.float32)

    def expected(tokens):
        feeds = reference.feeds([max(token, 0) for token in tokens])
        feeds["inputs_embeds"][0, np.array(tokens) < 0] = vectors[: tokens.count(-1)]
        return reference.session.run(["logits"], feeds)[0][0, -1]

    llm = LLM(tmp_path, **SIZES)
    sequence, tokens = llm.sequence([[3, 4], vectors[:6], 5]), [3, 4, *[-1] * 6, 5]
    assert sequence.token_ids == tokens
    np.testing.assert_allclose(sequence.logits, expected(tokens), atol=ATOL)
    sequence.append([vectors[6], ids(9)])
    sequence.save(tmp_path / "state")
    loaded = llm.sequence(load=tmp_path / "state")
    loaded.rewind(9)  # past its window, so the embeddings are run again
    np.testing.assert_allclose(loaded.logits, expected([*tokens, -1]), atol=ATOL)
    vectors[3] += 1  # other embeddings at the same places must not be taken for these
    np.testing.assert_allclose(sequence.rewrite([[3, 4], vectors[:6], 5]), expected(tokens), atol=ATOL)
    vectors[0] += 1
    np.testing.assert_allclose(llm.sequence([[3, 4], vectors[:6], 5]).logits, expected(tokens), atol=ATOL)


def test_embeddings_are_refused_if_ids_are_read_twice(tmp_path):
    model = decoder_model()
    lookup = next(node for node in model.graph.node if list(node.input) == ["embedding", "input_ids"])
    index, output = list(model.graph.node).index(lookup), lookup.output[0]
    lookup.output[0] = "first"
    model.graph.node.insert(index + 1, onnx.helper.make_node("Gather", lookup.input, ["second"], "again"))
    model.graph.node.insert(index + 2, onnx.helper.make_node("Add", ["first", "second"], [output]))
    with pytest.raises(UnsupportedError, match=r"token ids are read by .* and node 'again'"):
        LLM(save(model, tmp_path / "model.onnx"), **SIZES).sequence(np.ones((1, 32)))


def test_activations_are_the_graphs_values(tiny, tiny_llm):
    names = ["model.embed_tokens", "model.layers.0.mlp.up", "model.layers.1.self_attn.qkv_proj", "logits"]
    model = onnx.load(tiny / "model.onnx")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    reference, prompts = Reference(model), [ids(21), ids(3, 1)]
    tiny_llm.sequence(prompts[0]).close()  # a cached prefix has no activations, so it must be run again
    with tiny_llm.sequence(prompts[0][:2]) as first, tiny_llm.sequence() as second:
        advance(tiny_llm, {first: prompts[0][2:], second: prompts[1]}, activations=names)
        for sequence, prompt, start in ((first, prompts[0], 2), (second, prompts[1], 0)):
            for name, value in zip(names, reference.session.run(names, reference.feeds(prompt)), strict=True):
                np.testing.assert_allclose(sequence.activations[name], value[0, start:], atol=ATOL, strict=True)
        first.append(7)
        assert first.activations == {}
        assert_fresh(first, Reference(tiny), [*prompts[0], 7])


def test_keys_and_values_read_back_dense(llm, reference):
    sequence = llm.sequence(ids(23))
    for length in (23, 9, 0):
        sequence.rewind(len(sequence) - length)
        found, expected = sequence.kv(), reference(ids(23))[1]
        assert found.keys() == expected.keys()
        for name, cache in expected.items():
            start = max(length - 6, 0) if ".0." in name else 0
            np.testing.assert_allclose(found[name], cache[0, :, start:length], atol=ATOL, strict=True)


def test_a_file_loads_under_another_page_size_without_running(llm, folder, reference, tmp_path, computed):
    llm.sequence(ids(21)).save(tmp_path / "state")
    llm.sequence().save(tmp_path / "empty")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "state"]
    other = LLM(folder, **SIZES | {"page_size": 16})
    computed.clear()
    loaded = other.sequence(load=tmp_path / "state")
    assert_fresh(loaded, reference, ids(21))
    loaded.append([5, 6])
    assert computed == [2]
    assert_fresh(loaded, reference, [*ids(21), 5, 6])
    loaded.rewind(3)  # its page has room for this window, but the file did not hold it
    assert_fresh(loaded, reference, ids(20))
    assert_fresh(other.sequence([3], load=tmp_path / "empty"), reference, [3])


def test_bfloat16_state_survives_a_file(llm, folder, tmp_path):
    half = LLM(folder, dtype="bfloat16", **SIZES)
    sequence = half.sequence(ids(11))
    sequence.save(tmp_path / "state")
    np.testing.assert_array_equal(half.sequence(3, load=tmp_path / "state").logits, sequence.append(3))
    with pytest.raises(RequestError, match="saved with dtype bfloat16, and this LLM has float32"):
        llm.sequence(load=tmp_path / "state")


def test_bad_files_are_refused(llm, folder, tmp_path):
    path = tmp_path / "state"
    llm.sequence(ids(9)).save(path)
    data, tensors = path.read_bytes(), safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()

    with pytest.raises(RequestError, match="saved from another model"):
        LLM(tiny_model(tmp_path / "other", seed=1, **FORM), **SIZES).sequence(load=path)
    with pytest.raises(RequestError, match="has 9 tokens, but max_model_len is 8"):
        LLM(folder, max_model_len=8, **SIZES).sequence(load=path)
    for content, message in [
        (data[:-5], "cannot be read"),
        (b"", "cannot be read"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (safetensors.numpy.save(tensors), "not a saved sequence"),
        (safetensors.numpy.save(tensors, metadata | {"version": "3"}), "format version 3"),
        (safetensors.numpy.save(tensors | {"logits": tensors["logits"][None]}, metadata), "tensor 'logits'"),
    ]:
        path.write_bytes(content)
        with pytest.raises((RequestError, UnsupportedError), match=message):
            llm.sequence(load=path)
    with pytest.raises(RequestError, match="cannot be read"):
        llm.sequence(load=tmp_path / "missing")
    with pytest.raises(RequestError, match="cannot be written"):
        llm.sequence([1]).save(tmp_path / "other")


def test_pages_are_copied_in_place():
    pool, pairs = np.zeros((2, 512, 2, 16, 16), np.float32), np.zeros((4, 2), np.int32)
    compiled = runner.copy_pages.lower(make_pool(*pool.shape, pool.dtype), pairs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.nbytes / 8


def test_a_dense_model_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"dense path: .*ALiBi"):
        LLM(tiny_model(tmp_path, "primitives", quirk="alibi"), max_model_len=32, **TINY_OPTIONS).sequence()


SHARDED = """
import sys, jax, numpy
jax.config.update("jax_num_cpu_devices", 2)
from accel import LLM
llm = LLM(sys.argv[1], tensor_parallel_size=2, **{sizes})
loaded = llm.sequence(load="state")
fork = loaded.fork()
fork.append([1, 2], activations="logits")
fork.save("after")
numpy.save("logits.npy", fork.activations["logits"])
assert all(pool.k.sharding.shard_shape(pool.k.shape)[2] == 1 for pool in llm._engine.state.cache)
"""


def test_state_moves_between_one_device_and_two(llm, folder, reference, tmp_path):
    llm.sequence(ids(10)).save(tmp_path / "state")
    subprocess.run([sys.executable, "-c", SHARDED.format(sizes=SIZES), folder], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), reference([*ids(10), 1, 2])[0][-2:], atol=ATOL)
    assert_fresh(llm.sequence([3], load=tmp_path / "after"), reference, [*ids(10), 1, 2, 3])
