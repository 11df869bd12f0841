"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = "cli jobs evaluate bench api engine workflow decoder tracer text convert package configs errors".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    for path in (ROOT / "accel").glob("*/**/*.py"):
        own = LAYERS.index(path.relative_to(ROOT).parts[1])
        for name in (name.split(".")[1] for name in imports(path) if name.startswith("accel.")):
            assert LAYERS.index(name if name in LAYERS else "api") >= own, f"{path} imports accel.{name}"


def test_the_kernels_need_only_jax_triton_and_numpy():
    allowed = {"accel_kernels", "jax", "jaxlib", "triton", "numpy", "ml_dtypes", *sys.stdlib_module_names}
    for path in (ROOT / "kernels").rglob("*.py"):
        assert {name.split(".")[0] for name in imports(path)} <= allowed, path


def test_help_imports_nothing_heavy():
    script = "import sys, accel.cli; accel.cli.build_app(); print({'jax', 'onnx', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
