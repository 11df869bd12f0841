import base64
import itertools
import json
import multiprocessing
import os
import pkgutil
import re
import signal
import sys
import threading
from pathlib import Path

from tests.conftest import TINY_OPTIONS

TINY_FLAGS = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in TINY_OPTIONS.items()]


def write_lines(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows), "utf-8")
    return path


def read_results(path):
    """In the input's order. Fails on a torn line."""
    data = path.read_bytes()
    assert data.endswith(b"\n")
    lines = [json.loads(line) for line in data.split(b"\n")[:-1]]
    return sorted(lines, key=lambda line: line.get("row") or int(line["id"].removeprefix("batch_req_")))


def request(custom_id, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return post(url, custom_id, **body)


def post(url, custom_id, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def bodies(results):
    assert [line["error"] for line in results] == [None] * len(results)
    return [line["response"]["body"] for line in results]


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def assert_errors(run, cases, **flags):
    """Runs each (row, pattern of its error)."""
    results = run([row for row, _ in cases], **flags)
    for line, ((_, cause), result) in enumerate(zip(cases, results, strict=True), 1):
        assert re.match(f"line {line}: .*{cause}", (result["error"] or {}).get("message", "no error")), result


def keep_first_lines(output, count):
    """Leaves a finished job as a kill would have, in the middle of the line after those."""
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[:count]) + lines[count][:25])


def as_released(output):
    """Leaves a finished job as version 1 would have after its first line. That version stored a default length."""
    state = output.with_name(f"{output.name}.resume")
    header, digests = state.read_text().split("\n", 1)
    header = json.loads(header)
    del header["rows"]
    header["version"] = 1
    header["settings"].setdefault("--max-tokens", 256)
    state.write_text(f"{json.dumps(header)}\n{digests}")
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])


def run_command(arguments, folder, **faults):
    """`accel batch` in a process of its own, forked from one that has paid for the imports. Gives status and log."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["accel.cli", "accel.jobs.job", "tests.jobs.helpers"])
    log = Path(folder, "log.txt")
    process = context.Process(target=_command, args=(list(map(str, arguments)), log), kwargs=faults)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, log.read_text()


def _command(
    arguments, log, send=signal.SIGKILL, at_byte=None, at_second=None, at_call=None, to_worker=False, disk_bytes=None
):
    """Sends the signal once: after a time, when so many bytes of results are out, or at a (function, nth call)."""
    from accel.cli import main

    os.chdir(log.parent)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it ignored
    write = os.write

    def fire():
        os.kill(multiprocessing.active_children()[0].pid if to_worker else os.getpid(), send)

    def write_until_fault(descriptor, data):
        nonlocal at_byte
        if isinstance(data, memoryview):
            data = data[:at_byte]
            at_byte -= len(data)
        written = write(descriptor, data)
        if at_byte == 0:
            os.write = write
            fire()
        return written

    if at_byte is not None:
        os.write = write_until_fault
    if at_call is not None:
        owner, _, name = at_call[0].rpartition(".")
        owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
        function = getattr(owner, name)
        setattr(owner, name, lambda *given: fire() if next(calls) == at_call[1] else function(*given))
    if at_second is not None:
        threading.Timer(at_second, fire).start()
    if disk_bytes is not None:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (disk_bytes, disk_bytes))
    sys.argv = ["accel", "batch", *arguments]
    main()
