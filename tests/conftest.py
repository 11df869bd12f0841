import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

from tests import mock_cuda

SHARED = Path(__file__).resolve().parents[2] / "shared"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# One token budget, so the least to compile. Tests that share these settings share the compiled program.
TINY_OPTIONS = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 8, "deterministic": True}

# Tests run on the CPU unless a platform is named: `JAX_PLATFORMS=cuda,cpu pytest -m gpu` runs those for a GPU.
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    # Most of the suite's time is LLVM's, on programs that then run for milliseconds. XLA's own passes still run.
    flags = "--xla_backend_optimization_level=0"
    if version("jaxlib").startswith("0.10."):  # it still has the older, quicker code generator
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers have the other cores; test_native.py runs with threads
    os.environ.setdefault("ACCEL_NUM_THREADS", "1")
# Compiler options that undo that choice. The older generator also turns -0 into NaN in the FNUZ float8 types.
USUAL_GENERATOR = {"xla_cpu_use_fusion_emitters": True} if "fusion_emitters" in os.environ.get("XLA_FLAGS", "") else {}


def pytest_collection_finish():
    """A worker gathers millions of lasting objects, and the usual thresholds would scan them over and over."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings list every frozen object as a leak


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On the mock GPU, a fault or a race fails the test that made it, or whose fixture did."""
    if not mock_cuda.active():
        return (yield)
    mock_cuda.mark(item.nodeid)
    try:
        return (yield)
    finally:
        if problems := mock_cuda.problems():
            pytest.fail("\n".join(problems), pytrace=False)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference packages beside the checkout."""
    if not SHARED.is_dir():
        if os.environ.get("ACCEL_REQUIRE_SHARED"):
            pytest.fail(f"{SHARED} is missing")
        pytest.skip("the reference packages (../shared) are not beside this checkout")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps converted packages and compiled programs out of the user's cache, in one that parallel workers share."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCEL_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        # A test that patches accel's code would meet a plan made without the patch. Other processes do keep theirs.
        patch.setattr("accel.cache.keys.key_of", lambda *parts: None)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer package with random weights and a tokenizer."""
    from accel.convert import convert

    return convert("tiny", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_llm(tiny, private_cache):
    from accel import LLM

    return LLM(tiny, **TINY_OPTIONS)


@pytest.fixture(scope="session")
def smol(private_cache):
    from accel import LLM

    return LLM(SMOL, max_num_seqs=8, max_num_batched_tokens=32, max_model_len=1024)
