"""What a row asks of a model that is an encoder alone: texts to embed or classify, or pairs to score."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accel.api.pooling.params import PoolingParams, Task
from accel.errors import RequestError, UnsupportedError
from accel.jobs.envelope import take_field
from accel.jobs.prompts import Template
from accel.jobs.protocol import CLASSIFY_URL, EMBEDDING_URL, RERANK_URLS, SCORE_URLS, what_is_asked
from accel.jobs.recipe import Recipe, filled_field, from_cell
from accel.options import check_number

MAX_INPUTS = 2048  # of one request, as at OpenAI
TASK_OF_URL: dict[str, Task] = {EMBEDDING_URL: "embed", CLASSIFY_URL: "classify"}
TASK_OF_URL |= dict.fromkeys((*RERANK_URLS, *SCORE_URLS), "rerank")

_PARAMS = ("dimensions", "use_activation", "normalize", "truncate_prompt_tokens")
_TOKENIZATION = ("add_special_tokens", "truncation_side")
_OWN_FIELDS = {EMBEDDING_URL: ("encoding_format",), **dict.fromkeys(RERANK_URLS, ("top_n",))}


@dataclass(frozen=True)
class Ask:
    task: Task
    pairs: list[tuple[Any, Any]]  # a prompt and None, or a query and a document
    params: PoolingParams
    tokenization: Mapping[str, Any] | None = None
    url: str | None = None  # of an OpenAI request
    as_base64: bool = False
    top_n: int = 0  # 0 keeps every document


def read_plain(fields: Mapping[str, Any], recipe: Recipe, task: Task, params: PoolingParams) -> Ask:
    """The row's fields are its text and its query, and all others are data."""
    prompt = _prompt(fields, recipe)
    if recipe.query_column is None:
        return Ask(task, [(prompt, None)], params)
    query = Template.of_field(recipe.query_column)
    return Ask(task, [(query.fill(query.values(fields), None), prompt)], params)


def read_body(url: str, body: dict[str, Any], defaults: Mapping[str, Any]) -> Ask:
    """`defaults` are the fields of `PoolingParams` that flags give."""
    pairs = _pairs(url, body)
    given = what_is_asked(body, [*_PARAMS, *_TOKENIZATION, *_OWN_FIELDS.get(url, ())])
    encoding = given.get("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise UnsupportedError(f"encoding_format must be float or base64, not {encoding!r:.60}")
    top_n = given.get("top_n", 0)
    check_number("top_n", top_n, 0, integer=True)
    params = PoolingParams(**{**defaults, **{name: given[name] for name in _PARAMS if name in given}})
    tokenization = {name: given[name] for name in _TOKENIZATION if name in given}
    return Ask(TASK_OF_URL[url], pairs, params, tokenization, url, encoding == "base64", top_n)


def _prompt(fields: Mapping[str, Any], recipe: Recipe) -> Any:
    template = recipe.template
    if template is None:
        name, content = filled_field(fields, recipe.prompt_columns or ("prompt", "prompt_token_ids"))
        if name == "prompt_token_ids" or isinstance(content, list):
            return from_cell(name, content)
        template = Template.of_field(name)
    return template.fill(template.values(fields), None)


def _pairs(url: str, body: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Takes the inputs out of `body`."""
    if TASK_OF_URL[url] != "rerank":
        return [(prompt, None) for prompt in _inputs(body, url, "input")]
    if url in RERANK_URLS:
        query = take_field(body, url, "query")
        if not isinstance(query, str) or not query:
            raise RequestError(f"query must be text that is not empty, not {query!r:.60}")
        return [(query, document) for document in _inputs(body, url, "documents")]
    queries = _inputs(body, url, "queries", "text_1", "data_1")
    documents = _inputs(body, url, "documents", "text_2", "data_2", "items")
    if len(queries) == 1:
        queries *= len(documents)
    if len(queries) != len(documents):
        raise RequestError(f"there are {len(queries)} queries for {len(documents)} documents; give one, or one each")
    return list(zip(queries, documents, strict=True))


def _inputs(body: dict[str, Any], url: str, *spellings: str) -> list[Any]:
    """A field's prompts. It holds one or a list, and each is text, token ids or {"text": ...}."""
    name = next((name for name in spellings if name in body), spellings[0])
    value = take_field(body, url, *spellings)
    is_list = isinstance(value, list) and not (value and isinstance(value[0], int))
    inputs = value if is_list else [value]
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise RequestError(f"{name} has {len(inputs):,} items, and a request takes from 1 to {MAX_INPUTS:,}")
    prompts = [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in inputs]
    for index, prompt in enumerate(prompts):
        is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (prompt and (is_ids or isinstance(prompt, str))):
            place = f"{name}[{index}]" if is_list else name
            raise RequestError(f"{place} must be text or token ids, and not empty; it is {prompt!r:.60}")
    return prompts
