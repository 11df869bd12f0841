"""The reference implementations against onnxruntime's GroupQueryAttention: a ragged prompt, then a decode step."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from accel_kernels import make_pool, paged_attention, ragged_batch, rope_append

HEADS, KV_HEADS, SIZE, CAPACITY, PAGE = 6, 2, 32, 12, 4
PROMPTS = np.array([9, 4, 1])
TABLE = np.array([[4, 0, 7], [2, 8, 5], [6, 1, 3]])
INPUTS = "query key value past_key past_value seqlens_k total cos sin position_ids bias sinks".split()  # noqa: SIM905


def group_query_attention(feeds, **attributes):
    names = [name if name in feeds else "" for name in INPUTS]
    outputs = ["out", "present_key", "present_value"]
    heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
    node = helper.make_node("GroupQueryAttention", names, outputs, domain="com.microsoft", **heads, **attributes)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()
    ]
    graph = helper.make_graph([node], "attention", inputs, [helper.make_empty_tensor_value_info(n) for n in outputs])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)


@pytest.mark.parametrize(
    ("packed", "pairs", "interleaved", "window", "softcap", "extras"),
    [(False, 16, False, None, None, False), (True, 8, True, 3, 1.5, False), (False, 8, False, None, 2.0, True)],
)
def test_the_reference_agrees(packed, pairs, interleaved, window, softcap, extras):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    angle = normal(CAPACITY, pairs)
    fixed = {"cos": np.cos(angle), "sin": np.sin(angle)} | ({"sinks": normal(HEADS)} if extras else {})
    attributes = {"do_rotary": 1, "rotary_interleaved": int(interleaved), "scale": 0.25}
    attributes |= {"local_window_size": window or -1, "softcap": softcap or 0.0}
    past = [np.zeros((3, KV_HEADS, CAPACITY, SIZE), np.float32)] * 2
    pool = make_pool(1, TABLE.size, KV_HEADS, PAGE, SIZE, "float32")

    for cached, new in ((np.zeros(3, int), PROMPTS), (PROMPTS, np.ones(3, int))):
        total, real = (cached + new).max(), np.arange(new.max()) < new[:, None]
        padded = [normal(3, new.max(), heads * SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        padded = [np.concatenate(padded, -1)] if packed else padded
        bias = normal(3, HEADS, new.max(), total)
        feeds = fixed | dict(zip(INPUTS, padded, strict=False)) | ({"bias": bias} if extras else {})
        feeds |= {"past_key": past[0], "past_value": past[1], "total": np.array(total, np.int32)}
        want, *past = group_query_attention(feeds | {"seqlens_k": np.int32(cached + new - 1)}, **attributes)

        batch = ragged_batch(TABLE, new, cached, num_tokens=int(new.sum()), page_size=PAGE)
        qkv = [array[real] if packed else array[real].reshape(new.sum(), -1, SIZE) for array in padded]
        rotary = {"cos": fixed["cos"], "sin": fixed["sin"], "interleaved": interleaved}
        q, pool = rope_append(pool, batch, *qkv, layer=0, num_heads=HEADS, backend="reference", **rotary)
        options = {"sinks": fixed["sinks"], "bias": bias.swapaxes(1, 2)[real]} if extras else {}
        options |= {"scale": 0.25, "window": window, "softcap": softcap}
        out = paged_attention(q, pool, batch, layer=0, backend="reference", **options)

        np.testing.assert_allclose(out.reshape(len(q), -1), want[real], atol=5e-6)
        written = np.arange(CAPACITY) < (cached + new)[:, None]
        for ours, theirs in zip((pool.k, pool.v), past, strict=True):
            ours = np.asarray(ours)[0, TABLE].swapaxes(2, 3).reshape(3, CAPACITY, KV_HEADS, SIZE)
            np.testing.assert_allclose(ours[written], theirs.swapaxes(1, 2)[written], atol=1e-6)
