"""Prompts with images, as far as the host takes them."""

import base64
import copy
import dataclasses
import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from accel.api.pictures import image_prompter, split_images
from accel.errors import PackageError, RequestError, UnsupportedError
from accel.package.configs import Configs
from accel.text import load_tokenizer
from tests.media.vision_files import GEMMA, IDEFICS, LLAVA, QWEN, encoded, picture, write_files

FOLDERS = ["smolvlm-dynamo", "gemma3-vision-mobius", "qwen2.5-vl-mobius"]


def prompter_of(folder, *options):
    package = SimpleNamespace(configs=Configs([folder]), root=folder)
    return image_prompter(package, load_tokenizer(folder), *options)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = {"llava": LLAVA, "gemma": GEMMA, "idefics": IDEFICS, "qwen": QWEN}
    return {name: write_files(tmp_path_factory.mktemp(name), files) for name, files in families.items()}


@pytest.fixture(scope="module")
def tokenizer(folders):
    return load_tokenizer(folders["llava"])


def digests(prompter, image, **overrides):
    return [item.digest for _, item in prompter.prompt("<image>", image, overrides)[1]]


@pytest.mark.parametrize("name", FOLDERS)
def test_the_goldens_prompts_and_pixels(shared, name):
    folder = shared / "encoders" / name
    prompter, tokenizer = prompter_of(folder), load_tokenizer(folder)
    for case in json.loads((folder / "expected.json").read_text())["cases"]:
        for part in case["messages"][0]["content"]:
            if part["type"] == "image":
                part["image"] = str(folder / part["image"])
        conversation, images = split_images(case["messages"], shared / "encoders")
        text = tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        assert text == case["prompt"]
        for prompt in (text, tokenizer.encode(text, add_special_tokens=False), case["prompt_ids"]):
            ids, runs = prompter.prompt(prompt, images, None, False)
            assert ids.dtype == np.int32
            assert ids.tolist() == case["prompt_ids"]
            filled = [start + row for start, item in runs for row in range(item.rows)]
            assert filled == np.flatnonzero(ids == prompter.image_token_id).tolist()
        if not images:
            continue
        inputs = [item.load() for _, item in runs]
        pixels = np.concatenate([one["pixel_values"] for one in inputs], axis=1 if "smolvlm" in name else 0)
        golden = case["pixel_values"]
        spread = pixels.ravel()[np.linspace(0, pixels.size - 1, 8).astype(int)]
        assert list(pixels.shape) == golden["shape"]
        expected = [golden["mean"], golden["std"], *golden["spread8"]]
        np.testing.assert_allclose([pixels.mean(dtype=float), pixels.std(dtype=float), *spread], expected, atol=1e-5)
        if "image_grid_thw" in case:
            assert [one["image_grid_thw"][0].tolist() for one in inputs] == case["image_grid_thw"]
            assert [item.grid for _, item in runs] == [(h // 2, w // 2) for _, h, w in case["image_grid_thw"]]


def test_ids_expand_as_their_text_does_and_other_ids_stay(folders):
    prompter, tokenizer = prompter_of(folders["gemma"]), load_tokenizer(folders["gemma"])
    image, text = picture(20, 30), "user\n<start_of_image>ab"
    expansion = "\n\n<start_of_image>" + "<image_soft_token>" * 4 + "<end_of_image>\n\n"
    expected = tokenizer.encode(f"user\n{expansion}ab")
    assert tokenizer.convert_tokens_to_ids("ĊĊĊ") in expected
    assert prompter.prompt(text, image)[0].tolist() == expected
    assert prompter.prompt(np.array(tokenizer.encode(text)), image)[0].tolist() == expected
    assert prompter.prompt(f"user\n{expansion}ab", image)[0].tolist() == expected

    apart = tokenizer.convert_tokens_to_ids(["Ċ", "Ċ", "<start_of_image>"])  # the tokenizer would join the first two
    assert prompter.prompt(apart, image)[0].tolist() == [*apart[:2], *tokenizer.encode(expansion, False)]


@pytest.mark.parametrize(
    ("family", "prompt", "count", "message"),
    [
        ("llava", "a", 1, "0 of the placeholder <image> for 1 image"),
        ("llava", "<image>", 2, "1 of the placeholder <image> for 2 images"),
        ("llava", "<image>", 0, "1 of the placeholder <image> for 0 images"),
        ("llava", "<image><image>", 1, "2 of the placeholder <image> for 1 image.*expansion with 16 <image>"),
        ("llava", "<image>" * 8 + "a" + "<image>" * 8, 1, "expansion with 16 <image> in 1 runs"),
        ("gemma", "<image_soft_token>", 1, "0 of the placeholder <start_of_image> for 1 image"),
        ("gemma", "<start_of_image>" * 2, 1, "2 of the placeholder <start_of_image> for 1 image"),
        ("llava", [1.5], 1, "text or a list of token ids"),
        ("llava", [-1], 1, "text or a list of token ids"),
        ("llava", None, 1, "text or a list of token ids"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(folders, family, prompt, count, message):
    with pytest.raises(RequestError, match=message):
        prompter_of(folders[family]).prompt(prompt, [picture(20, 30)] * count)


def test_a_bad_image_is_named(folders, tmp_path):
    prompter = prompter_of(folders["llava"], None, None, tmp_path)
    (tmp_path / "cut.png").write_bytes(encoded(picture(30, 30))[:400])
    for bad, message in [
        ("cut.png", r"cut\.png: the image cannot be decoded"),
        ("../cut.png", "leads outside"),
        (picture(402, 2), "over 200 to 1"),
        (None, "expected a Pillow image"),
    ]:
        with pytest.raises(RequestError, match=f"^image 1: .*{message}"):
            prompter.prompt("<image><image>", [picture(9, 9), bad])
    with pytest.raises(RequestError, match="the resized image is 20000 x 20000, over the limit"):
        prompter.prompt("<image>", picture(9, 9), {"size": 20_000})


def test_the_number_of_images_is_limited(folders):
    prompter = prompter_of(folders["llava"], {"image": 2, "video": 0})
    assert len(prompter.prompt("<image>" * 2, np.zeros((2, 9, 9, 3), np.uint8))[1]) == 2
    with pytest.raises(RequestError, match="3 images, and limit_mm_per_prompt allows 2"):
        prompter.prompt("<image>" * 3, [picture(9, 9)] * 3)
    for limits in (2, {"image": -1}, {"image": "2"}, {"images": 2}):
        with pytest.raises((RequestError, UnsupportedError), match="limit_mm_per_prompt"):
            prompter_of(folders["llava"], limits)


def test_the_tokenizer_must_have_the_image_token(tmp_path):
    files = {**LLAVA, "processor_config.json": {"image_token": "<picture>"}}
    with pytest.raises(PackageError, match="no token <picture>"):
        prompter_of(write_files(tmp_path, files))


def test_the_digest_covers_pixels_and_options(folders):
    prompter, image = prompter_of(folders["idefics"]), picture(40, 30)
    own = digests(prompter, image)
    assert own == digests(prompter, encoded(image)) == digests(prompter, np.asarray(image), resample=1)

    touched = image.copy()
    touched.putpixel((39, 29), (1, 2, 3))
    others = [
        *digests(prompter, touched),
        *digests(prompter, np.asarray(image).reshape(40, 30, 3)),
        *digests(prompter, image, resample=3),
        *digests(prompter, image, do_image_splitting=False),
    ]
    assert len({*own, *others}) == len(own) + len(others)


def test_a_prompts_options_go_on_top_of_the_models(folders):
    prompter = prompter_of(folders["idefics"], None, {"do_image_splitting": False})
    assert len(digests(prompter, picture(40, 40))) == len(digests(prompter, picture(40, 40), resample=2)) == 1
    assert len(digests(prompter, picture(40, 40), do_image_splitting=True)) == 3 * 3 + 1


@pytest.mark.parametrize("size", [(20, 20), (200, 200)])
def test_an_item_keeps_the_image_as_it_was_given(folders, tmp_path, size):
    prompter, image, path = prompter_of(folders["llava"]), picture(*size), tmp_path / "a.png"
    array = np.array(image)
    image.save(path)
    expected = prompter.prompt("<image>", image)[1][0][1].load()["pixel_values"]
    _, runs = prompter.prompt("<image>" * 3, [image, array, path])
    image.paste(0, (0, 0, *size))
    array[:] = 0
    path.unlink()
    for _, item in runs:
        np.testing.assert_array_equal(item.load()["pixel_values"], expected)


def test_waiting_tiles_are_small_and_share_one_resize(folders, monkeypatch):
    prompter, data = prompter_of(folders["idefics"]), encoded(picture(30, 30))
    resize, sizes = Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image, "resize", lambda image, size, *rest: sizes.append(size) or resize(image, size, *rest)
    )
    tracemalloc.start()
    _, runs = prompter.prompt("<image>" * 5, [data] * 5, {"size": {"longest_edge": 128}})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes == []
    assert held < sum(item.load()["pixel_values"].nbytes for _, item in runs) / 10
    assert sizes == [(128, 128), (128, 128), (32, 32)] * 5


@dataclasses.dataclass
class Turn:
    role: str
    content: list


def test_every_form_of_image_part(tmp_path, tokenizer):
    image = picture(8, 8)
    data, array, path = encoded(image), np.asarray(image), tmp_path.resolve() / "a.png"
    path.write_bytes(data)
    digits = base64.b64encode(data).decode()
    url = f"data:image/png;base64,{digits}"
    forms = [
        ({"type": "image_url", "image_url": {"url": url, "detail": "auto"}, "uuid": "a"}, data),
        ({"type": "image_url", "image_url": path.as_uri(), "text": None, "image": float("nan")}, path),
        ({"image_url": url}, data),
        ({"type": "input_image", "image_url": url, "detail": "auto"}, data),
        ({"type": "image_pil", "image_pil": image}, image),
        ({"type": "image", "image": array}, array),
        ({"type": "image", "image": {"bytes": data, "path": "elsewhere.png"}}, data),
        ({"type": "image", "url": url}, data),
        ({"type": "image", "path": "a.png"}, path),
        ({"type": "image", "base64": digits}, data),
    ]
    for part, expected in forms:
        parts = ["Look", part]
        for message in ({"role": "user", "content": parts}, Turn("user", np.array(parts, object))):
            conversation, (found,) = split_images([{"role": "system", "content": "Hi"}, message], tmp_path)
            assert found is expected or found == expected
            assert tokenizer.apply_chat_template(conversation, tokenize=False) == "system\nHi\nuser\nLook<image>\n"
            assert parts[1] is part


def test_a_conversation_of_text_is_left_alone():
    result = {"role": "tool", "content": {"type": "image", "path": "made.png"}}
    conversation = [{"role": "user", "content": [{"type": "text", "text": "a", "image_url": None}]}, result, 3]
    before = copy.deepcopy(conversation)
    assert split_images(conversation, None)[0] is conversation
    assert split_images(conversation, None) == (before, [])
    assert split_images("hello", None) == ("hello", [])


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}, "fetches no URL"),
        ({"type": "image_url", "image_url": {"url": "a.png"}}, "allowed_local_media_path"),
        ({"type": "image_url", "image_url": {}}, "expected a data URL"),
        ({"type": "image"}, "needs one of .*has 0"),
        ({"type": "image", "url": "a", "path": "b"}, "needs one of .*has 2"),
        ({"type": "image", "image": b"a", "max_pixels": 9}, "no option max_pixels"),
    ],
)
def test_a_bad_image_part_is_refused(part, message):
    with pytest.raises((RequestError, UnsupportedError), match=f"^message 0, part 1: .*{message}"):
        split_images([{"role": "user", "content": ["a", part]}], None)


def test_a_template_must_show_images(tokenizer):
    conversation = [{"role": "user", "content": ["a", {"type": "image"}]}]
    only_text = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    two_texts = [{"role": "user", "content": ["a", "b"]}]
    assert tokenizer.apply_chat_template(two_texts, chat_template=only_text, tokenize=False) == "ab"
    with pytest.raises(RequestError, match="leaves out the images of user messages"):
        tokenizer.apply_chat_template(conversation, chat_template=only_text)
    with pytest.raises(RequestError, match="a message that the template takes as text"):
        tokenizer.apply_chat_template(conversation, chat_template="{{ messages[0].content }}")
    with pytest.raises(RequestError, match="no text to continue"):
        tokenizer.apply_chat_template(conversation, continue_final_message=True)
    with pytest.raises(RequestError, match=r"not text.*video"):
        tokenizer.apply_chat_template(split_images([Turn("user", [{"type": "video", "video": "a"}])], None)[0])
