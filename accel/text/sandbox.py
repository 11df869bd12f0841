"""Compiles chat templates as transformers does, in a sandbox: a template is a stranger's program."""

from __future__ import annotations

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Compiled(NamedTuple):
    template: jinja2.Template
    variables: frozenset[str]  # the names that it mentions or is always given
    words: frozenset[str]  # its string constants and attribute names: the roles and fields that it may know


@lru_cache(maxsize=16)
def compile_template(source: str) -> Compiled:
    """Raises `jinja2.TemplateSyntaxError`. An editor's byte order mark is no part of a prompt."""
    environment = _environment()
    tree = environment.parse(source.removeprefix("\ufeff"))
    variables = {node.name for node in tree.find_all(nodes.Name)} | environment.globals.keys()
    words = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    words |= {node.attr for node in tree.find_all(nodes.Getattr)}
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for jinja's chain of maps
    return Compiled(template, frozenset(variables), frozenset(words))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Reads `message.role` as jinja does, without the failed attribute look-up that jinja tries first."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> _Sandbox:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike jinja's own filter, this neither escapes for HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
