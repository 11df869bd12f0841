import json

import numpy as np
import pytest

from accel.errors import PackageError, RequestError, UnsupportedError
from accel.media.image_items import ImageItemMaker
from accel.media.processors import find_processor, with_overrides
from accel.package.configs import Configs
from accel.text import load_tokenizer
from tests.media.vision_files import GEMMA, IDEFICS, LLAVA, QWEN, picture, write_files
from tests.peers import require

SIZES = [(1, 1), (32, 32), (33, 31), (19, 47), (97, 96), (130, 23), (3, 301), (257, 190), (20, 12), (700, 4)]
IMAGE_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
CLIP_ROWS = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
SIGLIP_ROWS = {"patch_size": 7, "vision_feature_select_strategy": "full"}
SQUARE = {"height": 32, "width": 32}
TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
AREA = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2600}}

# transformers' processor and image processor, the settings of each, and those of one call.
PEERS = {
    "clip": ("Llava", "CLIP", CLIP_ROWS, {"size": {"shortest_edge": 35}, "crop_size": SQUARE}, {}),
    "clip, padded by its crop": ("Llava", "CLIP", CLIP_ROWS, {"size": 32, "crop_size": 32}, {"size": 21}),
    "clip, uncropped": ("Llava", "CLIP", CLIP_ROWS, {"size": 16, "do_center_crop": False}, {"resample": 0}),
    "siglip": ("Llava", "Siglip", SIGLIP_ROWS, {"size": {"height": 30, "width": 44}}, {"do_normalize": False}),
    "square": ("Llava", "Llava", CLIP_ROWS, {"size": 32, "crop_size": SQUARE, "do_pad": True}, {}),
    "gemma": ("Gemma3", "Gemma3", {"image_seq_length": 4}, {"size": {"height": 24, "width": 32}}, {}),
    "gemma, unscaled": ("Gemma3", "Gemma3", {}, {"size": 16}, {"do_rescale": False, "image_mean": [9.0, 8.0, 7.0]}),
    "tiles": ("Idefics3", "Idefics3", {"image_seq_len": 4}, TILES, {}),
    "tiles, odd": ("Idefics3", "SmolVLM", {"image_seq_len": 2}, TILES, {"size": {"longest_edge": 77}}),
    "tiles, own size": ("Idefics3", "Idefics3", {"image_seq_len": 4}, TILES, {"do_resize": False}),
    "tiles, unsplit": ("Idefics3", "Idefics3", {"image_seq_len": 4}, TILES, {"do_image_splitting": False}),
    "qwen": ("Qwen2VL", "Qwen2VL", {}, AREA, {}),
    "qwen, bounded": ("Qwen2VL", "Qwen2VL", {}, AREA, {"size": {"shortest_edge": 900, "longest_edge": 1100}}),
    "qwen, older": ("Qwen2VL", "Qwen2VL", {}, {"min_pixels": 784, "max_pixels": 9000, "merge_size": 1}, {}),
}


def processor_in(folder, files=None):
    if files is not None:
        write_files(folder, files)
    return find_processor(Configs([folder]), load_tokenizer(folder))


def changed(files, name, **settings):
    return files | {name: files.get(name, {}) | settings}


@pytest.mark.parametrize("name", PEERS)
def test_text_and_pixels_equal_those_of_transformers(tmp_path, monkeypatch, name):
    transformers = require("transformers", "5.27")
    family, images, own_settings, image_settings, overrides = PEERS[name]
    files = {
        PROCESSOR_FILE: {"processor_class": f"{family}Processor", **own_settings},
        IMAGE_FILE: {"image_processor_type": f"{images}ImageProcessor", **image_settings},
    }
    ours = with_overrides(processor_in(tmp_path, files), overrides)

    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), extra_special_tokens=names if family == "Gemma3" else {}
    )
    image_processor = getattr(transformers, f"{images}ImageProcessorPil")(**image_settings)
    kind = getattr(transformers, f"{family}Processor")
    monkeypatch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)  # one for video needs torchvision
    theirs = kind(image_processor=image_processor, tokenizer=tokenizer, **own_settings)

    for size in SIZES:
        image = picture(*size)
        expected = theirs(images=[image], text=ours.placeholder, return_tensors="np", **overrides)
        text, items = ImageItemMaker().items(image, ours)
        assert text == tokenizer.decode(expected["input_ids"][0])
        assert text.count(ours.image_token) == sum(item.rows for item in items)
        inputs = [item.load() for item in items]
        assert inputs[0].keys() == expected.keys() & {"pixel_values", "pixel_attention_mask", "image_grid_thw"}
        for key in inputs[0]:
            found = np.concatenate([one[key] for one in inputs], axis=int(family == "Idefics3"))
            np.testing.assert_array_equal(found, expected[key], f"{key} at {size}")
        assert inputs[0]["pixel_values"].dtype == np.float32


def test_sizes_at_the_real_settings_equal_those_of_transformers(tmp_path):
    require("transformers", "5.27")
    from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    class OnlySizes(idefics.Idefics3ImageProcessorPil):
        def resize(self, image, size, **_):
            return size.width, size.height

    tiles = processor_in(tmp_path, changed(IDEFICS, IMAGE_FILE, max_image_size={"longest_edge": 364}))
    qwen = processor_in(tmp_path, {**QWEN, PROCESSOR_FILE: {}, IMAGE_FILE: {"patch_size": 14}})
    theirs = OnlySizes()
    for width, height in np.random.default_rng(0).integers(40, 6000, (300, 2)).tolist():
        assert qwen.plan((width, height)).stages[-1] == smart_resize(height, width)[::-1]
        for edge in (1456, 4500):
            _, resized, tiled = with_overrides(tiles, {"size": {"longest_edge": edge}}).plan((width, height)).stages
            assert resized[::-1] == idefics.get_resize_output_image_size(np.empty((0, height, width)), edge)
            assert tiled == theirs.resize_for_vision_encoder(np.empty((0, *resized[::-1])), 364)


