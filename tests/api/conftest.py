import json
import shutil

import pytest

from accel import LLM
from tests.conftest import TINY_OPTIONS
from tests.text.templates import OPENS_THINKING

MARKERS = {"<think>": False, "</think>": False, "<tool_call>": False, "</tool_call>": False}  # whether each is special
MARKERS |= {"[TOOL_CALLS]": True, "[ARGS]": True}


@pytest.fixture(scope="session")
def marked(tiny, tmp_path_factory):
    """The tiny tokenizer, with markers as its last tokens and a template that opens the reasoning."""
    folder = tmp_path_factory.mktemp("marked")
    shutil.copy(tiny / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(OPENS_THINKING)
    description = json.loads((tiny / "tokenizer.json").read_text())
    model, flags = description["model"], description["added_tokens"][0]
    first = len(model["vocab"]) - len(MARKERS)
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < first}
    model["merges"] = model["merges"][: -len(MARKERS)]
    for token, (content, special) in enumerate(MARKERS.items(), first):
        description["added_tokens"].append(flags | {"id": token, "content": content, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


@pytest.fixture(scope="session")
def marked_llm(tiny, marked, private_cache):
    return LLM(tiny, tokenizer=marked, **TINY_OPTIONS)
