"""Which ptxas assembles the kernels, on machines with several."""

import os
import shutil
import types

import jax
import pytest

from accel.api.loading import EngineOptions
from accel.bench.offline import compile_for_h100
from accel.errors import RequestError
from accel_kernels import add_rms_norm, backend, ptxas
from tests.offline_gpu import needs_cuda_plugin


def install(root, version):
    """A ptxas that states its version, and refuses our PTX as an old one does."""
    path = root / "bin" / "ptxas"
    path.parent.mkdir(parents=True)
    path.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo "Cuda compilation tools, V{version}" && exit\n'
        'echo "ptxas fatal: Unsupported .version 8.7" >&2; exit 255\n'
    )
    path.chmod(0o755)
    return path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has no ptxas until a test installs one under the folder of a place to look."""
    monkeypatch.setattr(ptxas, "sys", types.SimpleNamespace(path=[str(tmp_path / "packages")]))
    monkeypatch.setattr(ptxas, "_TOOLKITS", ())
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setenv("CUDA_ROOT", str(tmp_path / "root"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


PLACES = [".", "root", "packages/nvidia/cu13", "packages/nvidia/cuda_nvcc", "path", "home"]


@pytest.mark.parametrize("first", range(len(PLACES)))
def test_the_order_of_the_search(machine, first):
    paths = [install(machine / place, f"13.{index}.7") for index, place in enumerate(PLACES) if index >= first]
    assert ptxas.find() == (paths[0], (13, first, 7))


def test_an_old_one_is_passed_over_and_named(machine, caplog):
    old, new = install(machine / "root", "12.8.93"), install(machine / "path", "12.9.41")
    assert ptxas.find(90).path == old and not caplog.text
    assert ptxas.find(103).path == new  # its PTX is newer
    assert f"ptxas 12.8.93 at {old} is too old" in caplog.text


def test_selecting_hides_no_other_tool(machine):
    toolkit, wheel = install(machine / "path", "12.4.131"), install(machine / "packages/nvidia/cu13", "13.0.88")
    for assembler in (toolkit, wheel):
        assembler.with_name("nvcc").touch(0o755)
    ptxas.select(90)
    path = os.environ["PATH"]
    assert wheel.samefile(shutil.which("ptxas")) and shutil.which("nvcc") == str(toolkit.with_name("nvcc"))
    ptxas.select(90)
    assert os.environ["PATH"] == path


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("path", "12.8 or later, and ptxas 12.4.131 at .*/path/bin/ptxas is too old; run `pip install"),
        (".", "JAX takes ptxas 12.4.131 at .* before any other; work in another folder"),
        ("elsewhere", "none was found; run `pip install"),
    ],
)
def test_with_none_that_will_do_the_options_are_refused(machine, monkeypatch, place, message):
    install(machine / place, "12.4.131")
    monkeypatch.setattr(backend, "gpu", lambda: backend.TARGETS[90])
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    with pytest.raises(RequestError, match=message):
        EngineOptions()
    assert EngineOptions(backend="xla").backend == "xla"


@pytest.mark.lowering
@needs_cuda_plugin
def test_a_kernel_compiles_with_an_old_toolkit_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(install(tmp_path, "12.4.131").parent), prepend=os.pathsep)
    x, weight = jax.ShapeDtypeStruct((2, 48), "float32"), jax.ShapeDtypeStruct((48,), "float32")
    compile_for_h100(lambda x, weight: add_rms_norm(x, x, weight, eps=1e-6), (x, weight))
    # jaxlib 0.11 and later have run it by now, and 0.10 would at the first launch.
    assert ptxas.find().path.samefile(shutil.which("ptxas"))
