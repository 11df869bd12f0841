"""SmolLM2-135M, with its real weights, on the mock driver. Too slow for the test suite.

    python -m tests.mock_cuda python -m tests.engine.golden_on_mock [TOKENS]

Exits with status 1 unless the first tokens are those of transformers, and the Triton kernels made them.
"""

import json
import sys

from accel import LLM, SamplingParams
from tests import mock_cuda
from tests.conftest import SHARED, SMOL


def main(count):
    golden = json.loads((SHARED / "exports" / "smollm2-135m-instruct.json").read_text())["generations"][1]
    llm = LLM(SMOL, max_num_seqs=2, max_num_batched_tokens=16, max_model_len=64, dtype="float32")
    (result,) = llm.generate(golden["prompt"], SamplingParams(temperature=0, max_tokens=count))
    tokens, kernels = result.outputs[0].token_ids, mock_cuda.counts().triton_kernels
    print(f"{golden['prompt']!r} -> {result.outputs[0].text!r}")
    print(f"tokens:       {tokens}\ntransformers: {golden['new_ids'][:count]}\nTriton kernels: {dict(kernels)}")
    return tokens == golden["new_ids"][:count] and kernels["paged_attention"] > 0


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 4))
