"""Small images, and the JSON files and tokenizer of each family of vision-language models."""

import io
import json

import numpy as np
from PIL import Image

from tests.text.bpe_files import BYTE_LEVEL, BYTES, write_bpe

SPECIAL = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|image_pad|>", "<|video_pad|>"),
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '\n' }}{% endfor %}"
)

LLAVA = {
    "config.json": {
        "model_type": "llava",
        "vision_config": {"model_type": "clip_vision_model", "patch_size": 8},
        "vision_feature_select_strategy": "default",
    },
    "preprocessor_config.json": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 32},
        "crop_size": {"height": 32, "width": 32},
    },
}
GEMMA = {
    "config.json": {"model_type": "gemma3", "mm_tokens_per_image": 4},
    "preprocessor_config.json": {"size": {"height": 24, "width": 32}, "do_pan_and_scan": None},
}
IDEFICS = {
    "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    "preprocessor_config.json": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
}
QWEN = {
    "config.json": {"model_type": "qwen2_5_vl"},
    "preprocessor_config.json": {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2600}},
}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_files(folder, files):
    """Writes `files`, a template, and a tokenizer of bytes in which two or three newlines are one token."""
    steps = {"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}, "decoder": BYTE_LEVEL}
    write_bpe(folder, BYTES, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")], SPECIAL, **steps)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return folder
