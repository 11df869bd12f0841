"""Jobs for a vision model, against the tokens that onnxruntime gives."""

import json
import shutil

import pytest

from accel import LLM, SamplingParams
from accel.errors import RequestError
from accel.media import images
from tests.engine.encoder_goldens import SMALL, golden_cases
from tests.jobs.helpers import assert_errors, bodies, data_url, keep_first_lines, request, write_lines

GREEDY = {"sampling": {"temperature": 0.0, "max_tokens": 8}}


@pytest.fixture(scope="module")
def model(shared):
    return shared / "encoders" / "smolvlm-dynamo"


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, **SMALL, max_model_len=256)


@pytest.fixture(scope="module")
def cases(model):
    return golden_cases(model)


@pytest.fixture
def media(shared, tmp_path):
    folder = shutil.copytree(shared / "encoders" / "media", tmp_path / "media", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


@pytest.fixture
def run(job_of, llm, model):
    return job_of(llm, model)


def golden(llm, case):
    """The text, and the prompt's length."""
    return llm.get_tokenizer().decode(case["new_ids"][:8], skip_special_tokens=True), len(case["prompt_ids"])


def with_parts(case, part_of):
    """The case's messages, with `part_of(the file's name)` for each image."""

    def part(given):
        return part_of(given["image"].removeprefix("../media/")) if given["type"] == "image" else given

    return [message | {"content": list(map(part, message["content"]))} for message in case["messages"]]


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def answers(results):
    return [(line["generated_text"], line["prompt_tokens"]) for line in results]


def check_chat_requests(run, llm, cases, media):
    forms = [lambda name: image_url(data_url((media / name).read_bytes())), lambda name: image_url(name)]
    rows = [request(str(i), messages=with_parts(case, forms[i % 2])) for i, case in enumerate(cases)]
    found = bodies(run(rows, folder=media, **GREEDY))
    assert [(body["choices"][0]["message"]["content"], body["usage"]["prompt_tokens"]) for body in found] == [
        golden(llm, case) for case in cases
    ]


def test_chat_requests_with_image_parts(run, llm, cases, media):
    check_chat_requests(run, llm, cases, media)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3-vision-mobius", "qwen2.5-vl-mobius"])
def test_those_of_other_families(job_of, shared, media, name):
    model = shared / "encoders" / name
    llm = LLM(model, **SMALL, max_model_len=256)
    check_chat_requests(job_of(llm, model), llm, golden_cases(model), media)


def test_a_column_of_images_goes_before_the_prompt(run, llm, cases, media, tmp_path):
    expected = [golden(llm, cases[3])]  # the sign, and then "jumps are"
    flags = {"folder": media, **GREEDY}
    table = write_lines(tmp_path / "a.csv", ["Image,prompt,verb", "sign.png,jumps are,jumps"])
    assert answers(run(table, "a.jsonl", **flags)) == expected
    assert answers(run(table, "b.jsonl", template="{verb} are", **flags)) == expected
    paths = write_lines(tmp_path / "c.txt", ["sign.png"])
    assert answers(run(paths, "c.jsonl", template="jumps are", media_column=["prompt"], **flags)) == expected
    rows = [{"images": ["sign.png"], "messages": [{"role": "user", "content": "jumps are"}]}]
    assert answers(run(rows, "d.jsonl", **flags)) == expected


def test_a_list_of_images_fills_the_bare_parts_of_messages(run, llm, cases, media):
    rows = [
        {
            "messages": with_parts(case, lambda name: {"type": "image"}),
            "images": [name.removeprefix("../media/") for name in case["images"]],
        }
        for case in cases
    ]
    assert answers(run(rows, folder=media, **GREEDY)) == [golden(llm, case) for case in cases]


def test_a_row_may_set_the_processor(run, llm, media):
    options = {"do_image_splitting": False}
    row = {"image": "red-circle.png", "prompt": "fox"}
    whole, split = run([row | {"mm_processor_kwargs": options}, row], folder=media, **GREEDY)
    messages = [{"role": "user", "content": [{"type": "image", "image": (media / row["image"]).read_bytes()}, "fox"]}]
    (direct,) = llm.chat(messages, SamplingParams(**GREEDY["sampling"]), mm_processor_kwargs=options)
    assert answers([whole]) == [(direct.outputs[0].text, len(direct.prompt_token_ids))]
    assert whole["prompt_tokens"] < split["prompt_tokens"]


def test_truncation_leaves_room_for_the_images(run, media):
    (line,) = run([{"image": "sign.png", "prompt": "x" * 1000}], folder=media, truncate=True, **GREEDY)
    assert (line["truncated"], line["prompt_tokens"]) == (True, 256 - 8)


def test_a_bad_image_is_that_rows_error(run, media, tmp_path, monkeypatch):
    (media / "empty.png").touch()
    (media / "cut.png").write_bytes((media / "sign.png").read_bytes()[:200])
    pytest.importorskip("PIL.Image").new("1", (9000, 9000)).save(media / "huge.png")
    shutil.copyfile(media / "sign.png", tmp_path / "outside.png")

    def chat(part):
        return [{"role": "user", "content": [part]}]

    names = {"missing.png": "No such file", "empty.png": "is empty", "cut.png": "cannot be decoded"}
    names |= {"huge.png": "over the limit of 80,000,000 pixels", "../outside.png": "outside the media folder"}
    names |= {"https://example.invalid/a.png": "fetches no URL", "weather.wav": "no PNG"}
    cases = [
        *(({"image": name, "prompt": "a"}, cause) for name, cause in names.items()),
        *((request(name, messages=chat(image_url(name))), cause) for name, cause in names.items()),
        ({"image": "", "prompt": "a"}, "no path or data URL in image"),
        ({"image": "sign.png", "messages": chat(image_url("sign.png"))}, "both in a field of their own"),
        ({"images": ["sign.png"] * 2, "messages": chat({"type": "image"})}, "for 2 images"),
        ({"image": "sign.png", "prompt": "a", "mm_processor_kwargs": {"nonsense": 1}}, "nonsense"),
    ]
    assert_errors(run, cases, folder=media, **GREEDY)


def test_images_are_decoded_as_their_rows_come_due(run, media, monkeypatch):
    """Rows are read and sorted a thousand at a time, which must not keep as many images in memory."""
    decode, decoded, at_each_line = images.decode_image, [], []
    monkeypatch.setattr(images, "decode_image", lambda data: decoded.append(1) or decode(data))
    monkeypatch.setattr("accel.jobs.output._write_all", lambda *_: at_each_line.append(len(decoded)) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run([{"image": "sign.png", "prompt": "a"}] * 1000, folder=media, **GREEDY)
    assert 0 < at_each_line[0] < 100


def test_resume_knows_the_image_encoder_and_its_settings(run, model, media, tmp_path):
    rows, flags = [{"image": "sign.png", "prompt": word} for word in ("a", "fox")], {"folder": media, **GREEDY}
    whole = run(rows, **flags)
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    keep_first_lines(tmp_path / "out.jsonl", 1)
    assert run(rows, model=copy, **flags) == whole

    onnx = pytest.importorskip("onnx")
    encoder = onnx.load(copy / "onnx" / "vision_encoder.onnx")
    weight = max(encoder.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = bytes(len(weight.raw_data))
    (copy / "onnx" / "vision_encoder.onnx").write_bytes(encoder.SerializeToString())
    config = copy / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_image_splitting": False}))
    with pytest.raises(RequestError, match="image encoder changed; the model's settings for its encoder changed"):
        run(rows, model=copy, **flags)


def test_a_job_from_before_images_goes_on_with_their_column_as_data(run, tmp_path):
    rows = [{"image": "not a file", "prompt": word} for word in ("a", "fox")]
    whole = run(rows, data_column=["image"], **GREEDY)
    state = tmp_path / "out.jsonl.resume"
    header, digests = state.read_text().split("\n", 1)
    header = json.loads(header)
    added = ("--data-column", "the model's image encoder", "the model's settings for its encoder")
    for name in added:
        del header["settings"][name]
    state.write_text(f"{json.dumps(header)}\n{digests}")
    keep_first_lines(tmp_path / "out.jsonl", 1)
    assert run(rows, **GREEDY) == whole and whole[1]["error"] is None
