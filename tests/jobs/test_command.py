"""The real command in real processes, which are killed, signalled and starved of disk."""

import io
import json
import random
import signal
import socket
import subprocess
import sys

import pytest

from accel import RequestError
from accel.cli.constraints import structured_outputs
from accel.jobs.job import Job, run_job
from accel.jobs.parallel import assign_devices, visible_gpus
from tests.conftest import TINY_OPTIONS
from tests.jobs.helpers import TINY_FLAGS, read_results, run_command

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.slow
def test_sigkill_at_twenty_seeded_moments_changes_no_result(sampled_job, tmp_path):
    arguments, expected = sampled_job(400)
    arguments += [*TINY_FLAGS, "-o", output := tmp_path / "out.jsonl"]
    generator, torn = random.Random(0), 0
    for turn in range(20):
        # Kills by the clock land while the state is written, checked or mended; the others among the results.
        moment = {"at_byte": generator.randint(1, 6000)} if turn % 2 else {"at_second": generator.uniform(0, 0.12)}
        status, log = run_command([*arguments, *["--retry-errors"] * (turn % 3 == 2)], tmp_path, **moment)
        assert status == -signal.SIGKILL, log
        torn += turn % 2 and not output.read_bytes().endswith(b"\n")
    assert torn >= 5 and 100 < output.read_bytes().count(b"\n") < 400
    status, log = run_command(arguments, tmp_path)
    assert status == 1 and "has all 400 rows; 8 failed" in log
    assert read_results(output) == expected


@pytest.mark.slow
def test_signals_and_a_full_disk_stop_it_cleanly(sampled_job, tmp_path):
    arguments, expected = sampled_job(400)
    arguments += [*TINY_FLAGS, "-o", output := tmp_path / "out.jsonl"]
    counts = []
    for fault, wanted, said in [
        ({"send": signal.SIGINT, "at_byte": 5000}, 130, "stopped"),
        ({"send": signal.SIGTERM, "at_byte": 5000}, 143, "stopped"),
        ({"disk_bytes": 20_000}, 2, "File too large"),
    ]:
        status, log = run_command(arguments, tmp_path, **fault)
        assert status == wanted and said in log and "same command again" in log and "Traceback" not in log, log
        counts.append(len(read_results(output)))
    assert 0 < counts[0] < counts[1] < counts[2] < 400
    assert run_command(arguments, tmp_path)[0] == 1 and read_results(output) == expected


@pytest.mark.slow
def test_data_parallel_outlives_a_worker(sampled_job, tmp_path):
    arguments, expected = sampled_job(2000)  # more results than a worker's pipe holds, so it cannot finish early
    arguments += [*TINY_FLAGS, "--data-parallel=2", "-o", output := tmp_path / "out.jsonl"]
    status, log = run_command(arguments, tmp_path, at_byte=1000, to_worker=True)
    assert status == 1 and "killed by signal 9; starting it again" in log, log
    assert read_results(output) == expected


def test_each_worker_gets_its_own_gpus(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5, 2,7")
    assert assign_devices(2, 2, visible_gpus()) == ["4,5", "2,7"]
    with pytest.raises(RequestError, match="needs 5 GPUs, and 4 are visible"):
        assign_devices(5, 1, visible_gpus())


def test_from_standard_input_to_standard_output(tiny, run):
    expected = run(['"one"', '"two"'])
    command = [sys.executable, "-m", "accel", "batch", tiny, "-", "-o", "-", "--max-tokens=4", *TINY_FLAGS]
    done = subprocess.run(command, input=b"one\ntwo\n", capture_output=True, check=True)
    assert sorted(map(json.loads, done.stdout.splitlines()), key=lambda line: line["row"]) == expected


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}"])
def test_a_descriptor_is_a_stream_whatever_it_is_open_on(tiny, run, on_tiny, tmp_path, monkeypatch, name):
    expected = run(['"one"'])
    ours, theirs = socket.socketpair()
    with ours, theirs, (tmp_path / "log.csv").open("w+b") as file:
        file.write(b"earlier\n")
        file.flush()
        for target in (file, theirs):
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\n")))
            output = name.format(target.fileno())
            run_job(Job(str(tiny), "-", output, sampling={"max_tokens": 4}, engine=TINY_OPTIONS), on_tiny)
        earlier, line = (tmp_path / "log.csv").read_bytes().splitlines()
        assert earlier == b"earlier" and [json.loads(line)] == [json.loads(ours.recv(4096))] == expected
    assert not list(tmp_path.glob("*log.csv.*"))


def test_a_schema_file_may_be_in_any_form_of_unicode(tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "é"}', "utf-16")
    assert structured_outputs({"json_schema": tmp_path / "schema.json"})["structured_outputs"].json == {"const": "é"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "missing.csv: No such file"),
        (["--shard=2/2"], "from 0 to N-1"),
        (["--top-p=7"], "top_p must be"),
        (["--regex=a", "--choice=b"], "only one of"),
        (["--format=xml"], "--format must be"),
    ],
)
def test_bad_usage_is_status_two(tiny, tmp_path, flags, cause):
    status, log = run_command([tiny, tmp_path / "missing.csv", "-o", tmp_path / "out.jsonl", *flags], tmp_path)
    assert status == 2 and cause in log and "Traceback" not in log