def test_the_nested_form_comes_before_the_older_file(tmp_path):
    expected = processor_in(tmp_path, IDEFICS)
    nested = IDEFICS[IMAGE_FILE] | {"image_processor_type": "Idefics3ImageProcessorFast", "data_format": "first"}
    files = changed(IDEFICS, PROCESSOR_FILE, image_processor=nested, video_processor={"fps": 1})
    assert processor_in(tmp_path, files | {IMAGE_FILE: {"resample": 0}}) == expected


def test_the_models_config_fills_in_the_number_of_tokens(tmp_path):
    assert processor_in(tmp_path, LLAVA).plan((50, 40)).rows == 4 * 4
    full = changed(LLAVA, "config.json", vision_feature_select_strategy="full")
    assert processor_in(tmp_path, full).plan((50, 40)).rows == 4 * 4 + 1
    config = {"model_type": "smolvlm", "scale_factor": 2, "vision_config": {"image_size": 32, "patch_size": 4}}
    files = {"config.json": config, IMAGE_FILE: IDEFICS[IMAGE_FILE]}
    assert processor_in(tmp_path, files).plan((50, 40)).rows == 8 * 8 // 4


def test_an_export_with_only_its_own_list_of_transforms(shared, tmp_path, caplog):
    source = shared / "encoders" / "qwen2.5-vl-mobius"
    files = {name: json.loads((source / name).read_text()) for name in (PROCESSOR_FILE, "genai_config.json")}
    for name in (*files, "tokenizer.json"):
        (tmp_path / name).write_bytes((source / name).read_bytes())
    assert processor_in(tmp_path) == with_overrides(processor_in(source), {"min_pixels": 784, "max_pixels": 2371600})
    assert f"may differ from the source model's {IMAGE_FILE}" in caplog.text


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        (changed(LLAVA, "config.json", model_type="paligemma"), UnsupportedError, "images for paligemma"),
        (changed(LLAVA, PROCESSOR_FILE, processor_class="PixtralProcessor"), UnsupportedError, "PixtralProcessor"),
        (changed(LLAVA, IMAGE_FILE, image_processor_type="BitImageProcessor"), UnsupportedError, "no BitImage"),
        (changed(LLAVA, IMAGE_FILE, use_square_size=True), UnsupportedError, "use_square_size"),
        (changed(GEMMA, IMAGE_FILE, do_pan_and_scan=True), UnsupportedError, "json: do_pan_and_scan"),
        (changed(GEMMA, IMAGE_FILE, image_std=[1, 0, 1]), PackageError, "image_std has a zero"),
        (changed(QWEN, IMAGE_FILE, patch_size=0), PackageError, "preprocessor_config.json: patch_size"),
        (changed(QWEN, IMAGE_FILE, size={"height": 8, "width": 8}), PackageError, "size"),
        ({"config.json": GEMMA["config.json"]}, PackageError, "preprocessor_config.json is missing"),
        ({IMAGE_FILE: {"size": 8}}, PackageError, "no processor_class or model_type"),
    ],
)
def test_other_processors_and_steps_are_refused_by_name(tmp_path, files, error, message):
    with pytest.raises(error, match=message):
        processor_in(tmp_path, files)


def test_an_unknown_setting_in_a_file_is_named_in_the_log(tmp_path, caplog):
    processor_in(tmp_path, changed(GEMMA, IMAGE_FILE, sharpness=2))
    assert "does not read sharpness" in caplog.text


@pytest.mark.parametrize(
    ("files", "overrides", "error", "message"),
    [
        (GEMMA, {"do_pan_and_scan": True}, UnsupportedError, "do_pan_and_scan is not supported"),
        (QWEN, {"fps": 2, "max_pixel": 9}, UnsupportedError, "no option fps, max_pixel"),
        (QWEN, {"max_pixels": "many"}, RequestError, "max_pixels"),
        (QWEN, {"size": {"height": 8}}, RequestError, "size"),
        (QWEN, {"patch_size": 8}, RequestError, "patch_size cannot change, .* built for 4"),
        (GEMMA, {"size": 64}, RequestError, "size cannot change"),
        (IDEFICS, {"size": {"longest_edge": -1}}, RequestError, "size.longest_edge"),
        (IDEFICS, {"rescale_factor": float("nan")}, RequestError, "finite"),
        (IDEFICS, "do_resize", RequestError, "must be a dict"),
    ],
)
def test_bad_overrides_are_refused(tmp_path, files, overrides, error, message):
    with pytest.raises(error, match=f"^mm_processor_kwargs.*{message}"):
        with_overrides(processor_in(tmp_path, files), overrides)


def test_an_override_may_restate_a_fixed_setting_or_set_one_bound(tmp_path):
    own = processor_in(tmp_path, QWEN)
    changed = with_overrides(own, {"patch_size": 4, "max_pixels": np.int64(1000), "resample": None})
    assert (changed.min_pixels, changed.max_pixels, changed.resample) == (256, 1000, 3)
    with pytest.raises(RequestError, match="no multiple of 8"):
        with_overrides(own, {"do_resize": False}).plan((20, 16))
