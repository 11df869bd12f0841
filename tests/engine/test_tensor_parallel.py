import json
import os
import subprocess
import sys

import pytest

from accel import LLM, RequestError
from accel.convert import convert
from tests.engine.checks import random_prompts
from tests.tiny_models import reference_generate

# JAX fixes its devices when it starts, so this runs in a process of its own.
SCRIPT = """
import json, sys
from accel import LLM, SamplingParams
folder, devices, backend, prompts = sys.argv[1], int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4])
llm = LLM(folder, backend=backend, tensor_parallel_size=devices, max_num_seqs=8, max_num_batched_tokens=8, num_pages=8)
results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
share = lambda arrays: sum(x.addressable_shards[0].data.size for x in arrays) / sum(x.size for x in arrays)
engine = llm._engine
matrices = [x for name, x in engine.weights.items() if "proj" in name and x.ndim >= 2]
print(json.dumps([[r.outputs[0].token_ids for r in results], share(matrices), share([engine.state.cache[0].k])]))
"""
CONFIG = {
    "model_type": "qwen2",
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "vocab_size": 96,
    "initializer_range": 0.2,
}


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(("devices", "fields"), [(2, {}), (4, {}), (2, EXPERTS)], ids=["2", "4", "experts"])
@pytest.mark.slow
def test_several_devices_give_the_tokens_of_one(tmp_path, devices, fields):
    (tmp_path / "shape.json").write_text(json.dumps(CONFIG | fields))
    folder, prompts = convert(tmp_path / "shape.json", tmp_path / "model"), random_prompts(0, [1, 5, 19])
    command = [sys.executable, "-c", SCRIPT, str(folder), str(devices), "xla", json.dumps(prompts)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tokens, weight_share, pool_share = json.loads(done.stdout)
    assert tokens == [reference_generate(folder, prompt, 6) for prompt in prompts]
    assert weight_share == pool_share == 1 / devices


def test_too_few_devices(tiny):
    with pytest.raises(RequestError, match="tensor_parallel_size is 64, but JAX has"):
        LLM(tiny, tensor_parallel_size=64)
