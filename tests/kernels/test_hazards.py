"""The check for register races: on machine code written by hand, and on the quantised product."""

import dataclasses
import functools
import textwrap

import jax
import pytest

from accel_kernels import compile_for, hazards, matmul_nbits, ptxas, settings

triton = pytest.importorskip("triton")
from accel_kernels import launch, static  # noqa: E402

PRODUCT = "HGMMA.64x128x16.F32 R24, R88, gdesc[UR4], R24"  # reads R88 to R91
OTHER_PRODUCT = "HGMMA.64x128x16.F32 R24, R92, gdesc[UR8], R24"
WAIT = "WARPGROUP.DEPBAR.LE gsb0,"


def racing_writes(listing):
    """The opcode of each hazard's write, in a listing of labels and instructions that is laid out as nvdisasm does."""
    lines = textwrap.dedent(listing).strip().splitlines()
    sass = [line if line.endswith(":") else f"   /*{16 * index:04x}*/   {line} ;" for index, line in enumerate(lines)]
    return [hazard.write.opcode for hazard in hazards.find("\n".join(sass))]


@pytest.mark.parametrize(
    ("instruction", "races"),
    [
        ("LDS.U8 R91, [R2+0x10]", True),
        ("@!P0 MOV R88, RZ", True),
        ("LDS.U8 R92, [R88]", False),
        ("LDS.64 R86, [R2]", False),
        ("LDS.128 R88, [R2]", True),
        ("IMAD.WIDE R87, R2, R3, R4", True),
        ("LDSM.16.M88.4 R85, [R2]", True),
        ("LDSM.16.M88.2 R85, [R2]", False),
        ("SHFL.BFLY PT, R89, R2, 0x1, 0x1f", True),
        ("LOP3.LUT P0, R90, R2, 0xf, RZ, 0xc0, !PT", True),
        ("ISETP.GE.AND P0, PT, R88, R89, PT", False),
        ("STS.128 [R88], R88", False),
        ("WARPSYNC R88", False),
    ],
)
def test_a_write_counts_before_the_wait_and_not_after(instruction, races):
    assert bool(racing_writes(f"{PRODUCT}, gsb0\n{instruction}\n{WAIT} 0x0\nEXIT")) == races
    assert not racing_writes(f"{PRODUCT}, gsb0\n{WAIT} 0x0\n{instruction}\nEXIT")


@pytest.mark.parametrize(("left_in_flight", "writes"), [(0, []), (1, ["LDS"]), (2, ["PRMT", "LDS"])])
def test_a_loop_races_with_the_groups_that_its_wait_leaves_in_flight(left_in_flight, writes):
    loop = f"""
        .L_x_0:
        PRMT R88, R2, 0x5410, R3
        LDS.U8 R95, [R2]
        {PRODUCT}, gsb0
        {OTHER_PRODUCT}, gsb0
        {WAIT} {left_in_flight:#x}
        @P0 BRA `(.L_x_0)
        {WAIT} 0x0
        EXIT
    """
    assert racing_writes(loop) == writes


@pytest.mark.parametrize(
    ("between", "races"),
    [
        (f"{WAIT} 0x0", True),  # its group is still open, so the wait does not cover it
        (f"{OTHER_PRODUCT}, gsb0\n{WAIT} 0x0", False),
        (f"{OTHER_PRODUCT}, gsb0\n@P0 {WAIT} 0x0", True),
        (f"{OTHER_PRODUCT}, gsb0\n@P0 BRA `(.L_x_1)\n{WAIT} 0x0\n.L_x_1:", True),
        ("BRA `(.L_x_2)", False),
        ("BRA.DIV UR4, `(.L_x_2)", True),
        ("EXIT", False),
        ("@P0 EXIT", True),
    ],
)
def test_every_path_to_a_write_needs_a_wait(between, races):
    assert bool(racing_writes(f"{PRODUCT}\n{between}\nMOV R88, RZ\n.L_x_2:\nEXIT")) == races


def test_a_product_from_shared_memory_has_no_hazard():
    assert not racing_writes("HGMMA.64x128x16.F32 R24, gdesc[UR4], R24, gsb0\nMOV R4, RZ\nEXIT")


# With the kernel's wait left out, this tile is the quantised product of release 0.1.0 for 256 rows.
RELEASED_TILE = {"block_m": 128, "block_n": 128, "block_k": 64, "waves": 1, "num_warps": 8, "num_stages": 3}


def product(bits, tile, rows=256):
    """The launch of Llama-3.1-8B's up product on an H100."""
    dtype, block_size = {4: ("float16", 32), 8: ("bfloat16", 128)}[bits]
    blocks = 4096 // block_size
    x = jax.ShapeDtypeStruct((rows, 4096), dtype)
    codes = jax.ShapeDtypeStruct((14336, blocks, block_size * bits // 8), "uint8")
    scales = jax.ShapeDtypeStruct((14336, blocks), dtype)
    with compile_for(90), settings.override([{"kernel": "matmul_nbits", "settings": tile}]):
        (call,) = static.launches(functools.partial(matmul_nbits, bits=bits, block_size=block_size), x, codes, scales)
    return call


def without_the_wait(call):
    constants = dict(call.build.constants) | {"ASYNC_PRODUCTS": False}
    return dataclasses.replace(call, build=dataclasses.replace(call.build, constants=tuple(constants.items())))


@pytest.mark.lowering
@pytest.mark.parametrize("bits", [4, 8])
def test_the_released_product_is_flagged_and_never_launched(bits, caplog):
    released = without_the_wait(product(bits, RELEASED_TILE))
    assert hazards.has_partial_waits(launch.compiled(released.build).asm["ptx"])
    if not (triton.__version__.startswith("3.6.") or (bits == 8 and ptxas.find().version < (13, 1))):
        pytest.skip("this Triton and ptxas happen to keep the registers apart")
    assert "overwrites an operand of HGMMA" in static.resources(released).hazards[0]

    repaired = launch.race_free(released.build)
    assert repaired.num_stages == 1 and not launch.register_hazards(repaired)
    assert "quantized_matmul has a register race" in caplog.text


@pytest.mark.lowering
@pytest.mark.parametrize(("bits", "changes"), [(4, {}), (8, {}), (4, {"block_m": 32, "block_k": 32, "num_stages": 4})])
def test_the_product_waits_whatever_its_settings(bits, changes):
    call = product(bits, RELEASED_TILE | changes)
    ptx = launch.compiled(call.build).asm["ptx"]
    assert hazards.has_register_operands(ptx) and not hazards.has_partial_waits(ptx)
    assert static.resources(call).hazards == ()
    assert launch.race_free(call.build) == call.build
    assert "LDGSTS" in static.machine_code(call)  # its loads are still pipelined


@pytest.mark.lowering
def test_serialised_products_are_reported():
    call = product(4, {}, rows=1)
    assert static.resources(without_the_wait(call)).serialized_wgmma
    assert not static.resources(call).serialized_wgmma
