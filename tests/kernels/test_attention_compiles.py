"""Every default tile setting of append and attention, compiled for each GPU and read back as machine code."""

import functools
import itertools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import accel_kernels
from accel_kernels import compile_for, make_pool, paged_attention, ragged_batch, rope_append, share_prefixes
from accel_kernels.attention.plan import CAN_OVERLAP
from accel_kernels.hazards import has_partial_waits
from accel_kernels.launch import compiled, register_hazards
from accel_kernels.static import launches, machine_code, main_loop, resources

ARCHS = (80, 90, 100)
SMALL_ARCHS = (86, 89, 120)  # they have the same 99 KiB of shared memory and the same tiles, so they share the cases
CASES = {
    "llama": {},
    "qwen": {"heads": 14, "kv_heads": 2, "size": 64, "dtype": "float16", "tokens": 128},
    "every-option": {"heads": 32, "kv_heads": 1, "size": 96, "pool_dtype": "int8", "extras": True, "page": 48},
    "fp8": {"pool_dtype": "float8_e4m3fn", "tokens": 1},
    "int8": {"pool_dtype": "int8", "each_token": True, "size": 64},
    "float32": {"dtype": "float32", "size": 80},
    "deterministic": {"deterministic": True},
    "deterministic-float32": {"deterministic": True, "dtype": "float32", "tokens": 1},
    "large-pages": {"size": 64, "page": 128},
    "cascade": {"cascade": True},
    "96": {"size": 96},
    "256": {"size": 256},
    "512": {"size": 512, "heads": 8, "kv_heads": 1, "sequences": 1},
    "512-float32": {"size": 512, "dtype": "float32"},
    "512-deterministic": {"size": 512, "deterministic": True, "tokens": 1},
    "512-deterministic-float32": {"size": 512, "deterministic": True, "dtype": "float32", "tokens": 1},
}
WITH_SMALL_KERNELS = ("llama", "every-option", "fp8", "int8", "cascade", "512")  # the other cases would repeat these


