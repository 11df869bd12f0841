"""Other implementations that the tests compare with."""

import importlib
import os

import pytest


def require(module, minversion=None):
    """Imports `module`. Where it is missing or too old the test is skipped, except in CI, which skips nothing."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        return importlib.import_module(module)
    return pytest.importorskip(module, minversion)
