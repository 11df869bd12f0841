"""The doctor's checks pass what is right, and fail what is wrong."""

import copy
import itertools

import jax
import msgspec
import numpy as np
import pytest

import accel_kernels
from accel import LLM
from accel.bench.generate import bench_generate
from accel.bench.kernels import shapes
from accel.doctor import device, generation, kernels
from accel.doctor.sizes import read_sizes
from accel.errors import UnsupportedError
from accel_kernels import compile_for
from tests.conftest import TINY_OPTIONS


@pytest.fixture(scope="module")
def product():
    (shape,) = shapes.expand(["matmul_nbits:hidden=64,ffn=16,rows=4"], "float32").values()
    return kernels.make_case(shape)


@pytest.fixture(scope="module")
def model(tmp_path_factory, private_cache):
    sizes = msgspec.structs.replace(read_sizes("emulated"), options=TINY_OPTIONS)
    return generation.SmallModel(tmp_path_factory.mktemp("doctor"), sizes)


@pytest.mark.parametrize("machine", ["gpu", "cpu", "emulated"])
def test_every_kernel_is_checked_with_the_engines_page_size(machine, tiny):
    sizes = read_sizes(machine)
    checked = shapes.expand(sizes.kernels + sizes.quantized, "bfloat16").values()
    assert {shape.kernel for shape in checked} == set(shapes.KERNELS)
    if machine == "cpu":
        page_size = LLM(tiny)._engine.sizes.page_size
    else:
        with compile_for(90):
            page_size = LLM(tiny, num_pages=8)._engine.sizes.page_size
    paged = {(shape.head_dim, shape.page_size) for shape in checked if hasattr(shape, "page_size")}
    assert paged == {(64, page_size), (128, page_size)}


def test_a_wrong_kernel_fails(product, monkeypatch):
    assert kernels.check_kernel(product).verdict == "ok"
    right = accel_kernels.matmul_nbits
    monkeypatch.setattr(accel_kernels, "matmul_nbits", lambda *arrays, **settings: right(*arrays, **settings) * 1.001)
    assert kernels.check_kernel(product).verdict == "FAILED"
    assert kernels.check_repeats(product, 2).verdict == "FAILED"


def test_one_bit_in_one_repeat_fails(product, monkeypatch):
    assert kernels.check_repeats(product, 5).verdict == "ok"
    right, calls = accel_kernels.matmul_nbits, itertools.count()

    def flip_in_the_fourth_call(result):
        result = np.array(result)
        result.view(np.uint32)[2, 3] ^= next(calls) == 3
        return result

    def racing(*arrays, **settings):
        result = right(*arrays, **settings)
        return jax.pure_callback(flip_in_the_fourth_call, result, result)

    monkeypatch.setattr(accel_kernels, "matmul_nbits", racing)
    verdict, detail = kernels.check_repeats(product, 5)
    assert verdict == "FAILED" and "1 of 5 repeats differ" in detail


def test_numpy_agrees_with_the_engine_and_sees_each_kind_of_error(model):
    right = model.generate(logprobs=1)
    assert model.judge(right).verdict == "ok"

    def verdict(damage):
        results = copy.deepcopy(right)
        damage(results[1], results[1].outputs[0])
        return model.judge(results).verdict

    def other_token(result, output):
        output.token_ids[-1] ^= 1
        output.logprobs = None

    def other_context(result, output):
        result.prompt_token_ids[:-1] = result.prompt_token_ids[-2::-1]

    def not_a_number(result, output):
        output.logprobs[0][output.token_ids[0]].logprob = float("nan")

    def cut_short(result, output):
        output.token_ids.pop()

    assert [verdict(damage) for damage in (other_token, other_context, not_a_number, cut_short)] == ["FAILED"] * 4


def test_a_program_that_was_compiled_again_fails_the_cache_check(tmp_path):
    _, programs = generation.from_cache(tmp_path)
    assert programs.run().verdict == "FAILED", "no program at all proves nothing"
    jax.monitoring.record_event(generation.COMPILATIONS)
    jax.monitoring.record_event(generation.CACHE_HIT)
    assert programs.run() == ("ok", "1 of 1 came from the cache")
    jax.monitoring.record_event(generation.COMPILATIONS)
    assert programs.run() == ("FAILED", "1 of 2 came from the cache")


def test_the_device_check_names_the_cpu_and_its_backend(tmp_path):
    found = {step.subject: step.run() for step in device.describe(tmp_path)}
    assert "no GPU is checked" in found["device"].detail
    assert found["backend"].detail.startswith("native")


def test_an_emulated_gpu_is_not_timed(monkeypatch):
    monkeypatch.setenv("ACCEL_EMULATED_GPU", "1")
    with pytest.raises(UnsupportedError, match="emulated"):
        bench_generate("any", "single", 1, {})
