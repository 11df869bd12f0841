"""How pools are sized on GPUs of real sizes. The cards are described, so nothing here needs one."""

import re

import jax
import numpy as np
import pytest

from accel import RequestError
from accel.api import loading
from accel.convert.package import outline
from accel.engine import memory
from accel.engine.memory import GIB, GpuMemory
from accel.engine.sizes import choose_sizes
from accel.options import EngineOptions
from accel.package import find_decoder
from accel_kernels import compile_for
from tests.offline_gpu import needs_cuda_plugin
from tests.tiny_models import tiny_model

pytestmark = needs_cuda_plugin

A10, RTX_4090, H100 = 22_503 << 20, 24_210 << 20, 81_079 << 20
LLAMA_BYTES = 2 * 8_030_261_248  # its parameters in bfloat16
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # layers, K and V, heads, head size, bfloat16


def plan(folder, **options):
    package = loading.open_model(folder)
    with compile_for(90):
        return loading.plan(package, find_decoder(package), EngineOptions(**options))


@pytest.fixture(scope="module")
def llama():
    with outline("llama-3.1-8b") as folder:
        yield plan(folder)


def pool_bytes(model, card, fraction=0.75, share=0.9, taken=0, pages=None):
    gpu = GpuMemory(card, int(fraction * card), taken)
    with compile_for(90):
        options = EngineOptions(num_pages=pages, gpu_memory_utilization=share)
        sizes = memory.size_pools(choose_sizes(model, options), model, options, gpu)
    return sizes.pages[0] * sizes.page_size * TOKEN_BYTES


def test_the_pool_takes_what_the_weights_and_a_step_leave_of_the_share(llama):
    left = 0.9 * 0.75 * H100 - LLAMA_BYTES
    assert left - 3 * GIB < pool_bytes(llama, H100) < left - GIB


@pytest.mark.parametrize("card", [A10, RTX_4090])
def test_8b_parameters_fit_24_gb_on_the_command_line(llama, card):
    assert pool_bytes(llama, card, fraction=0.9) >= 4096 * TOKEN_BYTES


@pytest.mark.parametrize(("card", "share"), [(A10, 0.9), (RTX_4090, 0.9), (18.5 * GIB, 0.9), (H100, 0.1)])
def test_a_refusal_names_settings_that_make_the_model_fit(llama, card, share):
    with pytest.raises(RequestError, match=r"15\.0 GiB of weights") as refusal:
        pool_bytes(llama, card, share=share)
    advice = dict(re.findall(r"(\w+)=(\d\.\d+)", str(refusal.value).partition("Set ")[2]))
    fraction = float(advice.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
    assert pool_bytes(llama, card, fraction, float(advice.get("gpu_memory_utilization", share))) > 0


def test_the_advice_uses_the_variable_that_is_already_set(llama, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
    with pytest.raises(RequestError, match=r"Set XLA_CLIENT_MEM_FRACTION=0\.9 "):
        pool_bytes(llama, A10)


def test_a_model_too_large_for_the_card(llama):
    with pytest.raises(RequestError, match="raise tensor_parallel_size"):
        pool_bytes(llama, 15 * GIB)


def test_weights_and_pool_stay_within_what_xla_accepts(llama):
    assert 0.78 * H100 < LLAMA_BYTES + pool_bytes(llama, H100, fraction=0.95, share=1.0) < 0.8 * H100


def test_two_halves_share_a_card(llama):
    first = pool_bytes(llama, H100, share=0.45)
    assert pool_bytes(llama, H100, share=0.45, taken=LLAMA_BYTES + first) == first


def test_memory_held_by_others_is_named(llama):
    with pytest.raises(RequestError, match=r"other models or arrays in this process hold 50\.0 GiB"):
        pool_bytes(llama, H100, taken=50 * GIB)


def test_more_pages_than_the_card_holds_are_refused(llama):
    with pytest.raises(
        RequestError, match=r"num_pages asks for 195\.3 GiB on each GPU, but the weights leave 44\.\d GiB"
    ):
        pool_bytes(llama, H100, pages=100_000)


def test_quantised_weights_count_whole_on_each_device(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("accel.model.plan._mesh", lambda devices: jax.sharding.AbstractMesh((devices,), ("tensor",)))
    model = plan(tiny_model(tmp_path, quantised=True, hidden=256), tensor_parallel_size=2)
    sizes = [(x.dtype, x.size * x.dtype.itemsize) for x in model.weight_shapes().values()]
    codes, others = (sum(size for dtype, size in sizes if (dtype == np.uint8) == packed) for packed in (True, False))
    assert codes == 2 * 3 * 256 * 512 // 2
    assert codes + others / 2 < memory.weight_bytes(model) < codes + others
    assert "Quantised weights are not sharded" in caplog.text