@pytest.fixture(autouse=True)
def defaults_only(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_KERNEL_SETTINGS", str(tmp_path / "absent.json"))


@functools.cache
def traced(
    arch, heads=32, kv_heads=8, size=128, dtype="bfloat16", pool_dtype=None, page=16, tokens=512, sequences=16,
    extras=False, deterministic=False, each_token=False, cascade=False,
):  # fmt: skip
    def layer(table, lengths):
        scales = {"k_scale": 0.1, "v_scale": 0.1} if pool_dtype else {}
        scales = {"scales_each_token": True} if each_token else scales
        pool = make_pool(32, 4096, kv_heads, page, size, pool_dtype or dtype, **scales)
        batch = ragged_batch(table, lengths, lengths, num_tokens=tokens, page_size=page)
        batch = share_prefixes(batch) if cascade else batch
        qkv, turns = jnp.zeros((tokens, (heads + 2 * kv_heads) * size), dtype), jnp.zeros((8192, size // 2), "float32")
        rotary = {"cos": turns, "sin": turns, "q_norm": jnp.ones(size, dtype), "k_norm": jnp.ones(size, dtype)}
        q, pool = rope_append(pool, batch, qkv, layer=0, num_heads=heads, interleaved=extras, **rotary)
        options = {"window": 4096, "softcap": 30.0, "return_lse": True, "sinks": jnp.ones(heads, dtype)}
        options |= {"bias": jnp.ones((tokens, 1, 8192), dtype), "query_scale": jnp.ones(tokens, dtype)}
        return paged_attention(q, pool, batch, layer=0, deterministic=deterministic, **(options if extras else {}))

    with compile_for(arch):
        return launches(layer, *(jax.ShapeDtypeStruct(shape, "int32") for shape in ((sequences, 512), (sequences,))))


def compiled_pairs():
    """Each case with the GPUs that it is compiled for."""
    for name, small_arch in zip(CASES, itertools.cycle(SMALL_ARCHS)):
        archs = {"llama": ARCHS + SMALL_ARCHS, "large-pages": (90,), "96": (90,)}.get(name, (*ARCHS, small_arch))
        yield from ((name, arch) for arch in archs)


def each(name, arch):
    """Other versions of Triton and ptxas get the kinds of tile that could race, and the tightest fit in memory."""
    could_race = arch == 90 and name in ("llama", "qwen", "deterministic")
    lowering = [pytest.mark.lowering] * (could_race or (name, arch) == ("llama", 120))
    slow = [pytest.mark.slow] * (not lowering and (arch != 90 or name == "every-option"))
    return pytest.param(name, arch, marks=lowering + slow)


@pytest.mark.parametrize(("name", "arch"), [each(name, arch) for name, arch in compiled_pairs()])
def test_defaults_fit_and_use_the_hardware(name, arch):
    case = CASES[name]
    for call in traced(arch, **case):
        if call.settings.kernel in ("rope_append", "attention_merge") and name not in WITH_SMALL_KERNELS:
            continue
        assert compiled(call.build).metadata.shared <= call.target.shared_bytes, call
        assert not register_hazards(call.build) and not has_partial_waits(compiled(call.build).asm["ptx"])
        if case.get("size", 128) > 128:
            continue
        found = resources(call)
        assert (found.spill_bytes, found.widest_load) == (0, 128), found
        assert found.programs_per_multiprocessor >= 1 and not found.serialized_wgmma, found
        if found.kernel != "paged_attention":
            continue

        code = machine_code(call)
        is_paired = "pool_dtype" in case and found.settings["block_rows"] < 64  # a product for each byte of values
        if case.get("dtype") == "float32":
            assert found.tensor_core is None and "tf32" not in compiled(call.build).asm["ptx"]
        else:
            tall = {90: "HGMMA", 100: "UTCHMMA"}.get(arch, "HMMA")
            assert (found.products, found.scalar_products) == (
                2 + is_paired + dict(call.build.constants)["OVERLAP"],
                0,
            )
            assert found.tensor_core == (tall if found.settings["block_rows"] >= 64 else "HMMA")
        # Keys and values arrive by asynchronous copies. A token's scale is 32 bits, and 8-bit values that are not
        # paired come 64 bits at a time.
        widths = set(re.findall(r"LDGSTS\.E(?:\.BYPASS)?(\.\d+)?", code)) - ({""} if "each_token" in case else set())
        assert ".128" in widths and widths <= ({".128", ".64"} if "pool_dtype" in case and not is_paired else {".128"})


def test_the_cases_reach_every_shipped_entry():
    table = json.loads((Path(accel_kernels.__file__).parent / "tiles" / "attention.json").read_text())
    used = {call.settings for name, arch in compiled_pairs() for call in traced(arch, **CASES[name])}
    for entry in table["entries"]:
        wanted = entry["settings"].items()
        assert any(tiles.kernel == entry["kernel"] and wanted <= set(tiles.values) for tiles in used), entry


def test_decode_keeps_two_tiles_of_keys_and_values_in_flight():
    """Triton halves its pipeline's depth if it sees the page lookup as an indirection."""
    (call,) = [call for call in traced(90) if call.settings.kernel == "attention_decode"]
    assert compiled(call.build).metadata.shared >= 2 * 2 * call.settings["block_keys"] * 128 * 2


@pytest.mark.lowering
@pytest.mark.skipif(not CAN_OVERLAP, reason="this Triton gets the plain loop")
def test_hoppers_prefill_runs_its_softmax_while_a_product_is_in_flight():
    (call,) = [call for call in traced(90) if call.settings.kernel == "attention_prefill"]
    steps = re.findall(r"HGMMA|WARPGROUP\.DEPBAR|MUFU\.EX2", " ".join(map(str, main_loop(call))))
    assert [step for step, _ in itertools.groupby(steps)] == ["HGMMA", "WARPGROUP.DEPBAR", "HGMMA", "MUFU.EX2"]


@pytest.mark.parametrize("size", [64, 128])
def test_the_fp8_decode_loop_is_short(size):
    """A tile of 8-bit keys is half the bytes, so the loop has to be nearly as short to be twice as fast."""
    calls = traced(90, pool_dtype="float8_e4m3fn", size=size, tokens=256, sequences=256)
    (call,) = [call for call in calls if call.settings.kernel == "attention_decode"]
    assert len(main_loop(call)) <= 450


def test_token_budgets_share_their_machine_code():
    def builds(tokens):
        return {call.build for call in traced(90, tokens=tokens, sequences=256)}

    assert builds(256) == builds(8192)


@pytest.mark.parametrize("arch", ARCHS)
def test_deterministic_prefill_and_decode_do_the_same_arithmetic(arch):
    """The interpreter cannot see the compiler fuse or reorder, so compare what it made of the two launches."""
    prefill, decode = (
        re.findall(r"^\s*(\w+\S*\.f32\S*)", compiled(call.build).asm["ptx"], re.MULTILINE)
        for call in traced(arch, deterministic=True)
        if call.settings.kernel == "attention_deterministic"
    )
    assert len(prefill) > 50 and prefill == decode
