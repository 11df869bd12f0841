"""What each release offered still works, and what it stored still opens. `shared/released/` has a folder for each."""

import inspect
import json
import pkgutil
import shutil

import numpy as np
import pytest
import typer

from accel import LLM, SamplingParams
from accel.cli import build_app
from accel_kernels import compile_for, settings
from tests.conftest import SHARED
from tests.jobs.helpers import read_results

# Without the folder there is one case, which the `shared` fixture skips or fails.
RELEASES = sorted(path.name for path in SHARED.glob("released/*/")) or ["none"]
OPENED = {
    *("interface.json", "package", "expected.json", "sequence.safetensors", "kernel-settings.json"),
    *("requests.jsonl", "stopped.jsonl", "stopped.jsonl.resume", "whole.jsonl"),
}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, shared):
    return shared / "released" / request.param


@pytest.fixture(scope="module")
def llm(release):
    """With the options of the stopped job, which can then share it."""
    return LLM(release / "package", deterministic=True)


def read_json(path):
    return json.loads(path.read_text())


def resolve(name):
    """The object of a dotted name. A field that only instances have gives None."""
    owner, _, last = name.rpartition(".")
    parent = pkgutil.resolve_name(owner)
    if inspect.isclass(parent) and last in getattr(parent, "__annotations__", ()):
        return None
    return getattr(parent, last)


def check_calls_still_bind(function, released):
    """By name, by position, and with no more than was required."""
    signature = inspect.signature(function)
    names = [name.removeprefix("*") for name, _ in released]
    assert set(names) <= signature.parameters.keys()
    signature.bind(**dict.fromkeys(names))
    signature.bind(**{name.removeprefix("*"): None for name, required in released if required})
    positional = [name for name, _ in released if not name.startswith("*")]
    assert signature.bind_partial(*positional).arguments == {name: name for name in positional}


def test_everything_in_the_folder_is_opened_here(release):
    assert {path.name for path in release.iterdir()} == OPENED


def test_its_calls_still_bind(release):
    for name, parameters in read_json(release / "interface.json")["calls"].items():
        found = resolve(name)
        try:
            if parameters:
                check_calls_still_bind(found, parameters)
        except (AssertionError, TypeError) as error:
            pytest.fail(f"{name} no longer takes {parameters}: {error}")


def test_its_flags_are_still_taken(release):
    for words, flags in read_json(release / "interface.json")["flags"].items():
        command = typer.main.get_command(build_app())
        for word in words.split():
            command = command.commands[word]
        today = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        # The list was read from `--help`, where a command's description may mention a flag of another program.
        missing = [flag for flag in flags if flag not in {*today, "--help"} and not flag.endswith(")")]
        assert not missing, f"accel {words}"


def test_its_package_gives_the_same_tokens_for_a_seed(release, llm):
    expected = read_json(release / "expected.json")
    for options, samples in zip(expected["settings"], expected["new_ids"], strict=True):
        params = SamplingParams(max_tokens=len(samples[0]), **options)
        (result,) = llm.generate(expected["prompt_ids"], params)
        assert [output.token_ids for output in result.outputs] == samples


def test_its_saved_sequence_goes_on(release, llm):
    expected = read_json(release / "expected.json")
    with llm.sequence(load=release / "sequence.safetensors") as sequence:
        assert list(sequence.token_ids) == expected["prompt_ids"]
        sequence.append(expected["appended"])
        np.testing.assert_allclose(sequence.logits, expected["logits_after"], atol=1e-4)


def test_its_kernel_settings_are_used(release, monkeypatch):
    monkeypatch.setenv("ACCEL_KERNEL_SETTINGS", str(release / "kernel-settings.json"))
    for entry in read_json(release / "kernel-settings.json")["entries"]:
        shape = {name: value[-1] if isinstance(value, list) else value for name, value in entry["when"].items()}
        with compile_for(int(entry["device"].removeprefix("sm_"))):
            found = settings.lookup(entry["kernel"], **shape)
        assert {name: found[name] for name in entry["settings"]} == entry["settings"]


def test_its_stopped_job_ends_as_the_whole_one(release, llm, tmp_path, monkeypatch):
    for name in ("stopped.jsonl", "stopped.jsonl.resume"):
        shutil.copyfile(release / name, tmp_path / name)
    monkeypatch.setattr("accel.jobs.worker.LLM", lambda **options: llm)
    output = tmp_path / "stopped.jsonl"
    arguments = [release / "package", release / "requests.jsonl", "--deterministic", "--max-tokens=12", "-o", output]
    status = build_app()(["batch", *map(str, arguments)], standalone_mode=False)
    assert status == 1  # some of its prompts are empty
    assert read_results(output) == read_results(release / "whole.jsonl")
