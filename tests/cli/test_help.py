import re
import shlex

import pytest
import typer

from accel import __version__
from accel.cli import build_app
from accel.cli.help import EXAMPLES
from tests.cli.test_commands import SIZES, accel  # noqa: F401

# ruff: noqa: F811


def pages(command, words=()):
    yield words
    for name, below in getattr(command, "commands", {}).items():
        yield from pages(below, (*words, name))


def sections(page):
    """Each heading, with the first word of each entry under it."""
    found = re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", page, re.MULTILINE)
    return {title: re.findall(r"^  (\S+)", body, re.MULTILINE) for title, body in found}


def test_version(accel):
    assert accel("--version") == (0, f"accel {__version__}\n", "")


@pytest.mark.parametrize("words", list(pages(typer.main.get_command(build_app()))), ids=" ".join)
def test_every_page_ends_with_an_example(accel, words):
    status, page, _ = accel(*words, "--help")
    assert status == 0
    assert page.splitlines()[-1].startswith(" ".join(["  accel", *words]))


def test_every_example_parses():
    root = typer.main.get_command(build_app())
    for example in (line for lines in EXAMPLES.values() for line in lines if "--help" not in line):
        command, arguments = root, shlex.split(example)[1:]
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        assert command.make_context("accel", arguments).params, example


def test_commands_and_flags_are_under_their_topics(accel):
    commands = sections(accel("--help")[1])
    assert commands["Measure"] == ["score", "eval", "bench"]
    generate, batch = (sections(accel(name, "--help")[1]) for name in ("generate", "batch"))
    assert "--temperature" in generate["Sampling"]
    assert "--num-pages" in generate["Memory and batch size"]
    assert {"--json-schema", "--regex", "--choice"} <= set(generate["Constraints"]) & set(batch["Constraints"])
