"""The cache is verified, rebuilt when damaged, bounded and cleared."""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
import zlib

import jax
import pytest
import typer
from typer.testing import CliRunner

from accel import PackageError, RequestError, cache
from accel.api import machine
from accel.cli.cache import cache as cache_command
from accel.convert import cached_conversion, weights
from tests.convert.checkpoints import write_checkpoint


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero(path):
    """Zeroes the last quarter, and puts the file's times back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size * 3 // 4)
        file.write(bytes(status.st_size - file.tell()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def files_of(package):
    return {path.name: path.read_bytes() for path in package.iterdir() if not path.name.startswith(".")}


def warnings_in(caplog):
    records = [record for record in caplog.records if record.name != "accel.convert.tokenizer"]
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def accel_cache(*flags):
    app = typer.Typer()
    app.command()(cache_command)
    return CliRunner().invoke(app, flags, catch_exceptions=False).output


def add_package(root, letter, size, last_used):
    folder = root / "packages" / (letter * 24)
    folder.mkdir(parents=True)
    (folder / "model.onnx.data").write_bytes(bytes(size))
    (folder / "inference_metadata.yaml").touch()
    os.utime(folder, (last_used, last_used))
    return folder


def add_file(path, size, last_used):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (last_used, last_used))
    return path


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path, root):
    return write_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def unset_compilation_cache():
    """JAX as a new process has it, but keeping even the programs that compile at once."""
    settings = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    machine.compilation_cache.reset_cache()


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("damage", [cut, zero, os.remove])
@pytest.mark.parametrize("name", ["model.onnx.data", "model.onnx", "inference_metadata.yaml"])
def test_a_damaged_package_is_converted_again_with_one_line(checkpoint, caplog, name, damage, has_record):
    package = cached_conversion(checkpoint)
    whole = files_of(package)
    if not has_record:
        (package / cache.PACKAGE_RECORD).unlink()
    damage(package / name)
    assert files_of(cached_conversion(checkpoint)) == files_of(cached_conversion(checkpoint)) == whole
    assert warnings_in(caplog) == [f"{package} is damaged or out of date; converting {checkpoint} again"]


def test_a_whole_package_without_a_record_is_compared_once_and_kept(checkpoint, caplog, monkeypatch):
    package = cached_conversion(checkpoint)
    (package / cache.PACKAGE_RECORD).unlink()
    written = (package / "model.onnx.data").stat().st_ctime_ns
    assert cached_conversion(checkpoint) == package
    monkeypatch.delattr(weights, "_read_tensor")
    assert cached_conversion(checkpoint) == package
    assert (package / "model.onnx.data").stat().st_ctime_ns == written
    assert not warnings_in(caplog)


def test_a_checkpoint_rewritten_at_equal_size_and_time_is_converted_again(checkpoint):
    before = files_of(cached_conversion(checkpoint))
    zero(checkpoint / "model.safetensors")
    assert files_of(cached_conversion(checkpoint))["model.onnx.data"] != before["model.onnx.data"]


def test_a_package_follows_the_checkpoints_additional_templates(checkpoint):
    package, name = cached_conversion(checkpoint), "additional_chat_templates/tool_use.jinja"
    add_file(checkpoint / name, 5, last_used=1)
    assert cached_conversion(checkpoint) == package
    assert (package / name).is_file()
    (checkpoint / name).unlink()
    assert not (cached_conversion(checkpoint) / name).exists()


def test_a_package_has_the_name_that_the_first_release_gave_it(checkpoint):
    (checkpoint / "merges.txt").touch()
    files = [checkpoint / "model.safetensors", checkpoint / "config.json"]
    facts = [1, *((path.name, str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files)]
    assert cached_conversion(checkpoint).name == hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def test_a_checkpoint_that_changes_during_conversion_leaves_no_package(checkpoint, root, monkeypatch):
    read = weights._read_tensor

    def read_then_change(path, *rest):
        tensor = read(path, *rest)
        zero(checkpoint / "model.safetensors")
        return tensor

    monkeypatch.setattr(weights, "_read_tensor", read_then_change)
    with pytest.raises(PackageError, match=r"checkpoint.* changed while"):
        cached_conversion(checkpoint)
    assert not list(root.rglob("model.onnx*"))


@pytest.mark.filterwarnings("error")  # JAX warns of a program that it cannot read
@pytest.mark.parametrize("damage", [cut, zero, lambda path: path.write_bytes(b"")])
def test_a_damaged_program_is_compiled_again_with_one_line(root, unset_compilation_cache, caplog, damage):
    def start_and_run():
        machine.keep_compiled_programs()
        return jax.jit(lambda x: 3 * x)(2)

    start_and_run()
    start_and_run()
    (program,) = root.glob("compiled/*lambda*")
    damage(program)
    assert start_and_run() == start_and_run() == 6
    assert program.is_file()
    assert [line[:28] for line in warnings_in(caplog)] == ["Removed 1 damaged program(s)"]


def test_a_program_is_read_once_to_verify_it(root, monkeypatch):
    program = add_file(root / "compiled" / f"jit_f-{'0' * 64}-cache", 0, 1)
    program.write_bytes(zlib.compress(b"a program"))
    monkeypatch.setattr(cache.programs, "_codec", lambda: zlib)
    cache.remove_damaged_programs(program.parent)
    monkeypatch.delattr(cache.programs, "_decompresses")
    cache.remove_damaged_programs(program.parent)
    assert program.is_file()


def test_the_least_recently_used_entries_go_first(root):
    program = add_file(root / "compiled" / f"jit_f-{'0' * 64}-cache", 100, last_used=1)
    old, new = add_package(root, "a", 100, last_used=2), add_package(root, "b", 100, last_used=4)
    library = add_file(root / "kernels" / f"{'c' * 24}.so", 100, last_used=3)
    for bound, left in ((400, [program, old, library, new]), (399, [old, library, new]), (100, [new])):
        cache.trim(root, bound)
        assert [entry.paths[0] for entry in cache.list_entries(root)] == left


def test_a_conversion_makes_room_for_itself(checkpoint, root, monkeypatch):
    size = (checkpoint / "model.safetensors").stat().st_size
    old, new = add_package(root, "a", size, last_used=1), add_package(root, "b", size, last_used=2)
    monkeypatch.setenv("ACCEL_CACHE_SIZE", f"{2.5 * size / 1000} kB")
    assert cached_conversion(checkpoint).is_dir()
    assert (old.exists(), new.exists()) == (False, True)


def test_a_package_stays_while_a_process_uses_it_and_the_bound_holds_at_exit(checkpoint, root):
    script = (
        "import sys; from accel.api import machine; from accel.convert import cached_conversion\n"
        "machine.keep_compiled_programs(); print(cached_conversion(sys.argv[1]), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"ACCEL_CACHE_SIZE": "150"}
    with subprocess.Popen([sys.executable, "-c", script, checkpoint], env=environment, **pipes) as user:
        package = user.stdout.readline().strip()
        cache.trim(root, 0)
        assert f"Kept {package}: it is in use" in accel_cache("--clear")
        old, new = add_package(root, "a", 100, last_used=1), add_package(root, "b", 100, last_used=2)
        user.communicate("\n")
    assert (old.exists(), new.exists(), os.path.isfile(f"{package}/model.onnx")) == (False, True, True)
    accel_cache("--clear")
    assert not os.path.exists(package)


def test_clearing_removes_only_what_accel_wrote(root, tmp_path):
    names = ["notes.txt", "packages/mine/model.onnx", f"packages/{'d' * 24}/photo.jpg", "compiled/my-cache"]
    others = {add_file(root / name, 7, 1) for name in [*names, "kernels/libmine.so"]}
    linked = add_package(tmp_path, "e", 10, 1)
    (root / "packages" / linked.name).symlink_to(linked)
    add_package(root, "a", 1000, 1)
    add_file(root / "packages" / f".{'b' * 24}.partial-0123abcd" / "model.onnx.data", 1000, 1)
    add_file(root / "compiled" / f"jit_f-{'0' * 64}-cache", 300, 1)
    add_file(root / "kernels" / f"{'c' * 24}.so", 200, 1)
    add_file(root / "plans" / f"{'f' * 64}.plan", 100, 1)
    assert accel_cache().splitlines() == [
        f"{root}: 2.6 kB of at most 50.0 GB",
        "  converted packages: 2 (2.0 kB)",
        "  compiled programs: 1 (300 bytes)",
        "  CPU kernels: 1 (200 bytes)",
        "  plans and loops: 1 (100 bytes)",
    ]
    assert accel_cache("--clear") == f"Removed 2.6 kB from {root}\n"
    assert {path for path in root.rglob("*") if path.is_file()} == others
    assert (linked / "model.onnx.data").is_file()


@pytest.mark.parametrize(("text", "size"), [("0", 0), ("12", 12), ("1.5 gb", 1.5e9), ("2G", 2e9), ("3MiB", 3 << 20)])
def test_the_bound_is_read_with_its_unit(monkeypatch, text, size):
    monkeypatch.setenv("ACCEL_CACHE_SIZE", text)
    assert cache.size_bound() == size


@pytest.mark.parametrize("text", ["-1", "lots", "1,5GB", "5 PB"])
def test_a_bound_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("ACCEL_CACHE_SIZE", text)
    with pytest.raises(RequestError, match=r"^ACCEL_CACHE_SIZE must be a size"):
        machine.keep_compiled_programs()


def test_with_no_home_folder_only_a_conversion_is_refused(checkpoint, unset_compilation_cache, monkeypatch, caplog):
    for name in ("ACCEL_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    machine.keep_compiled_programs()
    (line,) = warnings_in(caplog)
    assert line.startswith("Compiled programs will not be kept: there is no home folder")
    for refused in (lambda: cached_conversion(checkpoint), accel_cache):
        with pytest.raises(RequestError, match=r"no home folder.*set ACCEL_CACHE"):
            refused()


def test_a_cache_that_cannot_be_written_still_gives_what_it_has(checkpoint, root, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    package = cached_conversion(checkpoint)
    (package / cache.PACKAGE_RECORD).unlink()
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    assert cached_conversion(checkpoint) == package
    shutil.rmtree(package)
    with pytest.raises(PackageError, match="Read-only file system; set ACCEL_CACHE"):
        cached_conversion(checkpoint)
