"""Runs a command, and every Python process that it starts, on the mock GPU. Fails if one had a fault or a race."""

import argparse
import subprocess
import sys
import tempfile

from tests.mock_cuda.process import CARDS_MIB, environment, missing


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.mock_cuda", description=__doc__)
    parser.add_argument("--arch", type=int, default=90, choices=CARDS_MIB, help="compute capability (default: 90)")
    parser.add_argument("--memory-mib", type=int, metavar="N", help="default: that of the usual card of --arch")
    parser.add_argument("--skip-over", type=int, metavar="N", help="count work of over N threads, and do not do it")
    parser.add_argument("--reverse", action="store_true", help="run blocks, warps and graph nodes last to first")
    parser.add_argument("--no-pool", dest="pool", action="store_false", help="give each array its own allocation")
    parser.add_argument("--trace", metavar="FILE", help="append a line for each launch, copy and wait")
    parser.add_argument("--cache", metavar="FOLDER", help="for converted packages and compiled programs")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = vars(parser.parse_args())
    command = options.pop("command")
    if not command:
        parser.error("name a command to run")
    return command, options


def main():
    command, options = parse_arguments()
    if reason := missing():
        return f"mock cuda: {reason}"
    with tempfile.NamedTemporaryFile("r") as log:
        try:
            status = subprocess.call(command, env=environment(**options) | {"MOCK_CUDA_PROBLEM_LOG": log.name})
        except OSError as error:
            return f"mock cuda: {command[0]}: {error.strerror}"
        found = log.read().splitlines()
    if found:
        print(f"mock cuda: {len(found)} faults or races; the first: {found[0]}", file=sys.stderr)
        return status or 1
    return status


sys.exit(main())
