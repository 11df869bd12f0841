"""Switches off the usage reports that other engines and libraries send by default.

Most read their setting once, when they are imported, so call these first. Child processes inherit the settings.
"""

from __future__ import annotations

import os

SETTINGS = {
    "DO_NOT_TRACK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "ORT_GENAI_TELEMETRY_DISABLED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


def switch_off_for_tests() -> None:
    os.environ.update(SETTINGS)


def switch_off_for_benchmarks() -> None:
    """onnxruntime-genai may report its own start unless `CI` is set, which has another meaning to the tests."""
    os.environ.update(SETTINGS, CI="true")
