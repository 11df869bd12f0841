"""Runs the harness's own command line on our backend, which a release without plugins would not find by itself."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from accel.errors import AccelError, RequestError, UnsupportedError


def run_harness(model_args: Mapping[str, Any], flags: Sequence[str]) -> None:
    if model_args["pretrained"].startswith("-"):
        raise RequestError(f"MODEL comes before the harness's flags, and {model_args['pretrained']} is not a model")
    if find_spec("lm_eval") is None:
        raise UnsupportedError('lm-evaluation-harness is not installed: run  pip install ".[eval]"  in the checkout')
    from lm_eval.__main__ import cli_evaluate

    from accel.evaluate.harness import NAME

    before = sys.argv
    sys.argv = ["accel eval", "run", "--model", NAME, "--model_args", json.dumps(model_args), *flags]
    try:
        cli_evaluate()
    except ValueError as error:
        if isinstance(error, AccelError):
            raise
        raise RequestError(f"lm-evaluation-harness: {error}") from error  # how it refuses a task or a flag
    finally:
        sys.argv = before
