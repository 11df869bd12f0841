"""`--json-schema`: a file with a JSON schema, or a Pydantic model in a Python file."""

import importlib.util
import json
import re
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from accel.errors import RequestError, naming

_MODEL = re.compile(r"(?P<file>.+\.py)(?::(?P<name>.*))?")
_MODULE = "accel_schema_file"  # not the file's own name, which may be that of a module in use


def read_schema(given: Path) -> Any:
    """The schema in a JSON file, or that of the class that FILE.py:NAME names. That runs the file."""
    from accel.reader import parse_json
    from accel.text.structured import json_schema

    if match := _MODEL.fullmatch(str(given)):
        with naming(match["file"]):
            return json_schema(_model(Path(match["file"]), match["name"]))
    data = given.read_bytes()
    try:
        return parse_json(data.decode(json.detect_encoding(data)))
    except (RequestError, UnicodeError) as error:
        raise RequestError(f"{given}: {error}") from None


def _model(path: Path, name: str | None) -> type:
    if not name:
        raise RequestError(f"name the Pydantic model in it, as in {path}:Invoice")
    if not path.is_file():
        raise RequestError("there is no such file")
    found = vars(_run(path))
    models = {key: value for key, value in found.items() if isinstance(value, type)}
    models = {key: value for key, value in models.items() if hasattr(value, "model_json_schema")}
    if name not in models:
        own = ", ".join(key for key, model in models.items() if model.__module__ == _MODULE)
        raise RequestError(f"it has no Pydantic model {name}; it defines {own or 'none':.200}")
    return models[name]


def _run(path: Path) -> ModuleType:
    """Imports a file, which may import those beside it. What it prints goes to standard error, apart from results."""
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)  # where Pydantic looks up annotations
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))  # never stale bytecode
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"line {lines[-1]}: " if lines else ""
        raise RequestError(f"{place}{type(error).__name__}: {error!s:.300}") from None
    finally:
        sys.path.remove(str(path.parent))
    return module
