"""What first programs do. `python -m tests.engine.gpu_scenarios NAME FOLDER` runs one, and prints JSON."""

import json
import sys

from accel import LLM, SamplingParams
from tests import mock_cuda

PROMPTS = [[5, 9, 3], [7]]
CONTINUATION = [4, 8]
GREEDY = SamplingParams(temperature=0, max_tokens=3)
ONE_BUDGET = {"max_num_seqs": 64, "max_num_batched_tokens": 64, "deterministic": True}


def tokens(llm):
    return [result.outputs[0].token_ids for result in llm.generate(PROMPTS, GREEDY)]


def pool_bytes(llm):
    return sum(pool.k.nbytes + pool.v.nbytes for pool in llm._engine.state.cache)


def defaults(folder):
    """Generation, scoring and a sequence, with no option set."""
    llm = LLM(folder)
    results = {"tokens": tokens(llm), "pool_bytes": pool_bytes(llm)}
    results["logprobs"] = llm.score([(PROMPTS[0], CONTINUATION)])[0].token_logprobs
    with llm.sequence(PROMPTS[0]) as sequence, sequence.fork() as fork:
        results["logits"] = fork.append(CONTINUATION).tolist()
    return results | {"skipped": mock_cuda.counts().skipped}


def two_models(folder):
    """Two that are made before either runs, and then one that is made after both are dropped."""
    models = [LLM(folder, **ONE_BUDGET), LLM(folder, **ONE_BUDGET)]
    results = {"tokens": [tokens(llm) for llm in (*models, models[0])], "pool_bytes": list(map(pool_bytes, models))}
    models[0].sequence(PROMPTS[0])
    del models
    return results | {"pool_bytes_after": pool_bytes(LLM(folder, **ONE_BUDGET))}


def captured(folder):
    """The host's waits in a later call of a captured loop."""
    llm = LLM(folder, max_num_seqs=4, max_num_batched_tokens=8, num_pages=24, capture_loop=True)
    tokens(llm)
    mock_cuda.counts()
    return {"tokens": tokens(llm), "waits": mock_cuda.counts().host_waits}


def small(folder):
    llm = LLM(folder, max_num_seqs=4, max_num_batched_tokens=8, num_pages=24)
    return {"tokens": tokens(llm), "backend": llm._engine.model.backend}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
