"""The flags that constrain an output."""

import json
from pathlib import Path
from typing import Any

from accel.errors import RequestError

CONSTRAINT = {
    "json_schema": (Path, "A file with a JSON schema that outputs must follow."),
    "regex": (str, "A regular expression that outputs must match."),
    "choice": (list[str], "One of the outputs allowed; may be repeated."),
    "ignore_keyword": (list[str], "A keyword of the schema to skip where it cannot be enforced; may be repeated."),
}


def structured_outputs(flags: dict[str, Any]) -> dict[str, Any]:
    """The field of `SamplingParams` that the given flags of `CONSTRAINT` stand for; empty if there are none."""
    from accel import StructuredOutputsParams
    from accel.reader import parse_json

    flags = dict(flags)
    ignored = flags.pop("ignore_keyword", None)
    if len(flags) > 1:
        raise RequestError("give only one of --json-schema, --regex and --choice")
    if path := flags.pop("json_schema", None):
        data = path.read_bytes()
        try:
            flags["json"] = parse_json(data.decode(json.detect_encoding(data)))
        except (RequestError, UnicodeError) as error:
            raise RequestError(f"{path}: {error}") from None
        flags["ignore_keywords"] = ignored
    elif ignored:
        raise RequestError("--ignore-keyword needs --json-schema")
    return {"structured_outputs": StructuredOutputsParams(**flags)} if flags else {}
