import json
import logging
import sys

import pytest

from accel.cli import main
from tests.engine.test_not_finite import BAD, with_bad_token
from tests.tiny_models import reference_generate, tiny_model

SIZES = ["--max-num-seqs", "4", "--max-num-batched-tokens", "8", "--page-size", "8", "--deterministic"]


@pytest.fixture
def accel(monkeypatch, capsys):
    """Runs the command in this process. -> its exit status, standard output and standard error."""
    for name in ("accel", "accel_kernels"):
        for setting in ("handlers", "propagate", "level"):
            logger = logging.getLogger(name)
            monkeypatch.setattr(logger, setting, [] if setting == "handlers" else getattr(logger, setting))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["accel", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_generate(accel, tiny, tiny_llm):
    status, out, _ = accel("generate", tiny, "5,6", "7", "--ids", "--max-tokens", 3, "--ignore-eos", *SIZES)
    assert status == 0
    assert [json.loads(f"[{line}]") for line in out.split()] == [reference_generate(tiny, p, 3) for p in ([5, 6], [7])]

    status, out, _ = accel("generate", tiny, "Hi", "--chat", "--json", "--ignore-eos", *SIZES)
    (result,) = json.loads(out)
    assert result["prompt_token_ids"] == tiny_llm.chat([{"role": "user", "content": "Hi"}])[0].prompt_token_ids
    assert len(result["outputs"][0]["token_ids"]) == 256


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt 0: the prompt is empty"),
        (["x" * 9000], "but max_model_len is 2048"),
        (["999", "--ids"], "token id 999 at index 0 of the prompt is outside the vocabulary of 320"),
        (["a", "--ids"], "--ids needs integers"),
        (["a", "--top-p", "2"], "top_p must be a number above 0 and at most 1"),
        (["a", "--backend", "triton"], "needs an NVIDIA GPU"),
    ],
)
def test_bad_input_is_one_line(accel, tiny, arguments, message):
    status, out, error = accel("generate", tiny, *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_a_prompt_that_is_not_finite_is_named_and_fails_the_command(accel, tmp_path):
    folder = with_bad_token(tmp_path)
    status, out, error = accel("generate", folder, "1,2", f"1,{BAD}", "--ids", "--max-tokens", 1, *SIZES)
    assert (status, out.split()) == (1, [str(reference_generate(folder, [1, 2], 1)[0])])
    assert "prompt 1: the model gave values that are not finite" in error


def test_inspect_names_the_path(accel, tiny, tmp_path):
    status, out, _ = accel("inspect", tiny, "--json", "--verify")
    report = json.loads(out)
    assert (status, report["path"], report["loop"], report["verify"]["passed"]) == (0, "served", "built-in", True)
    assert report["verify"]["same_argmax"] == report["verify"]["tokens"] == 40
    assert "paged" in accel("inspect", tiny)[1]

    _, out, error = accel("inspect", tiny_model(tmp_path, "primitives", quirk="alibi"), "--json")
    assert json.loads(out)["path"] == "dense"
    assert "adds a bias to the scores" in json.loads(out)["reason"]
    assert "takes the slow dense path" in error


def test_inspect_explains_every_reference_package(accel, shared):
    for name, path in {"decoder-gqa": "served", "control-flow": "literal", "speculative": "literal"}.items():
        assert json.loads(accel("inspect", shared / "conformance" / name, "--json")[1])["path"] == path
    for manifest in sorted((shared / "conformance" / "catalogue").glob("*.yaml")):
        status, out, error = accel("inspect", manifest, "--json")
        assert status == 0, error
        report = json.loads(out)
        assert all(feature in report["reason"] for feature in report["missing_features"])
        assert report["missing_features"] or "would run" in report["reason"]


def test_generate_under_a_constraint(accel, tiny, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"enum": [{"ok": True}]}), encoding="utf-16")
    assert json.loads(accel("generate", tiny, "Hi", "--json-schema", schema, *SIZES)[1]) == {"ok": True}
    assert accel("generate", tiny, "Hi", "--choice", "yes", "--choice", "no", *SIZES)[1] in ("yes\n", "no\n")
    for flags, message in (
        (["--choice", "a"], "give only one of"),
        (["--ignore-keyword", "not"], "needs --json-schema"),
    ):
        status, _, error = accel("generate", "no-model-is-opened", "Hi", "--regex", "a", *flags)
        assert status == 2
        assert message in error
