"""Imports point one way, and work in a checkout that is not installed."""

import ast
import graphlib
import inspect
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import accel
from accel.options import EngineOptions

ROOT = Path(__file__).parents[1]
LAYERS = (  # noqa: SIM905
    "lora cli doctor jobs evaluate bench api engine workflow model tracer media text convert cache package "
    "reader configs options speculation errors"
).split()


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


def modules():
    """Each module of the product, by its name."""
    found = {}
    for package in (ROOT / "accel", ROOT / "kernels" / "accel_kernels"):
        for path in package.rglob("*.py"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            found[".".join(parts).removesuffix(".__init__")] = path
    return found


def test_no_imports_form_a_circle():
    """Those inside a function, or only for types, count too."""
    paths, graph = modules(), {}
    for module, path in paths.items():
        imported = {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        graph[module] = (imported & paths.keys()) - {module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_no_module_reaches_for_the_private_names_of_another():
    others_private = {"accel_kernels.interpret": "Triton's interpreter", "accel.jobs.ray_data": "Ray's autoscaler"}
    for module, path in modules().items():
        nodes = list(ast.walk(ast.parse(path.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        used = {node.attr for node in attributes if ast.unparse(node.value) != "self"} - own
        used |= {name.rpartition(".")[2] for name in imports(path)}
        private = {name for name in used if name.startswith("_") and not name.endswith("__")}
        assert private <= {"_replace", "_asdict", "_fields", "_make", "_exit"} or module in others_private, path


def files_that_use(name, *layers):
    paths = (path for layer in layers for path in (ROOT / "accel" / layer).rglob("*.py"))
    attributes = ((path, node) for path in paths for node in ast.walk(ast.parse(path.read_text())))
    return {path.name for path, node in attributes if isinstance(node, ast.Attribute) and node.attr == name}


def test_one_function_calls_the_model_and_one_compiles():
    above_the_model = LAYERS[: LAYERS.index("model")]
    assert files_that_use("trunk", *above_the_model) == {"step.py"}
    assert files_that_use("jit", "api", "engine", "evaluate", "jobs") == {"compile.py"}


def test_llm_takes_the_earlier_options_by_position(tiny):
    options = accel.LLM(tiny, None, None, None, "xla", "float32", 64, 2).runtime.options
    assert options == EngineOptions(backend="xla", dtype="float32", max_model_len=64, max_num_seqs=2)


def test_the_signature_of_llm_agrees_with_the_engines_options():
    parameters = inspect.signature(accel.LLM).parameters
    spelled = [option for option in fields(EngineOptions) if option.name in parameters]
    assert [parameters[option.name].default for option in spelled] == [option.default for option in spelled] != []


def test_the_kernels_need_only_jax_triton_and_numpy():
    allowed = {"accel_kernels", "jax", "jaxlib", "triton", "numpy", "ml_dtypes", *sys.stdlib_module_names}
    for path in (ROOT / "kernels").rglob("*.py"):
        assert {name.split(".")[0] for name in imports(path)} <= allowed, path


def test_one_module_imports_the_tokenizers_library():
    """Its interface changed at 1.0, and that module knows both."""
    users = [module for module, path in modules().items() for name in imports(path) if name.startswith("tokenizers")]
    assert users == ["accel.text.backend"]


def test_help_imports_nothing_heavy():
    script = "import sys, accel.cli; accel.cli.build_app(); print({'jax', 'onnx', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_checkout_finds_its_own_kernels_and_configs():
    script = """if True:
        from importlib import resources, util
        import accel
        print(util.find_spec("accel_kernels").origin, resources.files("accel.configs"), sep="\\n")
    """
    # With neither site-packages nor PYTHONPATH, nothing of an installation is in reach.
    found = subprocess.check_output([sys.executable, "-E", "-S", "-c", script], cwd=ROOT, text=True).splitlines()
    assert found == [str(ROOT / "kernels/accel_kernels/__init__.py"), str(ROOT / "configs")]


def test_the_version_is_the_distributions():
    assert accel.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
