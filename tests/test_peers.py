import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.peers import require

ROOT = Path(__file__).parents[1]


def test_a_missing_peer_fails_in_ci_and_is_skipped_elsewhere(monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(ModuleNotFoundError):
        require("no_such_peer")
    monkeypatch.delenv("CI")
    with pytest.raises(pytest.skip.Exception):
        require("no_such_peer")


def test_usage_reports_are_off_before_any_test_imports_a_peer():
    import huggingface_hub.constants

    assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
    script = "import os, tests; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['RAY_USAGE_STATS_ENABLED'])"
    reporting = os.environ | {"ORT_DISABLE_TELEMETRY": "0", "RAY_USAGE_STATS_ENABLED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=reporting, text=True)
    assert printed.split() == ["1", "0"]


def test_every_benchmark_switches_usage_reports_off():
    scripts = {path.name: path.read_text().partition("__main__")[2] for path in (ROOT / "benchmarks").glob("*.py")}
    assert [name for name, main in scripts.items() if main and "switch_off_for_benchmarks()" not in main] == []
    assert scripts["compare.py"]
