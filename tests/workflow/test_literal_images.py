import io
import itertools

import numpy as np
import pytest

from accel.errors import PackageError, RequestError, UnsupportedError
from tests.peers import require
from tests.workflow.literal_packages import adapter, build, contract, emit, invoke

Image = require("PIL.Image")

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
NORMALIZE = [{"op": "rescale", "scale": 1 / 255}, {"op": "normalize", "mean": MEAN, "std": STD}]
BY_AREA = {"op": "resize", "mode": "pixel_area", "min_pixels": 64, "max_pixels": 1024, "size_multiple": 4}


def picture(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def processor(folder, transforms, steps=(), extra=None, **contents):
    """A workflow that emits each of the program's `contents`, then runs `steps`."""
    outputs = [
        {"name": name, "content": name, "dtype": text.split()[0], "source": "image", "contract": contract(text)}
        for name, text in contents.items()
    ]
    extra = extra or {}
    return build(
        folder,
        inputs={"file": "uint8 bytes"},
        outputs=contents | extra.pop("outputs", {}),
        components={"prepare": adapter("image-preprocess")} | extra.pop("components", {}),
        steps=[invoke("prepare", {x: x for x in contents}, encoded="file"), *(emit(x, x) for x in contents), *steps],
        preprocessing={"image": {"transforms": [{"op": "decode_rgb"}, *transforms], "outputs": outputs}},
        **extra,
    )


@pytest.mark.parametrize(
    ("settings", "nesting"),
    [({}, "ctyx"), ({"temporal_order": "temporal_major"}, "tcyx"), ({"channel_order": "channels_last"}, "tyxc")],
)
def test_patches_are_in_the_declared_order(tmp_path, settings, nesting):
    patchify = {"op": "patchify", "patch_size": 2, "temporal_patch_size": 2, "merge_size": 2, **settings}
    contents = {"pixels": "float32 n 24", "patch_coordinates": "int64 n 2", "grid_dimensions": "int64 1 3"}
    pixels = picture(8, 12)
    outputs = processor(tmp_path, [BY_AREA, *NORMALIZE, patchify], **contents)({"file": png(pixels)})
    places = [(2 * i + k, 2 * j + m) for i, j, k, m in itertools.product(range(2), range(3), range(2), range(2))]
    sizes = {"c": 3, "t": 2, "y": 2, "x": 2}
    features = [dict(zip(nesting, index, strict=True)) for index in np.ndindex(*map(sizes.get, nesting))]
    normalized = (pixels / 255 - MEAN) / STD
    expected = [[normalized[2 * y + at["y"], 2 * x + at["x"], at["c"]] for at in features] for y, x in places]
    np.testing.assert_allclose(outputs["pixels"], expected, atol=1e-5)
    assert outputs["patch_coordinates"].tolist() == list(map(list, places))
    assert outputs["grid_dimensions"].tolist() == [[1, 4, 6]]


@pytest.mark.parametrize("size", [(3, 5), (21, 30), (90, 50)])
def test_patches_match_transformers(tmp_path, size):
    module = require("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    settings = {"patch_size": 2, "temporal_patch_size": 2, "merge_size": 2}
    reference = module.Qwen2VLImageProcessorPil(
        min_pixels=64, max_pixels=1024, image_mean=MEAN, image_std=STD, **settings
    )
    expected = reference(Image.fromarray(picture(*size)))
    transforms = [BY_AREA, *NORMALIZE, {"op": "patchify", **settings}]
    workflow = processor(tmp_path, transforms, pixels="float32 n 24", grid_dimensions="int64 1 3")
    outputs = workflow({"file": png(picture(*size))})
    np.testing.assert_array_equal(outputs["grid_dimensions"], expected["image_grid_thw"])
    np.testing.assert_allclose(outputs["pixels"], expected["pixel_values"], atol=1e-5)


def test_crop_and_pad_keep_the_centre(tmp_path):
    pixels = picture(4, 8)
    cropped = processor(tmp_path, [{"op": "resize", "mode": "crop", "size": 4}], pixels="float32 1 3 4 4")
    np.testing.assert_array_equal(cropped({"file": png(pixels)})["pixels"][0], pixels[:, 2:6].transpose(2, 0, 1))
    resize = {"op": "resize", "mode": "pad", "size": {"width": 8, "height": 6}}
    padded = processor(tmp_path, [resize], pixels="float32 1 6 8 3", original_size="int64 1 2")({"file": png(pixels)})
    np.testing.assert_array_equal(padded["pixels"][0], np.pad(pixels, [(1, 1), (0, 0), (0, 0)]))
    assert padded["original_size"].tolist() == [[4, 8]]


def test_a_patch_budget_is_padded_out(tmp_path):
    transforms = [
        {"op": "resize", "mode": "aspect_ratio_patch_budget", "patch_size": 2, "max_patches": 8},
        {"op": "patchify", "patch_size": 2, "channel_order": "channels_last", "coordinate_order": "xy"},
        {"op": "pad", "target_length": 8},
    ]
    contents = {"pixels": "float32 1 8 12", "patch_coordinates": "int64 1 8 2", "validity_mask": "bool 1 8"}
    outputs = processor(tmp_path, transforms, **contents)({"file": png(np.full((40, 60, 3), 9, np.uint8))})
    assert outputs["patch_coordinates"][0].tolist() == [[x, y] for y in range(2) for x in range(3)] + [[-1, -1]] * 2
    assert outputs["pixels"][0].tolist() == [[9] * 12] * 6 + [[0] * 12] * 2
    assert outputs["validity_mask"][0].tolist() == [True] * 6 + [False] * 2


def test_pixels_reach_a_model_whose_shapes_follow_the_grid(tmp_path):
    projection = np.random.default_rng(1).normal(size=(12, 50)).astype(np.float32)
    model = """(float[n, 12] pixels, int64[1, 3] grid) => (int64[1, h, w] tokens) <int64[1] zero = {0}>
        { logits = MatMul(pixels, projection)  best = ArgMax<axis = 1>(logits)  shape = Squeeze(grid, zero)
          tokens = Reshape(best, shape) }"""
    workflow = processor(
        tmp_path,
        [*NORMALIZE, {"op": "patchify", "patch_size": 2, "channel_order": "channels_last"}],
        [invoke("model", {"tokens": "tokens"}, pixels="pixels", grid="grid_dimensions"), emit("tokens", "tokens")],
        {
            "outputs": {"tokens": "int64 1 h w"},
            "components": {"model": model},
            "weights": {"model": {"projection": projection}},
        },
        pixels="float32 n 12",
        grid_dimensions="int64 1 3",
    )
    for pixels in (picture(4, 6), picture(4, 6, seed=1), picture(6, 4)):
        normalized = (pixels / 255 - MEAN) / STD
        expected = [
            [(normalized[y : y + 2, x : x + 2].ravel() @ projection).argmax() for x in range(0, pixels.shape[1], 2)]
            for y in range(0, len(pixels), 2)
        ]
        assert workflow({"file": png(pixels)})["tokens"].tolist() == [expected]


@pytest.mark.parametrize(
    ("transforms", "file", "error", "message"),
    [
        ([], b"not a picture", RequestError, r"inputs\.file: these 13 bytes are no PNG"),
        ([], png(picture(30, 30))[:400], RequestError, "cannot be decoded"),
        ([], png(picture(5, 4)), PackageError, r"'pixels' is declared as \[1, 3, 4, 4\]"),
        ([{"op": "patchify", "patch_size": 3}], png(picture(4, 4)), RequestError, "no multiple of 3"),
        ([{"op": "tile"}], None, UnsupportedError, r"transforms\[1\]: the image transform 'tile'"),
        ([{"op": "resize"}], None, PackageError, "size is missing"),
        ([{"op": "resize", "size": 4, "sharpen": 1}], None, PackageError, "sharpen"),
        ([*NORMALIZE, {"op": "resize", "size": 4}], None, UnsupportedError, "one chain"),
    ],
    ids=itertools.count(),
)
def test_bad_images_and_programs(tmp_path, transforms, file, error, message):
    with pytest.raises(error, match=message):
        processor(tmp_path, transforms, pixels="float32 1 3 4 4")({"file": file})
