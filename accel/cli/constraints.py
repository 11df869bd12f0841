"""The flags that constrain an output."""

from pathlib import Path
from typing import Any

from accel.cli.schema_files import read_schema
from accel.errors import RequestError

CONSTRAINT = {
    "json_schema": (Path, "A file with a JSON schema that outputs must follow, or a Pydantic model as FILE.py:NAME."),
    "regex": (str, "A regular expression that outputs must match."),
    "choice": (list[str], "One of the outputs allowed; may be repeated."),
    "ignore_keyword": (list[str], "A keyword of the schema to skip where it cannot be enforced; may be repeated."),
}


def structured_outputs(flags: dict[str, Any]) -> dict[str, Any]:
    """The field of `SamplingParams` that the given flags of `CONSTRAINT` stand for; empty if there are none."""
    from accel import StructuredOutputsParams

    flags = dict(flags)
    ignored = flags.pop("ignore_keyword", None)
    if len(flags) > 1:
        raise RequestError("give only one of --json-schema, --regex and --choice")
    if path := flags.pop("json_schema", None):
        flags["json"] = read_schema(path)
        flags["ignore_keywords"] = ignored
    elif ignored:
        raise RequestError("--ignore-keyword needs --json-schema")
    return {"structured_outputs": StructuredOutputsParams(**flags)} if flags else {}
