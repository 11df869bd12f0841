"""How often the scheduler runs, and what passes between the host and the device, in the GPU's form of the loop."""

import jax
import numpy as np
import pytest

from accel import LLM
from accel.bench.workloads import draw_workload
from accel.engine.caller import Caller
from accel.engine.engine import Engine
from tests.engine.checks import assert_greedy, greedy, random_prompts
from tests.tiny_models import VOCAB, Reference, tiny_model

# The waits that test_gpu_program.py reads from the compiled loop. A call ends its loop and reads two arrays, and a
# collection is one more turn; test_gpu_execution.py counts those.
WAITS_A_ROUND, WAITS_A_CALL = 8, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), layers=1, max_positions=2048)


@pytest.fixture(scope="module")
def gpu_sized(folder):
    """The GPU's sizes and loop, around a CPU's kernels."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("sizes", "loop.loop"):
            patch.setattr(f"accel.engine.{module}.on_cpu", lambda: False)
        llm = LLM(folder, backend="xla", num_pages=150_000)
        llm._engine.compile()
    assert (llm._engine.sizes.slots, llm._engine.sizes.budgets[-1], llm._engine.sizes.page_size) == (256, 4096, 16)
    return llm


@pytest.mark.slow
def test_the_ragged_workload_waits_little_more_than_once_a_step(gpu_sized, folder):
    workload = draw_workload("ragged", VOCAB, on_cpu=False)
    results = gpu_sized.generate(workload.prompts, [greedy(length) for length in workload.output_lengths])
    stats = gpu_sized.stats
    assert_greedy(Reference(folder), results[::32])
    assert stats.rounds <= 60
    assert stats.steps + WAITS_A_ROUND * stats.rounds + WAITS_A_CALL * stats.calls <= 1.3 * stats.steps


@pytest.mark.slow
def test_a_long_queue_is_admitted_several_at_a_time(gpu_sized):
    lengths = np.random.default_rng(0).integers(20, 200, 768).tolist()
    gpu_sized.generate(random_prompts(1, [20] * len(lengths)), [greedy(length) for length in lengths])
    stats = gpu_sized.stats
    assert stats.rounds <= (len(lengths) - 256) / 8 + 2 * stats.calls


@pytest.mark.slow
def test_samples_of_many_prompts_wait_for_their_leaders_together(gpu_sized):
    prompts = random_prompts(2, [40] * 60)
    gpu_sized.generate([prompt for prompt in prompts for _ in range(4)], greedy(1))
    assert gpu_sized.stats.steps == 1 + 3, "the leaders' 2,400 tokens, and then the others' 1,440 in steps of 512"
    assert (gpu_sized.stats.prefix_hit_tokens, gpu_sized.stats.peak_pages) == (180 * 32, 60 * 2 + 180)


def test_the_next_call_is_launched_before_the_log_is_read(tiny_llm, monkeypatch):
    events = []

    def recording(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: (events.append(name), method(*given, **named))[1])

    recording(Engine, "_submit"), recording(Caller, "read_logs")
    tiny_llm.generate([[1, 2]], greedy(3 * tiny_llm._engine.sizes.steps - 1))
    assert events == ["_submit", "_submit", "read_logs", "_submit", "read_logs", "read_logs"]


def uploaded_bytes(llm, monkeypatch):
    """For each device call of a second `generate`, the bytes that go up for it."""
    engine, sizes, pending = llm._engine, [], []
    llm.generate([[1, 2]], greedy(2))
    compiled, device_put = engine._compiled, jax.device_put

    def counting(*arguments):
        pending.extend(x for x in jax.tree.leaves(arguments) if not isinstance(x, jax.Array))
        sizes.append(sum(x.nbytes for x in pending))
        pending.clear()
        return compiled(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "_compiled", counting)
        patch.setattr(jax, "device_put", lambda x, *rest: (pending.append(x), device_put(x, *rest))[1])
        llm.generate([[1, 2]], greedy(60))
    return sizes


def test_uploads_do_not_follow_the_context_limit(folder, monkeypatch):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 4}
    short, long = (uploaded_bytes(LLM(folder, max_model_len=limit, **options), monkeypatch) for limit in (64, 2048))
    assert short == long
    assert long[1] < 8192, "a call with no new request sends no queue"
