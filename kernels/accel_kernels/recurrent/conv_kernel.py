"""The causal convolution as a Triton kernel, and how both recurrent kernels find and keep a sequence's state."""

# ruff: noqa: ANN001, ANN201, ANN202
import jax
import triton
import triton.language as tl

from accel_kernels.backend import Backend
from accel_kernels.launch import launch
from accel_kernels.recurrent import batch as fields
from accel_kernels.recurrent.batch import StateBatch
from accel_kernels.settings import lookup

START, COUNT, SOURCE = tl.constexpr(fields.START), tl.constexpr(fields.COUNT), tl.constexpr(fields.SOURCE)
TARGET, COPY, FIELDS = tl.constexpr(fields.TARGET), tl.constexpr(fields.COPY), tl.constexpr(fields.FIELDS)


@triton.jit
def read_state(layer_ptr, work_ptr, inside, ROW: tl.constexpr):
    """`layer_ptr` points at some elements of the layer's first row, of which those `inside` exist."""
    source = tl.load(work_ptr + SOURCE).to(tl.int64)
    return tl.load(layer_ptr + source * ROW, mask=inside & (source >= 0), other=0.0)


@triton.jit
def write_state(layer_ptr, work_ptr, state, inside, ROW: tl.constexpr):
    target, copy = tl.load(work_ptr + TARGET).to(tl.int64), tl.load(work_ptr + COPY).to(tl.int64)
    tl.debug_barrier()  # another thread may have yet to read what this one overwrites
    tl.store(layer_ptr + target * ROW, state, mask=inside)
    tl.store(layer_ptr + copy * ROW, state, mask=inside & (copy >= 0))


@triton.jit
def _inputs(x_ptr, layer_ptr, work_ptr, place, wanted, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """Counted from the sequence's first new token, so that a negative place is in its state."""
    new = tl.load(x_ptr + place.to(tl.int64) * CHANNELS, mask=wanted & (place >= 0), other=0.0).to(tl.float32)
    return new + read_state(layer_ptr + (WIDTH + place) * CHANNELS, work_ptr, wanted & (place < 0), WIDTH * CHANNELS)


@triton.jit
def convolve(
    x_ptr, weight_ptr, bias_ptr, work_ptr, layer_ptr, states_ptr, out_ptr, rows,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """Grid: (sequences, blocks of channels)."""
    WIDTH: tl.constexpr = (TAPS - 1) * DILATION
    work_ptr += tl.program_id(0) * FIELDS
    count = tl.load(work_ptr + COUNT)
    if count > 0:
        channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        exists, first_token = channel < CHANNELS, tl.load(work_ptr + START).to(tl.int64) * CHANNELS + channel
        layer = states_ptr + tl.load(layer_ptr).to(tl.int64) * rows * (WIDTH * CHANNELS) + channel
        for first in range(0, count, BLOCK_T):
            place = first + tl.arange(0, BLOCK_T)[:, None]
            wanted = exists & (place < count)
            total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
            if bias_ptr is not None:
                total += tl.load(bias_ptr + channel, mask=exists, other=0.0).to(tl.float32)
            for tap in tl.static_range(TAPS):
                factor = tl.load(weight_ptr + channel * TAPS + tap, mask=exists, other=0.0).to(tl.float32)
                source = place - WIDTH + tap * DILATION
                total += factor * _inputs(x_ptr + first_token, layer, work_ptr, source, wanted, CHANNELS, WIDTH)
            if SILU:
                total *= tl.sigmoid(total)
            tl.store(out_ptr + first_token + place.to(tl.int64) * CHANNELS, total, mask=wanted)

        age = tl.arange(0, BLOCK_W)[:, None]
        kept = exists & (age < WIDTH)
        latest = _inputs(x_ptr + first_token, layer, work_ptr, count - WIDTH + age, kept, CHANNELS, WIDTH)
        write_state(layer + age * CHANNELS, work_ptr, latest, kept, WIDTH * CHANNELS)


def causal_conv(
    states: jax.Array,
    batch: StateBatch,
    layer: jax.Array,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    dilation: int,
    silu: bool,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    channels, taps = weight.shape
    tiles = lookup("causal_conv", decoding=int(batch.decoding or len(x) <= len(batch.work)))
    states, out = launch(
        convolve,
        (len(batch.work), triton.cdiv(channels, tiles["block_channels"])),
        backend,
        tiles,
        in_place=["states_ptr"],
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        work_ptr=batch.work,
        layer_ptr=layer,
        states_ptr=states,
        out_ptr=jax.ShapeDtypeStruct(x.shape, x.dtype),
        rows=batch.num_rows,
        CHANNELS=channels,
        TAPS=taps,
        DILATION=dilation,
        SILU=silu,
        BLOCK_T=tiles["block_tokens"],
        BLOCK_C=tiles["block_channels"],
        BLOCK_W=triton.next_power_of_2(states.shape[2]),
    )
    return out, states
