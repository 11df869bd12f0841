"""The real command in real processes, which are killed, signalled and starved of disk."""

import json
import random
import signal
import subprocess
import sys

import pytest

from accel import RequestError
from accel.jobs.parallel import assign_devices, visible_gpus
from tests.jobs.helpers import TINY_FLAGS, read_results, run_command

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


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
