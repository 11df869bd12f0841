"""Lets accel run from a checkout that is not installed.

An installation maps `kernels/accel_kernels` and `configs` to their names. In a checkout they only lie beside `accel`.
"""

import importlib.util
import os
import sys

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def add_sibling_packages() -> None:
    """Makes the checkout's `accel_kernels` and `accel.configs` importable. Does nothing in an installation."""
    kernels = os.path.join(ROOT, "kernels")
    configs = os.path.join(ROOT, "configs", "__init__.py")
    if not (os.path.isdir(os.path.join(kernels, "accel_kernels")) and os.path.isfile(configs)):
        return
    if kernels not in sys.path:
        sys.path.insert(0, kernels)  # ahead of any installed version, as this `accel` is
    spec = importlib.util.spec_from_file_location("accel.configs", configs)
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # it holds data, and no code to run
