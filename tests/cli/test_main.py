"""What `accel` does around every command: the share of GPU memory, and Ctrl-C."""

import os
import subprocess
import sys

import pytest

FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
OPTIONS_AFTER_MAIN = """
import contextlib
from accel.cli import main
from jaxlib import xla_client

with contextlib.suppress(SystemExit):
    main()
print(xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"])
"""
# Sends Ctrl-C when a module is first looked for, and then treats the exception as third-party code does.
INTERRUPTED_IMPORT = """
import runpy, signal, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                {reaction}

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it ignored
sys.meta_path.insert(0, Finder())
runpy.run_module("accel", run_name="__main__")
"""
INTERRUPTED_COMMAND = """
import signal, accel.cli

def interrupt(*_):
    signal.raise_signal(signal.SIGINT)

def command():
    try:
        {statement}
        print("went on")
    finally:
        print("cleaned up")

signal.signal(signal.SIGINT, signal.{handler})
accel.cli.build_app = lambda: command
accel.cli.main()
"""


def run(script, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in FRACTIONS} | variables
    return subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "fraction"), [({}, 0.9), ({FRACTIONS[0]: "0.4"}, 0.4), ({FRACTIONS[1]: "0.5"}, 0.5)]
)
def test_jax_gets_the_users_share_of_memory_by_either_name(variables, fraction):
    result = run(OPTIONS_AFTER_MAIN, "--help", **variables)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) == fraction


@pytest.mark.parametrize(
    ("module", "reaction"),
    [("typer", "raise"), ("numpy", "raise ImportError('initialization failed')"), ("numpy", "pass")],
)
def test_ctrl_c_while_importing(module, reaction):
    result = run(INTERRUPTED_IMPORT.format(module=module, reaction=reaction), "inspect", "tiny")
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


@pytest.mark.parametrize(
    ("statement", "handler", "status", "output"),
    [
        ("interrupt()", "default_int_handler", 130, "cleaned up\n"),
        ("type('Finalized', (), {'__del__': interrupt})()", "default_int_handler", 130, ""),
        ("interrupt()", "SIG_IGN", 0, "went on\ncleaned up\n"),
    ],
)
def test_ctrl_c_in_a_command(statement, handler, status, output):
    result = run(INTERRUPTED_COMMAND.format(statement=statement, handler=handler))
    assert (result.returncode, result.stdout, result.stderr) == (status, output, "")
